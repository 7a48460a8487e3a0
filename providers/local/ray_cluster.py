"""Connection to a Ray cluster, and selection of the nodes that can run a model."""

import logging
import os
import re
import socket
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from harness.core.console import log_info
from harness.core.errors import HarnessError, InputError, RunAbortedError
from harness.core.model_reference import ModelReference, resolve_model_reference
from harness.core.process_state import count_references, set_environment_defaults
from harness.core.protocols import JsonDict, ModelConfig, UnsupportedSettingError

from .base import LocalAdapter
from .engine_selection import open_local_adapter

_CONNECT_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class ReplicaConfig:
    """The model that each replica loads. A node resolves the default engine and dtype for its hardware."""

    engine: str | None
    name: str
    settings: ModelConfig
    model_reference: ModelReference  # as resolved by the driver

    @property
    def gpus_per_replica(self) -> int:
        engine_args = self.settings.engine_args
        return int(engine_args.get("tensor_parallel_size", 1) * engine_args.get("pipeline_parallel_size", 1))

    def open_adapter(self) -> LocalAdapter:
        """Return the adapter for this node. Raise InputError if its model files differ from the driver's."""
        if not self.model_reference.is_on_hub:
            directory = self.model_reference.name
            if not Path(directory).is_dir():
                raise InputError(
                    f"The node has no directory {directory}. "
                    "Put the model on a shared file system, or copy it with `rsync -a`."
                )
            if resolve_model_reference(directory).revision != self.model_reference.revision:
                raise InputError(
                    f"The node's files in {directory} differ from the driver's in name, size or "
                    "modification time. Copy them with `rsync -a`."
                )
        return open_local_adapter(self.engine, self.name, self.settings, self.model_reference)


def build_replica_config(engine: str | None, name: str, settings: ModelConfig) -> ReplicaConfig:
    reference = resolve_model_reference(name, settings.base_directory)
    if not reference.is_on_hub:  # a worker's working directory differs from the driver's
        reference = replace(reference, name=str(Path(reference.name).absolute()))
    return ReplicaConfig(engine, name, settings, reference)


class ClusterNode(NamedTuple):
    id: str
    address: str
    cpu_count: int
    gpu_count: int


class _NodeCapability(NamedTuple):
    """The configuration in which a node would run the model."""

    identity: JsonDict
    dtype: str  # resolved for the node's hardware, since vLLM's identity may contain only "auto"


class _NodeError(NamedTuple):
    """The reason why a node cannot run the model. The last two fields are from UnsupportedSettingError."""

    message: str
    setting: str | None = None
    reason: str = ""


