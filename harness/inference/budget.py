"""Enforces `--max-cost` with reservations: a cost is reserved before a request and settled after it."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain

from harness.core.errors import RunAbortedError
from harness.core.protocols import Answer, Provider, Request
from harness.inference.pricing import CostModel


class Budget:
    """The dollars that one command may spend. `max_cost` is None if there is no limit.

    Each request in flight holds a reservation of its maximum cost. The class is thread-safe, because custom
    providers and the event loop of the API models share one instance.
    """

    def __init__(self, max_cost: float | None) -> None:
        self.max_cost = max_cost
        self.spent = 0.0
        self.max_reported_costs: dict[str, float] = {}  # of one response, by a custom provider's model key
        self._reserved = 0.0
        self._reservation_count = 0
        self._lock = threading.RLock()
        self._settle_callbacks: list[Callable[[], object]] = []

    def try_reserve(self, amount: float) -> bool:
        """Reserve `amount` dollars if they fit within `max_cost`, and return whether they did."""
        with self._lock:
            if self.max_cost is not None and self.spent + self._reserved + amount > self.max_cost:
                return False
            self._reserved += amount
            self._reservation_count += 1
            return True

    def reserve(self, amount: float) -> None:
        """Block until `amount` dollars are reserved. Raises RunAbortedError if they can never fit."""
        settled = threading.Event()
        while not self._reserve_or_subscribe(amount, settled.set):
            settled.wait()
            settled.clear()

    def try_reserve_request(self, cost_model: CostModel, request: Request) -> float | None:
        """Reserve the request's maximum cost and return it, or return None if it does not fit."""
        amount = self._compute_reservation(cost_model, request)
        return amount if self.try_reserve(amount) else None

    async def reserve_request(self, cost_model: CostModel, request: Request) -> float:
        """Wait until the request's maximum cost is reserved, and return it.

        Raises RunAbortedError if it can never fit.
        """
        while (amount := self.try_reserve_request(cost_model, request)) is None:
            amount = self._compute_reservation(cost_model, request)
            settled = asyncio.Event()
            wake_up = partial(asyncio.get_running_loop().call_soon_threadsafe, settled.set)
            if self._reserve_or_subscribe(amount, wake_up):
                break
            await settled.wait()
        return amount

    def settle_reservation(self, amount: float, response: Answer | None) -> None:
        """Release a reservation of `amount` dollars, and charge the cost of `response`, if there is one.

        A response whose cost is unknown is charged the full `amount`.
        """
        with self._lock:
            if response is not None:
                self.spent += amount if response.cost is None else response.cost
            self._reserved -= amount
            self._reservation_count -= 1
            while self._settle_callbacks:
                callback = self._settle_callbacks.pop()
                with suppress(RuntimeError):  # The event loop of a cancelled waiter has closed.
                    callback()

    def build_exhausted_error(self, reason: str) -> RunAbortedError:
        return RunAbortedError(
            f"--max-cost ${self.max_cost:g} is reached: ${self.spent:.4f} is spent, and {reason}. "
            "Rerun the command to resume with a new budget of the same size."
        )

    def _compute_reservation(self, cost_model: CostModel, request: Request) -> float:
        if self.max_cost is None:
            return 0.0
        amount = cost_model.compute_max_cost(request)
        if amount is None:  # The server rejected the default limit on output tokens.
            raise RunAbortedError(
                "--max-cost needs a limit on the length of each response. Add --max-tokens."
            )
        return amount

    def _reserve_or_subscribe(self, amount: float, on_settle: Callable[[], object]) -> bool:
        """Return whether `amount` is reserved. If not, `on_settle` is called when a reservation ends."""
        with self._lock:
            if self.try_reserve(amount):
                return True
            if not self._reservation_count:
                raise self.build_exhausted_error(f"the next request could cost ${amount:.4f}")
            self._settle_callbacks.append(on_settle)
            return False


class CostLimitedProvider:
    """Charges the costs that a custom provider reports in `Answer.cost` to a budget.

    A cost is known only after its response, so each request reserves the highest cost reported so far. With
    `--max-cost`, the first request is sent alone, and then the requests in flight never outnumber the
    responses received. A provider that reads further ahead is called again with the remaining requests.
    """

    def __init__(self, provider: Provider, model_key: str, budget: Budget) -> None:
        self._provider = provider
        self._model_key = model_key
        self._budget = budget
        self._reservations: dict[str, float] = {}  # dollars, by request key
        self._response_count = 0

    def answer(
        self, requests: Iterator[Request], require_running: Callable[[], None]
    ) -> Iterator[tuple[Request, Answer]]:
        """Yield the provider's responses. Raises RunAbortedError when the next request exceeds the budget."""
        for first_request in requests:
            self._budget.reserve(self._estimated_cost)
            self._reservations[first_request.key] = self._estimated_cost
            try:
                require_running()  # The wait for other models' reservations can be long.
                reserved_requests = chain([first_request], self._reserve_requests(requests))
                for request, response in self._provider.answer(reserved_requests):
                    self._record_response(request, response)
                    yield request, response
            finally:
                while self._reservations:
                    _, amount = self._reservations.popitem()
                    self._budget.settle_reservation(amount, None)

    @property
    def _estimated_cost(self) -> float:
        return self._budget.max_reported_costs.get(self._model_key, 0.0)

    def _reserve_requests(self, requests: Iterator[Request]) -> Iterator[Request]:
        """Yield from `requests` for as long as each one's cost can be reserved without waiting."""
        while self._budget.max_cost is None or len(self._reservations) < self._response_count:
            amount = self._estimated_cost
            if not self._budget.try_reserve(amount):
                return
            if (request := next(requests, None)) is None:
                self._budget.settle_reservation(amount, None)
                return
            self._reservations[request.key] = amount
            yield request

    def _record_response(self, request: Request, response: Answer) -> None:
        self._response_count += 1
        self._budget.max_reported_costs[self._model_key] = max(self._estimated_cost, response.cost or 0.0)
        if request.key in self._reservations:
            self._budget.settle_reservation(self._reservations.pop(request.key), response)
