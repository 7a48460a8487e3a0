"""A template's `label_names` (its verbalizer). Only the model sees them; results use the original labels."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.core.benchmark import Benchmark, TaskDefinition, normalize_label
from harness.core.errors import InputError, quote_values
from harness.data.split import Split
from harness.tasks import create_task_kind
from harness.tasks.kind import TaskKind


def build_renamed_kind(split: Split, task: str, names: Mapping[str, str]) -> TaskKind:
    """Return a kind for `task` that formats and parses its labels under the new `names`."""
    if not names:
        return split.kinds[task]  # All runs on the split then share one parser.
    benchmark = split.benchmark
    tasks = benchmark.tasks | {task: rename_task(split, task, names)}
    return create_task_kind(benchmark.model_copy(update={"tasks": tasks}), task)


def rename_task(split: Split, task: str, names: Mapping[str, str]) -> TaskDefinition:
    """Return the task as the model sees it. A label's index is the same as in the benchmark."""
    return split.kinds[task].rename_labels(names) if names else split.benchmark.tasks[task]


def resolve_label_names(
    label_names: Mapping[Any, Any], benchmark: Benchmark, template_path: Path
) -> dict[str, dict[str, str]]:
    """Return the new names by task and label, from the `label_names` of the template at `template_path`.

    An entry for a label applies to every task that has the label. An entry for a task is a nested mapping,
    which takes precedence in that task.
    """
    shared_names = {str(key): value for key, value in label_names.items() if not isinstance(value, Mapping)}
    names_by_task = {str(key): value for key, value in label_names.items() if isinstance(value, Mapping)}
    kinds = {task: create_task_kind(benchmark, task) for task in benchmark.tasks}
    try:
        if unknown_tasks := names_by_task.keys() - benchmark.tasks.keys():
            raise ValueError(
                f"{benchmark.name} has no task {quote_values(sorted(unknown_tasks))}. "
                f"Choose from: {quote_values(benchmark.tasks)}"
            )
        all_labels = [label for kind in kinds.values() for label in kind.answer_format.vocabulary]
        _validate_entries(shared_names, all_labels, benchmark.name)
        return {
            task: _resolve_task_label_names(task, kind, shared_names, names_by_task.get(task, {}))
            for task, kind in kinds.items()
        }
    except ValueError as error:
        raise InputError(f"In `label_names` of the template {template_path}, {error}.") from None


def _resolve_task_label_names(
    task: str, kind: TaskKind, shared_names: dict[str, Any], task_names: Mapping[Any, Any]
) -> dict[str, str]:
    """Return the new names of one task's labels. Raises ValueError if a name would be ambiguous."""
    labels = kind.answer_format.vocabulary
    task_entries = {str(label): name for label, name in task_names.items()}
    _validate_entries(task_entries, labels, f"the task {task!r}")
    entries = shared_names | task_entries
    names = {label: str(entries[label]).strip() for label in labels if label in entries}

    # `indexed_names` has the labels and their aliases, but not the word for the empty label set.
    indexed_names = kind.rename_labels(names).indexed_names
    indexed_names += [(names.get(label, label), index) for index, label in enumerate(labels)]
    index_by_key: dict[str, int] = {}
    for name, index in indexed_names:
        first_index = index_by_key.setdefault(normalize_label(name), index)
        if first_index != index:
            raise ValueError(
                f"{name!r} would stand for both {labels[first_index]!r} and {labels[index]!r} in "
                f"the task {task!r}. Give them names that differ in more than letter case"
            )
    return names


def _validate_entries(entries: Mapping[str, Any], labels: Sequence[str], owner: str) -> None:
    """Raise ValueError unless `entries` maps some of the `labels` of `owner` to single lines of text."""
    for label, name in entries.items():
        if label not in labels:
            raise ValueError(
                f"{owner} has no label {label!r}. Choose from: {quote_values(dict.fromkeys(labels))}"
            )
        if type(name) not in (str, int) or len(str(name).strip().splitlines()) != 1:
            raise ValueError(f"the name of {label!r} is {name!r}. Give it one line of text, in quotes")
