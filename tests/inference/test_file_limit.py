"""Only the CLI raises the process's limit on open files."""

import resource
import sys

import pytest

import harness
from tests.helpers import create_toy_benchmark, start_cli_process, wait_until


@pytest.fixture
def low_file_limit():
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard_limit))
    yield 256, hard_limit
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))


def test_library_call_keeps_the_file_limit(server, low_file_limit):
    assert harness.run("gpt-4o", data=create_toy_benchmark(test=400)).complete
    assert resource.getrlimit(resource.RLIMIT_NOFILE) == low_file_limit


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_cli_raises_the_file_limit(server, low_file_limit):
    _, hard_limit = low_file_limit
    expected_limits = min(8192, hard_limit), hard_limit
    server.latency = 60
    with start_cli_process(f"run --model gpt-4o --data {create_toy_benchmark(test=1)}") as process:
        try:
            wait_until(lambda: server.calls)
            assert resource.prlimit(process.pid, resource.RLIMIT_NOFILE) == expected_limits
        finally:
            process.kill()
