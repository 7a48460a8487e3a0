"""The JSON records of `harness audit`."""

from collections.abc import Mapping

from harness.commands.audit.analysis import InvalidRate, LabelCollapse, TaskAudit
from harness.core.protocols import JsonDict


def build_audit_record(audit: TaskAudit) -> JsonDict:
    most_common_responses = [
        {
            "answer": example.answer.strip(),
            "cause": example.cause,
            "count": count,
            "id": example.id,
            "text": example.text,
            "prompt": example.prompt,
        }
        for example, count in audit.most_common_responses
    ]
    return {
        "path": str(audit.predictions.display_path),
        "model": audit.predictions.system.name,
        "task": audit.task,
        "n": audit.overall.sample_count,
        "invalid": audit.overall.invalid_count,
        "invalid_rate": audit.overall.rate,
        "missing": audit.missing_count,
        "causes": audit.cause_counts,
        "rules": audit.rule_counts,
        "by_gold": _build_rate_records(audit.by_gold_label),
        "by_slice": {column: _build_rate_records(rates) for column, rates in audit.by_slice.items()},
        "macro_f1": audit.macro_f1_by_policy,
        "commonest": most_common_responses,
        "warning": describe_label_collapse(audit.label_collapse) if audit.label_collapse else None,
    }


def describe_label_collapse(collapse: LabelCollapse) -> str:
    return (
        f"{collapse.predicted_fraction:.0%} of the valid responses are {collapse.label!r}, compared with "
        f"{collapse.gold_fraction:.0%} of the gold labels."
    )


def _build_rate_records(rates: Mapping[str, InvalidRate]) -> JsonDict:
    return {
        value: {"n": rate.sample_count, "invalid": rate.invalid_count, "rate": rate.rate}
        for value, rate in rates.items()
    }
