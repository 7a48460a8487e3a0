"""Concurrent execution of batches on CPU worker threads.

Two batches with half the cores each are faster than one batch with all of them: small operations parallelise
poorly, and one batch runs kernels while the other runs Python code.
"""

from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, ThreadPoolExecutor, wait
from itertools import chain, islice
from threading import Event, local

import torch


class _WorkerState(local):
    cancelled = Event()  # the default, which is never set, applies to threads that are not workers


_worker_state = _WorkerState()


def run_on_worker_threads[Item](iterators: Iterator[Iterator[Item]], worker_count: int) -> Iterator[Item]:
    """Yield the items of all `iterators` as they are produced, advancing up to `worker_count` concurrently.

    No item may be None. Closing this generator cancels the workers through `raise_if_cancelled`.
    """
    initial_iterators = list(islice(iterators, worker_count))
    if len(initial_iterators) < 2:
        yield from chain(*initial_iterators, chain.from_iterable(iterators))
        return
    torch_thread_count = torch.get_num_threads()
    cancelled = Event()

    def initialize_worker() -> None:
        torch.set_num_threads(torch_thread_count // worker_count)
        _worker_state.cancelled = cancelled

    pool = ThreadPoolExecutor(worker_count, initializer=initialize_worker)
    try:
        running = {pool.submit(next, iterator, None): iterator for iterator in initial_iterators}
        while running:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                iterator, item = running.pop(future), future.result()
                next_iterator = next(iterators, None) if item is None else iterator
                if next_iterator:
                    running[pool.submit(next, next_iterator, None)] = next_iterator
                if item is not None:
                    yield item
    finally:
        cancelled.set()
        pool.shutdown()
        torch.set_num_threads(torch_thread_count)


def raise_if_cancelled() -> None:
    """Raise CancelledError if this thread is a worker whose results are not needed any more.

    A worker must call this often, since Ctrl-C interrupts only the main thread and a batch can take minutes.
    """
    if _worker_state.cancelled.is_set():
        raise CancelledError
