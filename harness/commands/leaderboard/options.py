"""The options of `harness leaderboard`."""

from dataclasses import dataclass
from typing import ClassVar

from harness.options.fields import Section, declare_flag
from harness.options.groups import OutputOptions, PoolOptions, RankingOptions, SourceOptions


@dataclass(frozen=True)
class LeaderboardOptions(OutputOptions, RankingOptions, PoolOptions, SourceOptions):
    examples: ClassVar[tuple[str, ...]] = (
        "harness leaderboard --cost --published",
        "harness leaderboard --by topic --metric accuracy",
        "harness leaderboard --top 5 --output tables/main.tex",
    )

    published: bool = declare_flag("add published scores as reference rows", Section.OUTPUT)
    cost: bool = declare_flag("show the cost per 1,000 samples, in US dollars", Section.OUTPUT)
