"""Restriction of predictions to some tasks, to the subsample of --limit, or to a slice."""

from collections.abc import Container, Hashable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from harness.core.config import RunQuery
from harness.data.slices import SliceColumnResolver, slice_by_column, slice_by_filter
from harness.data.split import Split
from harness.storage.predictions import Predictions


def filter_by_tasks(runs: Sequence[Predictions], tasks: Sequence[str]) -> list[Predictions]:
    """Return the runs that have any of `tasks`, without their other tasks. Empty `tasks` selects all."""
    if not tasks:
        return list(runs)
    requested_tasks = {task.casefold() for task in tasks}
    filtered_runs = []
    for run in runs:
        matching_tasks = {task: run.tasks[task] for task in run.tasks if task.casefold() in requested_tasks}
        if matching_tasks:
            filtered_runs.append(replace(run, tasks=matching_tasks))
    return filtered_runs


def subsample_predictions(
    runs: Sequence[Predictions], limit: int | None, explicit_paths: Container[Path]
) -> list[Predictions]:
    """Return `runs`, with each run on a full split restricted to the subsample that `limit` selects.

    A restricted run that duplicates a complete run made with that limit is omitted, unless its path is in
    `explicit_paths`.
    """

    @cache
    def subsample_split(full_split: Split) -> tuple[Split, list[int]]:
        subsample = full_split.subsample(limit)
        row_by_id = {sample_id: row for row, sample_id in enumerate(full_split.ids)}
        return subsample, [row_by_id[sample_id] for sample_id in subsample.ids]

    limited_run_keys = {_build_run_key(run) for run in runs if run.split.limit and run.is_complete}
    subsampled_runs = []
    for run in runs:
        is_full_split = not (run.split.limit or run.split.excluded_row_count)
        if limit and limit < len(run.split) and is_full_split:
            run = run.take(*subsample_split(run.split))
            if _build_run_key(run) in limited_run_keys and run.path not in explicit_paths:
                continue
        subsampled_runs.append(run)
    return subsampled_runs


def _build_run_key(run: Predictions) -> Hashable:
    return run.system.key, run.seed, run.split.fingerprint, tuple(run.tasks)


def filter_predictions(runs: Sequence[Predictions], query: RunQuery) -> list[Predictions]:
    """Return `runs` on the rows that pass `query.row_filters`, with its slice columns and display names."""
    resolver = _create_column_resolver([run.split for run in runs], query)
    # These are cached so that runs on one split keep sharing one object.
    add_missing_columns = cache(resolver.add_missing_columns)
    apply_row_filter = cache(slice_by_filter)
    filtered_runs = []
    for run in runs:
        run = replace(
            run,
            split=add_missing_columns(run.split),
            display_names=dict(query.display_names),
            base_directory=query.data.base_directory,
        )
        for row_filter in query.row_filters:
            data_slice = apply_row_filter(run.split, row_filter)
            run = run.take(data_slice.split, data_slice.rows)
        filtered_runs.append(run)
    return filtered_runs


def validate_slices(split: Split, query: RunQuery) -> None:
    """Raise InputError unless `query` can filter and slice `split`. Call it before sending requests."""
    split = _create_column_resolver([], query).add_missing_columns(split)
    for row_filter in query.row_filters:
        split = slice_by_filter(split, row_filter).split
    for column in query.slice_columns:
        slice_by_column(split, column)


def slice_predictions(runs: Sequence[Predictions], column: str) -> list[Predictions]:
    """Return the predictions of each run on each slice of `column`, ordered by run."""
    slice_split = cache(slice_by_column)
    sliced_runs = []
    for run in runs:
        _, slices = slice_split(run.split, column)
        sliced_runs += [run.take(data_slice.split, data_slice.rows) for data_slice in slices]
    return sliced_runs


def _create_column_resolver(splits: Sequence[Split], query: RunQuery) -> SliceColumnResolver:
    filter_columns = [row_filter.column for row_filter in query.row_filters]
    return SliceColumnResolver([*filter_columns, *query.slice_columns], splits, query.data)
