"""The TiALD format: a run's predictions.json, which TiALD's official scorer can read.

Its `config` describes a system as one flat dictionary of settings, which the commands' JSON output also uses.
"""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from harness.core.files import write_json
from harness.core.protocols import SERVER_FINISH_REASONS, JsonDict
from harness.core.recipes import RECIPES
from harness.core.system import PromptIdentity, System, TrainingIdentity, serialize_without_defaults
from harness.data.split import format_context_name
from harness.storage.predictions import UNANSWERED_REASON, Predictions

PREDICTIONS_FILENAME = "predictions.json"
# These are omitted at their defaults, so that the settings of runs that were stored without them are stable.
_SETTINGS_OMITTED_AT_DEFAULT = ("accumulate", "average_weights")


def flatten_system_settings(system: System) -> JsonDict:
    """Return the settings of the model, prompt, training, cascade and ensemble as one dictionary."""
    label_map_setting = {"map": _format_label_pairs(system.label_map)} if system.label_map else {}
    if system.stated:
        return {**system.stated.settings, **label_map_setting}
    settings: JsonDict = {"text_column": system.text_column, **label_map_setting}
    if system.prompt:
        settings |= _flatten_prompt_settings(system.prompt)
    if system.training:
        settings |= _flatten_training_settings(system.training)
    if escalation := system.escalation:
        settings |= {"first": escalation.first.model.name, "share": escalation.share}
        settings |= {
            f"first.{name}": value for name, value in flatten_system_settings(escalation.first).items()
        }
        if escalation.first.context:
            settings["first.context"] = "+".join(escalation.first.context)
    if system.members:
        settings["members"] = ", ".join(
            f"{member.system.name} seed {member.seed or 0} {member.system.key[:6]}"
            for member in system.members
        )
    if system.perturbation:
        settings["perturb"] = system.perturbation
    if system.romaniser:
        settings["romaniser"] = system.romaniser
    if system.model.snapshot:
        settings["snapshot"] = system.model.snapshot
    parameters = serialize_without_defaults(system.model.parameters)  # as a stored run has them
    # A custom provider's parameter can have the same name as one of `settings`.
    model_settings = {
        f"model.{name}" if name in settings else name: value for name, value in parameters.items()
    }
    return model_settings | settings


def _format_label_pairs(value_by_label: Mapping[str, object]) -> str:
    """Return `value_by_label` in the syntax of its flag, such as `a=1,b=2`."""
    return ",".join(f"{label}={value_by_label[label]}" for label in sorted(value_by_label))


def _flatten_prompt_settings(prompt: PromptIdentity) -> JsonDict:
    settings: JsonDict = {"decode": prompt.decode, "template": prompt.template, "about": prompt.about}
    settings["wording"] = serialize_without_defaults(prompt.wording)
    if prompt.shots:
        settings["select"] = prompt.select
        settings["shots_per_label"] = prompt.shots if prompt.per_label else None
        settings["examples"] = prompt.examples
    if prompt.calibrated:
        settings["calibrated"] = prompt.calibrated
    return settings


def _flatten_training_settings(training: TrainingIdentity) -> JsonDict:
    settings: JsonDict = {"trained_on": training.trained_on}
    recipe = RECIPES.get(training.recipe)
    non_default_settings = serialize_without_defaults(training.tuning)
    for name, value in asdict(training.tuning).items():
        is_listed = name in non_default_settings or name not in _SETTINGS_OMITTED_AT_DEFAULT
        if is_listed and (recipe is None or name in recipe.supported_settings):
            settings[name] = value
    if training.where:
        settings["train_where"] = " and ".join(training.where)
    if training.recipe == "frozen":
        settings["frozen"] = True
    if training.train_size:
        settings["train_size"] = training.train_size
    if training.augment:
        settings["augment"] = training.augment
    if training.copies:
        settings["copies"] = _format_label_pairs(training.copies)
    if training.embeddings:
        settings["embeddings"] = training.embeddings
    return settings


def write_tiald_predictions(predictions: Predictions) -> None:
    """Write predictions.json in the run directory, with each task's labels and responses by sample id."""
    system, split = predictions.system, predictions.split
    content: JsonDict = {
        "config": {
            "model_name": system.name,
            "method": system.method,
            "shots": system.shot_count,
            "context": format_context_name(system.context),
            "settings": flatten_system_settings(system),
            "system": serialize_without_defaults(system),
            "overlap_unchecked": predictions.provenance.is_overlap_unchecked,
            "seed": predictions.seed,
            "benchmark": split.benchmark.name,
            "split": split.name,
            "limit": split.limit,
            "fingerprint": split.fingerprint,
            "status": "complete" if predictions.is_complete else "incomplete",
        }
    }
    if split.key_source:
        content["config"]["key_source"] = split.key_source
    for task, kind in split.kinds.items():
        content[f"{task}_predictions"] = {}  # TiALD's scorer needs every task's key
        if task not in predictions.tasks:
            continue
        reasons, responses = predictions.tasks[task].reasons, predictions.tasks[task].responses
        labels = predictions.tasks[task].labels.tolist()
        rows = [row for row in split.get_task_rows(task) if reasons[row] != UNANSWERED_REASON]
        if not predictions.unscorable_reason:
            content[f"{task}_predictions"] = {split.ids[row]: kind.format_label(labels[row]) for row in rows}
        # A server's error message is not a model's response, so a reader must never parse it as one.
        content[f"{task}_predictions_responses"] = {
            split.ids[row]: "" if reasons[row] in SERVER_FINISH_REASONS else responses[row] for row in rows
        }
    write_json(predictions.path / PREDICTIONS_FILENAME, content)


def has_intact_predictions_file(run_directory: Path) -> bool:
    """Return whether predictions.json exists and is not truncated, without parsing it.

    In indented JSON, the final brace is the only closing brace at the start of a line.
    """
    path = run_directory / PREDICTIONS_FILENAME
    return path.is_file() and path.read_bytes().rstrip().endswith(b"\n}")
