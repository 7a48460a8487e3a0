"""Sends the pending requests of all models, and so fills the response cache.

API models run concurrently on an event loop in a background thread, while local and custom models run one
after another on the calling thread. On SIGINT, SIGTERM or SIGHUP, no more requests are sent and the responses
in flight are awaited. A second signal abandons them.
"""

import asyncio
import signal
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self

from harness.core.config import SchedulerConfig
from harness.core.console import ProgressBar, log_info
from harness.core.errors import RESUME_HINT, RunAbortedError
from harness.core.protocols import Provider, RemoteProvider, RequestRejectedError, RetryableError
from harness.inference.batch_api import BatchSubmitter
from harness.inference.budget import Budget, CostLimitedProvider
from harness.inference.failure_classifier import NO_ERROR_MESSAGE, FailureClassifier
from harness.inference.file_limit import get_max_connections
from harness.inference.pricing import CostModel
from harness.inference.rate_limiter import ProviderUnavailableError
from harness.inference.request_queue import RequestQueue
from harness.inference.scheduler import RequestScheduler

_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


class RunInterruptedError(RunAbortedError):
    def __init__(self) -> None:
        super().__init__(f"Interrupted. {RESUME_HINT}")


def connect_providers(queues: Sequence[RequestQueue], config: SchedulerConfig) -> None:
    """Create the API clients, and validate the API keys and prices that `dispatch_requests` needs.

    No request is sent.
    """
    for _, api in _select_api_queues(queues):
        if config.max_cost is not None:
            CostModel(api, batch=config.batch and api.batch_api is not None).require_known_price()
        api.connect(config.retry_policy)


