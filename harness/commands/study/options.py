"""The options of `harness study`."""

from dataclasses import MISSING, dataclass
from pathlib import Path

from harness.options.fields import Options, Section, declare_flag, declare_option, declare_positional_option


@dataclass(frozen=True)
class StudyOptions(Options):
    examples = (
        "harness study paper.toml --dry-run",
        "harness study paper.toml --max-cost 5",
        "harness study paper.toml --rebuild",
    )

    file: str | Path = declare_positional_option(MISSING, "the study file", positional=True, metavar="FILE")
    dry_run: bool = declare_flag(
        "validate every step and estimate the requests, tokens and cost, without sending a request",
        Section.COST,
    )
    max_cost: float | None = declare_option(
        None,
        "the maximum cost of the whole study, in US dollars",
        Section.COST,
        type=float,
        minimum=0,
        metavar="USD",
    )
    rebuild: bool = declare_flag(
        "only rewrite the tables from the study's stored runs, which needs no model or data"
    )
    runs_dir: str | Path | None = declare_option(
        None,
        "the runs directory (default: the study's runs_dir, or 'runs' next to the study file)",
        Section.OUTPUT,
        metavar="DIRECTORY",
    )
