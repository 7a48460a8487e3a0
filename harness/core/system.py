"""The identity of a system: everything that determines its predictions, except the seed and the samples.

Repeated runs share one system. It is stored and hashed by field name, without the fields that have their
default value. A new field therefore changes no key, provided that its default reproduces the behaviour
without it. No field name or default in this module may change.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import MISSING, Field, dataclass, field, fields, is_dataclass, replace
from functools import cache, cached_property
from typing import Any

from pydantic import ConfigDict, TypeAdapter, with_config

from harness.core.benchmark import NONE_LABEL, Benchmark
from harness.core.config import ROMANISED, TrainingConfig
from harness.core.protocols import JsonDict
from harness.core.serialization import hash_json

SYSTEM_KEY_VERSION = 1

BASELINE_METHOD = "baseline"
SINGLE_TASK_METHOD = "fine-tuned single-task"
MULTI_TASK_METHOD = "fine-tuned multi-task"
ZERO_SHOT_METHOD = "zero-shot"
FEW_SHOT_METHOD = "few-shot"
ENSEMBLE_METHOD = "ensemble"
CASCADE_METHOD = "cascade"
OTHER_METHOD = "other"
METHODS = (
    BASELINE_METHOD,
    SINGLE_TASK_METHOD,
    MULTI_TASK_METHOD,
    ZERO_SHOT_METHOD,
    FEW_SHOT_METHOD,
    ENSEMBLE_METHOD,
    CASCADE_METHOD,
    OTHER_METHOD,
)


@dataclass(frozen=True)
class ModelId:
    name: str
    parameters: Mapping[str, Any] = field(default_factory=dict)  # its provider's `identity`, unmodified
    snapshot: str | None = None  # the name that the server reported with its responses


@dataclass(frozen=True)
class TaskWording:
    """The text that a prompt contains about one task."""

    question: str = ""
    descriptions: Mapping[str, str] = field(default_factory=dict)
    aliases: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    label_names: Mapping[str, str] = field(default_factory=dict)  # the template's names, which responses use
    none: str = NONE_LABEL
    template: str | None = None  # in a multi-label task, its name and a hash of the files that it then uses


TaskWordings = Mapping[tuple[str, str], TaskWording]  # by a component's `key_without_wording`, and task


@dataclass(frozen=True)
class PromptIdentity:
    """The prompt settings of a prompted system."""

    template: str  # its name and a hash of its text
    about: str | None = None  # None if a file does not record the text of its prompts
    wording: Mapping[str, TaskWording] = field(default_factory=dict)  # by evaluated task
    decode: str = "generate"
    shots: int = 0
    per_label: bool = False
    select: str = "fixed"  # Unlike the option's default, since stored keys omit "fixed".
    examples: str | None = None  # a hash of the rows that examples are drawn from
    calibrated: str | None = None  # a hash of the validation rows

    @property
    def template_stem(self) -> str:
        """The template's name without the hash."""
        return self.template.rpartition("-")[0]


@dataclass(frozen=True)
class TrainingIdentity:
    """The recipe, data and hyperparameters of a trained system."""

    recipe: str
    trained_on: str  # the benchmark's name, and a hash of the training and validation rows
    tuning: TrainingConfig = field(default_factory=TrainingConfig)
    augment: str | None = None
    embeddings: str | None = None
    train_size: int | None = None  # the number of training rows, which the seed samples
    copies: Mapping[str, int] = field(default_factory=dict)  # the augmented copies of a row, by its label
    where: tuple[str, ...] = ()  # the conditions on its training and validation rows, as `column=pattern`


@dataclass(frozen=True)
class ExternalMetadata:
    """The settings that an external prediction file reports."""

    shots: int | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class CascadeIdentity:
    """The first stage of a cascade. The system that holds this is the second stage."""

    first: System
    share: float  # the fraction of samples that are escalated: those on which `first` is least confident
    seed: int | None = None  # of a trained second stage; the run's seed is that of the first stage


