"""The options of `harness compare`."""

from dataclasses import MISSING, dataclass
from pathlib import Path

from harness.core.errors import InputError
from harness.options.fields import (
    Section,
    Sources,
    declare_flag,
    declare_option,
    declare_positional_option,
    parse_list,
)
from harness.options.groups import OutputOptions, PoolOptions, ReadOptions


@dataclass(frozen=True)
class CompareOptions(OutputOptions, PoolOptions, ReadOptions):
    examples = (
        "harness compare runs/RUN_A runs/RUN_B",
        "harness compare a.json b.json --benchmark demo --by topic",
        "harness compare runs/RUN_A runs/RUN_B --cascade --figures figures",
    )

    a: Sources = declare_positional_option(MISSING, "a run or prediction file", positional=True, metavar="A")
    b: Sources = declare_positional_option(
        MISSING, "a second one, on the same data; differences are B minus A", positional=True, metavar="B"
    )
    cascade: bool = declare_flag(
        "show the score and cost of sending A's least confident samples to B", Section.CASCADE
    )
    figures: str | Path | None = declare_option(
        None,
        "also write the plots of --cascade to this directory, as PDF and PNG",
        Section.CASCADE,
        metavar="DIRECTORY",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.figures and not self.cascade:
            raise InputError("--figures plots a cascade. Add --cascade, or use `harness report --figures`.")
        if self.cascade and parse_list(self.by):
            raise InputError(
                "--cascade does not support --by, since it escalates a fraction of all samples. Filter the "
                "samples with --where instead."
            )
