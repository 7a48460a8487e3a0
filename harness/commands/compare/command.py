"""The entry point of `harness compare`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from harness.commands.compare.cascade_curves import (
    build_cascade_charts,
    build_cascade_point_record,
    build_cascade_record,
    build_cascade_tables,
    compute_cascade_curves,
)
from harness.commands.compare.options import CompareOptions
from harness.commands.compare.records import build_comparison_records, build_slice_comparison_record
from harness.commands.compare.tables import build_comparison_tables
from harness.commands.output_file import write_figures
from harness.commands.overwrite_policy import OverwritePolicy
from harness.commands.sources import read_sources
from harness.core.console import log_info
from harness.core.errors import InputError, quote_values
from harness.evaluation.comparison import compare_run_groups, compare_slices
from harness.evaluation.run_groups import RunGroup, group_repeated_runs
from harness.options.fields import Sources, parse_list
from harness.options.sweep import build_scoring_spec
from harness.rendering.results import Results
from harness.rendering.system_names import format_full_system_names
from harness.storage.loading import flatten_source_paths


def execute_compare(options: CompareOptions) -> Results:
    """Return the paired differences B minus A, or with `--cascade` the curves of escalating from A to B."""
    paths_a, paths_b = flatten_source_paths(options.a), flatten_source_paths(options.b)
    scoring = build_scoring_spec(options)
    group_a = _load_run_group(options.a, paths_b, options)
    group_b = _load_run_group(options.b, paths_a, options)
    if options.cascade:
        return replace(_compare_as_cascade(group_a, group_b, options), paths=[*paths_a, *paths_b])
    comparison = compare_run_groups(group_a, group_b, scoring)
    if not comparison.tasks:
        raise InputError(
            f"{paths_a[0]} and {paths_b[0]} have no task in which both have {scoring.metric}. Choose another "
            "--metric; auroc needs probabilities."
        )
    slice_comparisons = []
    for column in parse_list(options.by):
        slice_comparisons += compare_slices(comparison, scoring, column)
    return Results(
        build_comparison_records(comparison, slice_comparisons),
        build_comparison_tables(comparison, slice_comparisons, scoring),
        [*paths_a, *paths_b],
        slice_records=[*map(build_slice_comparison_record, slice_comparisons)],
    )


def _compare_as_cascade(first: RunGroup, second: RunGroup, options: CompareOptions) -> Results:
    curves = compute_cascade_curves(first, second, build_scoring_spec(options))
    if options.figures and curves:
        first_name, second_name = format_full_system_names([first, second])
        charts = build_cascade_charts(curves, [f"{first_name} → {second_name}", second_name])
        files = write_figures(charts, Path(options.figures), OverwritePolicy(options))
        log_info(f"Wrote {len(files)} files in {options.figures}.")
    return Results(
        [build_cascade_record(first, curve) for curve in curves],
        list(build_cascade_tables(first, second, curves)),
        slice_records=[
            {"task": curve.task, **build_cascade_point_record(point)}
            for curve in curves
            for point in curve.points
        ],
    )


def _load_run_group(sources: Sources, other_paths: Sequence[Path], options: CompareOptions) -> RunGroup:
    """Return the only run group in `sources`. `other_paths` are the paths of the other system."""
    runs = read_sources(sources, options, reference_paths=other_paths)
    groups = group_repeated_runs(runs, pool_prompts=options.pool_prompts)
    if len(groups) > 1:
        raise InputError(
            f"There are {len(groups)} systems in {quote_values(flatten_source_paths(sources), 2)}. "
            "A and B must each be one run, one prediction file, or one system's repeated runs."
        )
    return groups[0]
