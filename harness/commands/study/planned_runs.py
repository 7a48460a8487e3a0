"""Tracks the planned and stored runs of each step of a study, and resolves the steps' references to them."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from harness.commands.study.steps import Step, Study
from harness.core.errors import InputError, quote_values
from harness.core.files import read_json, write_json
from harness.core.paths import resolve_path, strip_base_directory
from harness.core.serialization import hash_json
from harness.core.system import System
from harness.data.split import Split
from harness.inference.model_registry import resolve_model_name
from harness.options.fields import parse_list
from harness.storage.loading import RunSelection
from harness.storage.manifest import Manifest, is_run_directory, read_manifest
from harness.storage.run_store import RunStore
from harness.storage.run_writer import RunWriter

SOURCE_KEYWORDS = ("sources", "a", "b")  # the options that name the runs which a step reads


class StudyRun(NamedTuple):
    path: Path  # The directory may not exist yet.
    system: System
    seed: int
    tasks: tuple[str, ...]
    split: Split | None  # known if this run, or another run on the same samples, was planned

    @classmethod
    def from_planned_run(cls, run: RunWriter) -> Self:
        return cls(run.path, run.system, run.seed, run.tasks, run.split)


def _hash_run_identity(manifest: Manifest) -> str:
    """Return a hash of the run's system, snapshot, seed, tasks and samples."""
    split = manifest.split_identity
    samples = [split.benchmark.name, split.split, split.limit, split.contents]
    return hash_json([manifest.system.key, manifest.seed, manifest.tasks, samples])[:16]


