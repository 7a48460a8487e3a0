"""The options of `harness data` and `harness init`."""

from dataclasses import MISSING, dataclass
from pathlib import Path

from harness.options.fields import Section, declare_option, declare_positional_option
from harness.options.groups import ColumnOptions, DataOptions, OutputOptions


@dataclass(frozen=True)
class DescribeOptions(OutputOptions, DataOptions):
    examples = (
        "harness data --benchmark demo",
        "harness data --data mine.csv --output data.md",
    )


@dataclass(frozen=True)
class InitOptions(ColumnOptions):
    examples = (
        "harness init mine.csv",
        "harness init mine.csv --text-column tweet --label-column sentiment",
    )
    has_table_formats = False

    file: str | Path = declare_positional_option(
        MISSING, "your labelled table, or a directory of split files", positional=True, metavar="FILE"
    )
    output: str | Path | None = declare_option(
        None,
        "the benchmark file to write (default: FILE's name with the extension .toml)",
        Section.OUTPUT,
        metavar="FILE",
    )
