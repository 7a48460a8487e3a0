"""`harness leaderboard`: ranks runs and external prediction files."""

from collections.abc import Sequence
from pathlib import Path

from harness.commands.leaderboard.benchmark_suite import build_benchmark_suite, build_benchmark_suite_table
from harness.commands.leaderboard.learning_curves import build_learning_curve_tables, compute_learning_curves
from harness.commands.leaderboard.options import LeaderboardOptions
from harness.commands.leaderboard.prompt_sensitivity import (
    build_prompt_sensitivity_tables,
    compute_prompt_sensitivities,
)
from harness.commands.leaderboard.published import (
    PUBLISHED_CITATIONS,
    PublishedResult,
    load_published_results,
    select_top_published_results,
)
from harness.commands.leaderboard.records import (
    build_leaderboard_records,
    build_leaderboard_slice_records,
    build_published_record,
    build_unranked_record,
)
from harness.commands.leaderboard.tables import (
    build_leaderboard_slice_tables,
    build_leaderboard_table,
    build_published_table,
)
from harness.commands.robustness.analysis import RobustnessAnalysis, analyze_robustness, select_runs_to_rank
from harness.commands.robustness.records import add_perturbation_records
from harness.commands.robustness.tables import build_robustness_tables
from harness.commands.sources import describe_run_defect, read_sources
from harness.core.benchmark import read_benchmark
from harness.core.console import warn_once
from harness.core.protocols import JsonDict
from harness.data.dataset import DEFAULT_BENCHMARK
from harness.evaluation.ranking import Leaderboard, LeaderboardEntry, build_leaderboards
from harness.evaluation.run_groups import RunGroup
from harness.evaluation.scores import score_run_group
from harness.options.fields import parse_list
from harness.options.sweep import build_scoring_spec
from harness.rendering.results import Results
from harness.rendering.table import Table
from harness.rendering.top_n import select_top_entries
from harness.storage.loading import flatten_source_paths
from harness.storage.manifest import MANIFEST_FILENAME
from harness.storage.predictions import Predictions


def execute_leaderboard(options: LeaderboardOptions) -> Results:
    manifest_paths = Path(options.runs_dir).glob(f"*/{MANIFEST_FILENAME}")
    has_sources = flatten_source_paths(options.sources) or any(manifest_paths)
    if options.published and not has_sources:
        return build_leaderboard_results([], [], options)
    runs = read_sources(options.sources, options)
    return build_leaderboard_results(runs, build_leaderboards_from_options(runs, options), options)


def build_leaderboards_from_options(
    runs: Sequence[Predictions], options: LeaderboardOptions
) -> list[Leaderboard]:
    """Return a leaderboard for each set of samples on which some of `runs` are complete."""
    return build_leaderboards(
        select_runs_to_rank(runs),
        build_scoring_spec(options),
        parse_list(options.by),
        pool_prompts=options.pool_prompts,
    )


