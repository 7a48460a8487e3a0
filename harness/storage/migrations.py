"""In-memory migration of format-1 data to the current format. The stored files are never modified."""

import re
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from harness.core.benchmark import Benchmark
from harness.core.config import TrainingConfig
from harness.core.errors import InputError
from harness.core.files import read_json
from harness.core.protocols import JsonDict
from harness.core.recipes import find_recipe_name
from harness.core.system import (
    BASELINE_METHOD,
    FEW_SHOT_METHOD,
    ZERO_SHOT_METHOD,
    ModelId,
    PromptIdentity,
    System,
    TrainingIdentity,
    build_task_wordings,
    serialize_without_defaults,
)
from harness.data.split import parse_context_name

FORMAT1_MODEL_DIRECTORY = "model"  # format 1 stores a trained model inside its run directory
_NUMBER_PATTERN = re.compile(r"-?\d+\.?\d*(?:e[-+]?\d+)?")


def migrate_format1_manifest(run_directory: Path, stored: JsonDict) -> JsonDict:
    """Return the format-2 equivalent of `stored`, the contents of a format-1 run.json."""
    benchmark = Benchmark.model_validate(stored["data"]["benchmark"])
    system = migrate_format1_system(**stored["system"])
    if system.prompt:
        wording = build_task_wordings(benchmark, tuple(stored["tasks"]))
        system = replace(system, prompt=replace(system.prompt, about=benchmark.about, wording=wording))
    if reported_models := stored.get("reported_models"):
        system = system.replace_snapshots(" + ".join(reported_models))
    migrated = stored | {"system": serialize_without_defaults(system)}
    if system.training and (run_directory / FORMAT1_MODEL_DIRECTORY).is_dir():
        migrated["trained_model"] = FORMAT1_MODEL_DIRECTORY
    elif system.training:
        migrated["overlap_unchecked"] = not _has_matching_sibling_model(run_directory, stored)
    return migrated


def migrate_format1_system(
    model: str, method: str, context: str, shots: int | None, settings: JsonDict
) -> System:
    """Return the system that format 1 described with one flat dictionary, `settings`.

    The settings that belong to neither the prompt nor the training are the model's parameters. The names of
    this function's parameters are keys of a format-1 run.json, so they must not change.
    """
    remaining = dict(settings)
    text_column, perturbation = remaining.pop("text_column", None), remaining.pop("perturb", None)
    prompt = training = None
    if method in (ZERO_SHOT_METHOD, FEW_SHOT_METHOD):
        prompt = PromptIdentity(
            remaining.pop("template"),
            decode=remaining.pop("decode"),
            calibrated=remaining.pop("calibrated", None),
        )
    if prompt and method == FEW_SHOT_METHOD:
        per_label = remaining.pop("shots_per_label")
        prompt = replace(
            prompt,
            shots=per_label or shots or 0,
            per_label=bool(per_label),
            select=remaining.pop("select"),
            examples=remaining.pop("examples"),
        )
    if not prompt and "trained_on" in remaining:
        config_names = [field.name for field in fields(TrainingConfig)]
        hyperparameters = {name: remaining.pop(name) for name in config_names if name in remaining}
        recipe = find_recipe_name(model) if method == BASELINE_METHOD else None
        training = TrainingIdentity(
            recipe or "encoder",
            remaining.pop("trained_on"),
            TrainingConfig(**hyperparameters),
            remaining.pop("augment", None),
            remaining.pop("embeddings", None),
        )
    context_fields = parse_context_name(context)
    return System(
        ModelId(model, remaining), method, context_fields, text_column, perturbation, prompt, training
    )


def to_legacy_scoring_system(system: System) -> System:
    """Return `system` as it is stored in a local `--decode score` run that forced a label on every sample.

    Such a run has no `probabilities` parameter. If it is complete, its command still reuses it.
    """
    parameters = dict(system.model.parameters)
    if parameters.get("probabilities") == "at the stated label":
        del parameters["probabilities"]
    return replace(system, model=replace(system.model, parameters=parameters))


def _has_matching_sibling_model(run_directory: Path, stored: JsonDict) -> bool:
    """Return whether a sibling run holds a model with the same training data and evaluation samples."""

    def get_data_hashes(manifest: JsonDict) -> tuple[str, str]:
        training = manifest["system"]["settings" if manifest["format"] == 1 else "training"]
        return training["trained_on"], manifest["data"]["fingerprint"]

    for model_directory in run_directory.resolve().parent.glob(f"*/{FORMAT1_MODEL_DIRECTORY}"):
        try:
            if get_data_hashes(read_json(model_directory.parent / "run.json")) == get_data_hashes(stored):
                return True
        except InputError, KeyError, TypeError:
            continue  # the sibling run is corrupt
    return False


def parse_stored_probabilities(stored: Any) -> list[float]:
    """Return the probabilities. Format 1 stored them as text if a provider gave NumPy or torch types."""
    if isinstance(stored, str):
        inside_brackets = stored.partition("[")[2].partition("]")[0]
        return [float(number) for number in _NUMBER_PATTERN.findall(inside_brackets)]
    if stored and isinstance(stored[0], str):
        return [float(_NUMBER_PATTERN.findall(item)[0]) for item in stored]
    return list(stored)
