"""Run groups. A run group is one system's repeated runs on one split, and is the unit that tables report."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

from harness.core.system import System, TaskWording, TaskWordings, strip_benchmark_fields
from harness.data.split import Split
from harness.storage.predictions import Predictions, TaskPredictions

_POOLED_TEMPLATE_NAME = "pooled-prompts"  # This replaces the template in a group that has several.


@dataclass(frozen=True, eq=False)
class RunGroup:
    """Runs of one system on one split. They differ in their seed, tasks or (if pooled) prompt template."""

    members: Sequence[Predictions]

    @cached_property
    def system(self) -> System:
        """The members' common system, with the wording of every task that any member has."""
        systems = [member.system for member in self.members]
        if len(self.by_template) > 1:
            systems = [_strip_template(system) for system in systems]
        wordings_by_component: dict[str, dict[str, TaskWording]] = defaultdict(dict)
        for system in systems:
            for (component_key, task), wording in system.component_wordings.items():
                wordings_by_component[component_key][task] = wording

        def add_missing_wordings(component: System) -> System:
            wordings = wordings_by_component[component.key_without_wording]
            return component.replace_wording({**wordings, **component.wording})

        return systems[0].map_components(add_missing_wordings)

    @cached_property
    def by_template(self) -> dict[str, RunGroup]:
        """A subgroup for each prompt template, sorted by name. Only a pooled group has several."""
        members_by_template = defaultdict(list)
        for member in self.members:
            template = member.system.prompt.template if member.system.prompt else ""
            members_by_template[template].append(member)
        return {template: RunGroup(members_by_template[template]) for template in sorted(members_by_template)}

    @property
    def split(self) -> Split:
        return self.members[0].split

    @property
    def is_complete(self) -> bool:
        return all(member.is_complete for member in self.members)

    @property
    def is_overlap_unchecked(self) -> bool:
        """Whether some member's training texts were not checked for overlap with the split."""
        return any(member.provenance.is_overlap_unchecked for member in self.members)

    @cached_property
    def inputs_hash(self) -> str:
        """A hash of the system's inputs that the split's fingerprint does not cover."""
        return _hash_inputs(self.members[0])

    @cached_property
    def repeats(self) -> dict[str, dict[str, list[Predictions]]]:
        """The runs by labelled task and prompt template, sorted by seed.

        Runs with the same seed and the same predicted labels count once.
        """
        repeats: dict[str, dict[str, list[Predictions]]] = {}
        for task in self.split.benchmark.tasks:
            runs_by_template = {
                template: runs
                for template, subgroup in self.by_template.items()
                if (runs := _select_distinct_task_runs(subgroup.members, task))
            }
            if runs_by_template and self.split.gold[task].is_labelled.any():
                repeats[task] = runs_by_template
        return repeats

    @cached_property
    def tasks(self) -> dict[str, list[TaskPredictions]]:
        """Each labelled task's predictions, in the order of `get_task_runs`."""
        return {task: [run.tasks[task] for run in self.get_task_runs(task)] for task in self.repeats}

    def get_task_runs(self, task: str) -> list[Predictions]:
        """Return the distinct runs of `task`, sorted by prompt template and then by seed."""
        return [run for runs in self.repeats[task].values() for run in runs]

    def average_over_runs(self, task: str, get_value: Callable[[Predictions], float | None]) -> float | None:
        """Return the mean of `get_value` over seeds and then over prompt templates, ignoring None.

        Each template has the same weight, regardless of its number of seeds.
        """
        return average_ignoring_none(
            average_ignoring_none(map(get_value, runs)) for runs in self.repeats[task].values()
        )

    def take(self, split: Split, rows: list[int]) -> RunGroup:
        """Return the group restricted to the sample indices `rows`. `split` is the slice of those rows.

        A member with another key source than `split` keeps its own ids and blocks.
        """
        slices = {split.key_source: split}
        for member in self.members:
            if member.split.key_source not in slices:
                slices[member.split.key_source] = member.split.take_slice(rows, split.slice_conditions[-1])
        return RunGroup([member.take(slices[member.split.key_source], rows) for member in self.members])

    def can_score(self, task: str) -> bool:
        return all(member.can_score(task) for member in self.members if task in member.tasks)

    def matches_system(self, system: System, split: Split) -> bool:
        """Return whether this group is `system` on `split`, comparing only the tasks that both have."""
        return (
            split.fingerprint == self.split.fingerprint
            and system.key_without_wording == self.system.key_without_wording
            and _are_wordings_compatible(system.component_wordings, self.system.component_wordings)
        )


