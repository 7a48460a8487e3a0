"""Scoped changes to process-wide settings, for libraries that offer no per-call setting."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager

_THREAD_LIMIT_LOCK = threading.RLock()


def count_references(
    create_context: Callable[[], AbstractContextManager[object]],
) -> Callable[[], AbstractContextManager[None]]:
    """Return a context manager whose nested and concurrent uses share one `create_context()`.

    The first use enters it and the last one exits it. Otherwise, a thread could save another thread's
    temporary value as the original, and restore that.
    """
    lock = threading.RLock()
    exit_stack = ExitStack()
    reference_count = 0

    @contextmanager
    def enter_shared_context() -> Iterator[None]:
        nonlocal reference_count
        with lock:
            if reference_count == 0:
                exit_stack.enter_context(create_context())
            reference_count += 1
        try:
            yield
        finally:
            with lock:
                reference_count -= 1
                if reference_count == 0:
                    exit_stack.close()

    return enter_shared_context


@contextmanager
def set_environment_defaults(defaults: Mapping[str, str]) -> Iterator[None]:
    """Set the environment variables in `defaults` that are unset, and remove them on exit."""
    missing_variables = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(missing_variables)
    try:
        yield
    finally:
        for name in missing_variables:
            os.environ.pop(name, None)


@contextmanager
def limit_native_threads() -> Iterator[None]:
    """Limit the BLAS and OpenMP thread pools to one thread.

    Concurrent callers are serialized: OpenMP's limit must be restored by the thread that set it.
    """
    from threadpoolctl import threadpool_limits

    with _THREAD_LIMIT_LOCK, threadpool_limits(1):
        yield