def is_remote_cluster() -> bool:
    """Return whether the cluster may include machines other than this one."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        return True
    return _get_cluster_address() != "local"


@contextmanager
def connect_to_cluster() -> Iterator[Any]:
    """Yield the `ray` module, connected to the cluster at RAY_ADDRESS or to a new local cluster."""
    address = _get_cluster_address()
    with _set_ray_environment():
        import ray

        owns_connection = not ray.is_initialized()
        try:
            if owns_connection:
                _require_reachable_address(address)
                with disable_dashboard():
                    ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
            yield ray
        except (ray.exceptions.RayError, ConnectionError) as error:
            raise RunAbortedError(
                f"The Ray cluster failed ({_summarize_ray_error(error)}). "
                "Check it with `ray status`, then run the command again."
            ) from None
        finally:
            if owns_connection:
                ray.shutdown()


@count_references
@contextmanager
def disable_dashboard() -> Iterator[None]:
    """Prevent Ray from starting its dashboard process, which probes cloud metadata hosts.

    Ray starts that process even with `include_dashboard=False`, so `Node.start_api_server` is replaced
    within this context. If Ray renames that method, this raises before any process is started.
    """
    from ray._private.node import Node as RayNode

    start_dashboard = RayNode.start_api_server
    RayNode.start_api_server = lambda *_, **__: None
    try:
        yield
    finally:
        RayNode.start_api_server = start_dashboard


def select_worker_nodes(node_records: list[JsonDict]) -> list[ClusterNode]:
    """Return the live nodes of `ray.nodes()` that have GPUs or, if there are none, those that have CPUs."""
    nodes = []
    for record in node_records:
        if record["Alive"]:
            cpu_count, gpu_count = (int(record["Resources"].get(name, 0)) for name in ("CPU", "GPU"))
            nodes.append(ClusterNode(record["NodeID"], record["NodeManagerAddress"], cpu_count, gpu_count))
    if not any(node.cpu_count or node.gpu_count for node in nodes):
        raise InputError("The Ray cluster has no CPU or GPU resources. Start a worker node.")
    return [node for node in nodes if node.gpu_count] or [node for node in nodes if node.cpu_count]


def build_node_selector(nodes: list[ClusterNode]) -> JsonDict:
    """Return the Ray options that restrict a task or actor to `nodes`."""
    return {"label_selector": {"ray.io/node-id": f"in({','.join(node.id for node in nodes)})"}}


def probe_nodes(ray: Any, config: ReplicaConfig) -> tuple[JsonDict, list[ClusterNode]]:
    """Return the model's identity on the cluster, and the nodes that can run it.

    Raise InputError if no node can run it, or if the nodes would run it in different configurations.
    """
    # The probe reserves no resources, so that it also runs on a busy node. Without this variable, older
    # versions of Ray hide the GPUs from such a task.
    runtime_env = {"env_vars": {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}}
    probe = ray.remote(num_cpus=0, max_calls=1, runtime_env=runtime_env)(_probe_current_node)
    futures = {
        node: probe.options(**build_node_selector([node])).remote(config)
        for node in select_worker_nodes(ray.nodes())
    }
    capabilities: dict[ClusterNode, _NodeCapability] = {}
    node_errors: dict[ClusterNode, _NodeError] = {}
    for node, future in futures.items():
        try:
            result = ray.get(future)
        except ray.exceptions.RayError as error:
            result = _NodeError(
                f"The probe task failed ({_summarize_ray_error(error)}). "
                "Install the same version of harness on every node."
            )
        if isinstance(result, _NodeError):
            node_errors[node] = result
        else:
            capabilities[node] = result
    if not capabilities:
        node, node_error = next(iter(node_errors.items()))
        raise _convert_node_error(config, node, node_error)
    for node, node_error in node_errors.items():
        log_info(f"{config.name} will not run on the node at {node.address}. {node_error.message}")
    return _require_common_identity(config, capabilities), list(capabilities)


def _probe_current_node(config: ReplicaConfig) -> _NodeCapability | _NodeError:
    """Return how this node would run the model, or why it cannot. This runs as a Ray task."""
    try:
        identity = config.open_adapter().identity
    except UnsupportedSettingError as error:
        return _NodeError(str(error), error.setting, error.reason)
    except HarnessError as error:
        return _NodeError(str(error))
    from harness.core.hardware import resolve_float_dtype

    return _NodeCapability(identity, resolve_float_dtype(config.settings.dtype))


def _convert_node_error(config: ReplicaConfig, node: ClusterNode, error: _NodeError) -> InputError:
    """Return the exception that the driver raises if no node can run the model."""
    if error.setting:  # a grid can drop the setting and continue
        hint = error.message.removeprefix(error.reason).strip(". ")
        return UnsupportedSettingError(error.setting, error.reason, hint)
    return InputError(f"No node of the Ray cluster can run {config.name}. On {node.address}: {error.message}")


def _require_common_identity(
    config: ReplicaConfig, capabilities: dict[ClusterNode, _NodeCapability]
) -> JsonDict:
    """Return the identity of all nodes. A run has one identity, so they must use one engine and one dtype."""
    first, *others = capabilities.values()
    if all(other == first for other in others):
        return first.identity
    node_by_variant = {
        f"{capability.identity['provider']} in {capability.dtype}": node
        for node, capability in capabilities.items()
    }
    variants = ", ".join(f"{variant} on {node.address}" for variant, node in sorted(node_by_variant.items()))
    raise InputError(
        f"The cluster's nodes would run {config.name} in different configurations ({variants}), which one "
        f"run cannot mix. Set the dtype and the engine, for example with --dtype float32 and "
        f"transformers:{config.name}, and install the same package versions on every node."
    )


def _get_cluster_address() -> str:
    return os.environ.get("RAY_ADDRESS") or "local"


@count_references
def _set_ray_environment() -> AbstractContextManager[None]:
    """Set the variables that Ray reads on import and passes to the processes that it starts."""
    defaults = {"RAY_USAGE_STATS_ENABLED": "0"}
    if _get_cluster_address() == "local":
        defaults["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # makes Ray listen only on loopback
    return set_environment_defaults(defaults)


def _require_reachable_address(address: str) -> None:
    """Raise RunAbortedError if a host:port `address` accepts no connection. Ray would retry for minutes."""
    if not (match := re.fullmatch(r"(?:ray://)?([\w.-]+):(\d{1,5})", address)):
        return
    try:
        socket.create_connection((match[1], int(match[2])), _CONNECT_TIMEOUT_SECONDS).close()
    except OSError, OverflowError:
        raise RunAbortedError(
            f"No Ray cluster is reachable at {address}. Start the cluster, correct RAY_ADDRESS, "
            "or unset RAY_ADDRESS to use this machine."
        ) from None


def _summarize_ray_error(error: Exception) -> str:
    """Return the last line of `error`, since Ray's messages start with the remote traceback."""
    return str(error).strip().rpartition("\n")[2][:300]