def group_repeated_runs(predictions: Iterable[Predictions], *, pool_prompts: bool = False) -> list[RunGroup]:
    """Return the deduplicated runs, grouped by system and data.

    An incomplete run forms a group by itself, so that it never enters an average. With `pool_prompts`, runs
    that differ in their prompt template are also grouped.
    """
    runs_by_key: dict[Hashable, dict[Predictions, TaskWordings]] = defaultdict(dict)
    for run in deduplicate_runs(predictions):
        system = _strip_template(run.system) if pool_prompts else run.system
        incomplete_path = None if run.is_complete else run.path
        key = system.key_without_wording, run.split.fingerprint, _hash_inputs(run), incomplete_path
        runs_by_key[key][run] = system.component_wordings
    return [group for runs in runs_by_key.values() for group in _group_by_wording(runs)]


def deduplicate_runs(predictions: Iterable[Predictions]) -> list[Predictions]:
    """Return the runs, keeping only the latest of those with equal requests and equal predictions.

    Duplicates arise because a benchmark edit that affects no prompt and no weight, such as a new slice, still
    changes the data's hashes.
    """
    latest_runs: dict[Hashable, Predictions] = {}
    for run in predictions:
        key = _build_deduplication_key(run) if run.written_at and run.is_complete else run
        latest_run = latest_runs.setdefault(key, run)
        if str(run.written_at) >= str(latest_run.written_at):
            latest_runs[key] = run
    return list(latest_runs.values())


def average_ignoring_none(values: Iterable[float | None]) -> float | None:
    """Return the mean of the values that are not None, or None if there are no such values."""
    known_values = [value for value in values if value is not None]
    return fmean(known_values) if known_values else None


def _strip_template(system: System) -> System:
    """Return `system` without its prompt template, and without the label names that the template assigned.

    The models of a cascade share one template, so it is also removed from the first model.
    """
    if not system.prompt:
        return system
    wordings = {
        task: replace(wording, label_names={}, template=None) for task, wording in system.wording.items()
    }
    escalation = system.escalation and replace(
        system.escalation, first=_strip_template(system.escalation.first)
    )
    prompt = replace(system.prompt, template=_POOLED_TEMPLATE_NAME, wording=wordings)
    return replace(system, prompt=prompt, escalation=escalation)


def _select_distinct_task_runs(runs: Sequence[Predictions], task: str) -> list[Predictions]:
    """Return the runs that have `task`, sorted by seed, with one for each seed and predicted labels."""
    distinct_runs: dict[object, Predictions] = {}
    for run in sorted(runs, key=lambda run: (run.seed or 0, run.path)):
        if task in run.tasks:
            key = run.path if run.seed is None else (run.seed, run.tasks[task].labels.tobytes())
            distinct_runs.setdefault(key, run)
    return list(distinct_runs.values())


def _hash_inputs(run: Predictions) -> str:
    system = run.system
    reads_another_column = system.text_column is not None and system.perturbation is None
    context = dict.fromkeys(name for stage in system.stages for name in stage.context)
    return run.split.hash_inputs(context, include_texts=reads_another_column)


def _are_wordings_compatible(first: TaskWordings, second: TaskWordings) -> bool:
    """Return whether the wordings are equal for every component and task that both have."""
    return all(first[key] == second[key] for key in first.keys() & second.keys())


def _group_by_wording(wordings_by_run: Mapping[Predictions, TaskWordings]) -> list[RunGroup]:
    """Return a group for each variant of the tasks' wordings.

    A run that has only some of the tasks is a member of every group that it is compatible with.
    """
    variants: list[dict[tuple[str, str], TaskWording]] = []
    for wordings in wordings_by_run.values():
        for variant in variants:
            if _are_wordings_compatible(variant, wordings):
                variant.update(wordings)
                break
        else:
            variants.append(dict(wordings))
    groups = []
    for variant in variants:
        members = []
        for run, wordings in wordings_by_run.items():
            if _are_wordings_compatible(variant, wordings):
                variant.update(wordings)
                members.append(run)
        groups.append(RunGroup(members))
    return groups


def _build_deduplication_key(run: Predictions) -> Hashable:
    system = strip_benchmark_fields(run.system).map_components(_strip_request_settings)
    task_hashes = tuple(
        (task, _hash_task_predictions(predictions)) for task, predictions in run.tasks.items()
    )
    return system.key, run.seed, run.split.fingerprint, task_hashes


def _strip_request_settings(component: System) -> System:
    """Return `component` without its template hash and model parameters.

    The request keys replace them, because only those show whether an edit changed the requests.
    """
    if not component.prompt:
        return component
    prompt = replace(component.prompt, template=component.prompt.template_stem)
    return replace(component, model=replace(component.model, parameters={}), prompt=prompt)


def _hash_task_predictions(predictions: TaskPredictions) -> Hashable:
    """Return the hashes of the request keys, the predicted labels and the probabilities."""
    probabilities = predictions.probabilities
    probabilities_hash = None if probabilities is None else hash(probabilities.tobytes())
    return predictions.request_keys_hash, hash(predictions.labels.tobytes()), probabilities_hash
