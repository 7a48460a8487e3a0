"""The options of `harness run`, `harness ablate` and `harness ensemble`."""

from collections.abc import Sequence
from dataclasses import MISSING, dataclass
from typing import ClassVar

from harness.options.fields import Section, Sources, declare_option, declare_positional_option
from harness.options.groups import (
    Model,
    ModelOptions,
    OutputOptions,
    RepeatOptions,
    RunQueryOptions,
    SourceOptions,
)

_MODEL_HELP = (
    "PROVIDER:NAME, a model name, a Hugging Face id, a model directory or a trained run; commas make a grid"
)


@dataclass(frozen=True)
class RunOptions(ModelOptions, RepeatOptions):
    examples: ClassVar[tuple[str, ...]] = (
        "harness run --model gpt-6-luna --benchmark demo",
        "harness run --model gpt-6-luna,claude-haiku-5-5 --shots 0,5 --dry-run",
        "harness run --model gpt-6-luna --data mine.csv --batch --max-cost 5",
        "harness run --model gemma-3-4b --shots 5 --decode score --calibrate",
    )

    model: Model | Sequence[Model] = declare_positional_option(
        MISSING, _MODEL_HELP, Section.MODEL, required=True
    )


@dataclass(frozen=True)
class AblateOptions(SourceOptions, RunOptions):
    examples = (
        "harness ablate --model gpt-6-luna --benchmark demo --shots 0,5",
        "harness ablate runs --benchmark demo",
    )

    model: Model | Sequence[Model] = declare_option(
        None, _MODEL_HELP + " (default: read existing runs or prediction files)", Section.MODEL
    )


@dataclass(frozen=True)
class EnsembleOptions(OutputOptions, RunQueryOptions):
    examples = (
        "harness ensemble runs/RUN_A runs/RUN_B",
        "harness ensemble runs --benchmark demo --task topic",
    )

    sources: Sources = declare_positional_option(
        (),
        "runs with probabilities, or directories of them (default: the runs directory)",
        nargs="*",
        positional=True,
        metavar="RUN",
    )
