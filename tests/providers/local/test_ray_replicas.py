import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import pytest

from harness.core.errors import InputError
from harness.providers.local.ray_cluster import ClusterNode
from harness.providers.local.ray_replicas import compute_replica_resources
from tests.helpers import create_toy_benchmark, read_jsonl, wait_until

requires_ray = pytest.mark.skipif(sys.version_info >= (3, 15), reason="Ray has no build for Python 3.15")

GPU_NODE = ClusterNode("1", "first", cpu_count=8, gpu_count=3)
# Ray reads these variables on import.
LOOPBACK_ONLY_ENV = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}

# This starts two nodes on loopback, which run until standard input is closed.
TWO_NODE_CLUSTER_SCRIPT = """
import sys
from pathlib import Path
from harness.providers.local.ray_cluster import disable_dashboard
from ray.cluster_utils import Cluster

cluster = Cluster()
with disable_dashboard():
    for _ in range(2):
        cluster.add_node(num_cpus=1, node_ip_address="127.0.0.1", include_dashboard=False)
Path("address").write_text(cluster.address)
sys.stdin.read()
cluster.shutdown()
"""

# A driver without torch can neither inspect the hardware nor load a model.
CLI_WITHOUT_TORCH_SCRIPT = (
    "import sys; sys.modules['torch'] = None; from harness.cli import main; sys.exit(main())"
)

# Every Ray process starts through `start_ray_process`. The wrapper logs the dashboard but never starts it,
# so the test contacts no metadata host even when it fails.
LOG_RAY_PROCESSES_SCRIPT = """
import sys
from ray._private import node, services
from harness.cli import main

start_process, start_dashboard = services.start_ray_process, node.Node.start_api_server

def log_and_start_process(command, process_type, *args, **kwargs):
    print("starting", process_type, file=sys.stderr)
    if process_type == "dashboard":
        raise SystemExit("Ray tried to start its dashboard")
    return start_process(command, process_type, *args, **kwargs)

services.start_ray_process = log_and_start_process
status = main(sys.argv[1:])
assert node.Node.start_api_server is start_dashboard, "start_api_server was not restored"
sys.exit(status)
"""


def count_cached_responses(runs_directory):
    uri = f"file:{runs_directory}/cache.sqlite?mode=ro"
    with suppress(sqlite3.Error), closing(sqlite3.connect(uri, uri=True)) as cache:
        return cache.execute("SELECT count(*) FROM answers").fetchone()[0]
    return 0


def find_replica_processes(cluster_pid):
    """Return the pid of each replica's node, by the replica's pid, for the cluster of `cluster_pid`."""
    output = subprocess.check_output(["ps", "-eo", "pid=,ppid=,args="], text=True)
    processes = [line.split(maxsplit=2) for line in output.splitlines()]
    node_pids = {pid for pid, parent_pid, _ in processes if parent_pid == str(cluster_pid)}
    return {
        int(pid): parent_pid
        for pid, parent_pid, name in processes
        if parent_pid in node_pids and name.startswith("ray::_Worker")
    }


@pytest.fixture
def two_node_cluster():
    """The cluster's parent process, which has a separate working directory, and the driver's environment."""
    address_file = Path("nodes/address")
    address_file.parent.mkdir()
    # At Ray's default niceness, the other test processes would starve the workers.
    env = os.environ | LOOPBACK_ONLY_ENV | {"RAY_worker_niceness": "0"}
    command = [sys.executable, "-c", TWO_NODE_CLUSTER_SCRIPT]
    with subprocess.Popen(command, stdin=subprocess.PIPE, cwd=address_file.parent, env=env) as process:
        wait_until(lambda: (address_file.exists() and address_file.read_text()) or process.poll() is not None)
        assert address_file.read_text().startswith("127.0.0.1:")
        yield process, env | {"RAY_ADDRESS": address_file.read_text()}


@requires_ray
def test_replicas_match_single_process_after_worker_failure(cli, tiny_models, two_node_cluster):
    cluster_process, env = two_node_cluster
    shutil.copytree(tiny_models.create_decoder(), "model")
    data = create_toy_benchmark(3000)
    command = f"run --model model --data {data} --shots 2 --select fixed --decode score --dtype float32"
    replicated_command = f"{command} --replicas 2 --runs-dir replicated --format json"
    driver = subprocess.Popen(
        [sys.executable, "-c", CLI_WITHOUT_TORCH_SCRIPT, *replicated_command.split()],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=env,
    )
    wait_until(lambda: count_cached_responses("replicated") or driver.poll() is not None)
    node_by_replica = find_replica_processes(cluster_process.pid)
    assert len(node_by_replica) == 2 and count_cached_responses("replicated") < 3000, driver.communicate()
    assert len(set(node_by_replica.values())) == 2, "both replicas are on one node"

    os.kill(min(node_by_replica), signal.SIGKILL)
    stdout, stderr = driver.communicate()
    assert driver.returncode == 0, stderr

    replicated_run = Path(json.loads(stdout)[0]["path"])
    reference_run = Path(cli.json(command)[0]["path"])
    assert replicated_run.name == reference_run.name
    records = read_jsonl(replicated_run / "records.jsonl")
    for record, expected in zip(records, read_jsonl(reference_run / "records.jsonl"), strict=True):
        assert record["answer"] == expected["answer"]
        assert record["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-4)


@requires_ray
def test_local_cluster_starts_no_dashboard(tiny_models):
    model, data = tiny_models.create_decoder(), create_toy_benchmark(2)
    command = f"run --model {model} --data {data} --decode score --replicas 2"
    result = subprocess.run(
        [sys.executable, "-c", LOG_RAY_PROCESSES_SCRIPT, *command.split()],
        env=os.environ | LOOPBACK_ONLY_ENV,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert "starting raylet" in result.stderr
    assert "starting dashboard" not in result.stderr


@pytest.mark.skipif(sys.version_info < (3, 15), reason="Ray has a build for this Python version")
def test_missing_ray_names_supported_python_version(cli, tiny_models):
    command = f"run --model {tiny_models.create_decoder()} --data {create_toy_benchmark(2)} --replicas 2"
    assert "Python 3.14" in cli.error(command)


def test_replica_on_gpu_node_reserves_gpus():
    assert compute_replica_resources([GPU_NODE], 1, gpus_per_replica=2) == {"num_gpus": 2}


def test_replica_count_above_gpu_capacity_is_rejected():
    with pytest.raises(InputError, match=r"--replicas is 2, .* at most 1\."):
        compute_replica_resources([GPU_NODE], 2, gpus_per_replica=2)


def test_cpu_reservation_fits_smallest_node():
    nodes = [
        ClusterNode("1", "first", cpu_count=4, gpu_count=0),
        ClusterNode("2", "second", cpu_count=8, gpu_count=0),
    ]
    assert compute_replica_resources(nodes, 4, gpus_per_replica=1) == {"num_cpus": 2}
