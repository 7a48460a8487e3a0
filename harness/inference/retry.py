"""Retries with exponential backoff and jitter. The SDKs' own retries are disabled."""

from collections.abc import Awaitable, Callable
from functools import partial

from tenacity import (
    AsyncRetrying,
    RetryCallState,
    retry_if_exception_type,
    stop_after_attempt,
    wait_random_exponential,
)

from harness.core.errors import RunAbortedError
from harness.core.protocols import RetryableError, RetryPolicy


async def call_with_retries[T](function: Callable[[], Awaitable[T]], policy: RetryPolicy) -> T:
    """Return the result of `function`, retrying it after a RetryableError up to `policy.max_retries` times.

    Raises the last RetryableError if no attempt succeeds, and RunAbortedError if a Retry-After header exceeds
    `policy.max_retry_after`.
    """
    # Setting up tenacity takes a tenth of a request's CPU time, so the first attempt is made without it.
    try:
        return await function()
    except RetryableError as error:
        unreported_errors = [error]

    async def replay_first_error_or_call() -> T:
        if unreported_errors:
            raise unreported_errors.pop()
        return await function()

    retrying = AsyncRetrying(
        retry=retry_if_exception_type(RetryableError),
        stop=stop_after_attempt(1 + policy.max_retries),
        wait=partial(_compute_retry_delay, policy),
        reraise=True,
    )
    return await retrying(replay_first_error_or_call)


def _compute_retry_delay(policy: RetryPolicy, state: RetryCallState) -> float:
    """Return the seconds until the next attempt: Retry-After plus exponential backoff with full jitter."""
    error = state.outcome and state.outcome.exception()
    assert isinstance(error, RetryableError)
    if error.retry_after > policy.max_retry_after:
        raise RunAbortedError(
            f"The provider requires a wait of {error.retry_after:,.0f} s ({error}). "
            "Rerun the command after that time."
        )
    backoff = wait_random_exponential(multiplier=policy.initial_backoff, max=policy.max_backoff)
    return error.retry_after + backoff(state)
