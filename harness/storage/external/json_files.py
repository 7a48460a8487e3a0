"""Reading of external prediction files in TiALD's JSON format."""

from pathlib import Path
from typing import Any

from harness.core.config import RunQuery
from harness.core.data_table import stringify_cell
from harness.core.errors import InputError, quote_values
from harness.core.protocols import JsonDict
from harness.data.split import TEXT_KEY_SOURCE, Split
from harness.storage.external.label_parsing import (
    build_label_map,
    has_no_missing_predictions,
    parse_external_predictions,
    parse_label_cells,
    warn_if_all_invalid,
)
from harness.storage.external.matching import resolve_external_ids, warn_if_matched_to_row_numbers
from harness.storage.external.system import build_external_system
from harness.storage.manifest import Provenance
from harness.storage.predictions import Predictions


def is_tiald_format(content: JsonDict) -> bool:
    """Return whether a JSON object has a key of TiALD's format. If not, it may be a table keyed by id."""
    return any(key == "config" or key.endswith("_predictions") for key in content)


def list_predicted_tasks(content: Any) -> list[str]:
    """Return the tasks for which `content`, a parsed JSON file, has a non-empty `<task>_predictions`."""
    if not isinstance(content, dict):
        return []
    keys = [key for key, value in content.items() if value and key.endswith("_predictions")]
    tasks = [key.removesuffix("_predictions") for key in keys]
    return [task for task in tasks if task not in ("missing", "invalid")]


def get_external_config(content: JsonDict) -> JsonDict:
    """Return the file's `config` object, or an empty dictionary if it has none."""
    config = content.get("config")
    return config if isinstance(config, dict) else {}


def read_external_json(
    path: Path, content: JsonDict, full_split: Split, limit: int | None, query: RunQuery
) -> Predictions:
    """Return the predictions in `content` for the subsample of `full_split` that `limit` selects."""
    label_map = build_label_map(query, full_split)
    config = get_external_config(content)
    predicted_tasks = list_predicted_tasks(content)
    is_from_run = "fingerprint" in config
    if is_from_run:
        full_split = _apply_run_ids(path, config, full_split)
    split = full_split.subsample(limit)
    if unknown_tasks := [task for task in predicted_tasks if task not in full_split.benchmark.tasks]:
        raise InputError(
            f"{path} has predictions for {quote_values(unknown_tasks)}, which is not a task of "
            f"{full_split.benchmark.name}. Give its --benchmark or --data."
        )
    if is_from_run and limit == config.get("limit") and config["fingerprint"] != split.fingerprint:
        raise InputError(
            f"{path} was made on other data than this {split}. Give the --data that it was made on."
        )

    system = build_external_system(path, config, predicted_tasks, query)
    tasks = {}
    for task, kind in split.kinds.items():
        if task not in predicted_tasks:
            continue
        cells, responses = _read_cells_and_responses(path, content, task, full_split, split)
        label_by_cell = {}
        if not query.reparse:
            label_by_cell = parse_label_cells(filter(None, cells), kind, label_map, exact_match=True)
        tasks[task] = parse_external_predictions(
            path, split, task, cells, label_by_cell, responses, query.reparse, system.get_label_names(task)
        )
        warn_if_all_invalid(path, kind, cells, tasks[task])
    if not is_from_run:
        warn_if_matched_to_row_numbers(path, full_split)
    seed = config.get("seed")
    return Predictions(
        path,
        system,
        split,
        tasks,
        is_complete=has_no_missing_predictions(tasks),
        seed=seed if is_from_run and isinstance(seed, int) else None,
        provenance=Provenance(is_overlap_unchecked=config.get("overlap_unchecked") is True),
    )


def _apply_run_ids(path: Path, config: JsonDict, full_split: Split) -> Split:
    """Return `full_split` with the ids and blocks of the run whose predictions.json has `config`."""
    key_source, run_limit = config.get("key_source"), config.get("limit")
    if key_source not in (None, TEXT_KEY_SOURCE):
        if not full_split.has_id_column:
            raise InputError(f"{path} has ids that {full_split} lacks. Give the --data that it was made on.")
        return full_split
    if full_split.benchmark.columns.id:
        return full_split
    run_split = full_split.subsample(run_limit if isinstance(run_limit, int) else None)
    is_same_data = run_split.fingerprint == config["fingerprint"]
    return full_split.use_row_numbers_as_ids(key_source) if is_same_data else full_split


def _read_cells_and_responses(
    path: Path, content: JsonDict, task: str, full_split: Split, split: Split
) -> tuple[list[str | None], list[str]]:
    """Return each sample's prediction (None if missing), and its raw response (default: the prediction)."""
    stored_predictions = content[f"{task}_predictions"]
    response_by_id = content.get(f"{task}_predictions_responses") or {}
    if not isinstance(stored_predictions, dict) or not isinstance(response_by_id, dict):
        raise InputError(f'{path}: {task}_predictions is not an object. Write it as {{"id": "label", ...}}.')
    ids = resolve_external_ids(path, stored_predictions, full_split)
    prediction_by_id = dict(zip(ids, stored_predictions.values(), strict=True))
    cells = [
        stringify_cell(prediction_by_id[sample_id]) if sample_id in prediction_by_id else None
        for sample_id in split.ids
    ]
    responses = [
        stringify_cell(response_by_id.get(sample_id, prediction_by_id.get(sample_id)))
        for sample_id in split.ids
    ]
    return cells, responses
