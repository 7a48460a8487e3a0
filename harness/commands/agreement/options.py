"""The options of `harness agreement`."""

from dataclasses import dataclass
from pathlib import Path

from harness.options.fields import Section, Sources, declare_option, declare_positional_option
from harness.options.groups import (
    ExternalFileOptions,
    NameOptions,
    OutputOptions,
    SliceOptions,
    SubsetOptions,
)


@dataclass(frozen=True)
class AgreementOptions(OutputOptions, NameOptions, ExternalFileOptions, SliceOptions, SubsetOptions):
    """This does not extend `SourceOptions`, since --metric, --invalid and --runs-dir do not apply."""

    examples = (
        "harness agreement --benchmark votes.toml --export disputed.xlsx",
        "harness agreement model.csv --benchmark votes.toml --epsilon experts",
    )

    sources: Sources = declare_positional_option(
        (),
        "runs, prediction files, or directories of them, to test as replacements for an annotator",
        nargs="*",
        positional=True,
        metavar="FILE_OR_RUN",
    )
    split: str | None = declare_option(
        None,
        "the split to use (default: every row of the data)",
        Section.DATA,
        choices=("train", "validation", "test", "all"),
    )
    epsilon: float | str = declare_option(
        "crowd",
        "the advantage that the alternative annotator test grants a model over an annotator: crowd (0.1), "
        "experts (0.2) or a number",
        Section.SCORING,
    )
    export: str | Path | None = declare_option(
        None, "write the disputed rows to this file, for adjudication", Section.OUTPUT, metavar="FILE"
    )
