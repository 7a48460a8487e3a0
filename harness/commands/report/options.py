"""The options of `harness report`."""

from dataclasses import dataclass
from pathlib import Path

from harness.commands.leaderboard.options import LeaderboardOptions
from harness.options.fields import Section, declare_option


@dataclass(frozen=True)
class ReportOptions(LeaderboardOptions):
    examples = (
        "harness report",
        "harness report --by topic --output topics.html --figures figures",
    )
    has_table_formats = False

    output: str | Path = declare_option(
        "report.html", "the HTML file to write", Section.OUTPUT, metavar="FILE"
    )
    figures: str | Path | None = declare_option(
        None, "also write the plots to this directory, as PDF and PNG", Section.OUTPUT, metavar="DIRECTORY"
    )
