"""The JSON records of scores: those of a run or a run group, and those in the format of TiALD's script."""

from collections.abc import Mapping
from dataclasses import asdict
from datetime import datetime

from harness.commands.robustness.analysis import PerturbationResult
from harness.commands.robustness.records import build_perturbation_record
from harness.core.config import ScoringSpec
from harness.core.protocols import JsonDict
from harness.data.split import format_context_name
from harness.evaluation.metric_estimates import find_unmeasured_variance_source
from harness.evaluation.run_scores import ClassificationReport, ClassScores, RunScores, VoteScores
from harness.evaluation.scores import RunGroupScores, TaskScores, format_score_signature
from harness.storage.predictions import MISSING_REASON, UNANSWERED_REASON
from harness.storage.tiald_format import flatten_system_settings
from harness.tasks.kind import TaskKind

RecordsBySlice = Mapping[str, Mapping[str, JsonDict]]  # a run group's records, by slice column and value


def build_run_group_record(scores: RunGroupScores) -> JsonDict:
    """Return the settings and scores of a run group. `path` and `seed` are None if it has several runs."""
    group, overall = scores.run_group, scores.overall
    system, split = group.system, group.split
    settings = flatten_system_settings(system)
    single_run = group.members[0] if len(group.members) == 1 else None
    return {
        "path": str(single_run.display_path) if single_run else None,
        "model": system.name,
        "method": system.method,
        "shots": system.shot_count,
        "context": format_context_name(system.context),
        "decode": settings.get("decode"),
        "seed": single_run.seed if single_run else None,
        "benchmark": split.benchmark.name,
        "split": split.name,
        "limit": split.limit,
        "where": " and ".join(split.slice_conditions) or None,
        "left_out": split.excluded_row_count,
        "overlap_unchecked": group.is_overlap_unchecked,
        "complete": group.is_complete,
        "score": overall.value if overall else None,
        "score_ci": list(overall.confidence_interval) if overall else None,
        "interval_leaves_out": find_unmeasured_variance_source(group),
        "tasks": {
            task: _build_task_record(task_scores, split.kinds[task])
            for task, task_scores in scores.tasks.items()
        },
        "settings": settings,
    }


def _build_task_record(scores: TaskScores, kind: TaskKind) -> JsonDict:
    record: JsonDict = {
        "metric": str(scores.metric),
        "value": scores.score.value if scores.score else None,
        "ci": list(scores.score.confidence_interval) if scores.score else None,
        "seed_sd": scores.seed_sd,
        "macro_f1": scores.macro_f1,
        "micro_f1": scores.micro_f1,
        "accuracy": scores.accuracy,
        "weighted_f1": scores.weighted_f1,
        "invalid_rate": scores.invalid_rate,
        "n": scores.sample_count,
        "missing": scores.missing_count,
        "repeats": scores.repeat_count,
        "cost": scores.cost,
    }
    if scores.probability_scores:
        record |= scores.probability_scores._asdict()
    if scores.bias_aucs:
        record |= asdict(scores.bias_aucs)
    if "exact_match" in kind.score_legend.extra_metrics:
        record["exact_match"] = scores.accuracy
    return record


def build_run_scores_record(
    run: RunScores, scoring: ScoringSpec, perturbation_result: PerturbationResult | None = None
) -> JsonDict:
    """Return the record of one run: that of `build_run_group_record`, with the details of each task."""
    record = build_run_group_record(run.scores)
    record["sent"] = run.predictions.provenance.effective_parameters
    record["signature"] = format_score_signature([run.scores.run_group], scoring)
    add_slice_records(record, build_run_slice_records(run))
    for task, task_record in record["tasks"].items():
        if task in run.classification_reports:
            task_record |= _build_classification_record(run.classification_reports[task])
        if routing := run.predictions.tasks[task].cascade_routing:
            task_record["escalated"] = int(routing.is_escalated.sum())
            task_record["answered_by_second"] = int(routing.is_answered_by_second.sum())
        if task in run.vote_scores:
            task_record |= _build_votes_record(run.vote_scores[task], task)
        if task in run.misclassifications:
            task_record["errors"] = [asdict(error) for error in run.misclassifications[task]]
        if perturbation_result and task in perturbation_result.comparison.tasks:
            task_record["robustness"] = build_perturbation_record(perturbation_result, task)
    return record


