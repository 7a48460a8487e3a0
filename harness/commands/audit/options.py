"""The options of `harness audit`."""

from dataclasses import dataclass
from pathlib import Path

from harness.options.fields import Section, declare_option
from harness.options.groups import OutputOptions, SourceOptions


@dataclass(frozen=True)
class AuditOptions(OutputOptions, SourceOptions):
    examples = (
        "harness audit --export invalid.csv",
        "harness audit predictions.json --benchmark demo --reparse",
    )

    export: str | Path | None = declare_option(
        None,
        "write the samples with invalid responses to this file, as --output does for .csv, .json or .xlsx",
        Section.OUTPUT,
        metavar="FILE",
    )
