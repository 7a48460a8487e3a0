"""Construction of a `System` from the `config` of an external prediction file."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from harness.core.compression import strip_compression_suffix
from harness.core.config import RunQuery
from harness.core.data_table import stringify_cell
from harness.core.paths import strip_base_directory
from harness.core.protocols import JsonDict
from harness.core.system import (
    FEW_SHOT_METHOD,
    METHODS,
    MULTI_TASK_METHOD,
    OTHER_METHOD,
    SINGLE_TASK_METHOD,
    ZERO_SHOT_METHOD,
    ExternalMetadata,
    ModelId,
    System,
    deserialize_system,
    serialize_without_defaults,
)
from harness.storage.migrations import migrate_format1_system

_NON_SETTING_KEYS = {
    "model_name",
    "prompt_type",
    "task",
    "train_field",
    "eval_field",
    "seed",
    "test_date",
    "evaluation_date",
    "date",
    "benchmark",
    "split",
    "limit",
    "status",
}
_METHOD_BY_PROMPT_STYLE = {"zero": ZERO_SHOT_METHOD, "few": FEW_SHOT_METHOD}


def build_external_system(path: Path, config: JsonDict, tasks: Sequence[str], query: RunQuery) -> System:
    """Return the system that `config` describes, or one named after `path` if it has no `model_name`."""
    display_path = Path(strip_base_directory(path, query.data.base_directory))
    system = _parse_system(display_path, config, tasks, query.reparse)
    return replace(system, label_map=dict(query.label_map)) if query.label_map else system


def _parse_system(path: Path, config: JsonDict, tasks: Sequence[str], reparse: bool) -> System:
    model_name = stringify_cell(config.get("model_name"))
    if model_name and (run_system := _parse_run_config(model_name, config)):
        return run_system
    if model_name:
        system, settings = _parse_tiald_config(model_name, config, tasks)
    else:
        system, settings = (
            System(ModelId(strip_compression_suffix(path).stem), OTHER_METHOD),
            {"file": str(path)},
        )
    if reparse:
        settings["reparsed"] = True
    shot_count = 0 if system.method == ZERO_SHOT_METHOD else None
    return replace(system, stated=ExternalMetadata(shot_count, settings))


def _parse_run_config(model_name: str, config: JsonDict) -> System | None:
    """Return the system if `config` comes from a run's predictions.json, and otherwise None."""
    if config.get("method") not in METHODS:
        return None
    with suppress(KeyError, TypeError, ValueError):
        if "system" in config:
            return deserialize_system(config["system"])
        system = migrate_format1_system(
            model_name, config["method"], str(config["context"]), config["shots"], config["settings"]
        )
        return deserialize_system(serialize_without_defaults(system))  # validates the types
    return None


def _parse_tiald_config(model_name: str, config: JsonDict, tasks: Sequence[str]) -> tuple[System, JsonDict]:
    """Return the system and its remaining settings from a `config` that TiALD's scripts wrote."""
    settings = {key: value for key, value in config.items() if key not in _NON_SETTING_KEYS}
    *context_fields, text_column = str(config.get("eval_field", "clean")).split("+")
    if text_column != "clean":
        settings["text_column"] = text_column
    train_field = config.get("train_field")
    if train_field and train_field != config.get("eval_field", train_field):
        settings["train_field"] = train_field
    style, *prompt_type_parts = str(config.get("prompt_type", "")).split("_")
    if style in _METHOD_BY_PROMPT_STYLE:
        method = _METHOD_BY_PROMPT_STYLE[style]
        context_fields = [part for part in prompt_type_parts if part != "shot"]
    elif "task" in config or "train_field" in config:
        method = MULTI_TASK_METHOD if len(tasks) > 1 else SINGLE_TASK_METHOD
        model_name = model_name.removeprefix("models/").removesuffix(f"_{tasks[0]}")
    else:
        method = OTHER_METHOD
        if "prompt_type" in config:
            settings["prompt_type"] = config["prompt_type"]
    context = tuple("description" if part == "desc" else part for part in context_fields if part)
    return System(ModelId(model_name), method, context), settings
