import shutil
import socket
from pathlib import Path

import pytest

from harness.core.errors import InputError, RunAbortedError
from harness.core.protocols import ModelConfig
from harness.providers.local.ray_cluster import (
    ClusterNode,
    _convert_node_error,
    _probe_current_node,
    _require_common_identity,
    _require_reachable_address,
    build_replica_config,
    select_worker_nodes,
)

NODES = [
    ClusterNode("1", "first", cpu_count=4, gpu_count=0),
    ClusterNode("2", "second", cpu_count=8, gpu_count=0),
]


@pytest.fixture
def replica_config(tiny_models):
    """The configuration of a model in the relative directory `model`."""
    shutil.copytree(tiny_models.create_decoder(), "model")
    return build_replica_config(None, "model", ModelConfig(dtype="float32"))


def test_probe_reports_model_identity(replica_config):
    assert _probe_current_node(replica_config).identity["provider"] == "transformers"


def test_probe_reports_unsupported_setting(tiny_models):
    settings = ModelConfig(engine_args={"seed": 1})
    config = build_replica_config("transformers", tiny_models.create_decoder(), settings)
    assert _convert_node_error(config, NODES[0], _probe_current_node(config)).setting == "engine_args"


def test_probe_reports_modified_model_files(replica_config):
    Path("model/config.json").touch()
    assert "differ from the driver's" in _probe_current_node(replica_config).message


def test_probe_reports_missing_model_directory(replica_config):
    shutil.rmtree("model")
    assert (
        f"The node has no directory {Path('model').absolute()}" in _probe_current_node(replica_config).message
    )


def test_nodes_with_different_dtypes_are_rejected(tiny_models):
    capabilities = {}
    for node, dtype in zip(NODES, ["bfloat16", "float32"], strict=True):
        config = build_replica_config("transformers", tiny_models.create_decoder(), ModelConfig(dtype=dtype))
        capabilities[node] = _probe_current_node(config)
    with pytest.raises(InputError, match=r"bfloat16 on first, transformers in float32 on second.*--dtype"):
        _require_common_identity(config, capabilities)


def test_only_live_gpu_nodes_are_selected():
    def make_node_record(name, is_alive=True, **resources):
        return {"NodeID": name, "NodeManagerAddress": name, "Alive": is_alive, "Resources": resources}

    records = [
        make_node_record("head", CPU=4),
        make_node_record("a", CPU=8, GPU=3),
        make_node_record("b", is_alive=False, GPU=8),
    ]
    assert select_worker_nodes(records) == [ClusterNode("a", "a", cpu_count=8, gpu_count=3)]


def test_error_names_unreachable_cluster_address():
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{non_listening_socket.getsockname()[1]}"
        with pytest.raises(RunAbortedError, match=f"No Ray cluster is reachable at {address}"):
            _require_reachable_address(address)
