"""Soft-voting ensembles: a run whose probabilities are the mean of several runs' on the same samples."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from harness.core.array_types import FloatArray
from harness.core.console import warn_once
from harness.core.errors import InputError
from harness.core.system import EnsembleMember, System, build_ensemble_system
from harness.evaluation.metric_estimates import has_rotating_examples
from harness.evaluation.predictors import build_records_from_probabilities
from harness.storage.collector import PredictionCollector
from harness.storage.manifest import Provenance, get_library_versions
from harness.storage.predictions import Predictions, sum_costs
from harness.storage.records import PredictorOutput, ResponseRecord
from harness.storage.run_store import (
    TRAINED_MODELS_DIRECTORY,
    RunStore,
    build_run_directory_name,
    lock_directories,
)
from harness.storage.run_writer import RunWriter
from harness.training.model_store import is_model_directory, write_ensemble_model


def group_ensemble_members(runs: Sequence[Predictions]) -> list[list[Predictions]]:
    """Return the members of one ensemble for each set of samples and tasks, sorted and deduplicated."""
    if any(run.system.perturbation for run in runs):
        warn_once(
            "The perturbed runs are excluded. To score an ensemble on perturbed texts, run "
            "`harness run --model ENSEMBLE --perturb`."
        )
    groups: dict[object, dict[object, Predictions]] = defaultdict(dict)
    for run in runs:
        if run.system.can_join_ensemble:
            _require_probabilities(run)
            group = groups[run.split.fingerprint, *sorted(run.tasks)]
            group.setdefault(_build_member(run).sort_key, run)

    if sum(map(len, groups.values())) < 2:
        raise InputError("An ensemble needs at least two runs. Name them, or train with --seeds 3.")
    for first_run, *other_runs in (group.values() for group in groups.values()):
        if not other_runs:
            raise InputError(
                f"No other run has the samples and tasks of {first_run.path}. Omit that run, or select runs "
                "with --benchmark, --split, --task and --limit."
            )
    return [sorted(group.values(), key=lambda run: _build_member(run).sort_key) for group in groups.values()]


def write_ensemble_run(runs: Sequence[Predictions], run_store: RunStore, command_line: str) -> Predictions:
    """Write the ensemble of `runs` to `run_store`, and return its predictions."""
    system = build_ensemble_system(map(_build_member, runs))
    # The ensemble's intervals need the blocks of the member whose examples are rotated.
    split = max(runs, key=lambda run: has_rotating_examples(run.system)).split
    tasks = tuple(runs[0].tasks)
    seed = min(run.seed or 0 for run in runs)
    writer = RunWriter(run_store, system, seed, split, tasks, command_line)
    with lock_directories([writer.path]):
        provenance = Provenance(
            get_library_versions("numpy"),
            model_directory=_save_ensemble_model(runs, system, seed, run_store),
            is_overlap_unchecked=any(run.provenance.is_overlap_unchecked for run in runs),
        )
        mean_records = (record for task in tasks for record in _build_mean_records(runs, task))
        output = PredictorOutput(mean_records, provenance)
        with writer.store_records(output) as records:
            predictions = PredictionCollector(system, split, tasks, {}).parse_records(records)
        return writer.finish(output, predictions)


def _build_member(run: Predictions) -> EnsembleMember:
    return EnsembleMember(run.system, run.seed)


def _require_probabilities(run: Predictions) -> None:
    if not run.is_complete:
        raise InputError(f"{run.path} is incomplete. Rerun its command first, or omit it.")
    if any(task_predictions.probabilities is None for task_predictions in run.tasks.values()):
        raise InputError(
            f"{run.path} has no probabilities to average. Name runs of trained models, or of prompted models "
            "with --decode score."
        )


def _build_mean_records(runs: Sequence[Predictions], task: str) -> Iterator[ResponseRecord]:
    split = runs[0].split
    probabilities = _average_probabilities(np.array([run.tasks[task].probabilities for run in runs]))
    total_cost = sum_costs(run.tasks[task].cost for run in runs if run.system.is_paid)
    cost_per_sample = None if total_cost is None else total_cost / len(split.get_task_rows(task))
    return build_records_from_probabilities(split, task, probabilities, cost_per_sample)


def _average_probabilities(probabilities: FloatArray) -> FloatArray:
    """Return the mean over runs of an array of shape (runs, samples, labels).

    An invalid response has NaN probabilities, which are ignored. The mean is NaN if every run's is.
    """
    with np.errstate(invalid="ignore"):
        mean: FloatArray = np.nansum(probabilities, axis=0) / np.isfinite(probabilities).sum(axis=0)
    return mean


def _save_ensemble_model(
    runs: Sequence[Predictions], system: System, seed: int, run_store: RunStore
) -> Path | None:
    """Save the ensemble as a model that can label new texts, and return its directory.

    Return None unless every member is a trained model that still exists, and all have the same text column.
    """
    member_directories = [
        directory
        for run in runs
        if (directory := run.provenance.model_directory) and is_model_directory(directory)
    ]
    if len(member_directories) < len(runs) or len({run.system.text_column for run in runs}) > 1:
        return None
    benchmark, tasks = runs[0].split.benchmark, tuple(runs[0].tasks)
    directory_name = build_run_directory_name(benchmark.name, system, seed, tasks)
    model_directory = run_store.path / TRAINED_MODELS_DIRECTORY / directory_name
    write_ensemble_model(model_directory, system, seed, benchmark, tasks, member_directories)
    return model_directory
