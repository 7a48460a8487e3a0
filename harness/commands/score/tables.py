"""The tables of scores: a summary of several runs, and each run's scores by class, slice and agreement."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from harness.core.config import Metric, ScoringSpec
from harness.data.split import format_context_name
from harness.evaluation.run_groups import RunGroup
from harness.evaluation.run_scores import (
    ClassificationReport,
    ClassScores,
    Misclassification,
    RunScores,
    VoteScores,
)
from harness.evaluation.scores import RunGroupScores, format_score_signature
from harness.rendering.score_cells import (
    EMPTY_SLICE_NAME,
    OVERLAP_UNCHECKED_NOTE,
    VOTE_DISTANCE_NOTE,
    build_absent_label_notes,
    build_caveat_notes,
    build_metric_notes,
    build_score_cell,
    format_metric_heading,
    format_metric_title,
    get_caveat_mark,
    get_primary_metric,
)
from harness.rendering.system_names import (
    format_full_system_names,
    format_run_names,
    format_short_system_names,
    format_shot_count,
)
from harness.rendering.table import (
    Cell,
    Note,
    Table,
    TableRow,
    build_count_cell,
    build_percent_cell,
    build_range_cell,
    build_rate_cell,
    truncate_end,
)
from harness.storage.predictions import Predictions


def build_summary_tables(
    runs: Sequence[RunScores], repeats: Sequence[RunGroupScores], notes: Sequence[str] = ()
) -> list[Table]:
    """Return, for each set of samples, a table of its runs and a table of their means over seeds.

    `repeats` has the scores of the run groups with several runs. `notes` are added to each table of runs.
    """
    names = format_short_system_names([run.scores.run_group for run in runs])
    runs_by_samples: dict[str, list[tuple[str, RunScores]]] = defaultdict(list)
    for name, run in zip(names, runs, strict=True):
        runs_by_samples[run.predictions.split.fingerprint].append((name, run))
    tables = []
    for fingerprint, named_runs in runs_by_samples.items():
        matching_repeats = [scores for scores in repeats if scores.run_group.split.fingerprint == fingerprint]
        group_by_run = {
            run: scores.run_group for scores in matching_repeats for run in scores.run_group.members
        }
        tables.append(_build_summary_table(named_runs, group_by_run, notes))
        if matching_repeats:
            tables.append(_build_repeats_table(matching_repeats))
    return tables


def build_run_detail_tables(runs: Sequence[RunScores], scoring: ScoringSpec) -> Iterator[Table]:
    """Yield each run's tables by class, by annotator agreement, of errors and by slice."""
    for name, run in _attach_run_names(runs):
        yield from _build_task_tables(name, run, scoring)
        yield from _build_slice_tables(name, run)


def build_run_slice_tables(runs: Sequence[RunScores]) -> Iterator[Table]:
    for name, run in _attach_run_names(runs):
        yield from _build_slice_tables(name, run)


def _build_summary_table(
    named_runs: Sequence[tuple[str, RunScores]],
    group_by_run: Mapping[Predictions, RunGroup],
    extra_notes: Sequence[str],
) -> Table:
    """`named_runs` are on the same samples. `group_by_run` has only the runs that are repeated."""
    runs = [run for _, run in named_runs]
    all_scores = [run.scores for run in runs]
    metric = get_primary_metric(all_scores)
    groups = [group_by_run.get(run.predictions, run.scores.run_group) for run in runs]
    rows: list[TableRow] = []
    for (name, run), group in zip(named_runs, groups, strict=True):
        system, seed = run.predictions.system, run.predictions.seed
        run_cells: TableRow = [
            Cell(name, footnote_marks=get_caveat_mark(group)),
            format_shot_count(system),
            format_context_name(system.context),
            "" if seed is None else str(seed),
        ]
        for score_cells in _iter_score_rows(run.scores, metric):
            rows.append([*run_cells, *score_cells])
            run_cells = [""] * len(run_cells)  # Only the first row of a run names it.
    header = ["Model", "Shots", "Context", "Seed", "Task", format_metric_heading(metric)]
    header += ["Micro-F1", "Accuracy", "AUROC", "ECE", "Invalid"]
    notes = [note for name, run in named_runs for note in _iter_run_notes(name, run)]
    notes += [*build_metric_notes(all_scores), *build_caveat_notes(groups), *extra_notes]
    path_notes = [Note(path=run.predictions.display_path) for run in runs]
    split = runs[0].predictions.split
    table = Table(f"{split}: {len(split):,} samples", header, rows, [*dict.fromkeys(notes), *path_notes])

    # The primary metric already has a column, which includes its confidence interval.
    redundant_columns = [format_metric_title(metric)]
    if len({run.predictions.seed for run in runs} - {None}) < 2:
        redundant_columns.append("Seed")
    if not any(task.probability_scores for scores in all_scores for task in scores.tasks.values()):
        redundant_columns += ["AUROC", "ECE"]
    return table.drop_empty_columns("Shots", "Micro-F1").drop_columns(*redundant_columns)


