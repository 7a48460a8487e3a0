"""The steps of a study, their dependencies and their execution order."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import Field, dataclass, field, replace
from enum import IntEnum, auto
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.commands.registry import COMMANDS
from harness.core.capabilities import format_setting_flag
from harness.core.config import SCHEDULER_OPTIONS
from harness.core.console import warn_once
from harness.core.errors import HarnessError, InputError, format_flag
from harness.core.paths import resolve_path
from harness.core.protocols import UnsupportedSettingError
from harness.core.serialization import hash_json
from harness.options.fields import Options, get_option_fields, parse_list
from harness.options.paths import resolve_option_paths


class StepPhase(IntEnum):
    """The execution order of steps whose dependencies are met. Free steps precede billed ones."""

    PREPARE = auto()  # writes the data that the other steps are validated against
    TRAIN = auto()
    COMBINE = auto()  # creates runs from other runs
    RUN = auto()
    READ = auto()


@dataclass(frozen=True)
class StepKind:
    """How a command behaves as a step."""

    phase: StepPhase
    accepts_runs_without_model: bool = False  # If true, --rebuild can execute it.
    accepts_data_without_runs: bool = False  # If true, it is free, and is validated by executing it.
    writes_once: bool = False  # If true, it is skipped once its output exists, since users edit that file.
    # Maps a top-level key to the option that inherits it, or to None if the step does not inherit it.
    inherited_key_mapping: Mapping[str, str | None] = field(default_factory=dict)


# At the top level, `data` and `header` describe the benchmark, not the corpus that these steps read.
_CORPUS_KEY_MAPPING = {"data": "labelled", "header": None}
# At the top level, these keys configure classification, not captioning.
_CAPTION_KEY_MAPPING = dict.fromkeys(["model", "prompt", "limit", "max_tokens"])

# Only these commands can be steps.
STEP_KINDS = {
    "init": StepKind(StepPhase.PREPARE, writes_once=True),
    "caption": StepKind(StepPhase.PREPARE, inherited_key_mapping=_CAPTION_KEY_MAPPING),
    "train": StepKind(StepPhase.TRAIN),
    "ensemble": StepKind(StepPhase.COMBINE, accepts_runs_without_model=True),
    "run": StepKind(StepPhase.RUN),
    "ablate": StepKind(StepPhase.RUN, accepts_runs_without_model=True),
    "describe": StepKind(StepPhase.READ, accepts_data_without_runs=True),
    "prompt": StepKind(StepPhase.READ, accepts_data_without_runs=True),
    "agreement": StepKind(StepPhase.READ, accepts_data_without_runs=True),
    "score": StepKind(StepPhase.READ, accepts_runs_without_model=True),
    "audit": StepKind(StepPhase.READ, accepts_runs_without_model=True),
    "compare": StepKind(StepPhase.READ, accepts_runs_without_model=True),
    "leaderboard": StepKind(StepPhase.READ, accepts_runs_without_model=True),
    "report": StepKind(StepPhase.READ, accepts_runs_without_model=True),
    "predict": StepKind(StepPhase.READ, inherited_key_mapping=_CORPUS_KEY_MAPPING),
    "sample": StepKind(StepPhase.READ, writes_once=True, inherited_key_mapping=_CORPUS_KEY_MAPPING),
    "estimate": StepKind(StepPhase.READ, inherited_key_mapping=_CORPUS_KEY_MAPPING),
}

# These options do not affect which runs a step creates.
_OPTIONS_EXCLUDED_FROM_KEY = {
    "names",
    "output",
    "runs_dir",
    "metric",
    "invalid",
    "by",
    "where",
    "max_cost",
    "checkpoint_interval",
    *SCHEDULER_OPTIONS,
}


@dataclass(frozen=True, eq=False)
class Step:
    number: int  # the position in the file, from 1
    command: str  # its name in the Python API
    name: str | None  # by which other steps can refer to its runs
    keywords: Mapping[str, Any]  # as in the file, with unresolved paths
    base_directory: Path  # of the study file
    inherited_keys: frozenset[str] = frozenset()  # the `keywords` that come from the top level of the file

    def __str__(self) -> str:
        return f"Step {self.number} ({self.name or COMMANDS[self.command].cli_name})"

    @property
    def kind(self) -> StepKind:
        return STEP_KINDS[self.command]

    @property
    def phase(self) -> StepPhase:
        is_read_only = self.kind.phase is StepPhase.RUN and "model" not in self.keywords
        return StepPhase.READ if is_read_only else self.kind.phase

    @property
    def has_model(self) -> bool:
        return self.phase in (StepPhase.TRAIN, StepPhase.RUN)

    @property
    def creates_runs(self) -> bool:
        return self.has_model or self.phase is StepPhase.COMBINE

    @property
    def model_keys(self) -> list[str]:
        """The step's keywords whose value may name a step that creates models."""
        if self.phase is StepPhase.TRAIN:
            return []
        return [key for key in ("model", "escalate") if key in self.keywords]

    @property
    def output_exists(self) -> bool:
        output = self.keywords.get("output")
        return output is not None and resolve_path(output, self.base_directory).exists()

    @property
    def key(self) -> str:
        """A hash of the options that determine the step's runs. It names the stored list of those runs."""
        keywords = {
            key: value
            for key, value in sorted(self.keywords.items())
            if key not in _OPTIONS_EXCLUDED_FROM_KEY
        }
        return hash_json([self.command, keywords])[:16]

    def accepts_keyword(self, keyword: str) -> bool:
        return keyword in get_command_fields(self.command)

    def build_options(self, **overrides: Any) -> Options:
        """Return the command's options, with paths resolved against the study file's directory."""
        options = COMMANDS[self.command].options_class(**{**self.keywords, **overrides})
        return resolve_option_paths(options, self.base_directory)

    def call_with_supported_options[Result](
        self, function: Callable[[Options], Result], **overrides: Any
    ) -> Result:
        """Return `function(options)`, without the top-level options that no model of this step supports.

        A command raises UnsupportedSettingError before it spends anything, so it is safe to call again.
        """
        try:
            return function(self.build_options(**overrides))
        except UnsupportedSettingError as error:
            flag = format_setting_flag(error.setting)
            key = next((key for key in self.inherited_keys if format_flag(key) == flag), None)
            if key is None:
                raise
            warn_once(f"{self} omits the top-level {key}: {error.reason}.")
        keywords = {name: value for name, value in self.keywords.items() if name != key}
        step = replace(self, keywords=keywords, inherited_keys=self.inherited_keys - {key})
        return step.call_with_supported_options(function, **overrides)


