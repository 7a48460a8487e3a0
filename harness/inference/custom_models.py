"""Adapters for the models that users write: a plain function, or a `Provider`."""

import math
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from harness.core.errors import InputError, RunAbortedError
from harness.core.protocols import Answer, JsonDict, Message, Provider, Request, TokenUsage


@dataclass(frozen=True)
class FunctionModel:
    """A model made from a function that takes a list of messages and returns the response text.

    A change in the function's behaviour cannot be detected, so its responses are reused only if you pass a
    `version`. Change `version` whenever the function changes.
    """

    function: Callable[[list[Message]], str]
    name: str
    version: str = field(default_factory=lambda: uuid.uuid4().hex[:12])

    @property
    def identity(self) -> JsonDict:
        return {"provider": "function", "version": self.version}

    def answer(self, requests: Iterable[Request]) -> Iterator[tuple[Request, Answer]]:
        for request in requests:
            text = self.function([message.copy() for message in request.messages])
            if not isinstance(text, str):
                raise RunAbortedError(
                    f"The function {self.name} returned {type(text).__name__}. Return the response as a str."
                )
            yield request, Answer(text)


class ValidatingProvider:
    """Wraps a custom provider, and converts its responses to built-in types before they are stored."""

    def __init__(self, provider: Provider) -> None:
        if not isinstance(provider.identity, Mapping):
            raise InputError(f"The `identity` of {provider.name} must be a dict, such as {{'version': 1}}.")
        self.name = provider.name
        self.identity = provider.identity
        self._provider = provider

    def answer(self, requests: Iterable[Request]) -> Iterator[tuple[Request, Answer]]:
        for output in self._provider.answer(requests):
            try:
                request, response = _normalize_output(output)
            except (TypeError, ValueError) as error:
                raise RunAbortedError(
                    f"Its response cannot be stored: {error}. Correct the provider."
                ) from None
            yield request, response


def _normalize_output(output: object) -> tuple[Request, Answer]:
    """Return one item of a provider's output with built-in types, or raise TypeError or ValueError."""
    match output:
        case [Request() as request, Answer(text=str()) as response]:
            probabilities = response.probabilities
            if probabilities is not None:
                probabilities = request.answer_format.normalize_probabilities(probabilities)
            return request, Answer(
                text=str(response.text),
                finish=response.finish,
                usage=None if response.usage is None else TokenUsage(*map(int, response.usage)),
                probabilities=probabilities,
                model=None if response.model is None else str(response.model),
                cost=None if response.cost is None else _validate_cost(float(response.cost)),
            )
    raise TypeError("it must be yielded as (request, answer), with a harness.Answer whose text is a str")


def _validate_cost(cost: float) -> float:
    if not 0 <= cost < math.inf:
        raise ValueError(f"`cost` is {cost}, but must be None or a finite, non-negative number of dollars")
    return cost
