"""The state of one command: its run store, its response cache, and its cost and memory budgets."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Self

from harness.core.config import SchedulerConfig
from harness.inference.budget import Budget
from harness.inference.request_queue import RequestQueue
from harness.inference.response_cache import ResponseCache
from harness.prompting.prompt_builder import PromptCacheBudget
from harness.storage.run_store import RunStore


class Session:
    """A context manager that closes the response cache on exit. With `dry_run`, the cache is not written."""

    def __init__(
        self, runs_directory: Path, scheduler_config: SchedulerConfig, *, dry_run: bool = False
    ) -> None:
        self.run_store = RunStore(runs_directory)
        self.cache = ResponseCache(runs_directory, dry_run=dry_run)
        self.scheduler_config = scheduler_config
        self.prompt_cache_budget = PromptCacheBudget()
        self.problems: list[str] = []  # one message for each model that stopped early
        self._budget = Budget(scheduler_config.max_cost)

    @property
    def spent(self) -> float:
        """The dollars spent so far, on the models whose prices are known."""
        return self._budget.spent

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cache.close()

    def lock_requests(
        self, look_up_cache: Callable[[], Sequence[RequestQueue]]
    ) -> AbstractContextManager[Sequence[RequestQueue]]:
        """Return a context with the non-empty queues of `look_up_cache`, whose request keys it locks.

        If another command holds any of those keys, this waits for it and calls `look_up_cache` again.
        """
        from harness.inference.request_locks import lock_request_keys

        def build_nonempty_queues() -> list[RequestQueue]:
            return [queue for queue in look_up_cache() if queue.pending]

        return lock_request_keys(self.run_store.path, build_nonempty_queues)

    def send_requests(
        self, queues: Sequence[RequestQueue], on_start: Callable[[], None] = lambda: None
    ) -> None:
        """Send the requests in `queues` and cache each response. A model that stops early adds to `problems`.

        `on_start` is called after the API keys and prices are validated, and before the first request.
        """
        if not queues:
            return
        from harness.inference.dispatcher import connect_providers, dispatch_requests, report_spending

        connect_providers(queues, self.scheduler_config)
        on_start()
        try:
            self.problems += dispatch_requests(queues, self.scheduler_config, self._budget)
        finally:
            report_spending(queues)