def dispatch_requests(queues: Sequence[RequestQueue], config: SchedulerConfig, budget: Budget) -> list[str]:
    """Send all pending requests, and return one message for each model that stopped early.

    The responses that such a model gave before it stopped are cached.
    """
    api_queues = _select_api_queues(queues)
    max_concurrency = max(1, get_max_connections() // max(1, len(api_queues)))
    config = replace(config, concurrency=min(config.concurrency or max_concurrency, max_concurrency))

    async def run_api_models() -> None:
        await asyncio.gather(*(_run_api_model(queue, api, config, budget) for queue, api in api_queues))

    with SignalHandler(queues) as signal_handler, _show_progress(queues), _run_in_background(run_api_models):
        for queue in queues:
            if queue.model.provider and not queue.stop_reason:
                with signal_handler.allow_interrupt(immediately=not queue.model.is_custom):
                    _run_in_process_model(queue, queue.model.provider, budget, queues)

    was_interrupted = signal_handler.was_interrupted
    problems = [problem for queue in queues if (problem := _describe_early_stop(queue, was_interrupted))]
    if was_interrupted:
        problems.append(str(RunInterruptedError()))
    return problems


def report_spending(queues: Sequence[RequestQueue]) -> None:
    """Log the token usage and the cost of each API model that received responses."""
    for queue in queues:
        if queue.response_count and queue.model.api:
            usage = queue.usage
            cost = "cost unknown" if queue.cost is None else f"${queue.cost:.4f}"
            log_info(
                f"{queue.model.name}: received {queue.response_count:,} responses: {usage.input:,} input "
                f"tokens ({usage.cache_read:,} cached), {usage.output:,} output "
                f"({usage.reasoning:,} reasoning), {cost}."
            )


def _select_api_queues(queues: Sequence[RequestQueue]) -> list[tuple[RequestQueue, RemoteProvider]]:
    return [(queue, queue.model.api) for queue in queues if queue.pending and queue.model.api]


def _run_in_process_model(
    queue: RequestQueue, provider: Provider, budget: Budget, all_queues: Sequence[RequestQueue]
) -> None:
    """Answer the pending requests of a local or custom model."""
    try:
        with queue.track_in_flight():
            if queue.model.is_custom:
                limited_provider = CostLimitedProvider(provider, queue.model.key, budget)
                responses = limited_provider.answer(queue.iter_requests(), queue.require_running)
            else:
                responses = provider.answer(queue.iter_requests())
            for request, response in responses:
                queue.store_response(request.key, response)
    except (RunAbortedError, RetryableError, RequestRejectedError) as error:
        queue.stop(error)
    except Exception as error:
        # `_describe_early_stop` raises it again, after the other models' responses in flight have arrived.
        for other_queue in all_queues:
            other_queue.stop(error)


async def _run_api_model(
    queue: RequestQueue, api: RemoteProvider, config: SchedulerConfig, budget: Budget
) -> None:
    """Send the pending requests of an API model. Any error becomes the queue's `stop_reason`."""
    classifier = FailureClassifier(queue)
    heartbeat = asyncio.create_task(_refresh_progress(queue))
    try:
        queue.model.load_parameter_fallbacks(queue.cache)
        if api.batch_api:
            await BatchSubmitter(queue, api, classifier, budget, config).reattach_open_batches()
        if config.batch and api.batch_api:
            await BatchSubmitter(queue, api, classifier, budget, config).run()
        else:
            await RequestScheduler(queue, api, classifier, budget, config).run()
        _finalize_queue(queue, classifier, config.accept_failed)
    except Exception as error:
        queue.stop(error)
    finally:
        heartbeat.cancel()
        await api.close()


def _finalize_queue(queue: RequestQueue, classifier: FailureClassifier, accept_failed: bool) -> None:
    """Decide the outcome of the requests that are still pending, and set the final `stop_reason`."""
    queue.require_probabilities()
    if classifier.has_rejections and not queue.response_count:
        # The stored parameter fallbacks may have been for another server at the same address.
        queue.cache.set_parameter_fallbacks(queue.model.key, {})
    # An apparent outage can be caused by the last few samples, which `finalize_failures` detects.
    if queue.stop_reason and not isinstance(queue.stop_reason, ProviderUnavailableError):
        return
    if message := classifier.finalize_failures(accept_failed):
        queue.stop_reason = RunAbortedError(message)
    elif not queue.pending:
        queue.stop_reason = None
    else:
        queue.stop(_build_unanswered_error(queue, classifier.last_error_message))


def _build_unanswered_error(queue: RequestQueue, error_message: str) -> RunAbortedError:
    return RunAbortedError(
        f"{len(queue.pending):,} requests got no response ({error_message}). Rerun the command to retry them."
    )


def _describe_early_stop(queue: RequestQueue, was_interrupted: bool) -> str | None:
    """Return why `queue` stopped early, or None if it finished or was interrupted.

    A `stop_reason` that is not an expected failure of the model is raised.
    """
    if queue.pending and not was_interrupted:
        queue.stop(_build_unanswered_error(queue, NO_ERROR_MESSAGE))
    if queue.stop_reason is None or isinstance(queue.stop_reason, RunInterruptedError):
        return None
    if not isinstance(queue.stop_reason, RunAbortedError | RetryableError | RequestRejectedError):
        raise queue.stop_reason
    return f"{queue.model.name}: {queue.stop_reason}"


@contextmanager
def _run_in_background(coroutine_function: Callable[[], Awaitable[None]]) -> Iterator[None]:
    """Run a coroutine on a new thread and event loop, which also works inside a notebook's running loop.

    On exit this waits for the coroutine, or cancels it if the body raised.
    """
    started = threading.Event()
    cancel_task: Callable[[], object]

    async def run_until_cancelled() -> None:
        nonlocal cancel_task
        task = asyncio.ensure_future(coroutine_function())
        cancel_task = partial(asyncio.get_running_loop().call_soon_threadsafe, task.cancel)
        started.set()
        with suppress(asyncio.CancelledError):
            await task

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(asyncio.run, run_until_cancelled())
        try:
            yield
            future.result()
        finally:
            started.wait()
            with suppress(RuntimeError):  # The event loop has already closed.
                cancel_task()


@contextmanager
def _show_progress(queues: Sequence[RequestQueue]) -> Iterator[None]:
    title = queues[0].model.name if len(queues) == 1 else f"{len(queues)} models"
    with ProgressBar(title, sum(len(queue.pending) for queue in queues)) as progress_bar:

        def update_progress(finished_count: int, wait_reason: str) -> None:
            invalid_count = sum(queue.invalid_count for queue in queues)
            invalid_fraction = invalid_count / max(1, progress_bar.completed_count + finished_count)
            progress_bar.advance(finished_count, f"{invalid_fraction:.1%} invalid", wait_reason)

        for queue in queues:
            queue.on_progress = update_progress
        yield
    for queue in queues:  # This breaks the reference cycle, which would keep the prompts in memory.
        queue.on_progress = RequestQueue.on_progress


async def _refresh_progress(queue: RequestQueue) -> None:
    """Update the progress bar every second, with the requests in flight if no response has arrived."""
    while True:
        previous_response_count = queue.response_count
        await asyncio.sleep(1)
        is_stalled = queue.in_flight and queue.response_count == previous_response_count
        queue.on_progress(0, f"waiting for {queue.in_flight:,} responses" if is_stalled else "")


class SignalHandler:
    """A context for graceful shutdown: the first signal stops `queues`, and the second exits the context."""

    def __init__(self, queues: Sequence[RequestQueue]) -> None:
        self.was_interrupted = False
        self._queues = queues
        self._should_interrupt_immediately = False
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for signal_number in _STOP_SIGNALS:
                # A signal that is ignored, as under nohup, or that the caller handles keeps its handler.
                if signal.getsignal(signal_number) in (signal.SIG_DFL, signal.default_int_handler):
                    self._previous_handlers[signal_number] = signal.signal(signal_number, self._handle_signal)
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> bool:
        for signal_number, handler in self._previous_handlers.items():
            signal.signal(signal_number, handler)
        is_interrupt = exception_type is KeyboardInterrupt
        self.was_interrupted |= is_interrupt
        return is_interrupt

    @contextmanager
    def allow_interrupt(self, immediately: bool) -> Iterator[None]:
        """Wrap a model that runs on this thread.

        With `immediately`, the first signal already interrupts it, which suits a model that is not billed.
        """
        self._should_interrupt_immediately = immediately
        try:
            yield
        except KeyboardInterrupt:
            if self.was_interrupted:
                raise
            self._stop_queues()
        finally:
            self._should_interrupt_immediately = False

    def _handle_signal(self, *_: object) -> None:
        if self.was_interrupted or self._should_interrupt_immediately:
            raise KeyboardInterrupt
        self._stop_queues()

    def _stop_queues(self) -> None:
        self.was_interrupted = True
        for queue in self._queues:
            queue.stop(RunInterruptedError())
        if in_flight := sum(queue.in_flight for queue in self._queues):
            with suppress(RuntimeError):  # The signal arrived during another write to stderr.
                log_info(
                    f"Waiting for the {in_flight:,} requests in flight. Interrupt again to abandon them."
                )