@dataclass(frozen=True)
class EnsembleMember:
    """One run of an ensemble. It keeps its seed, since ensembles that share a run are not independent."""

    system: System
    seed: int | None = None

    @property
    def sort_key(self) -> tuple[str, int, str]:
        return self.system.name, self.seed or 0, self.system.key


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class System:
    """A model with all of its settings. `key` identifies it."""

    model: ModelId
    method: str
    context: tuple[str, ...] = ()
    text_column: str | None = None  # None for the benchmark's text column
    perturbation: str | None = None
    prompt: PromptIdentity | None = None
    training: TrainingIdentity | None = None
    stated: ExternalMetadata | None = None
    label_map: Mapping[str, str] = field(default_factory=dict)  # from its own labels to the benchmark's
    escalation: CascadeIdentity | None = None
    romaniser: str | None = None  # the library and version that produced the romanised context
    members: tuple[EnsembleMember, ...] = ()

    def __post_init__(self) -> None:
        # An ablation removes the context, and the result must equal the system that never had any.
        if self.romaniser and not any(ROMANISED in stage.context for stage in self.stages):
            object.__setattr__(self, "romaniser", None)

    @cached_property
    def key(self) -> str:
        return hash_json([SYSTEM_KEY_VERSION, serialize_without_defaults(self)])

    @cached_property
    def key_without_wording(self) -> str:
        """The key without the task wordings, which runs of one system on different tasks share."""
        return self.map_components(lambda component: component.replace_wording({})).key

    @cached_property
    def component_wordings(self) -> TaskWordings:
        return {
            (component.key_without_wording, task): wording
            for component in self.components
            for task, wording in component.wording.items()
        }

    @property
    def stages(self) -> list[System]:
        """The two stages of a cascade in order, or else only this system."""
        return [self.escalation.first, self] if self.escalation else [self]

    @property
    def components(self) -> list[System]:
        """The stages, with each ensemble replaced by its members."""
        components = []
        for stage in self.stages:
            components += [member.system for member in stage.members] or [stage]
        return components

    @property
    def is_trained_by_harness(self) -> bool:
        """Whether this is a trained model, or an ensemble of only trained models."""
        if self.members:
            return all(member.system.training for member in self.members)
        return self.training is not None

    @property
    def can_join_ensemble(self) -> bool:
        """False for an ensemble, whose members would count twice, and for a perturbed run.

        Each seed perturbs a text differently, so such runs do not predict on the same input.
        """
        return not (self.members or self.perturbation)

    @property
    def name(self) -> str:
        return " → ".join(stage.model.name for stage in self.stages)

    @property
    def is_paid(self) -> bool:
        """Whether any component is a remote API model."""
        return any("endpoint" in component.model.parameters for component in self.components)

    @property
    def shot_count(self) -> int | None:
        """The total number of few-shot examples, or None if it is unknown."""
        if self.prompt and not self.prompt.per_label:
            return self.prompt.shots
        return self.stated.shots if self.stated else None

    @property
    def wording(self) -> Mapping[str, TaskWording]:
        return self.prompt.wording if self.prompt else {}

    def get_label_names(self, task: str) -> Mapping[str, str]:
        return self.wording[task].label_names if task in self.wording else {}

    def replace_wording(self, wording: Mapping[str, TaskWording]) -> System:
        return replace(self, prompt=replace(self.prompt, wording=wording)) if self.prompt else self

    def map_components(self, transform: Callable[[System], System]) -> System:
        """Return a copy with `transform` applied to a cascade's first stage, to each member and to itself."""
        system = self
        if escalation := self.escalation:
            first = escalation.first.map_components(transform)
            system = replace(system, escalation=replace(escalation, first=first))
        if self.members:
            members = (
                replace(member, system=member.system.map_components(transform)) for member in self.members
            )
            system = replace(system, members=_sort_members(members))
        return transform(system)

    def replace_snapshots(self, snapshot: str | None, first_snapshot: str | None = None) -> System:
        """Return a copy with `snapshot` for its model, and `first_snapshot` for a cascade's first stage."""
        escalation = self.escalation
        if escalation:
            escalation = replace(escalation, first=escalation.first.replace_snapshots(first_snapshot))
        return replace(self, model=replace(self.model, snapshot=snapshot), escalation=escalation)


def strip_benchmark_fields(system: System) -> System:
    """Return `system` without what depends on the benchmark: wordings, few-shot pool and training data."""

    def strip_component(component: System) -> System:
        if prompt := component.prompt:
            calibrated = prompt.calibrated and "yes"
            prompt = replace(prompt, about=None, wording={}, examples=None, calibrated=calibrated)
        training = component.training and replace(component.training, trained_on="")
        return replace(component, prompt=prompt, training=training)

    return system.map_components(strip_component)


def build_ensemble_system(members: Iterable[EnsembleMember]) -> System:
    """Return the ensemble of `members`. Their order does not affect its key."""
    sorted_members = _sort_members(members)
    systems = [member.system for member in sorted_members]
    return System(
        model=ModelId(ENSEMBLE_METHOD),
        method=ENSEMBLE_METHOD,
        context=tuple(dict.fromkeys(name for system in systems for name in system.context)),
        text_column=next((system.text_column for system in systems if system.text_column), None),
        romaniser=next((system.romaniser for system in systems if system.romaniser), None),
        members=sorted_members,
    )


def _sort_members(members: Iterable[EnsembleMember]) -> tuple[EnsembleMember, ...]:
    return tuple(sorted(members, key=lambda member: member.sort_key))


def build_task_wordings(benchmark: Benchmark, tasks: tuple[str, ...]) -> dict[str, TaskWording]:
    """Return the wording that `benchmark` defines for each of `tasks`."""
    definitions = {task: benchmark.tasks[task] for task in tasks}
    return {
        task: TaskWording(
            definition.question, definition.descriptions, definition.aliases, none=definition.none
        )
        for task, definition in definitions.items()
    }


def serialize_without_defaults(value: Any) -> Any:
    """Return `value` as canonical JSON data: default fields are omitted, keys are sorted, and 0.0 is 0."""
    if is_dataclass(value):
        value = {
            value_field.name: getattr(value, value_field.name)
            for value_field in fields(value)
            if getattr(value, value_field.name) != _get_default(value_field)
        }
    if isinstance(value, Mapping):
        return {str(key): serialize_without_defaults(value[key]) for key in sorted(value, key=str)}
    if isinstance(value, list | tuple):
        return [serialize_without_defaults(item) for item in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def _get_default(dataclass_field: Field[Any]) -> Any:
    if dataclass_field.default_factory is MISSING:
        return dataclass_field.default
    return dataclass_field.default_factory()


def deserialize_system(stored: JsonDict) -> System:
    """Return the system that `serialize_without_defaults` stored. Raise ValueError if `stored` is invalid."""
    return _get_system_adapter().validate_python(stored)


@cache
def _get_system_adapter() -> TypeAdapter[System]:
    return TypeAdapter(System)
