"""`harness audit`: reads runs, and reports or exports their invalid responses."""

from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path

from harness.commands.audit.analysis import InvalidResponse, audit_run, iter_invalid_responses
from harness.commands.audit.options import AuditOptions
from harness.commands.audit.records import build_audit_record
from harness.commands.audit.tables import build_audit_tables
from harness.commands.overwrite_policy import OverwritePolicy
from harness.commands.sources import read_sources
from harness.core.console import log_info
from harness.data.slices import build_crossed_column
from harness.options.fields import parse_list
from harness.rendering.results import Results
from harness.storage.predictions import Predictions


def execute_audit(options: AuditOptions) -> Results:
    runs = read_sources(options.sources, options)
    if slice_columns := parse_list(options.by):
        runs = [_select_slice_columns(run, slice_columns) for run in runs]
    if options.export:
        _export_invalid_responses(Path(options.export), runs, OverwritePolicy(options))
    audits = [audit for run in runs for audit in audit_run(run)]
    records = [build_audit_record(audit) for audit in audits]
    return Results(records, build_audit_tables(audits), [run.path for run in runs])


def _select_slice_columns(run: Predictions, names: Sequence[str]) -> Predictions:
    """Return `run` with only the slice columns `names`, each of which may be crossed, such as A+B."""
    columns = [build_crossed_column(run.split, name) for name in names]
    slices = {column.name: column.cells for column in columns}
    return replace(run, split=replace(run.split, slices=slices))


def _export_invalid_responses(path: Path, runs: Sequence[Predictions], policy: OverwritePolicy) -> None:
    header = ["path", *(field.name for field in fields(InvalidResponse))]
    rows = (
        [str(run.display_path), *vars(response).values()]
        for run in runs
        for response in iter_invalid_responses(run)
    )
    policy.write_rows(path, header, rows)
    log_info(f"Wrote the invalid responses to {path}.")