class StudyRuns:
    """The runs of a study, by the step that creates them."""

    def __init__(self, study: Study, *, is_rebuild: bool) -> None:
        self._study = study
        self._is_rebuild = is_rebuild
        self.by_step: dict[Step, list[StudyRun]] = {}

    @property
    def all_runs(self) -> list[StudyRun]:
        return self._collect_runs(self._study.steps)

    def has_dependencies_of(self, step: Step) -> bool:
        """Return whether the runs of every dependency of `step` are known.

        The runs of a step whose model has not been trained yet cannot be planned.
        """
        return all(dependency in self.by_step for dependency in self._study.find_dependencies(step))

    def register_step_runs(self, step: Step, paths: Sequence[Path]) -> None:
        """Replace the runs of `step` with the stored runs among `paths`."""
        splits = {run.split.fingerprint: run.split for run in self.all_runs if run.split}
        manifests = [read_manifest(path) for path in paths if is_run_directory(path)]
        self.by_step[step] = [
            StudyRun(
                manifest.path,
                manifest.system,
                manifest.seed,
                manifest.tasks,
                splits.get(manifest.split_identity.fingerprint),
            )
            for manifest in manifests
        ]

    def save_step_runs(self, step: Step) -> None:
        """Store the run list of a completed step, for --rebuild: each run's identity, by directory name.

        If the runs have changed, the lists of the later steps are deleted first. Otherwise, after an
        interruption, --rebuild would combine this step's new runs with their old ones.
        """
        if self._is_rebuild:
            return
        identities = {
            run.path.name: _hash_run_identity(read_manifest(run.path)) for run in self.by_step[step]
        }
        stored = self._read_run_list(step)
        stored_identities = {identity or identities.get(name) for name, identity in stored.items()}
        if stored_identities != set(identities.values()):
            ordered_steps = self._study.ordered_steps
            for later_step in ordered_steps[ordered_steps.index(step) + 1 :]:
                self.delete_run_list(later_step)
        write_json(self._get_run_list_path(step), identities)

    def delete_run_list(self, step: Step) -> None:
        self._get_run_list_path(step).unlink(missing_ok=True)

    def load_step_runs(self, step: Step) -> None:
        """Register the runs that `save_step_runs` stored, or raise InputError if any is missing."""
        run_list = self._read_run_list(step)
        paths = [path for name, identity in run_list.items() if (path := self._find_run(name, identity))]
        if not paths or len(paths) < len(run_list):
            raise InputError(
                "Some of its runs are missing, the step has changed since they were created, or the study "
                "was interrupted. Run the study without --rebuild."
            )
        self.register_step_runs(step, paths)

    def resolve_references(self, step: Step) -> dict[str, Any]:
        """Return overrides for the step's keywords that refer to runs, with paths in place of names."""
        overrides: dict[str, Any] = {}
        for key in SOURCE_KEYWORDS:
            if key in step.keywords:
                overrides[key] = [self._resolve_source(name, step) for name in parse_list(step.keywords[key])]
        if step.accepts_keyword("sources") and not (step.has_model or "sources" in overrides):
            overrides["sources"] = self._resolve_default_sources(step)
        for key in step.model_keys:
            names = parse_list(step.keywords[key])
            overrides[key] = [model for name in names for model in self._resolve_models(name)]
        data = step.keywords.get("data")
        if self._is_rebuild and data and not resolve_path(data, step.base_directory).exists():
            return self._replace_data_filter(step, overrides)
        return overrides

    def _get_run_list_path(self, step: Step) -> Path:
        return self._study.runs_dir / ".steps" / f"{step.key}.json"

    def _read_run_list(self, step: Step) -> dict[str, str | None]:
        """Return the identity of each listed run by directory name, or None if the list has only names."""
        list_path = self._get_run_list_path(step)
        identities = read_json(list_path) if list_path.is_file() else {}
        return dict.fromkeys(identities) if isinstance(identities, list) else dict(identities)

    def _find_run(self, name: str, identity: str | None) -> Path | None:
        """Return the directory of the run with `identity`, which is called `name` unless it was renamed."""
        path = self._study.runs_dir / Path(name).name
        if is_run_directory(path) and identity in (None, _hash_run_identity(read_manifest(path))):
            return path
        for manifest in RunStore(self._study.runs_dir).manifests:
            if manifest.is_complete and _hash_run_identity(manifest) == identity:
                return manifest.path
        return None

    def _collect_runs(self, steps: Iterable[Step]) -> list[StudyRun]:
        """Return the runs of `steps`, without duplicates."""
        runs_by_path = {run.path: run for step in steps for run in self.by_step.get(step, ())}
        return list(runs_by_path.values())

    def _replace_data_filter(self, step: Step, overrides: dict[str, Any]) -> dict[str, Any]:
        """Return `overrides` for a step whose `data` file is missing.

        Runs store their samples, so `data` only filters the runs. Keeping the runs of the steps that have
        the same `data` is an equivalent filter.
        """
        data = step.keywords["data"]
        matching_steps = [other for other in self.by_step if other.keywords.get("data") == data]
        matching_paths = {run.path for run in self._collect_runs(matching_steps)}

        def filter_source(source: RunSelection | Path) -> RunSelection | Path:
            if isinstance(source, Path):
                return source
            return RunSelection(tuple(path for path in source.paths if path in matching_paths))

        filtered = {key: [filter_source(source) for source in sources] for key, sources in overrides.items()}
        return filtered | {"data": None, "benchmark": None}

    def _resolve_default_sources(self, step: Step) -> list[RunSelection | Path]:
        if self._study.find_dependencies(step):
            return [self._resolve_source(self._study.runs_dir.absolute(), step)]
        if step.kind.accepts_data_without_runs or step.keywords.get("prediction_file"):
            return []
        raise InputError(
            "The study creates no runs to read. Add a `run` or `train` step, or name files in `sources`."
        )

    def _resolve_source(self, name: str | Path, step: Step) -> RunSelection | Path:
        """Return the runs of the step, model or runs directory `name`, or else the path `name`."""
        path = resolve_path(name, step.base_directory)
        dependencies = self._study.find_dependencies(step)
        if path.resolve() == self._study.runs_dir.resolve():
            runs = self._collect_runs(dependencies)
        else:
            runs = self._find_runs_by_name(str(name), dependencies)
        if runs:
            return RunSelection(tuple(run.path for run in runs))
        if path.exists():
            return path
        if not self.has_dependencies_of(step):  # `name` may match a run that cannot be planned yet.
            return RunSelection(())
        step_names = [other.name for other in self._study.steps if other.name and other.creates_runs]
        model_names = [run.system.name for run in self._collect_runs(dependencies)]
        choices = quote_values(dict.fromkeys([*step_names, *model_names]))
        raise InputError(f"{name!r} is not a step, model or file of this study. Choose from: {choices}.")

    def _find_runs_by_name(self, name: str, steps: Sequence[Step]) -> list[StudyRun]:
        """Return the runs of the step called `name`, or else the runs of the model called `name`."""
        for step in steps:
            if step.name == name:
                return self.by_step.get(step, [])
        return [
            run
            for run in self._collect_runs(steps)
            if run.system.name in (name, resolve_model_name(name, None)[1])
        ]

    def _resolve_models(self, name: str) -> Sequence[str | Path]:
        """Return the paths of the unperturbed runs of the model step `name`, or else `name` itself."""
        model_step = self._study.find_model_step(name)
        if model_step is None:
            return [name]
        runs = [run for run in self.by_step[model_step] if not run.system.perturbation]
        if any(run.system.members and not run.system.is_trained_by_harness for run in runs):
            raise InputError(
                f"The ensemble {name!r} has members that are not trained models, so it cannot label texts. "
                "Give it only `train` steps as `sources`."
            )
        return [Path(strip_base_directory(run.path, self._study.base_directory)) for run in runs]
