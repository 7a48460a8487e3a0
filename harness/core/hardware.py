"""The device, data type and random state of torch's computations."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from harness.core.process_state import count_references

_RNG_LOCK = threading.RLock()


def select_device() -> torch.device:
    """Return the available accelerator, or else the CPU."""
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


@contextmanager
def isolate_torch_rng() -> Iterator[None]:
    """Give this thread exclusive use of torch's global random generators, and restore their state on exit.

    Weight initialization and dropout accept no other generator. Only the outermost use restores the state,
    so that nesting does not change the weights that a seed gives.
    """
    with _RNG_LOCK, _fork_rng():
        yield


@count_references
def _fork_rng() -> AbstractContextManager[None]:
    return torch.random.fork_rng(devices=range(torch.accelerator.device_count()))


def raise_mmap_threshold() -> None:
    """Raise glibc's dynamic mmap threshold, which avoids page faults for every layer's tensors on a CPU.

    glibc returns free memory to the system once it exceeds twice the largest block freed so far, counting
    blocks of up to 32 MiB. This allocates and frees such a block. See M_MMAP_THRESHOLD in mallopt(3).
    """
    torch.empty(31 * 2**20, dtype=torch.uint8)


def resolve_dtype(name: str) -> str:
    """Return `name`, with "auto" resolved to bfloat16 if the hardware supports it, and else to float32.

    "auto" never means float16, in which Gemma overflows.
    """
    if name != "auto":
        return name
    if torch.cuda.is_available():
        has_native_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_native_bfloat16 = select_device().type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bfloat16" if has_native_bfloat16 else "float32"


def resolve_float_dtype(name: str) -> str:
    """Return a prompted model's floating-point type. With int8, it applies outside the quantized layers."""
    return resolve_dtype("auto" if name == "int8" else name)


def resolve_training_dtype(name: str) -> str:
    """Return the type for training. On a GPU without bfloat16, "auto" is float16, which suits encoders."""
    dtype = resolve_dtype(name)
    return "float16" if name == "auto" and dtype == "float32" and torch.cuda.is_available() else dtype
