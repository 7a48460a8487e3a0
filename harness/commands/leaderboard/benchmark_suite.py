"""Compares systems across several benchmarks, by their unweighted mean score."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from harness.core.system import System, strip_benchmark_fields
from harness.evaluation.metric_estimates import MetricEstimate, Score
from harness.evaluation.ranking import Leaderboard, LeaderboardEntry, RankResult, compute_rank_results
from harness.evaluation.run_groups import RunGroup
from harness.metrics.confidence_intervals import SamplingDistribution, average_independent_distributions
from harness.rendering.score_cells import (
    TIED_WITH_BEST_NOTE,
    add_rank_marks,
    build_caveat_notes,
    build_metric_notes,
    build_ranked_score_cell,
    format_metric_title,
    get_caveat_mark,
    get_primary_metric,
)
from harness.rendering.system_names import format_full_system_names
from harness.rendering.table import MISSING_VALUE, Cell, Table, TableRow, build_interval_cell
from harness.rendering.top_n import build_top_n_notes, format_top_n_title


@dataclass(frozen=True)
class SuiteEntry:
    """One system's results. Its mean and rank are None unless it has an overall score on every benchmark."""

    entries: Mapping[Leaderboard, LeaderboardEntry]
    mean_score: Score | None
    rank_result: RankResult | None

    @property
    def run_group(self) -> RunGroup:
        """The system's run group on the first benchmark that it was run on."""
        return next(iter(self.entries.values())).scores.run_group


@dataclass(frozen=True)
class BenchmarkSuite:
    leaderboards: Sequence[Leaderboard]  # one for each benchmark, sorted by name
    entries: Sequence[SuiteEntry]  # sorted by rank


def build_benchmark_suite(leaderboards: Sequence[Leaderboard]) -> BenchmarkSuite | None:
    """Return the suite of each benchmark's first leaderboard, or None if there are under two benchmarks.

    Differences between systems are paired within a benchmark, and independent across benchmarks.
    """
    leaderboard_by_benchmark: dict[str, Leaderboard] = {}
    for leaderboard in leaderboards:
        leaderboard_by_benchmark.setdefault(leaderboard.split.benchmark.name, leaderboard)
    if len(leaderboard_by_benchmark) < 2:
        return None
    suite_leaderboards = [leaderboard_by_benchmark[name] for name in sorted(leaderboard_by_benchmark)]
    entries_by_system = _group_entries_by_system(suite_leaderboards)

    estimates_by_system: dict[Hashable, list[MetricEstimate]] = {}
    for key, entries in entries_by_system.items():
        estimates = [entry.scores.estimates[None] for entry in entries.values() if entry.scores.overall]
        metrics = {estimate.metric for estimate in estimates}
        if len(estimates) == len(suite_leaderboards) and len(metrics) == 1:
            estimates_by_system[key] = estimates

    def compute_mean_difference(key: Hashable, best_key: Hashable) -> SamplingDistribution:
        pairs = zip(estimates_by_system[key], estimates_by_system[best_key], strict=True)
        differences = [estimate.compute_difference_from(best_estimate) for estimate, best_estimate in pairs]
        return average_independent_distributions(differences)

    mean_values = {
        key: fmean(estimate.value for estimate in estimates) for key, estimates in estimates_by_system.items()
    }
    rank_results = compute_rank_results(mean_values, compute_mean_difference)
    suite_entries = [
        SuiteEntry(entries, _compute_mean_score(estimates_by_system.get(key)), rank_results.get(key))
        for key, entries in entries_by_system.items()
    ]
    last_rank = len(suite_entries)
    suite_entries.sort(key=lambda entry: entry.rank_result.rank if entry.rank_result else last_rank)
    return BenchmarkSuite(suite_leaderboards, suite_entries)


def _compute_mean_score(estimates: Sequence[MetricEstimate] | None) -> Score | None:
    if not estimates:
        return None
    distributions = [estimate.compute_distribution() for estimate in estimates]
    return Score.from_distribution(average_independent_distributions(distributions), estimates[0].metric)


def _group_entries_by_system(
    leaderboards: Sequence[Leaderboard],
) -> dict[Hashable, dict[Leaderboard, LeaderboardEntry]]:
    entries_by_system: dict[Hashable, dict[Leaderboard, LeaderboardEntry]] = defaultdict(dict)
    for leaderboard in leaderboards:
        keys = [_compute_cross_benchmark_key(run_group.system) for run_group in leaderboard.run_groups]
        key_counts = Counter(keys)
        for entry, key in zip(leaderboard.entries, keys, strict=True):
            # Entries that differ only in benchmark-specific fields are ambiguous, so each stays unmatched.
            entries_by_system[key if key_counts[key] == 1 else entry][leaderboard] = entry
    return entries_by_system


def _compute_cross_benchmark_key(system: System) -> str:
    """Return the system key without benchmark-specific fields, such as an external prediction file's path."""
    if stated := system.stated:
        settings = {name: value for name, value in stated.settings.items() if name != "file"}
        system = replace(system, stated=replace(stated, settings=settings))
    return strip_benchmark_fields(system).key


def build_benchmark_suite_table(suite: BenchmarkSuite, top_n: int | None = None) -> Table:
    """Return a table with a row for each of the best `top_n` systems, and a column for each benchmark."""
    all_scores = [entry.scores for leaderboard in suite.leaderboards for entry in leaderboard.entries]
    primary_metric = get_primary_metric(all_scores)
    names = format_full_system_names([suite_entry.run_group for suite_entry in suite.entries])
    rows: list[TableRow] = []
    for name, suite_entry in zip(names[:top_n], suite.entries[:top_n], strict=True):
        marks = max(get_caveat_mark(entry.scores.run_group) for entry in suite_entry.entries.values())
        row: TableRow = [Cell(name, footnote_marks=marks)]
        for leaderboard in suite.leaderboards:
            entry = suite_entry.entries.get(leaderboard)
            row.append(build_ranked_score_cell(entry, None, primary_metric) if entry else MISSING_VALUE)
        row.append(add_rank_marks(build_interval_cell(suite_entry.mean_score), suite_entry.rank_result))
        rows.append(row)

    notes = [
        f"{format_metric_title(primary_metric)} with its 95% confidence interval. The mean weights the "
        f"benchmarks equally, and needs a score on each. Bold: the best. {TIED_WITH_BEST_NOTE}",
        *build_metric_notes(all_scores),
        *build_caveat_notes([scores.run_group for scores in all_scores]),
        *build_top_n_notes(len(rows), len(names)),
    ]
    title = format_top_n_title("Systems by benchmarks", len(rows), len(names))
    split_names = [str(leaderboard.split).replace(", test split", "") for leaderboard in suite.leaderboards]
    return Table(title, ["System", *split_names, "Mean"], rows, notes, latex_label="benchmarks")
