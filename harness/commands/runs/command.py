"""`harness runs`: lists the stored runs, or removes some of them."""

import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from itertools import groupby
from pathlib import Path

from harness.commands.runs.options import RunsOptions
from harness.core.console import warn_once
from harness.core.errors import InputError, NewerFormatError, UnregisteredKindError
from harness.core.protocols import JsonDict
from harness.data.split import format_context_name
from harness.evaluation.run_groups import RunGroup
from harness.inference.response_cache import ResponseCache
from harness.rendering.results import Results
from harness.rendering.system_names import format_full_system_names
from harness.rendering.table import MISSING_VALUE, Cell, Table, TableRow, build_cost_cell
from harness.storage.loading import flatten_source_paths
from harness.storage.manifest import MANIFEST_FILENAME, CorruptRunError, is_run_directory, read_manifest
from harness.storage.predictions import Predictions, sum_costs
from harness.storage.records import STORED_KEY_LENGTH
from harness.storage.run_reader import RunReader
from harness.storage.run_store import remove_run
from harness.storage.tiald_format import flatten_system_settings

_REQUEST_KEY_PATTERN = re.compile(rf"[0-9a-f]{{{STORED_KEY_LENGTH}}}")


def execute_runs(options: RunsOptions) -> Results:
    runs_directory = Path(options.runs_dir)
    requested_runs = flatten_source_paths(options.sources)
    stored_paths = sorted(manifest.parent for manifest in runs_directory.glob(f"*/{MANIFEST_FILENAME}"))
    if options.remove and not requested_runs:
        raise InputError("--remove needs the runs to remove. `harness runs` shows their ids.")
    requested_paths = [_resolve_run_path(name, stored_paths, runs_directory) for name in requested_runs]
    paths = list(dict.fromkeys(requested_paths)) or stored_paths

    runs, unreadable_statuses = _read_runs(paths, for_removal=options.remove)
    records = _build_records(sorted(runs, key=lambda run: str(run.written_at)), unreadable_statuses)
    if options.remove:
        notes = _remove_runs(paths, runs, runs_directory)
        return Results(records, [_build_table(records, "Removed", notes)])
    if not records:
        return Results([], text=f"There are no runs in {runs_directory} yet.")
    return Results(records, [_build_table(records, f"Runs in {runs_directory}", [])], paths)


def _resolve_run_path(name: Path, stored_paths: Sequence[Path], runs_directory: Path) -> Path:
    """Return the directory of the run `name`, which is a path, a directory name or a run id."""
    if is_run_directory(name):
        return name
    for path in stored_paths:
        if str(name) in (path.name, _get_run_id(path)):
            return path
    raise InputError(
        f"No run {name} exists in {runs_directory}. Give its directory, or the id that `harness runs` shows."
    )


def _get_run_id(path: Path) -> str:
    """Return the hash that ends the directory's name, or the whole name if the directory was renamed."""
    match = re.search(r"-([0-9a-f]{10})$", path.name)
    return match[1] if match else path.name


def _read_runs(paths: Sequence[Path], *, for_removal: bool) -> tuple[list[Predictions], dict[Path, str]]:
    """Return the readable runs, and the status of each unreadable one by path.

    With `for_removal`, a newer format or an unregistered kind is an error, since it cannot be verified that
    such a run's responses are in the cache.
    """
    reader = RunReader()
    runs = []
    unreadable_statuses = {}
    for path in paths:
        try:
            runs.append(reader.read_predictions(read_manifest(path)))
        except CorruptRunError:
            unreadable_statuses[path] = "damaged"
        except NewerFormatError:
            if for_removal:
                raise
            unreadable_statuses[path] = "newer format"
        except UnregisteredKindError as error:
            if for_removal:
                raise
            warn_once(str(error))
            unreadable_statuses[path] = "unregistered kind"
    return runs, unreadable_statuses


def _remove_runs(paths: Sequence[Path], runs: Sequence[Predictions], runs_directory: Path) -> list[str]:
    """Remove the runs at `paths`, and return notes on what is kept. `runs` are the readable ones."""
    with closing(ResponseCache(runs_directory, dry_run=True)) as cache:

        def is_recoverable(key: str, snapshot: str | None) -> bool:
            # A trained model's records have no request key, and cost nothing to recompute.
            return not _REQUEST_KEY_PATTERN.fullmatch(key) or cache.has_response(key, snapshot)

        for path in paths:
            remove_run(path, runs_directory, is_recoverable)
    notes = ["Their paid responses are kept, so repeating their commands sends no requests."]
    model_directories = {run.provenance.model_directory for run in runs}
    for directory in sorted(filter(None, model_directories)):
        if directory.exists():
            notes.append(f"The trained model stays in {directory}.")
    return notes


def _build_records(runs: Sequence[Predictions], unreadable_statuses: Mapping[Path, str]) -> list[JsonDict]:
    system_names = format_full_system_names([RunGroup([run]) for run in runs])
    records = [_build_run_record(run, name) for run, name in zip(runs, system_names, strict=True)]
    for path, status in unreadable_statuses.items():
        records.append({"id": _get_run_id(path), "path": str(path), "status": status})
    return records


def _build_run_record(run: Predictions, system_name: str) -> JsonDict:
    system = run.system
    costs = [task.cost for task in run.tasks.values()]
    return {
        "id": _get_run_id(run.path),
        "path": str(run.path),
        "status": "complete" if run.is_complete else "incomplete",
        "date": run.written_at,
        "cost": sum_costs(costs) if system.is_paid else sum(cost or 0.0 for cost in costs),
        "name": system_name,
        "model": system.name,
        "shots": system.shot_count,
        "context": format_context_name(system.context),
        "seed": run.seed,
        "benchmark": run.split.benchmark.name,
        "split": run.split.name,
        "limit": run.split.limit,
        "tasks": list(run.tasks),
        "settings": flatten_system_settings(system),
        "command": run.provenance.command,
    }


def _build_table(records: Sequence[JsonDict], title: str, notes: Sequence[str]) -> Table:
    """Return the list of runs, with a section for each combination of split and tasks."""
    rows: list[TableRow] = []
    sections: dict[int, str] = {}
    sorted_records = sorted(records, key=_format_section_title)
    for section_title, section_records in groupby(sorted_records, key=_format_section_title):
        sections[len(rows)] = section_title
        rows += map(_build_row, section_records)
    if any(record.get("cost") for record in records):
        notes = [*notes, "A run's cost covers all its responses, including those shared with other runs."]
    header = ["Id", "System", "Seed", "Status", "Date", "Cost"]
    return Table(title, header, rows, notes, sections).drop_empty_columns("Cost")


def _build_row(record: JsonDict) -> TableRow:
    if "name" not in record:  # The run is unreadable.
        return [record["id"], Path(record["path"]).name, "", record["status"], "", ""]
    seed = record["seed"]
    seed_cell = Cell(MISSING_VALUE) if seed is None else Cell(str(seed), value=seed)
    cost_cell = "" if record["cost"] == 0 else build_cost_cell(record["cost"])
    return [record["id"], record["name"], seed_cell, record["status"], record["date"][:10], cost_cell]


def _format_section_title(record: JsonDict) -> str:
    if "benchmark" not in record:
        return "unreadable"
    limit = f", limit {record['limit']}" if record["limit"] else ""
    return f"{record['benchmark']}, {record['split']} split{limit}: {', '.join(record['tasks'])}"
