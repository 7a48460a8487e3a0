"""Evaluates planned runs on a labelled split: complete runs are loaded, and the others are executed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from operator import itemgetter
from pathlib import Path

from harness.core.console import warn_once
from harness.core.errors import quote_values
from harness.core.system import System
from harness.data.perturbations import load_perturbation, perturb_split
from harness.data.romanization import get_romanizer_version
from harness.data.split import Split
from harness.evaluation.planner import PlannedRun
from harness.evaluation.predictors import PredictionJob
from harness.evaluation.runner import preview_requests, run_jobs
from harness.evaluation.session import Session
from harness.inference.request_queue import RequestQueue
from harness.storage.predictions import Predictions
from harness.storage.run_store import lock_directories
from harness.storage.run_writer import RunWriter


@dataclass(frozen=True, eq=False)
class _RequestedRun:
    writer: RunWriter
    job: PredictionJob
    not_applied: Mapping[str, str]


class Evaluator:
    """The runs of one command on one split. Planned runs with the same run directory are merged."""

    def __init__(
        self, planned_runs: Sequence[PlannedRun], split: Split, session: Session, command_line: str
    ) -> None:
        self._session = session
        self._runs_by_path: dict[Path, _RequestedRun] = {}
        self._command_line = command_line
        self._load_perturbation = cache(load_perturbation)
        self._use_row_numbers_as_ids = cache(Split.use_row_numbers_as_ids)
        predictors = dict.fromkeys(planned_run.predictor for planned_run in planned_runs)
        held_out_splits = {predictor: predictor.exclude_training_rows(split) for predictor in predictors}
        for planned_run in planned_runs:
            run_split = held_out_splits[planned_run.predictor]
            writer = self._find_run_keyed_by_row_number(planned_run, run_split)
            writer = writer or self._create_writer(planned_run, run_split)
            job = PredictionJob(planned_run.predictor, writer.split, writer)
            self._runs_by_path.setdefault(writer.path, _RequestedRun(writer, job, planned_run.not_applied))

    @property
    def not_applied(self) -> dict[Path, Mapping[str, str]]:
        """For each run directory, the flags that were not applied to the run, each with the reason."""
        return {path: run.not_applied for path, run in self._runs_by_path.items()}

    @property
    def runs(self) -> list[RunWriter]:
        return [run.writer for run in self._runs_by_path.values()]

    def build_queues(self) -> list[RequestQueue]:
        """Return one queue per model, with the requests that `run` would send. No request is sent."""
        finished_jobs, unfinished_jobs = [], []
        for run in self._runs_by_path.values():
            if self._load_finished_run(run.writer):
                finished_jobs.append(run.job)
            else:
                unfinished_jobs.append(run.job)
        return preview_requests(unfinished_jobs, self._session, finished_jobs)

    def run(self) -> list[Predictions]:
        """Execute the unfinished runs, and return the predictions of all runs in the planned order."""
        predictions_by_path: dict[Path, Predictions] = {}
        unfinished_runs = []
        for path, run in self._runs_by_path.items():
            if stored_predictions := self._load_finished_run(run.writer):
                run.writer.repair_derived_files(stored_predictions)
                predictions_by_path[path] = stored_predictions
            else:
                unfinished_runs.append(run)
        reused_runs = list(predictions_by_path.values())

        with lock_directories(run.writer.path for run in unfinished_runs):
            predictions_by_path |= self._execute_runs(unfinished_runs)
        self._warn_about_newer_snapshots(reused_runs, list(predictions_by_path.values()))
        return [predictions_by_path[path] for path in self._runs_by_path]

    def _create_writer(self, planned_run: PlannedRun, split: Split) -> RunWriter:
        predictor = planned_run.predictor
        system, run_split = add_romanizer_version(predictor.system, split), split
        if planned_run.perturbation:
            perturbation = self._load_perturbation(planned_run.perturbation)
            system = replace(system, perturbation=perturbation.name)
            run_split = perturb_split(split, perturbation, predictor.seed)
            if run_split.texts == split.texts:
                warn_once(f"The perturbation {perturbation.kind} changed no text of {run_split}.")
        store = self._session.run_store
        return RunWriter(store, system, predictor.seed, run_split, predictor.tasks, self._command_line)

    def _find_run_keyed_by_row_number(self, planned_run: PlannedRun, split: Split) -> RunWriter | None:
        """Return the writer of the matching stored run that records no key source, if there is one.

        Row numbers seeded its examples and perturbations, so it is reused or resumed with them.
        """
        identities = (manifest.split_identity for manifest in self._session.run_store.manifests)
        fingerprints = {identity.fingerprint for identity in identities if identity.key_source is None}
        if split.key_source is None or split.fingerprint not in fingerprints:
            return None
        writer = self._create_writer(planned_run, self._use_row_numbers_as_ids(split))
        return writer if writer.is_stored else None

    def _load_finished_run(self, writer: RunWriter) -> Predictions | None:
        """Return the stored predictions, or None if the run has to be executed.

        Without --accept-failed, a run whose failed requests an earlier command accepted is executed again.
        """
        predictions = writer.load_if_complete()
        if predictions is None or self._session.scheduler_config.accept_failed:
            return predictions
        has_failed_requests = any("failed" in task.reasons for task in predictions.tasks.values())
        return None if has_failed_requests else predictions

    def _execute_runs(self, runs: Sequence[_RequestedRun]) -> dict[Path, Predictions]:
        predictions_by_path = {}
        for result in run_jobs([run.job for run in runs], self._session):
            writer = result.job.run_writer
            assert writer is not None
            predictions_by_path[writer.path] = writer.finish(result.output, result.predictions)
            result.job.predictor.close()
        return predictions_by_path

    def _warn_about_newer_snapshots(
        self, reused_runs: Sequence[Predictions], command_runs: Sequence[Predictions]
    ) -> None:
        """Warn about each of `reused_runs` whose model has since been served by another snapshot.

        A complete run sends no requests, so only the other runs can show that the snapshot has changed.
        """
        model_history = [
            (manifest.written_at, manifest.system.model)
            for manifest in self._session.run_store.manifests
            if not manifest.unscorable_reason
        ]
        model_history += [(str(run.written_at), run.system.model) for run in command_runs]
        model_history.sort(key=itemgetter(0))
        for run in reused_runs:
            model = run.system.model
            snapshots = [
                other_model.snapshot
                for _, other_model in model_history
                if other_model.snapshot and replace(other_model, snapshot=model.snapshot) == model
            ]
            if model.snapshot and snapshots and snapshots[-1] != model.snapshot:
                warn_once(
                    f"{run.path} holds the responses of {quote_values([model.snapshot])}, but {model.name} "
                    f"has since responded as {quote_values([snapshots[-1]])}. To evaluate the newer "
                    "snapshot, pass its name to --snapshot."
                )


def add_romanizer_version(system: System, split: Split) -> System:
    """Return `system` with the installed romanizer's version, if any of its context fields is romanised.

    A model that was trained with another version depends on both, so both are recorded.
    """
    context_fields = [name for stage in system.stages for name in stage.context]
    if not any(map(split.benchmark.is_derived_field, context_fields)):
        return system
    version = get_romanizer_version()
    if system.romaniser in (None, version):
        return replace(system, romaniser=version)
    return replace(system, romaniser=f"{system.romaniser}, then {version}")