def _iter_score_rows(scores: RunGroupScores, metric: Metric) -> Iterator[TableRow]:
    """Yield the summary's cells from "Task" onwards, for each task and then for the mean over tasks."""
    for task, task_scores in scores.tasks.items():
        extra_metrics = scores.run_group.split.kinds[task].score_legend.extra_metrics
        auroc, calibration_error = task_scores.probability_scores or (None, None)
        yield [
            task,
            build_score_cell(scores, task, metric),
            build_percent_cell(task_scores.micro_f1) if "micro_f1" in extra_metrics else "",
            build_percent_cell(task_scores.accuracy),
            build_percent_cell(auroc),
            build_percent_cell(calibration_error),
            build_rate_cell(task_scores.invalid_rate),
        ]
    if len(scores.tasks) > 1 and scores.overall:
        yield ["mean", _build_mean_cell(scores, metric), "", "", "", "", ""]


def _build_mean_cell(scores: RunGroupScores, metric: Metric) -> Cell:
    return replace(build_score_cell(scores, None, metric), is_bold=True)


def _build_repeats_table(repeats: Sequence[RunGroupScores]) -> Table:
    metric = get_primary_metric(repeats)
    names = format_full_system_names([scores.run_group for scores in repeats])
    rows: list[TableRow] = []
    for name, scores in zip(names, repeats, strict=True):
        for index, (task, task_scores) in enumerate(scores.tasks.items()):
            range_cell: Cell | str = ""
            if estimate := scores.estimates.get(task):
                range_cell = build_range_cell([value for values in estimate.seed_values for value in values])
            rows.append(
                [
                    name if index == 0 else "",
                    task,
                    build_count_cell(task_scores.repeat_count),
                    build_score_cell(scores, task, metric),
                    build_percent_cell(task_scores.seed_sd),
                    range_cell,
                ]
            )
        if len(scores.tasks) > 1 and scores.overall:
            rows.append(["", "mean", "", _build_mean_cell(scores, metric), "", ""])
    note = Note(
        "These confidence intervals include the variance between seeds, which a single run's may not.",
        "Report these means.",
    )
    header = ["System", "Task", "Runs", format_metric_heading(metric), "Seed SD", "Range"]
    return Table("Means over seeds", header, rows, [note, *build_metric_notes(repeats)])


def _iter_run_notes(name: str, run: RunScores) -> Iterator[Note | str]:
    predictions, model = run.predictions, run.predictions.system.model
    for task, report in run.classification_reports.items():
        if metric_note := report.legend.metric_note:
            yield f"{task} {metric_note}"
    yield from build_absent_label_notes(predictions.split, run.classification_reports)
    for task, task_scores in run.scores.tasks.items():
        sample_count = task_scores.sample_count
        if task_scores.missing_count:
            yield (
                f"{name} is incomplete: {task_scores.missing_count:,} of {sample_count:,} responses for "
                f"{task} are missing."
            )
        elif routing := predictions.tasks[task].cascade_routing:
            yield (
                f"{name} escalated {routing.is_escalated.sum():,} of {sample_count:,} samples of {task}, and "
                f"the second model labelled {routing.is_answered_by_second.sum():,} of them."
            )
    if predictions.unscorable_reason:
        yield Note(f"{name} has no score: {predictions.unscorable_reason}.", "Run its command again.")
    elif model.snapshot not in (None, model.name):
        yield f"{model.name} was served by the snapshot {model.snapshot}."
    if predictions.provenance.is_overlap_unchecked:
        yield OVERLAP_UNCHECKED_NOTE


def _attach_run_names(runs: Sequence[RunScores]) -> Iterator[tuple[str, RunScores]]:
    return zip(format_run_names([run.predictions for run in runs]), runs, strict=True)


def _build_task_tables(name: str, run: RunScores, scoring: ScoringSpec) -> Iterator[Table]:
    for task in run.scores.tasks:
        title = f"{name}: {task}"
        if task in run.classification_reports:
            signature = format_score_signature([run.scores.run_group], scoring)
            yield _build_class_table(title, run.classification_reports[task], signature)
        if task in run.vote_scores and run.vote_scores[task].subset_scores:
            yield _build_votes_table(title, task, run.vote_scores[task])
        if task in run.misclassifications:
            yield _build_errors_table(title, run.misclassifications[task])


def _build_slice_tables(name: str, run: RunScores) -> Iterator[Table]:
    for task in run.scores.tasks:
        title = f"{name}: {task}"
        for column, scores_by_value in run.slices.items():
            yield _build_slice_table(title, column, task, scores_by_value)
            if bias_table := _build_bias_table(title, column, task, scores_by_value):
                yield bias_table


