"""The options of `harness predict`."""

from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any

from harness.options.fields import Section, declare_option, declare_positional_option
from harness.options.groups import Model, ModelOptions


@dataclass(frozen=True)
class PredictOptions(ModelOptions):
    examples = (
        "harness predict --model gpt-6-luna --labelled mine.csv --data new.csv",
        'harness predict --model gpt-6-luna --benchmark demo --text "Thank you!"',
        "harness predict --model runs/TRAINED_RUN --data new.csv --output out.xlsx",
    )

    model: Model = declare_positional_option(
        MISSING, "a model, named as for `harness run`, or a trained run", Section.MODEL, required=True
    )
    data: Any = declare_option(None, "the file to label", Section.DATA, metavar="FILE")
    text: str | None = declare_option(None, "label this one text instead of a file", Section.DATA)
    output: str | Path | None = declare_option(
        None,
        "the file to write (default: the input's path with the suffix -labelled)",
        Section.OUTPUT,
        metavar="FILE",
    )
    labelled: Any = declare_option(
        None,
        "labelled data that provides a prompted model's labels and few-shot examples",
        Section.DATA,
        metavar="PATH",
    )
    chunk_size: int | None = declare_option(
        None,
        "the number of rows to hold in memory (default: 100000, or 20000 for a trained model)",
        Section.DATA,
        type=int,
        minimum=1,
        metavar="N",
    )
