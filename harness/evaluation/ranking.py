"""Leaderboards, which rank the complete run groups on one set of samples and test each against the best."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from harness.core.config import ScoringSpec
from harness.core.system import METHODS
from harness.data.slices import slice_by_column
from harness.data.split import Split
from harness.evaluation.run_groups import RunGroup, group_repeated_runs
from harness.evaluation.scores import RunGroupScores, score_run_group, score_slice
from harness.metrics.confidence_intervals import SIGNIFICANCE_LEVEL, SamplingDistribution
from harness.metrics.significance import apply_holm_correction
from harness.storage.predictions import Predictions, sum_costs

_TIE_TOLERANCE = 1e-12  # Equal scores can differ by floating-point rounding.


@dataclass(frozen=True)
class RankResult:
    """A system's rank by one score."""

    rank: int
    adjusted_p_value: float  # of its difference from the best system, Holm-corrected over the other systems

    @property
    def is_tied_with_best(self) -> bool:
        """Whether the system is not significantly worse than the best."""
        return self.adjusted_p_value >= SIGNIFICANCE_LEVEL


@dataclass(frozen=True, eq=False)
class LeaderboardEntry:
    scores: RunGroupScores
    rank_results: Mapping[str | None, RankResult]  # by scored task; the key None is the overall score
    cost_per_1000: float | None  # in dollars per 1,000 samples
    slices: Mapping[str, Mapping[str, LeaderboardEntry]] = field(default_factory=dict)  # by column and value

    @property
    def rank(self) -> int | None:
        """The rank by the overall score, or None if the system has no overall score."""
        return self.rank_results[None].rank if None in self.rank_results else None


@dataclass(frozen=True, eq=False)
class Leaderboard:
    entries: Sequence[LeaderboardEntry]  # sorted by method, and then by descending score

    @property
    def run_groups(self) -> list[RunGroup]:
        return [entry.scores.run_group for entry in self.entries]

    @property
    def split(self) -> Split:
        return self.entries[0].scores.run_group.split

    @property
    def tasks(self) -> list[str]:
        """The benchmark's tasks that at least one run group has."""
        groups = self.run_groups
        return [task for task in self.split.benchmark.tasks if any(task in group.tasks for group in groups)]


def build_leaderboards(
    predictions: Sequence[Predictions],
    scoring: ScoringSpec,
    slice_columns: Sequence[str] = (),
    *,
    pool_prompts: bool = False,
) -> list[Leaderboard]:
    """Return a leaderboard for each set of samples, the largest first. Incomplete runs are excluded."""
    complete_runs = [run for run in predictions if run.is_complete]
    groups_by_fingerprint = defaultdict(list)
    for group in group_repeated_runs(complete_runs, pool_prompts=pool_prompts):
        groups_by_fingerprint[group.split.fingerprint].append(group)
    largest_first = sorted(groups_by_fingerprint.values(), key=lambda groups: -len(groups[0].split))
    return [_build_leaderboard(groups, scoring, slice_columns) for groups in largest_first]


def build_leaderboard_sort_key(
    method: str, has_overall: bool, scores: Sequence[float]
) -> tuple[int, bool, float]:
    """Return a key that sorts by method, then systems with an overall score first, then by mean score."""
    method_index = METHODS.index(method) if method in METHODS else len(METHODS)
    return method_index, not has_overall, -fmean(scores or [0])


def compute_rank_results[Key](
    values: Mapping[Key, float], compute_difference: Callable[[Key, Key], SamplingDistribution]
) -> dict[Key, RankResult]:
    """Return each system's rank, and the Holm-corrected p-value of its difference from the best system.

    Args:
        values: The score of each system.
        compute_difference: Returns the distribution of the first system's score minus the second's.
    """
    if not values:
        return {}
    best_key = max(values, key=values.__getitem__)
    other_keys = [key for key in values if key != best_key]
    p_values = [compute_difference(key, best_key).compute_p_value() for key in other_keys]
    adjusted_p_values = dict(zip(other_keys, apply_holm_correction(p_values), strict=True))
    all_values = list(values.values())
    return {
        key: RankResult(compute_rank(value, all_values), adjusted_p_values.get(key, 1.0))
        for key, value in values.items()
    }


def compute_rank(value: float, values: Sequence[float]) -> int:
    """Return the competition rank of `value` among `values`. The highest is 1, and ties have equal ranks."""
    return 1 + sum(other > value + _TIE_TOLERANCE for other in values)


def _build_leaderboard(
    groups: Sequence[RunGroup], scoring: ScoringSpec, slice_columns: Sequence[str]
) -> Leaderboard:
    slice_entries: dict[RunGroup, dict[str, dict[str, LeaderboardEntry]]] = {
        group: defaultdict(dict) for group in groups
    }
    for slice_column in slice_columns:
        column, slices = slice_by_column(groups[0].split, slice_column)
        for data_slice in slices:
            entries = _build_entries([score_slice(group, data_slice, scoring) for group in groups])
            for group, entry in zip(groups, entries, strict=True):
                slice_entries[group][column][data_slice.value] = entry
    entries = _build_entries([score_run_group(group, scoring) for group in groups])
    entries = [replace(entry, slices=dict(slice_entries[entry.scores.run_group])) for entry in entries]
    return Leaderboard(sorted(entries, key=_build_entry_sort_key))


def _build_entries(group_scores: Sequence[RunGroupScores]) -> list[LeaderboardEntry]:
    tasks = (*group_scores[0].run_group.split.benchmark.tasks, None)
    rankings = {task: _rank_by_task(group_scores, task) for task in tasks}
    entries = []
    for scores in group_scores:
        group = scores.run_group
        rank_results = {task: ranking[group] for task, ranking in rankings.items() if group in ranking}
        cost = sum_costs(task_scores.cost for task_scores in scores.tasks.values())
        cost_per_1000 = None if cost is None else 1000 * cost / len(group.split)
        entries.append(LeaderboardEntry(scores, rank_results, cost_per_1000))
    return entries


def _rank_by_task(group_scores: Sequence[RunGroupScores], task: str | None) -> dict[RunGroup, RankResult]:
    """Return the ranks of the groups that have a score in `task`, or an overall score if `task` is None."""
    estimates = {
        scores.run_group: scores.estimates[task] for scores in group_scores if task in scores.estimates
    }
    return compute_rank_results(
        {group: estimate.value for group, estimate in estimates.items()},
        lambda group, best_group: estimates[group].compute_difference_from(estimates[best_group]),
    )


def _build_entry_sort_key(entry: LeaderboardEntry) -> tuple[tuple[int, bool, float], str, int]:
    """Return the leaderboard sort key, with ties broken by name and then by the number of shots."""
    scores, system = entry.scores, entry.scores.run_group.system
    values = [task_scores.score.value for task_scores in scores.tasks.values() if task_scores.score]
    score_key = build_leaderboard_sort_key(system.method, scores.overall is not None, values)
    return score_key, system.name, system.shot_count or 0
