"""Loading the runs and prediction files that a command analyses."""

from collections.abc import Sequence
from pathlib import Path

from harness.evaluation.metric_estimates import validate_metric_label
from harness.options.fields import Sources
from harness.options.groups import ReadOptions
from harness.options.sweep import build_run_query, build_scoring_spec
from harness.storage.loading import load_predictions
from harness.storage.predictions import Predictions


def read_sources(
    sources: Sources, options: ReadOptions, *, reference_paths: Sequence[Path] = ()
) -> list[Predictions]:
    """Return the predictions of each run or file in `sources`, filtered as `options` specify.

    `beside` is passed to `load_predictions` as its `reference_paths`. Raises InputError if `--metric` names
    an unknown label.
    """
    metric = build_scoring_spec(options).metric
    runs = load_predictions(sources, build_run_query(options), reference_paths=reference_paths)
    validate_metric_label(metric, [run.split for run in runs])
    return runs


def describe_incomplete_runs(runs: Sequence[Predictions]) -> list[str]:
    """Return one message for each incomplete run."""
    return [f"{run.path} is incomplete: {describe_run_defect(run)}." for run in runs if not run.is_complete]


def describe_run_defect(run: Predictions) -> str:
    """Return the reason that `run` is incomplete, as a clause."""
    return run.unscorable_reason or "some samples have no prediction"
