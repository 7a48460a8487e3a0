"""Counts a run's invalid responses by cause, gold label and slice, and measures their effect on macro-F1."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from harness.core.protocols import Message
from harness.parsing import INVALID_CAUSES
from harness.storage.predictions import MISSING_REASON, UNANSWERED_REASON, Predictions
from harness.storage.records import read_prompts

_MAX_COMMON_RESPONSES = 5
_MIN_COLLAPSE_FRACTION = 0.9  # of the valid responses


@dataclass(frozen=True)
class InvalidResponse:
    """One row of the --export file. The field names are its column names."""

    task: str
    id: str
    gold: str
    cause: str
    answer: str
    text: str
    prompt: Sequence[Message] | None


@dataclass(frozen=True)
class InvalidRate:
    sample_count: int
    invalid_count: int

    @property
    def rate(self) -> float:
        return self.invalid_count / self.sample_count


@dataclass(frozen=True)
class LabelCollapse:
    """Nearly every valid response is `label`, and class imbalance in the gold labels does not explain it."""

    label: str
    predicted_fraction: float
    gold_fraction: float


@dataclass(frozen=True)
class TaskAudit:
    """The invalid responses of one run on one task."""

    predictions: Predictions
    task: str
    overall: InvalidRate
    missing_count: int
    cause_counts: Mapping[str, int]  # of the invalid responses
    rule_counts: Mapping[str, int]  # of the valid responses, by the parser rule that matched
    by_gold_label: Mapping[str, InvalidRate]
    by_slice: Mapping[str, Mapping[str, InvalidRate]]  # by column and value
    macro_f1_by_policy: Mapping[str, float | None]  # for each policy of scoring an invalid response
    most_common_responses: Sequence[tuple[InvalidResponse, int]]  # each first occurrence, with its count
    label_collapse: LabelCollapse | None


@dataclass(frozen=True)
class AuditTotal:
    run_count: int
    overall: InvalidRate
    rule_counts: Mapping[str, int]  # the most frequent first


def audit_run(predictions: Predictions) -> list[TaskAudit]:
    """Return an audit for each task that has labelled samples."""
    tasks = [task for task in predictions.tasks if predictions.split.get_task_rows(task)]
    row_groups = {task: _group_most_common_responses(predictions, task) for task in tasks}
    # The examples of all tasks are loaded together, so that the stored prompts are read once.
    example_keys = [(task, rows[0]) for task in tasks for rows in row_groups[task]]
    examples = dict(zip(example_keys, _load_invalid_responses(predictions, example_keys), strict=True))
    return [
        _audit_task(predictions, task, [(examples[task, rows[0]], len(rows)) for rows in row_groups[task]])
        for task in tasks
    ]


def iter_invalid_responses(predictions: Predictions) -> Iterator[InvalidResponse]:
    keys = [(task, row) for task in predictions.tasks for row in _find_invalid_rows(predictions, task)]
    return _load_invalid_responses(predictions, keys)


def sum_audits(audits: Sequence[TaskAudit]) -> AuditTotal:
    rule_counts: Counter[str] = Counter()
    for audit in audits:
        rule_counts.update(audit.rule_counts)
    overall = InvalidRate(
        sample_count=sum(audit.overall.sample_count for audit in audits),
        invalid_count=sum(audit.overall.invalid_count for audit in audits),
    )
    run_count = len({audit.predictions for audit in audits})
    return AuditTotal(run_count, overall, dict(rule_counts.most_common()))


def _find_invalid_rows(predictions: Predictions, task: str) -> list[int]:
    """Return the indices of the rows with an invalid response, without the rows that are unanswered."""
    reasons = predictions.tasks[task].reasons
    return [row for row in predictions.find_invalid_rows(task) if reasons[row] != UNANSWERED_REASON]


def _group_most_common_responses(predictions: Predictions, task: str) -> list[list[int]]:
    """Return the row indices of each of the most frequent invalid responses, the largest group first."""
    task_predictions = predictions.tasks[task]
    rows_by_response = defaultdict(list)
    for row in _find_invalid_rows(predictions, task):
        rows_by_response[task_predictions.responses[row].strip(), task_predictions.reasons[row]].append(row)
    return sorted(rows_by_response.values(), key=len, reverse=True)[:_MAX_COMMON_RESPONSES]


def _load_invalid_responses(
    predictions: Predictions, keys: Sequence[tuple[str, int]]
) -> Iterator[InvalidResponse]:
    """Yield the response for each (task, row index) in `keys`, with its prompt if the run stores it."""
    split = predictions.split
    prompts = read_prompts(predictions.path, [(task, split.ids[row]) for task, row in keys])
    for task, row in keys:
        task_predictions, sample_id = predictions.tasks[task], split.ids[row]
        yield InvalidResponse(
            task=task,
            id=sample_id,
            gold=split.kinds[task].format_label(split.gold[task].labels[row]),
            cause=str(task_predictions.reasons[row]),
            answer=task_predictions.responses[row],
            text=split.texts[row],
            prompt=prompts.get((task, sample_id)),
        )


def _audit_task(
    predictions: Predictions, task: str, most_common_responses: Sequence[tuple[InvalidResponse, int]]
) -> TaskAudit:
    split, labels = predictions.split, predictions.tasks[task].labels
    kind, gold = split.kinds[task], split.gold[task]
    rows, invalid_rows = split.get_task_rows(task), _find_invalid_rows(predictions, task)
    reason_counts = Counter(reason for reason in predictions.tasks[task].reasons if reason)

    def compute_rates_by_value(column: Sequence[str]) -> dict[str, InvalidRate]:
        sample_counts = Counter(column[row] for row in rows)
        invalid_counts = Counter(column[row] for row in invalid_rows)
        return {
            value: InvalidRate(sample_counts[value], invalid_counts[value]) for value in sorted(sample_counts)
        }

    is_valid = kind.is_valid(labels)
    all_counts = kind.compute_confusion_counts(gold, labels, "error")
    valid_counts = kind.compute_confusion_counts(gold.take(is_valid), labels[is_valid])
    confusion_by_policy = {
        "error": all_counts,
        "miss": kind.compute_confusion_counts(gold, labels, "miss"),
        # A label stays in the average even if all of its samples have invalid responses.
        "valid_only": replace(valid_counts, is_present=all_counts.is_present),
    }
    can_score = predictions.can_score(task)
    by_gold_label = compute_rates_by_value([kind.format_label(label) for label in gold.labels.tolist()])
    valid_labels = [kind.format_label(label) for label in labels[is_valid & gold.is_labelled].tolist()]
    return TaskAudit(
        predictions,
        task,
        InvalidRate(len(rows), len(invalid_rows)),
        missing_count=reason_counts[MISSING_REASON] + reason_counts[UNANSWERED_REASON],
        cause_counts={cause: reason_counts[cause] for cause in INVALID_CAUSES},
        rule_counts={
            reason: count
            for reason, count in reason_counts.most_common()
            if reason not in (*INVALID_CAUSES, UNANSWERED_REASON, MISSING_REASON)
        },
        by_gold_label=by_gold_label,
        by_slice={name: compute_rates_by_value(column) for name, column in split.slices.items()},
        macro_f1_by_policy={
            policy: float(confusion.macro_f1) if can_score and confusion.support.any() else None
            for policy, confusion in confusion_by_policy.items()
        },
        most_common_responses=most_common_responses,
        label_collapse=_detect_label_collapse(valid_labels, by_gold_label),
    )


def _detect_label_collapse(
    predicted_labels: Sequence[str], by_gold_label: Mapping[str, InvalidRate]
) -> LabelCollapse | None:
    """Return a collapse if one label dominates and the rest are at most half as frequent as in the gold."""
    if not predicted_labels:
        return None
    [(label, count)] = Counter(predicted_labels).most_common(1)
    predicted_fraction = count / len(predicted_labels)
    gold_counts = {gold_label: rate.sample_count for gold_label, rate in by_gold_label.items()}
    gold_fraction = gold_counts.get(label, 0) / sum(gold_counts.values())
    if predicted_fraction < _MIN_COLLAPSE_FRACTION or 1 - predicted_fraction > (1 - gold_fraction) / 2:
        return None
    return LabelCollapse(label, predicted_fraction, gold_fraction)
