"""The tables of `harness audit`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from harness.commands.audit.analysis import TaskAudit, sum_audits
from harness.commands.audit.records import describe_label_collapse
from harness.evaluation.run_groups import RunGroup
from harness.rendering.system_names import format_model_name, format_run_names
from harness.rendering.table import (
    Note,
    Table,
    TableRow,
    build_count_cell,
    build_percent_cell,
    build_rate_cell,
    truncate_end,
)

NamedAudits = Sequence[tuple[str, TaskAudit]]  # each with the name of its run

_RULES_NOTE = (
    "The last column counts the valid responses by the parser rule that matched: 'exact' is the label alone, "
    "'probability' is the most probable label, and 'given' is a label read directly from a prediction file."
)
_LATEX_OMISSION_REASON = (
    "LaTeX output has only the tables that cover all runs. For the tables of one run, audit that run alone."
)


def build_audit_tables(audits: Sequence[TaskAudit]) -> list[Table]:
    """Return the overview tables, and then two tables for each audit that has invalid responses."""
    runs = list(dict.fromkeys(audit.predictions for audit in audits))
    run_names = dict(zip(runs, format_run_names(runs), strict=True))
    named_audits = [(run_names[audit.predictions], audit) for audit in audits]
    invalid_audits = _select_with_invalid_responses(named_audits)
    detail_tables = []
    for name, audit in invalid_audits:
        detail_tables += [_build_breakdown_table(name, audit), _build_examples_table(name, audit)]
    if len({audit.predictions for _, audit in invalid_audits}) > 1:
        detail_tables = [
            replace(table, latex_omission_reason=_LATEX_OMISSION_REASON) for table in detail_tables
        ]
    return [*build_audit_overview_tables(named_audits), *detail_tables]


def build_audit_overview_tables(named_audits: NamedAudits) -> list[Table]:
    """Return the tables of warnings, of totals by model and of causes by run, without any that is empty."""
    tables = [
        _build_warnings_table(named_audits),
        _build_totals_table([audit for _, audit in named_audits]),
        _build_causes_table(named_audits),
    ]
    return [table for table in tables if table.rows]


def format_label_collapse_warning(audit: TaskAudit) -> str | None:
    """Return the warning, or None. The majority baseline gets none, since it predicts one label by design."""
    training = audit.predictions.system.training
    if audit.label_collapse is None or (training and training.recipe == "majority"):
        return None
    return describe_label_collapse(audit.label_collapse)


def _select_with_invalid_responses(named_audits: NamedAudits) -> NamedAudits:
    return [(name, audit) for name, audit in named_audits if audit.overall.invalid_count]


def _build_warnings_table(named_audits: NamedAudits) -> Table:
    rows: list[TableRow] = []
    for name, audit in named_audits:
        if audit.missing_count:
            message = f"The run is incomplete: {audit.missing_count:,} samples have no response."
            rows.append([name, audit.task, message])
        if warning := format_label_collapse_warning(audit):
            rows.append([name, audit.task, f"The run nearly always predicts one label: {warning}"])
    return Table("Warnings", ["System", "Task", "Warning"], rows)


def _build_totals_table(audits: Sequence[TaskAudit]) -> Table:
    audits_by_model = defaultdict(list)
    for audit in audits:
        audits_by_model[format_model_name(RunGroup([audit.predictions]))].append(audit)
    totals = {model: sum_audits(model_audits) for model, model_audits in audits_by_model.items()}
    rows: list[TableRow] = [
        [
            model,
            build_count_cell(total.run_count),
            build_count_cell(total.overall.sample_count),
            build_count_cell(total.overall.invalid_count),
            build_rate_cell(total.overall.rate),
            _format_counts(total.rule_counts),
        ]
        for model, total in sorted(totals.items(), key=lambda item: (-item[1].overall.rate, item[0]))
    ]
    header = ["Model", "Runs", "Responses", "Invalid", "Rate", "Valid, by rule"]
    return Table("Invalid responses, by model", header, rows, [_RULES_NOTE])


def _build_causes_table(named_audits: NamedAudits) -> Table:
    invalid_audits = _select_with_invalid_responses(named_audits)
    rows: list[TableRow] = [
        [
            name,
            audit.task,
            build_rate_cell(audit.overall.rate),
            _format_counts(audit.cause_counts),
            *map(build_percent_cell, audit.macro_f1_by_policy.values()),
        ]
        for name, audit in sorted(invalid_audits, key=lambda item: -item[1].overall.rate)
    ]
    notes = [
        "The F1 columns are macro-F1 with an invalid response counted as an error, counted only as a false "
        "negative (miss), and excluded."
    ]
    if len(invalid_audits) < len(named_audits):
        notes.append("Runs and tasks with no invalid response are not listed.")
    header = ["System", "Task", "Invalid", "Causes", "F1, error", "F1, miss", "F1, valid only"]
    return Table("Invalid responses, by cause", header, rows, notes)


def _format_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.items() if count)


def _build_breakdown_table(run_name: str, audit: TaskAudit) -> Table:
    rates_by_column = {"gold label": audit.by_gold_label, **audit.by_slice}
    rows: list[TableRow] = [
        [
            column,
            value,
            build_count_cell(rate.sample_count),
            build_count_cell(rate.invalid_count),
            build_rate_cell(rate.rate),
        ]
        for column, rates in rates_by_column.items()
        for value, rate in rates.items()
    ]
    header = ["By", "Value", "Samples", "Invalid", "Rate"]
    return Table(f"{run_name}, {audit.task}: invalid responses by gold label and slice", header, rows)


def _build_examples_table(run_name: str, audit: TaskAudit) -> Table:
    rows: list[TableRow] = [
        [
            build_count_cell(count),
            example.cause,
            truncate_end(example.answer.strip(), 60),
            example.id,
            truncate_end(example.text),
        ]
        for example, count in audit.most_common_responses
    ]
    notes: list[Note | str] = [Note(hint="--format json and --export include the full prompts.")]
    first_example, _ = audit.most_common_responses[0]
    if first_example.prompt:
        notes.insert(0, f"The first example's prompt ends with: {first_example.prompt[-1]['content'][-300:]}")
    header = ["Count", "Cause", "Response", "Example id", "Example text"]
    return Table(f"{run_name}, {audit.task}: most frequent invalid responses", header, rows, notes)