def _build_votes_record(vote_scores: VoteScores, task: str) -> JsonDict:
    distances = vote_scores.total_variation_distances
    record: JsonDict = {"unanimous": None, "disputed": None, "vote_distance": distances.get("all")}
    for subset, scores in vote_scores.subset_scores.items():
        task_record = build_run_group_record(scores)["tasks"][task]
        record[subset] = task_record | {"vote_distance": distances.get(subset)}
    return record


def _build_classification_record(report: ClassificationReport) -> JsonDict:
    return {
        "macro_precision": report.macro.precision,
        "macro_recall": report.macro.recall,
        "weighted_precision": report.weighted.precision,
        "weighted_recall": report.weighted.recall,
        "per_class": {label: asdict(scores) for label, scores in report.per_class.items()},
        "confusion": report.confusion_matrix,
        "left_out": report.absent_labels,
    }


def build_run_slice_records(run: RunScores) -> RecordsBySlice:
    return {
        column: {value: build_run_group_record(scores) for value, scores in scores_by_value.items()}
        for column, scores_by_value in run.slices.items()
    }


def add_slice_records(record: JsonDict, slices: RecordsBySlice) -> None:
    """Add the key "slices" to each task of `record`, in place, with that task's part of `slices`."""
    for column, records_by_value in slices.items():
        for task, task_record in record["tasks"].items():
            task_record.setdefault("slices", {})[column] = {
                value: slice_record["tasks"][task]
                for value, slice_record in records_by_value.items()
                if task in slice_record["tasks"]
            }


def flatten_slice_records(slices: RecordsBySlice) -> list[JsonDict]:
    """Return a record for each slice, for flat formats such as CSV."""
    return [
        {"by": column, "slice": value, **record}
        for column, records_by_value in slices.items()
        for value, record in records_by_value.items()
    ]


def build_tiald_metrics_record(run: RunScores, config: JsonDict) -> JsonDict:
    """Return `config` and the run's metrics, under the keys that TiALD's evaluation script writes."""
    predictions = run.predictions
    record: JsonDict = {"config": config | {"evaluation_date": datetime.now().strftime("%Y%m%d_%H%M%S")}}
    missing_ids: dict[str, list[str]] = {}
    invalid_ids: dict[str, list[str]] = {}
    for task, scores in run.scores.tasks.items():
        invalid_rows = predictions.find_invalid_rows(task)
        for row in invalid_rows:
            is_missing = predictions.tasks[task].reasons[row] in (MISSING_REASON, UNANSWERED_REASON)
            ids_by_task = missing_ids if is_missing else invalid_ids
            ids_by_task.setdefault(task, []).append(predictions.split.ids[row])
        if task in run.classification_reports:
            report = run.classification_reports[task]
            record[f"{task}_metrics"] = _build_tiald_task_record(scores, report, len(invalid_rows))
    return record | {"missing_predictions": missing_ids, "invalid_predictions": invalid_ids}


def _build_tiald_task_record(
    scores: TaskScores, report: ClassificationReport, invalid_count: int
) -> JsonDict:
    per_class: JsonDict = {
        label: _build_tiald_class_record(class_scores) for label, class_scores in report.per_class.items()
    }
    per_class["accuracy"] = scores.accuracy
    record: JsonDict = {"accuracy": scores.accuracy}
    for name, average in (("macro", report.macro), ("weighted", report.weighted)):
        per_class[f"{name} avg"] = _build_tiald_class_record(average)
        record[f"{name}_f1"] = average.f1
        record[f"{name}_recall"] = average.recall
        record[f"{name}_precision"] = average.precision
    return record | {
        "per_class_metrics": per_class,
        "invalid_count": invalid_count,
        "invalid_rate": scores.invalid_rate,
        "total_samples": scores.sample_count,
    }


def _build_tiald_class_record(scores: ClassScores) -> JsonDict:
    return {
        "precision": scores.precision,
        "recall": scores.recall,
        "f1-score": scores.f1,
        "support": float(scores.support),
    }
