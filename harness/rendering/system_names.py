"""The display names of systems in tables and charts. No system key or cache key depends on them."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path

from harness.core.config import TYPOS
from harness.core.system import (
    BASELINE_METHOD,
    CASCADE_METHOD,
    ENSEMBLE_METHOD,
    FEW_SHOT_METHOD,
    OTHER_METHOD,
    System,
)
from harness.core.text_normalization import find_common_string_prefix
from harness.data.perturbations import parse_perturbation_kind
from harness.data.split import format_context_name
from harness.evaluation.run_groups import RunGroup
from harness.rendering.table import truncate_end
from harness.storage.predictions import Predictions
from harness.storage.tiald_format import flatten_system_settings

_MAX_VALUE_CHARACTERS = 32
_QUALIFIER_BY_SETTING = {
    "calibrated": "calibrated",
    "perturb": "perturbed",
    "augment": "augmented",
    "reparsed": "reparsed",
    "frozen": "frozen",
}


def format_short_system_names(run_groups: Sequence[RunGroup]) -> list[str]:
    """Return a name for each run group, for a table that has columns for the method, shots and context.

    The model's name is followed by qualifiers in parentheses: the settings that change what its score
    means, and those that distinguish it from run groups that would otherwise be displayed identically.
    """
    template_names = shorten_template_names(run_group.system for run_group in run_groups)
    attributes = {run_group: _collect_attributes(run_group) for run_group in run_groups}
    groups_by_display_key: dict[Hashable, list[RunGroup]] = defaultdict(list)
    snapshots_by_model = defaultdict(set)
    for run_group in run_groups:
        groups_by_display_key[_build_display_key(run_group)].append(run_group)
        snapshots_by_model[run_group.system.model.name].add(run_group.system.model.snapshot)

    names = []
    for run_group in run_groups:
        model, prompt = run_group.system.model, run_group.system.prompt
        similar_groups = groups_by_display_key[_build_display_key(run_group)]
        templates = {group.system.prompt.template for group in similar_groups if group.system.prompt}
        qualifiers = [template_names[prompt.template]] if prompt and len(templates) > 1 else []
        qualifiers += _list_run_group_qualifiers(run_group)
        similar_attributes = [attributes[group] for group in similar_groups]
        qualifiers += _format_differing_attributes(attributes[run_group], similar_attributes)
        if model.snapshot and len(snapshots_by_model[model.name] - {None}) > 1:
            qualifiers.append(f"as {model.snapshot}")
        model_name = format_model_name(run_group)
        names.append(f"{model_name} ({', '.join(qualifiers)})" if qualifiers else model_name)
    return names


def format_full_system_names(run_groups: Sequence[RunGroup]) -> list[str]:
    """Return each run group's short name with its shots or method and its context: "gpt-4o, 5-shot"."""
    names = []
    for short_name, run_group in zip(format_short_system_names(run_groups), run_groups, strict=True):
        system = run_group.system
        parts = [short_name]
        if shot_count := format_shot_count(system):
            parts.append(f"{shot_count}-shot")
        elif system.method not in (BASELINE_METHOD, ENSEMBLE_METHOD, CASCADE_METHOD, OTHER_METHOD):
            parts.append(system.method.removeprefix("fine-tuned "))
        if system.context:
            parts.append(f"+{format_context_name(system.context)}")
        names.append(", ".join(parts))
    return names


def format_run_names(runs: Sequence[Predictions]) -> list[str]:
    """Return each run's full name, with the end of its path if another run has the same name and task."""
    system_names = format_full_system_names([RunGroup([run]) for run in runs])
    paths_by_name_and_task: dict[tuple[str, str], list[Path]] = defaultdict(list)
    for name, run in zip(system_names, runs, strict=True):
        for task in run.tasks:
            paths_by_name_and_task[name, task].append(run.display_path)

    run_names = []
    for name, run in zip(system_names, runs, strict=True):
        paths = {path for task in run.tasks for path in paths_by_name_and_task[name, task]}
        if other_paths := paths - {run.display_path}:
            name = f"{name} [{_find_unique_path_suffix(run.display_path, other_paths)}]"
        run_names.append(name)
    return run_names


def format_model_name(run_group: RunGroup) -> str:
    """Return the model's display name, or for a cascade both models' names joined by an arrow."""
    display_names = run_group.members[0].display_names
    return " → ".join(_format_stage_name(stage, display_names) for stage in run_group.system.stages)


def shorten_template_names(systems: Iterable[System]) -> dict[str, str]:
    """Return a short name by each template's stored name. The hash stays only where stems are equal."""
    stems = {system.prompt.template: system.prompt.template_stem for system in systems if system.prompt}
    stem_counts = Counter(stems.values())
    return {template: stem if stem_counts[stem] == 1 else template for template, stem in stems.items()}


def format_shot_count(system: System) -> str:
    """Return a count such as "5" or "2/label", "few" if it is unknown, or "" if shots do not apply."""
    if system.prompt and system.prompt.per_label:
        return f"{system.prompt.shots}/label"
    if system.shot_count is not None:
        return str(system.shot_count)
    return "few" if system.method == FEW_SHOT_METHOD else ""


def _format_stage_name(stage: System, display_names: Mapping[str, str]) -> str:
    """Return the name that the user chose, an ensemble's members, or the model's name without directories."""
    name = stage.model.name
    if stage.members and name not in display_names:
        member_counts = Counter(_format_stage_name(member.system, display_names) for member in stage.members)
        return " + ".join(
            member_name if count == 1 else f"{count} × {member_name}"
            for member_name, count in member_counts.items()
        )
    if display_name := display_names.get(name):
        return display_name
    return Path(name).name if Path(name).is_absolute() else name


