"""The options of `harness prompt`."""

from dataclasses import dataclass

from harness.options.fields import Section, declare_option
from harness.options.groups import PromptOptions


@dataclass(frozen=True)
class ShowPromptOptions(PromptOptions):
    examples = (
        "harness prompt --benchmark demo --task topic --shots 3 --context title",
        "harness prompt --data mine.csv --prompt all",
    )
    has_table_formats = False

    id: str | None = declare_option(
        None, "the sample's id (default: the first sample)", Section.DATA, aliases=["--sample"]
    )
