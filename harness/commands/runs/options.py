"""The options of `harness runs`."""

from dataclasses import dataclass

from harness.options.fields import Sources, declare_flag, declare_positional_option
from harness.options.groups import OutputOptions, StoreOptions


@dataclass(frozen=True)
class RunsOptions(OutputOptions, StoreOptions):
    examples = (
        "harness runs",
        "harness runs --remove runs/RUN",
    )

    sources: Sources = declare_positional_option(
        (), "runs, by directory or by id (default: all)", nargs="*", positional=True, metavar="RUN"
    )
    remove: bool = declare_flag("remove the given runs, and keep their cached responses")