def get_command_fields(command: str) -> dict[str, Field[Any]]:
    """Return the option fields of `command`, by name."""
    return {
        option_field.name: option_field for option_field in get_option_fields(COMMANDS[command].options_class)
    }


@contextmanager
def attribute_errors_to_step(step: Step) -> Iterator[None]:
    """Prefix the message of any HarnessError with the step's number and name."""
    try:
        yield
    except HarnessError as error:
        error.args = (f"{step}: {error}",)
        raise


@dataclass(frozen=True)
class Study:
    steps: Sequence[Step]  # in the order of the file
    base_directory: Path  # of the study file
    runs_dir: Path  # resolved against `base_directory`
    max_cost: float | None

    @cached_property
    def ordered_steps(self) -> list[Step]:
        """The steps in topological order, with ties broken by phase and then by position in the file."""
        pending = {step: self.find_dependencies(step) for step in self.steps}
        ordered = []
        while pending:
            ready = [
                step for step, dependencies in pending.items() if pending.keys().isdisjoint(dependencies)
            ]
            if not ready:
                cycle = ", ".join(str(step) for step in pending if step.creates_runs)
                raise InputError(f"These steps have a circular dependency: {cycle}. Correct their `sources`.")
            next_step = min(ready, key=lambda step: step.phase)
            ordered.append(next_step)
            del pending[next_step]
        return ordered

    def find_dependencies(self, step: Step) -> list[Step]:
        """Return the steps whose runs `step` can refer to."""
        producers = [other for other in self.steps if other.creates_runs]
        if step.phase is StepPhase.READ:
            return producers
        sources = parse_list(step.keywords.get("sources"))
        model_steps = [
            self.find_model_step(name) for key in step.model_keys for name in parse_list(step.keywords[key])
        ]
        dependencies = [other for other in producers if other.name in sources or other in model_steps]
        if step.phase is StepPhase.COMBINE and (not sources or len(dependencies) < len(sources)):
            # A source may be a model's name, and the steps that run that model are known only after planning.
            dependencies += [
                other for other in producers if other.has_model and not self._has_ensemble_dependency(other)
            ]
        return dependencies

    def find_model_step(self, name: str) -> Step | None:
        """Return the `train` or `ensemble` step called `name`, if there is one."""
        model_steps = (step for step in self.steps if step.phase in (StepPhase.TRAIN, StepPhase.COMBINE))
        return next((step for step in model_steps if step.name == name), None)

    def _has_ensemble_dependency(self, step: Step) -> bool:
        return any(dependency.phase is StepPhase.COMBINE for dependency in self.find_dependencies(step))
