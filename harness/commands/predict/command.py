"""`harness predict`: writes the input rows in their original order, with predicted labels appended."""

import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path

from harness.commands.output_file import build_row_results, resolve_output_path
from harness.commands.overwrite_policy import Completeness, OverwritePolicy
from harness.commands.predict.added_columns import AddedColumns
from harness.commands.predict.options import PredictOptions
from harness.commands.predict.snapshot_guard import SnapshotGuardedSession
from harness.commands.prevalence.corpus import find_prediction_columns
from harness.commands.run.command import build_dry_run_results
from harness.core.config import SampleSpec
from harness.core.console import ProgressBar, warn_once
from harness.core.data_table import DataTable, RowCells
from harness.core.errors import InputError, RunAbortedError
from harness.core.serialization import hash_json
from harness.data.dataset import read_split
from harness.data.readers import open_table, wrap_in_memory_table
from harness.data.split import Split
from harness.evaluation.cascade import CascadePredictor
from harness.evaluation.planner import Planner
from harness.evaluation.predictors import JobResult, PredictionJob, Predictor, read_cached_result
from harness.evaluation.runner import preview_requests, run_job, validate_all_rounds
from harness.evaluation.session import Session
from harness.inference.request_queue import RequestQueue
from harness.options.fields import format_list
from harness.options.sweep import (
    build_data_spec,
    build_sample_spec,
    build_scheduler_config,
    expand_grid,
    parse_header,
)
from harness.rendering.results import Results
from harness.storage.predictions import UNANSWERED_REASON
from harness.tasks.shapes import DEFAULT_SHAPE


@dataclass(frozen=True)
class _InputFile:
    table: DataTable
    text_column: str
    limit: int | None
    chunk_size: int

    def iter_chunks(self, predictor: Predictor) -> Iterator[tuple[list[RowCells], Split]]:
        """Yield each chunk's raw rows, and the same rows as a split whose ids are their row indices."""
        remaining_rows = islice(self.table.read_rows(), self.limit)
        start = 0
        while rows := list(islice(remaining_rows, self.chunk_size)):
            split = read_split(
                self.table, predictor.benchmark, "input", self.text_column, unlabelled_rows=rows
            )
            yield rows, replace(split, ids=list(map(str, range(start, start + len(rows)))))
            start += len(rows)

    def count_rows(self) -> Completeness:
        """Return the row counts. Reading the whole file also finds a malformed row before any request."""
        completeness = Completeness.from_rows(self.table.read_rows(), self.limit)
        if not completeness.row_count:
            raise InputError(f"{self.table.name} has no rows to label.")
        return completeness


def execute_predict(options: PredictOptions) -> Results:
    if options.dry_run:
        return build_dry_run_results(preview_predict_requests(options), options.batch)
    with SnapshotGuardedSession(
        Path(options.runs_dir), build_scheduler_config(options), _hash_command(options), options.snapshot
    ) as session:
        predictor = _create_predictor(options, session)
        input_file = _open_input(options, predictor)
        output_path = resolve_output_path(options, "labelled")
        completeness = input_file.count_rows()
        added_columns = AddedColumns(predictor, input_file.table.header)
        rows = _iter_labelled_rows(input_file, predictor, session, added_columns, completeness)
        if output_path is None:
            results = build_row_results("Predictions", added_columns.header, list(rows))
        else:
            policy = OverwritePolicy(options)
            policy.check_answers(output_path, added_columns.header, completeness)
            try:
                policy.write_answers(output_path, added_columns.header, rows, completeness)
            except RunAbortedError as error:
                reasons = [*session.problems, str(error)]
                return Results([], problems=reasons, spent=session.spent)
            results = _build_summary(output_path, completeness.row_count, added_columns)
        predictor.close()
        return replace(results, problems=session.problems, spent=session.spent)


def preview_predict_requests(options: PredictOptions) -> Iterator[RequestQueue]:
    """Yield the request queues that `predict` would send, chunk by chunk, without sending anything."""
    with Session(Path(options.runs_dir), build_scheduler_config(options), dry_run=True) as session:
        predictor = _create_predictor(options, session)
        input_file = _open_input(options, predictor)
        completeness = input_file.count_rows()
        if output_path := resolve_output_path(options, "labelled"):
            header = AddedColumns(predictor, input_file.table.header).header
            OverwritePolicy(options).check_answers(output_path, header, completeness)
        _select_escalations(input_file, predictor, read_cached_result)
        for _, split in input_file.iter_chunks(predictor):
            yield from preview_requests([PredictionJob(predictor, split)], session)


def _hash_command(options: PredictOptions) -> str:
    """Return a hash that identifies reruns on the same input and output."""
    return hash_json([str(options.output), str(options.data)[:200]])[:16]


