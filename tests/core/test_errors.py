"""Every kind of out-of-memory error is translated into one message."""

import mmap
import resource
import sys
from pathlib import Path

import numpy as np
import pytest

import harness
from tests.helpers import count_cached_responses, create_toy_benchmark, start_cli_process

UNALLOCATABLE_BYTES = 2**60


def allocate_cpu_tensor():
    import torch

    torch.empty(UNALLOCATABLE_BYTES, dtype=torch.uint8)


def raise_cuda_memory_error():
    import torch

    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


def report_memory_error_as_corrupt_file():
    try:
        bytearray(UNALLOCATABLE_BYTES)
    except Exception:
        raise harness.InputError("The model does not load. Remove the directory.") from None


def create_failing_provider(fail):
    """Return a provider that calls `fail` at its tenth request."""

    class FailingProvider:
        name, identity = "failing", {}

        def answer(self, requests):
            for index, request in enumerate(requests):
                if index == 9:
                    fail()
                yield request, harness.Answer("kind")

    return FailingProvider()


@pytest.mark.parametrize(
    "fail",
    [
        lambda: bytearray(UNALLOCATABLE_BYTES),
        lambda: np.empty(UNALLOCATABLE_BYTES, np.uint8),
        lambda: mmap.mmap(-1, UNALLOCATABLE_BYTES),
        allocate_cpu_tensor,
        raise_cuda_memory_error,
        report_memory_error_as_corrupt_file,
    ],
)
def test_memory_error_aborts_run_with_responses_cached(fail):
    with pytest.raises(harness.HarnessError, match="not enough memory"):
        harness.run(create_failing_provider(fail), data=create_toy_benchmark())
    assert count_cached_responses() == 9


def test_other_runtime_error_is_not_translated():
    def fail():
        raise RuntimeError("an illegal memory access was encountered")

    with pytest.raises(RuntimeError, match="illegal"):
        harness.run(create_failing_provider(fail), data=create_toy_benchmark())


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA")
def test_cli_reports_memory_error_without_traceback(monkeypatch):
    def limit_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (2**29, 2**29))

    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    with Path("huge.json").open("wb") as file:
        file.truncate(2**30)
    process = start_cli_process(f"score huge.json --data {create_toy_benchmark()}", preexec_fn=limit_memory)
    _, stderr = process.communicate()
    assert process.returncode == 1
    assert stderr.startswith("Error: There is not enough memory")
    assert len(stderr.splitlines()) == 1
