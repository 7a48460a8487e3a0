"""`harness agreement`: loads the votes and the runs, and reports their agreement."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path

import numpy as np

from harness.commands.agreement.adjudication_sheet import build_disputed_rows
from harness.commands.agreement.analysis import AnnotationSet, analyze_agreement
from harness.commands.agreement.annotations import (
    NO_PREDICTION,
    build_candidate_annotator,
    has_votes,
    select_tasks_with_votes,
    select_unfiltered_split,
)
from harness.commands.agreement.annotator_test import ALT_TEST_EPSILONS
from harness.commands.agreement.options import AgreementOptions
from harness.commands.agreement.records import build_agreement_records, build_agreement_slice_records
from harness.commands.agreement.tables import build_agreement_tables
from harness.commands.overwrite_policy import OverwritePolicy
from harness.commands.sources import describe_incomplete_runs, read_sources
from harness.core.config import RunQuery
from harness.core.console import log_info, warn_once
from harness.core.errors import InputError, quote_values
from harness.data.dataset import open_dataset
from harness.data.slices import slice_by_filter
from harness.data.split import Split
from harness.options.groups import ReadOptions
from harness.options.sweep import build_run_query
from harness.rendering.results import Results
from harness.storage.external.headerless import open_external_table
from harness.storage.external.tables import read_external_table
from harness.storage.loading import flatten_source_paths
from harness.storage.predictions import Predictions


def execute_agreement(options: AgreementOptions) -> Results:
    epsilon = _parse_epsilon(options.epsilon)
    paths = flatten_source_paths(options.sources)
    read_options = _build_read_options(options)
    if data_annotations := _load_annotations_from_data(paths, read_options):
        annotation_sets = [data_annotations]
    else:
        annotation_sets = _load_annotations_from_runs(paths, read_options)
    slice_columns = build_run_query(read_options).slice_columns
    analyses = [analyze_agreement(annotations, epsilon, slice_columns) for annotations in annotation_sets]
    if options.export:
        _export_disputed_rows(Path(options.export), annotation_sets, OverwritePolicy(options))
    runs = [candidate.run for annotations in annotation_sets for candidate in annotations.candidates]
    return Results(
        [record for analysis in analyses for record in build_agreement_records(analysis)],
        [table for analysis in analyses for table in build_agreement_tables(analysis)],
        [run.path for run in runs],
        describe_incomplete_runs(runs),
        slice_records=[record for analysis in analyses for record in build_agreement_slice_records(analysis)],
    )


def _parse_epsilon(value: float | str) -> float:
    text = str(value).strip().lower()
    if text in ALT_TEST_EPSILONS:
        return ALT_TEST_EPSILONS[text]
    with suppress(ValueError):
        if 0 <= float(text) < 1:
            return float(text)
    presets = ", ".join(ALT_TEST_EPSILONS)
    raise InputError(f"--epsilon is {value!r}. Give {presets}, or a number that is at least 0 and below 1.")


def _build_read_options(options: AgreementOptions) -> ReadOptions:
    """Return the subset of `options` with which every command reads runs."""
    names = {option_field.name for option_field in fields(ReadOptions)}
    return ReadOptions(**{name: value for name, value in vars(options).items() if name in names})


def _load_annotations_from_data(paths: Sequence[Path], options: ReadOptions) -> AnnotationSet | None:
    """Return the votes of --benchmark or --data, or None if they must come from the runs at `paths`."""
    query = build_run_query(options)
    if not query.data.is_given:
        if paths:
            return None
        raise InputError("No source of votes is given. Give --benchmark or --data, or name a run.")
    dataset = open_dataset(query.data).copy_with_slice_columns(_list_referenced_columns(query))
    file_splits = dataset.read_unfiltered_splits()
    if not file_splits:
        raise InputError(f"The benchmark {dataset.benchmark.name} names no data. Give --data.")
    unfiltered_split = select_unfiltered_split(dataset, file_splits, query.samples.split)
    split = unfiltered_split or dataset.load_split(query.samples.split or "test")
    if paths and not has_votes(split):
        return None
    tasks = _select_tasks(split, query.samples.tasks)
    # The runs do not need the columns of --by and --where, since they are joined to rows that have them.
    runs = _read_runs(paths, replace(options, by=(), where=()), file_splits)
    annotation_set = _build_annotation_set(split, tasks, runs, excludes_ties=unfiltered_split is None)
    annotation_set = _apply_limit(annotation_set, query.samples.limit)
    for row_filter in query.row_filters:
        subset = slice_by_filter(annotation_set.split, row_filter)
        annotation_set = annotation_set.take(subset.split, subset.rows)
    return annotation_set


def _list_referenced_columns(query: RunQuery) -> list[str]:
    """Return the columns of --by and --where, and the parts of each crossed column such as A+B."""
    names = [*query.slice_columns, *(row_filter.column for row_filter in query.row_filters)]
    return [*names, *(part.strip() for name in names for part in name.split("+"))]


def _load_annotations_from_runs(paths: Sequence[Path], options: ReadOptions) -> list[AnnotationSet]:
    """Return an annotation set for each set of samples among the runs at `paths`."""
    runs_by_samples: dict[str, list[Predictions]] = defaultdict(list)
    for run in read_sources(paths, options):
        runs_by_samples[run.split.fingerprint].append(run)
    tasks = build_run_query(options).samples.tasks
    return _map_skipping_input_errors(
        lambda runs: _build_annotation_set_from_runs(runs, tasks), runs_by_samples.values()
    )


def _build_annotation_set_from_runs(runs: Sequence[Predictions], tasks: Sequence[str]) -> AnnotationSet:
    """`runs` have the same samples, so all of them use the votes of the latest run that stores any."""
    split = max(runs, key=lambda run: (has_votes(run.split), run.written_at or "")).split
    if not any(gold.votes for gold in split.gold.values()):
        raise InputError(
            f"{runs[0].path} has no annotators' votes. Give a --benchmark that lists their columns under "
            "`annotators`, and the --data that has them."
        )
    return _build_annotation_set(split, _select_tasks(split, tasks), runs, excludes_ties=True)


def _build_annotation_set(
    split: Split, tasks: Sequence[str], runs: Sequence[Predictions], *, excludes_ties: bool
) -> AnnotationSet:
    candidates = _map_skipping_input_errors(lambda run: build_candidate_annotator(run, split, tasks), runs)
    for candidate in candidates:
        if count := candidate.unmatched_count:
            warn_once(f"{candidate.run.path}: excluded {count:,} samples that are not in {split}.")
    return AnnotationSet(split, tasks, candidates, excludes_ties)


def _select_tasks(split: Split, requested_tasks: Sequence[str]) -> list[str]:
    """Return the tasks that have vote counts, and warn about the others."""
    tasks = select_tasks_with_votes(split, requested_tasks)
    all_tasks = split.benchmark.resolve_task_names(requested_tasks)
    if skipped_tasks := [task for task in all_tasks if task not in tasks]:
        warn_once(f"Skipped the tasks that have no vote counts: {quote_values(skipped_tasks)}.")
    return tasks


def _map_skipping_input_errors[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> list[Result]:
    """Return `function(item)` for each item, with a warning for each one that raises InputError.

    A directory may also hold runs of other tasks and data, so the error is raised only if every item fails.
    """
    results, errors = [], []
    for item in items:
        try:
            results.append(function(item))
        except InputError as error:
            errors.append(error)
    if errors and not results:
        raise errors[0]
    for reason in errors:
        warn_once(f"Skipped: {reason}")
    return results


def _apply_limit(annotation_set: AnnotationSet, limit: int | None) -> AnnotationSet:
    split, candidates = annotation_set.split, annotation_set.candidates
    if not limit or limit >= len(split):
        return annotation_set
    if not candidates:
        return replace(annotation_set, split=split.subsample(limit))
    # The runs are already subsampled to `limit`, and an independent subsample would share few of their rows.
    prediction_masks = [
        choices[:, 0] != NO_PREDICTION for candidate in candidates for choices in candidate.choices.values()
    ]
    rows = np.flatnonzero(np.any(prediction_masks, axis=0)).tolist()
    return annotation_set.take(replace(split.take(rows), limit=limit), rows)


def _read_runs(
    paths: Sequence[Path], options: ReadOptions, file_splits: Sequence[Split]
) -> list[Predictions]:
    unfiltered_runs = {
        path: run
        for path in paths
        if (run := _read_unfiltered_predictions(path, build_run_query(options), file_splits))
    }
    other_paths = [path for path in paths if path not in unfiltered_runs]
    other_runs = read_sources(other_paths, options) if other_paths else ()
    return [*unfiltered_runs.values(), *other_runs]


def _read_unfiltered_predictions(
    path: Path, query: RunQuery, file_splits: Sequence[Split]
) -> Predictions | None:
    """Return the table at `path` if it has a prediction for every row of a data file, or else None.

    Such a table includes the tied rows, so it matches no loaded split.
    """
    split_name = query.samples.split
    if len(file_splits) > 1 or split_name not in (None, "all"):
        file_splits = [split for split in file_splits if split.name == (split_name or "test")]
    if not file_splits or query.samples.limit or not path.is_file() or path.suffix.lower() == ".json":
        return None
    file_split = file_splits[0]
    # Predictions are read only for labelled rows, so the first attempt marks the tied rows as labelled.
    # That attempt fails if the table has a column of gold labels, which is validated against the split.
    fully_labelled_gold = {
        task: replace(gold, is_labelled=np.ones_like(gold.is_labelled))
        for task, gold in file_split.gold.items()
    }
    for split in (replace(file_split, gold=fully_labelled_gold), file_split):
        with suppress(InputError):  # `read_sources` then reads the table, or reports the error.
            table = open_external_table(path, split, query)
            run = read_external_table(path, table, split, query)
            if run.is_complete:
                return replace(run, base_directory=query.data.base_directory)
    return None


def _export_disputed_rows(
    path: Path, annotation_sets: Sequence[AnnotationSet], policy: OverwritePolicy
) -> None:
    if len(annotation_sets) > 1:
        raise InputError(
            "--export needs one set of samples, but these runs are on different samples. Name one run, or "
            "give their --data."
        )
    header, rows = build_disputed_rows(annotation_sets[0])
    policy.write_rows(path, header, rows)
    log_info(f"Wrote {len(rows):,} disputed rows to {path}.")
