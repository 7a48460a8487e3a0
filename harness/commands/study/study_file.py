"""Parses a study file into steps, each with the options that it inherits from the top level."""

import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import MISSING, Field, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Union, get_args, get_origin

from harness.commands.registry import COMMANDS
from harness.commands.study.steps import STEP_KINDS, Step, StepKind, StepPhase, Study, get_command_fields
from harness.core.errors import InputError, quote_values
from harness.core.files import read_text
from harness.core.paths import expand_home, resolve_path

# These take one value, but are typed as Any because the Python API also accepts a DataFrame.
_DATA_SOURCE_OPTIONS = ("data", "labelled", "checked")
# The TOML tables of these options may have values of any type. Those of other options must have strings.
_UNTYPED_TABLE_OPTIONS = ("engine_arg", "copies")


def read_study(path: Path, runs_dir: Path | None) -> Study:
    """Return the study in the TOML file at `path`. `runs_dir`, if given, overrides the file's value."""
    try:
        top_level = _normalize_keys(tomllib.loads(read_text(path)))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}. Correct that line.") from None
    tables = top_level.pop("steps", None)
    if not (tables and isinstance(tables, list) and all(isinstance(table, dict) for table in tables)):
        raise InputError(
            f'{path} has no steps. Start each with [[steps]] and a line such as command = "run".'
        )
    max_cost = top_level.pop("max_cost", None)
    if max_cost is not None and not (type(max_cost) in (int, float) and max_cost >= 0):
        raise InputError(f"{path}: max_cost is {max_cost!r}. Give a number of dollars.")
    file_runs_dir = top_level.pop("runs_dir", "runs")
    runs_dir = runs_dir or expand_home(str(file_runs_dir))
    steps = [
        _parse_step(number, _normalize_keys(table), top_level, runs_dir, path.parent)
        for number, table in enumerate(tables, 1)
    ]
    for key in top_level:
        if key != "names" and not any(step.accepts_keyword(key) for step in steps):
            valid_keys = {name for step in steps for name in get_command_fields(step.command)}
            raise InputError(f"{path}: no step has the option {key!r}. {_suggest_key(key, valid_keys)}")
    names = [step.name for step in steps if step.name]
    if duplicates := [name for name in dict.fromkeys(names) if names.count(name) > 1]:
        raise InputError(
            f"{path}: several steps have the name {quote_values(duplicates)}. Give each a unique name."
        )
    return Study(steps, path.parent, resolve_path(runs_dir, path.parent), max_cost)


def _parse_step(
    number: int, table: dict[str, Any], top_level: Mapping[str, Any], runs_dir: Path, base_directory: Path
) -> Step:
    command = _resolve_command(number, table.pop("command", None))
    name = table.pop("name", None)
    option_fields, kind = get_command_fields(command), STEP_KINDS[command]
    inherited = {
        key: value for key, value in _map_top_level_keys(top_level, kind).items() if key in option_fields
    }
    keywords = inherited | table
    step = Step(
        number,
        command,
        name=str(name) if name else None,
        keywords=keywords,
        base_directory=base_directory,
        inherited_keys=frozenset(inherited.keys() - table.keys()),
    )
    _validate_keywords(step, option_fields)
    if "runs_dir" in option_fields:
        return replace(step, keywords=keywords | {"runs_dir": runs_dir})
    return step


def _validate_keywords(step: Step, option_fields: Mapping[str, Field[Any]]) -> None:
    for key, value in step.keywords.items():
        if key in ("runs_dir", "dry_run"):
            raise InputError(f"{step}: {key} applies to the whole study. Give it to `harness study`.")
        if key not in option_fields:
            raise InputError(f"{step} has no option {key!r}. {_suggest_key(key, option_fields)}")
        if expected := _describe_type_mismatch(value, option_fields[key]):
            raise InputError(f"{step}: {key} is {value!r}. Give {expected}.")
    required_keys = [key for key, option_field in option_fields.items() if option_field.default is MISSING]
    if step.kind.writes_once or step.kind.phase is StepPhase.PREPARE:
        required_keys.append("output")
    if missing_keys := [key for key in required_keys if key not in step.keywords]:
        raise InputError(f"{step} needs {quote_values(missing_keys)}. Add it to the step.")


def _resolve_command(step_number: int, value: object) -> str:
    """Return the command's name in the Python API. `value` may also be its name on the command line."""
    for name in STEP_KINDS:
        if value in (name, COMMANDS[name].cli_name):
            return name
    choices = ", ".join(COMMANDS[name].cli_name for name in STEP_KINDS)
    raise InputError(f"Step {step_number} has the command {value!r}. Choose from: {choices}.")


def _map_top_level_keys(top_level: Mapping[str, Any], kind: StepKind) -> dict[str, Any]:
    """Return the top-level values under the names by which a step of this `kind` inherits them."""
    mapping = kind.inherited_key_mapping
    renamed = {new_key: top_level[key] for key, new_key in mapping.items() if new_key and key in top_level}
    return renamed | {key: value for key, value in top_level.items() if key not in mapping}


def _describe_type_mismatch(value: Any, option_field: Field[Any]) -> str | None:
    """Return a description of what the option expects, or None if the type of `value` is acceptable.

    TOML values need this check because, unlike command-line arguments, they are not always strings.
    """
    annotation = option_field.type
    members = get_args(annotation) if get_origin(annotation) is Union else [annotation]
    types = {get_origin(member) or member for member in members}
    if isinstance(value, bool):
        return None if bool in types else "a value other than true or false"
    if types == {bool}:
        return "true or false, without quotes"
    if isinstance(value, dict):
        if Mapping not in types:
            return "a value, not a table"
        if option_field.name in _UNTYPED_TABLE_OPTIONS or all(
            isinstance(item, str) for item in value.values()
        ):
            return None
        return "a string for each key, and put quotes around a key that contains a dot"
    accepts_list = option_field.name not in _DATA_SOURCE_OPTIONS and not types.isdisjoint([Sequence, Any])
    if isinstance(value, list) and not accepts_list:
        return "one value, and add a step for each of the others"
    allowed_types = (str,) if types.isdisjoint([int, float]) else (str, int, float)
    items = value if isinstance(value, list) else [value]
    return None if all(type(item) in allowed_types for item in items) else "a string, in quotes"


def _normalize_keys(table: Mapping[str, Any]) -> dict[str, Any]:
    return {key.replace("-", "_"): value for key, value in table.items()}


def _suggest_key(key: str, valid_keys: Iterable[str]) -> str:
    if matches := get_close_matches(key, valid_keys, 1):
        return f"Did you mean {matches[0]!r}?"
    return "The valid keys are the command's options, which its --help lists."
