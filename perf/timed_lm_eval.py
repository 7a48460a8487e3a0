"""lm-eval's own command line, which also prints how long its model took once loaded."""

import time
from collections.abc import Callable
from typing import Any

from lm_eval.__main__ import cli_evaluate
from lm_eval.api.model import LM


def _wrap_with_timer(generate: Callable[..., Any]) -> Callable[..., Any]:
    def call_with_timer(*arguments: Any) -> Any:
        started = time.perf_counter()
        responses = generate(*arguments)
        print(f"answering took {time.perf_counter() - started:.3f}")
        return responses

    return call_with_timer


def _instrument_subclass(model: Any) -> None:
    if "generate_until" in vars(model):
        model.generate_until = _wrap_with_timer(model.generate_until)


if __name__ == "__main__":
    LM.__init_subclass__ = classmethod(_instrument_subclass)
    cli_evaluate()
