"""Summarizes a leaderboard's significance tests: the best systems, their ties, and context effects."""

from collections.abc import Sequence
from dataclasses import dataclass

from harness.commands.run.ablation import ContextAblation, ContextLevelResult
from harness.evaluation.metric_estimates import MetricDifference, Score
from harness.evaluation.ranking import Leaderboard, LeaderboardEntry
from harness.metrics.confidence_intervals import SIGNIFICANCE_LEVEL


@dataclass(frozen=True)
class RankingSummary:
    """The best entry by one score, and how the other entries compare with it."""

    task: str | None  # None for the overall score
    best_entry: LeaderboardEntry
    score: Score
    tied_entries: Sequence[LeaderboardEntry]  # not significantly worse than the best, in order of rank
    significantly_worse_count: int


@dataclass(frozen=True)
class ContextEffect:
    """The change in one score between a system's text-only baseline and one context level."""

    ablation: ContextAblation
    level: ContextLevelResult
    task: str | None  # None for the overall score

    @property
    def difference(self) -> MetricDifference:
        return self.level.differences[self.task]

    @property
    def is_significant(self) -> bool:
        return self.level.adjusted_p_values[self.task] < SIGNIFICANCE_LEVEL


def summarize_rankings(leaderboard: Leaderboard) -> list[RankingSummary]:
    """Return the summary of the overall score and then, if the benchmark has several tasks, of each task."""
    tasks: list[str | None] = [None]
    if len(leaderboard.split.benchmark.tasks) > 1:
        tasks += leaderboard.tasks
    return [summary for task in tasks if (summary := summarize_ranking(leaderboard, task))]


def summarize_ranking(leaderboard: Leaderboard, task: str | None) -> RankingSummary | None:
    """Return the summary of the ranking by `task`, or None if no entry has that score."""
    ranked_entries = [entry for entry in leaderboard.entries if task in entry.rank_results]
    if not ranked_entries:
        return None
    best_entry, *other_entries = sorted(ranked_entries, key=lambda entry: entry.rank_results[task].rank)
    score = best_entry.scores.get_score(task)
    assert score is not None
    tied_entries = [entry for entry in other_entries if entry.rank_results[task].is_tied_with_best]
    return RankingSummary(task, best_entry, score, tied_entries, len(other_entries) - len(tied_entries))


def find_cheapest_tied_entry(summary: RankingSummary) -> LeaderboardEntry | None:
    """Return the cheapest tied entry that has a cost, or None unless it costs less than the best entry."""
    priced_entries = [entry for entry in (summary.best_entry, *summary.tied_entries) if entry.cost_per_1000]
    if summary.best_entry not in priced_entries:
        return None
    cheapest_entry = min(priced_entries, key=lambda entry: entry.cost_per_1000 or 0)
    return None if cheapest_entry is summary.best_entry else cheapest_entry


def list_context_effects(ablations: Sequence[ContextAblation]) -> list[ContextEffect]:
    """Return each level's effects, by decreasing magnitude.

    With several tasks, each is listed as well as their mean, in which gains and losses can cancel.
    """
    effects = []
    for ablation in ablations:
        for level in ablation.levels:
            is_single_task = None in level.differences and len(level.differences) == 2
            tasks = [None] if is_single_task else list(level.differences)
            effects += [ContextEffect(ablation, level, task) for task in tasks]
    return sorted(effects, key=lambda effect: -abs(effect.difference.delta))
