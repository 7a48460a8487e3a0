"""The options of `harness sample` and `harness estimate`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.core.errors import InputError
from harness.options.fields import CommaList, Options, Section, declare_option, declare_positional_option
from harness.options.groups import OutputOptions


@dataclass(frozen=True)
class CorpusOptions(Options):
    """The model-labelled corpus that both commands read."""

    data: Any = declare_positional_option(
        None, "the corpus with a model's labels, as `harness predict` writes it", Section.DATA, metavar="FILE"
    )
    prediction_column: str | None = declare_option(
        None, "the column of the model's labels (default: <task>_prediction)", Section.COLUMNS, metavar="NAME"
    )
    kind: str | None = declare_option(
        None,
        "whether the task is single-label or multi-label (default: inferred from the labels)",
        Section.DATA,
        choices=("single", "multi"),
    )
    labels: CommaList = declare_option(
        (), "additional labels that the model never predicted", Section.DATA, metavar="A,B"
    )


@dataclass(frozen=True)
class SampleOptions(CorpusOptions):
    examples = (
        "harness sample --data labelled.csv --size 300 --output check.xlsx",
        "harness sample --data labelled.csv --method uncertain --show title",
    )

    size: int = declare_option(300, "the number of rows to sample", type=int, minimum=1, metavar="N")
    output: str | Path | None = declare_option(
        None,
        "the annotation sheet to write (default: the corpus's path with the suffix -to-check.xlsx)",
        Section.OUTPUT,
        metavar="FILE",
    )
    method: str | None = declare_option(
        None,
        "sample with equal inclusion probabilities (default), or by uncertainty sampling",
        choices=("random", "uncertain"),
    )
    confidence_column: str | None = declare_option(
        None,
        "the column of the model's confidence, from 0 to 1 (default: its probabilities, <task>_certainty "
        "or 'confidence')",
        Section.COLUMNS,
        metavar="NAME",
    )
    text_column: str | None = declare_option(
        None,
        "the text column (default: 'text', or the column with the longest cells)",
        Section.COLUMNS,
        metavar="NAME",
    )
    show: CommaList = declare_option(
        (), "additional columns to show the annotator, such as a title", Section.OUTPUT, metavar="A,B"
    )
    seed: int | None = declare_option(
        None, "the random seed (default: 0)", type=int, minimum=0, maximum=2**32 - 1, metavar="N"
    )
    checked: Any = declare_option(
        None, "an earlier annotation sheet to extend; its annotations are copied", metavar="FILE"
    )


@dataclass(frozen=True)
class EstimateOptions(OutputOptions, CorpusOptions):
    examples = (
        "harness estimate --data labelled.csv --checked check.xlsx",
        "harness estimate --data labelled.csv --checked-column gold --by month",
    )

    checked: Any = declare_option(
        None, "the completed annotation sheet from `harness sample`", Section.DATA, metavar="FILE"
    )
    checked_column: str | None = declare_option(
        None,
        "the column of annotations in the corpus, or in the sheet of --checked; it is empty for "
        "unannotated rows",
        Section.COLUMNS,
        metavar="NAME",
    )
    by: CommaList = declare_option(
        (), "also estimate the prevalence for each value of this column; A+B crosses two", metavar="COLUMN"
    )
    margin: float = declare_option(
        0.02,
        "report the number of additional annotations needed for this margin of error",
        type=float,
        minimum=0.001,
        maximum=0.5,
        metavar="FRACTION",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.checked is None and not self.checked_column:
            raise InputError(
                "An estimate needs annotated rows. Create an annotation sheet with `harness sample` and pass "
                "it as --checked, or name the column of annotations with --checked-column."
            )
