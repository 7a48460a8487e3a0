from concurrent.futures import CancelledError
from threading import Event

from harness.providers.engine.worker_threads import raise_if_cancelled, run_on_worker_threads
from tests.providers.local_models import use_torch_threads


def test_closing_iterator_cancels_only_worker_threads():
    started, cancelled = Event(), Event()

    def run_fast_batch():
        started.wait()
        yield "fast"

    def run_slow_batch():
        started.set()
        try:
            for _ in range(3000):
                raise_if_cancelled()
                cancelled.wait(0.01)
        except CancelledError:
            cancelled.set()
        yield "slow"

    with use_torch_threads(2):
        items = run_on_worker_threads(iter([run_fast_batch(), run_slow_batch()]), worker_count=2)
        assert next(items) == "fast"
        items.close()
    assert cancelled.is_set()
    raise_if_cancelled()  # the main thread is not a worker, so this does not raise