def _find_unique_path_suffix(path: Path, other_paths: set[Path]) -> str:
    """Return the fewest trailing components of `path` that distinguish it from `other_paths`."""
    depth = 1
    while any(other_path.parts[-depth:] == path.parts[-depth:] for other_path in other_paths):
        depth += 1
    return Path(*path.parts[-depth:]).as_posix()


def _build_display_key(run_group: RunGroup) -> Hashable:
    """Return all that a table always shows about `run_group`. Groups with equal keys need disambiguation."""
    system = run_group.system
    qualifiers = _list_run_group_qualifiers(run_group)
    return format_model_name(run_group), system.method, format_shot_count(system), system.context, *qualifiers


def _list_run_group_qualifiers(run_group: RunGroup) -> list[str]:
    """Return the qualifiers that are always shown, including those of a cascade's first model."""
    qualifiers = _list_system_qualifiers(run_group.system)
    if escalation := run_group.system.escalation:
        first_system = escalation.first
        # A cascade's first model always gives probabilities, so "score" would add no information.
        first_qualifiers = [text for text in _list_system_qualifiers(first_system) if text != "score"]
        if first_system.context and first_system.context != run_group.system.context:
            first_qualifiers.append(f"+{format_context_name(first_system.context)}")
        if first_qualifiers:
            qualifiers.append(f"first {' '.join(first_qualifiers)}")
        qualifiers.append(f"{100 * escalation.share:g}% escalated")
    if run_group.is_overlap_unchecked:
        qualifiers.append("training overlap unchecked")
    return qualifiers


def _list_system_qualifiers(system: System) -> list[str]:
    """Return a short description of each non-default setting that changes what a score means."""
    settings = flatten_system_settings(system)
    values = [settings.get(setting) for setting in ("decode", "select", "text_column")]
    qualifiers = [str(value) for value in values if value not in (None, "generate", "rotate")]
    for setting, qualifier in _QUALIFIER_BY_SETTING.items():
        if settings.get(setting):
            qualifiers.append(qualifier + _format_perturbation_suffix(system, setting))
    if system.method == BASELINE_METHOD and settings.get("multi_task"):
        qualifiers.append("multi-task")
    if system.training and system.training.train_size:
        qualifiers.append(f"{system.training.train_size:,} rows")
    if system.training and system.training.where:
        qualifiers.append(f"trained on {settings['train_where']}")
    return qualifiers


def _format_perturbation_suffix(system: System, setting: str) -> str:
    """Return the perturbation kinds of `setting` after a colon, or "" for the default kind, typos."""
    augmentation = system.training.augment if system.training else None
    perturbations = {"perturb": system.perturbation, "augment": augmentation}.get(setting) or ""
    kinds = [parse_perturbation_kind(name) for name in perturbations.split("+")]
    return "" if kinds == [TYPOS] else f": {'+'.join(kinds)}"


def _collect_attributes(run_group: RunGroup) -> dict[str, str | None]:
    """Return as text every attribute that can distinguish run groups, with None where it does not apply."""
    system, tasks = run_group.system, run_group.split.benchmark.tasks
    settings = flatten_system_settings(system)
    if not system.stated:
        settings = {key: value for key, value in settings.items() if key not in ("wording", "snapshot")}
    if system.prompt:
        del settings["template"]
    attributes: dict[str, str | None] = {key: str(value) for key, value in settings.items()}
    attributes["model"] = system.name  # two models can have the same display name
    for task in tasks:
        prefix = f"{task} " if len(tasks) > 1 else ""
        wording = system.wording.get(task)
        aliases = {label: " / ".join(names) for label, names in wording.aliases.items()} if wording else {}
        attributes[f"{prefix}question"] = wording.question if wording else None
        attributes[f"{prefix}descriptions"] = _format_label_texts(wording.descriptions) if wording else None
        attributes[f"{prefix}none"] = wording.none if wording else None
        attributes[f"{prefix}aliases"] = _format_label_texts(aliases) if wording else None
    attributes["inputs"] = run_group.inputs_hash[:6]
    return attributes


def _format_label_texts(text_by_label: Mapping[str, str]) -> str:
    return "; ".join(f"{label}: {text_by_label[label]}" for label in sorted(text_by_label))


def _format_differing_attributes(
    attributes: Mapping[str, str | None], similar_attributes: Sequence[Mapping[str, str | None]]
) -> list[str]:
    """Return "name=value" for each attribute that has another value in any of `similar_attributes`."""
    qualifiers = []
    for name, value in attributes.items():
        other_values = {other.get(name, "") for other in similar_attributes} - {value, None}
        if value is not None and other_values:
            qualifiers.append(f"{name}={_abbreviate_value(value, other_values)}" if value else f"no {name}")
    return qualifiers


def _abbreviate_value(value: str, other_values: set[str | None]) -> str:
    """Return `value` or, if it is long, an excerpt at its first difference from each of `other_values`."""
    if len(value) <= _MAX_VALUE_CHARACTERS:
        return value
    difference_indices = {len(find_common_string_prefix(value, other or "")) for other in other_values}
    excerpts: list[str] = []
    excerpt_end = -1
    for difference_index in sorted(difference_indices):
        if difference_index < excerpt_end:
            continue
        word_start = value.rfind(" ", 0, difference_index) + 1
        start = max(word_start, difference_index - _MAX_VALUE_CHARACTERS // 2)
        ellipsis = "…" if start and not excerpts else ""
        excerpts.append(ellipsis + truncate_end(value[start:], _MAX_VALUE_CHARACTERS))
        excerpt_end = start + _MAX_VALUE_CHARACTERS - 1
    return "".join(excerpts)