def build_leaderboard_results(
    runs: Sequence[Predictions], leaderboards: Sequence[Leaderboard], options: LeaderboardOptions
) -> Results:
    """Return the records and tables of `leaderboards`.

    `runs` also holds the runs that are not ranked: the incomplete ones, and those on perturbed text.
    """
    scoring, top_n = build_scoring_spec(options), options.top
    suite = build_benchmark_suite(leaderboards)
    robustness_analyses = analyze_robustness(runs, scoring, pool_prompts=options.pool_prompts)
    records: list[JsonDict] = []
    slice_records: list[JsonDict] = []
    tables: list[Table] = []

    for leaderboard in leaderboards:
        sensitivities = compute_prompt_sensitivities(leaderboard, scoring)
        robustness_by_entry = _match_robustness_analyses(robustness_analyses, leaderboard)
        entry_records = build_leaderboard_records(leaderboard, sensitivities, suite)
        for entry, record in zip(leaderboard.entries, entry_records, strict=True):
            if entry in robustness_by_entry:
                add_perturbation_records(record, robustness_by_entry[entry])
        records += _select_top_records(entry_records, leaderboard, top_n)
        slice_records += _select_top_records(build_leaderboard_slice_records(leaderboard), leaderboard, top_n)

        tables.append(build_leaderboard_table(leaderboard, scoring, include_cost=options.cost, top_n=top_n))
        tables += build_prompt_sensitivity_tables(leaderboard, sensitivities, top_n)
        tables += build_leaderboard_slice_tables(leaderboard, top_n)
        tables += build_learning_curve_tables(leaderboard, compute_learning_curves(leaderboard))
        top_entries = select_top_entries(leaderboard, top_n)
        tables += build_robustness_tables(
            [robustness_by_entry[entry] for entry in top_entries if entry in robustness_by_entry]
        )
    if suite:
        tables.append(build_benchmark_suite_table(suite, top_n))
    _warn_about_grouping(leaderboards, options)

    for run in runs:
        if not run.is_complete:
            warn_once(f"This run is incomplete ({describe_run_defect(run)}), so it is not ranked: {run.path}")
            if top_n is None:
                records.append(build_unranked_record(score_run_group(RunGroup([run]), scoring)))

    if options.published:
        for study in _load_published_studies(runs, options):
            records += map(build_published_record, select_top_published_results(study, top_n))
            tables.append(build_published_table(study, top_n))

    problems = ["No run is complete, so there is nothing to rank."] if runs and not tables else []
    paths = [run.path for run in runs]
    return Results(records, tables, paths, problems, slice_records=slice_records)


def _load_published_studies(
    runs: Sequence[Predictions], options: LeaderboardOptions
) -> list[list[PublishedResult]]:
    """Return the published results of each benchmark of `runs`, or of `--benchmark` if there are no runs."""
    benchmark_names = list(dict.fromkeys(run.split.benchmark.name for run in runs))
    if not benchmark_names:
        benchmark = read_benchmark(options.benchmark or DEFAULT_BENCHMARK, options.base_directory)
        benchmark_names = [benchmark.name]
    studies = [study for name in benchmark_names if (study := load_published_results(name))]
    if not studies:
        warn_once(f"Published results are available only for {' and '.join(PUBLISHED_CITATIONS)}.")
    return studies


def _match_robustness_analyses(
    analyses: Sequence[RobustnessAnalysis], leaderboard: Leaderboard
) -> dict[LeaderboardEntry, RobustnessAnalysis]:
    """Return each analysis by the entry that consists of its unperturbed runs."""
    analysis_by_runs = {frozenset(analysis.clean_group.members): analysis for analysis in analyses}
    runs_by_entry = {entry: frozenset(entry.scores.run_group.members) for entry in leaderboard.entries}
    return {
        entry: analysis_by_runs[runs] for entry, runs in runs_by_entry.items() if runs in analysis_by_runs
    }


def _select_top_records(
    records: list[JsonDict], leaderboard: Leaderboard, top_n: int | None
) -> list[JsonDict]:
    """Return the records of the best `top_n` entries, with `ranked_among` if any entry is omitted.

    `records` must hold the same number of records for each entry, in the leaderboard's order.
    """
    entry_count = len(leaderboard.entries)
    if top_n is None or top_n >= entry_count:
        return records
    top_entries = select_top_entries(leaderboard, top_n)
    records_per_entry = len(records) // entry_count
    return [
        record | {"ranked_among": entry_count}
        for index, record in enumerate(records)
        if leaderboard.entries[index // records_per_entry] in top_entries
    ]


def _warn_about_grouping(leaderboards: Sequence[Leaderboard], options: LeaderboardOptions) -> None:
    """Warn if a benchmark has several leaderboards, or if `--pool-prompts` had no effect."""
    benchmark_names = {leaderboard.split.benchmark.name for leaderboard in leaderboards}
    if len(leaderboards) > len(benchmark_names):
        warn_once(
            f"These runs are on {len(leaderboards)} different sets of samples, which are ranked separately. "
            "Select one with --benchmark, --split and --limit."
        )
    run_groups = (run_group for leaderboard in leaderboards for run_group in leaderboard.run_groups)
    if options.pool_prompts and not any(len(run_group.by_template) > 1 for run_group in run_groups):
        warn_once("No system was run with several prompts, so nothing is pooled. Run one with --prompt all.")
