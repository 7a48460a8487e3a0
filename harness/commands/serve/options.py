"""The options of `harness serve`."""

from collections.abc import Sequence
from dataclasses import MISSING, dataclass, fields
from typing import Any

from harness.core.errors import InputError
from harness.options.fields import Section, declare_flag, declare_option, declare_positional_option
from harness.options.groups import Model, ModelOptions

DEFAULT_PORT = 7860
# The inherited options that apply only when many samples are labelled together.
_BULK_OPTIONS = ("escalate", "share", "batch", "abandon_batches", "accept_failed", "dry_run", "replicas")


@dataclass(frozen=True)
class ServeOptions(ModelOptions):
    examples = (
        "harness serve --model runs/TRAINED_RUN --benchmark demo",
        "harness serve --model gpt-6-luna,claude-haiku-5-5 --max-cost 0.50",
    )
    has_table_formats = False
    options_without_flags = (*_BULK_OPTIONS, "background")

    model: Model | Sequence[Model] = declare_positional_option(
        MISSING,
        "models, named as for `harness run`, or trained runs; commas show several side by side",
        Section.MODEL,
        required=True,
    )
    data: Any = declare_option(
        None,
        "labelled data that provides a prompted model's labels and few-shot examples",
        Section.DATA,
        metavar="PATH",
    )
    decode: str = declare_option(
        "auto",
        "as for `harness run`; auto means score if the model is known to return probabilities, and "
        "otherwise generate",
        Section.DECODING,
        choices=("auto", "generate", "constrained", "score"),
    )
    port: int | None = declare_option(
        None,
        f"the port to listen on (default: {DEFAULT_PORT}, or any free port)",
        type=int,
        minimum=0,
        maximum=65535,
        metavar="N",
    )
    no_browser: bool = declare_flag("print the page's URL without opening a browser")
    background: bool = declare_flag("return immediately, and serve until the result's close() is called")

    def __post_init__(self) -> None:
        super().__post_init__()
        for option in fields(self):
            if option.name in _BULK_OPTIONS and getattr(self, option.name) != option.default:
                raise InputError(
                    f"{option.name} applies to many samples, and `serve` labels one at a time. Remove it."
                )