def _create_predictor(options: PredictOptions, session: Session) -> Predictor:
    if (options.text is None) == (options.data is None):
        raise InputError("Give either the file to label with --data, or one text with --text.")
    trials = expand_grid(options)
    if len(trials) > 1:
        raise InputError(
            "`harness predict` does not run a grid. Give --model, --prompt, --shots, --context, --escalate "
            "and --share one value each."
        )
    # --text-column applies to the user's files, not to a built-in benchmark's.
    text_column = None if options.labelled is None else options.text_column
    data_spec = replace(build_data_spec(options), data=options.labelled, text_column=text_column, header=())
    sample_spec = SampleSpec(build_sample_spec(options).tasks, limit=options.limit)
    checkpoint_directory = session.run_store.path / f".predict-{_hash_command(options)}"
    planner = Planner(data_spec, sample_spec, session, checkpoint_directory, options.chunk_size)
    return planner.plan(trials)[0].predictor


def _open_input(options: PredictOptions, predictor: Predictor) -> _InputFile:
    if options.text is not None:
        table = DataTable("--text", ["text"], lambda: iter([[options.text]]))
        return _InputFile(table, "text", limit=None, chunk_size=1)
    candidates = [options.text_column] if options.text_column else [predictor.benchmark.columns.text, "text"]
    if isinstance(options.data, str | Path):
        table = open_table(Path(options.data), candidates, parse_header(options))
    else:
        table = wrap_in_memory_table(options.data)
    text_column = table.find_first_column(*candidates) or candidates[0]
    table.get_column_index(text_column)  # This raises InputError if the column is missing.
    return _InputFile(table, text_column, options.limit, options.chunk_size or predictor.chunk_size)


def _select_escalations(
    input_file: _InputFile, predictor: Predictor, get_result: Callable[[PredictionJob], JobResult]
) -> None:
    """Let a cascade apply `--share` to the whole file, since a single chunk may be unrepresentative."""
    if isinstance(predictor, CascadePredictor):
        predictor.select_escalations((split for _, split in input_file.iter_chunks(predictor)), get_result)


def _iter_labelled_rows(
    input_file: _InputFile,
    predictor: Predictor,
    session: Session,
    added_columns: AddedColumns,
    completeness: Completeness,
) -> Iterator[RowCells]:
    """Yield each input row with its added cells, and count rows with a failed request in `completeness`."""
    if predictor.request_rounds > 1:
        _, first_split = next(input_file.iter_chunks(predictor))
        validate_all_rounds([PredictionJob(predictor, first_split)], session)
    _select_escalations(input_file, predictor, partial(run_job, session=session))
    progress = ProgressBar("labelling", completeness.row_count)
    for rows, split in input_file.iter_chunks(predictor):
        result = run_job(PredictionJob(predictor, split), session)
        if result.output.provenance.is_overlap_unchecked:
            warn_once(
                f"{predictor.system.name} has no record of some training texts, so those rows are not "
                "marked. To mark them, give its training data with --labelled or --benchmark."
            )
        predictions_by_task = result.predictions
        reasons_by_row = zip(*(task.reasons for task in predictions_by_task.values()), strict=True)
        completeness.unanswered_count += sum(
            UNANSWERED_REASON in reasons or "failed" in reasons for reasons in reasons_by_row
        )
        for row, added_cells in zip(rows, added_columns.build_cells(split, predictions_by_task), strict=True):
            yield [*row, *added_cells]
        progress.advance(len(rows))


def _build_summary(output_path: Path, row_count: int, added_columns: AddedColumns) -> Results:
    """Return the results that report the written file and its label distribution."""
    lines = [f"Wrote {row_count:,} rows to {output_path}."]
    for task, counts in added_columns.counts.items():
        parts = [f"{label} {count:,} ({count / row_count:.1%})" for label, count in counts.labels.items()]
        if counts.unlabelled_count:
            parts.append(f"and {counts.unlabelled_count:,} with no prediction")
        lines.append(f"{task}: {', '.join(parts)}.")
        if counts.escalated_count:
            lines.append(
                f"The second model received {counts.escalated_count:,} rows, and labelled "
                f"{counts.second_model_count:,}."
            )
    if added_columns.seen_count:
        lines.append(
            f"{added_columns.seen_count:,} rows are marked as seen in training, and are never scored."
        )
    lines.append(
        "The predicted label distribution can be far from the true prevalence. To estimate that, annotate "
        f"the rows from `{_format_sample_command(output_path, added_columns)}`, and give them to "
        "`harness estimate`."
    )
    record = {
        "path": str(output_path),
        "rows": row_count,
        "labels": {task: dict(counts.labels) for task, counts in added_columns.counts.items()},
    }
    return Results([record], paths=[output_path], text="\n".join(lines))


def _format_sample_command(output_path: Path, added_columns: AddedColumns) -> str:
    """Return the `harness sample` command for the first task, with the options that it cannot infer."""
    arguments = ["harness", "sample", "--data", str(output_path)]
    task, counts = next(iter(added_columns.counts.items()))
    if len(find_prediction_columns(added_columns.header)) > 1:
        arguments += ["--prediction-column", added_columns.prediction_columns[task]]
    if counts.shape is not DEFAULT_SHAPE:
        arguments += ["--kind", counts.shape.name]
    if unpredicted_labels := [label for label, count in counts.labels.items() if not count]:
        arguments += ["--labels", format_list(unpredicted_labels)]
    return shlex.join(arguments)