def _build_class_table(title: str, report: ClassificationReport, signature: str) -> Table:
    """Return the per-class precision, recall and F1, next to the confusion matrix."""
    rows: list[TableRow] = [
        [label, *_build_class_cells(scores), *map(build_count_cell, counts)]
        for (label, scores), counts in zip(report.per_class.items(), report.confusion_matrix, strict=True)
    ]
    padding = [""] * len(report.confusion_matrix[0])
    rows.append(["macro average", *_build_class_cells(report.macro), *padding])
    rows.append(["weighted average", *_build_class_cells(report.weighted), *padding])
    if "micro_f1" in report.legend.extra_metrics:
        rows.append(["micro average", *_build_class_cells(report.micro), *padding])
    notes: list[Note | str] = [Note(hint=signature)]
    if "exact_match" in report.legend.extra_metrics:
        notes.insert(0, f"Exact match: {build_percent_cell(report.accuracy).text}.")
    header = ["Gold label", "Precision", "Recall", "F1", "Samples", *report.confusion_columns]
    return Table(title, header, rows, notes)


def _build_class_cells(scores: ClassScores) -> TableRow:
    return [
        build_percent_cell(scores.precision),
        build_percent_cell(scores.recall),
        build_percent_cell(scores.f1),
        build_count_cell(scores.support),
    ]


def _build_slice_table(
    title: str, column: str, task: str, scores_by_value: Mapping[str, RunGroupScores]
) -> Table:
    metric = get_primary_metric(scores_by_value.values(), task)
    rows: list[TableRow] = [
        [
            value or EMPTY_SLICE_NAME,
            build_count_cell(task_scores.sample_count),
            build_score_cell(scores, task, metric),
            build_percent_cell(task_scores.accuracy),
            build_rate_cell(task_scores.invalid_rate),
        ]
        for value, scores in scores_by_value.items()
        if (task_scores := scores.tasks.get(task))
    ]
    header = [column, "Samples", format_metric_heading(metric), "Accuracy", "Invalid"]
    notes = build_metric_notes(list(scores_by_value.values()), task)
    return Table(f"{title}, by {column}", header, rows, notes).drop_columns(format_metric_title(metric))


def _build_bias_table(
    title: str, column: str, task: str, scores_by_value: Mapping[str, RunGroupScores]
) -> Table | None:
    """Return the subgroup, BPSN and BNSP AUCs of each slice (Borkan et al. 2019).

    Return None if the run has no probabilities, or if no slice has both positive and negative samples.
    """
    aucs_by_value = {
        value: aucs
        for value, scores in scores_by_value.items()
        if task in scores.tasks and (aucs := scores.tasks[task].bias_aucs)
    }
    if all(aucs.subgroup_auc is None for aucs in aucs_by_value.values()):
        return None
    rows: list[TableRow] = [
        [
            value or EMPTY_SLICE_NAME,
            build_percent_cell(aucs.subgroup_auc),
            build_percent_cell(aucs.bpsn_auc),
            build_percent_cell(aucs.bnsp_auc),
        ]
        for value, aucs in aucs_by_value.items()
    ]
    positive_label = next(iter(aucs_by_value.values())).positive
    note = (
        f"The AUCs are for {positive_label!r}, as defined by Borkan et al. 2019. A low BPSN AUC indicates "
        "false positives in the slice, and a low BNSP AUC indicates false negatives."
    )
    return Table(f"{title}, bias by {column}", [column, "Subgroup AUC", "BPSN AUC", "BNSP AUC"], rows, [note])


def _build_votes_table(title: str, task: str, vote_scores: VoteScores) -> Table:
    """Return the scores on the unanimous samples and on the disputed samples."""
    table = _build_slice_table(title, "annotators", task, vote_scores.subset_scores)
    distances = vote_scores.total_variation_distances
    if not distances:
        return table
    rows = [
        [*row, build_percent_cell(distances.get(subset))]
        for subset, row in zip(vote_scores.subset_scores, table.rows, strict=True)
    ]
    note = f"{VOTE_DISTANCE_NOTE} Over all samples it is {build_percent_cell(distances['all']).text}."
    return replace(table, header=[*table.header, "Distance"], rows=rows, notes=[*table.notes, note])


def _build_errors_table(title: str, errors: Sequence[Misclassification]) -> Table:
    rows: list[TableRow] = []
    for error in errors:
        confidence = "" if error.confidence is None else build_percent_cell(error.confidence, unit="%")
        rows.append([error.id, error.gold, error.predicted, confidence, truncate_end(error.text, 300)])
    if not errors:
        note = "No sample is misclassified."
    elif all(error.confidence is None for error in errors):
        note = "The errors are in the order of the split, since the run has no probabilities."
    else:
        note = "The most confident errors are first."
    header = ["Id", "Gold", "Predicted", "Confidence", "Text"]
    return Table(f"{title}, errors", header, rows, [note]).drop_empty_columns("Confidence")
