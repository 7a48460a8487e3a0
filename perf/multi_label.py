"""The coverage of a multi-label task's intervals, and its paired test's type I error rate and power."""

from argparse import Namespace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from harness.core.benchmark import Benchmark
from harness.core.config import Metric
from harness.core.system import ModelId, System
from harness.data.split import Split
from harness.evaluation.metric_estimates import MetricDifference, MetricEstimate, Score, estimate_task_metric
from harness.evaluation.run_groups import RunGroup
from harness.storage.predictions import Predictions, TaskPredictions
from harness.tasks.gold import GoldLabels
from perf.measure import run_benchmarks

TOLD_BR_PREVALENCES = np.array([0.016, 0.317, 0.209, 0.007, 0.022, 0.007])
BENCHMARK = Benchmark(
    name="b", tasks={"t": {"kind": "multi", "columns": [f"c{index}" for index in range(6)]}}
)


class Rates(NamedTuple):
    coverage: float
    false_positives: float
    power: float


def _simulate_estimates(
    rng: np.random.Generator, sample_count: int, metric: Metric, skills: list[float]
) -> list[MetricEstimate]:
    """Return an estimate per skill. A sample's labels are correlated, as are the systems' errors on it."""
    gold = rng.random((sample_count, 6)) < TOLD_BR_PREVALENCES * rng.choice([0.3, 1.7], (sample_count, 1))
    ids, difficulty = [*map(str, range(sample_count))], rng.normal(size=gold.shape)
    split = Split(
        BENCHMARK, "test", ids, ids, {"t": GoldLabels(gold.astype(np.intp), np.ones(sample_count, bool))}
    )
    estimates = []
    for skill in skills:
        evidence = skill * gold + 0.7 * difficulty + 0.7 * rng.normal(size=gold.shape)
        labels = (evidence > np.where(TOLD_BR_PREVALENCES < 0.1, 2.5, 1.2)).astype(np.intp)
        task_predictions = {"t": TaskPredictions(labels, [None] * sample_count, [""] * sample_count)}
        run = Predictions(Path("run"), System(ModelId("m"), "other"), split, task_predictions, True)
        estimates.append(estimate_task_metric(RunGroup([run]), "t", metric, "error"))
    return estimates


def simulate(sample_count: int, metric: Metric, trial_count: int) -> Rates:
    rng = np.random.default_rng(0)
    truth = _simulate_estimates(rng, 200_000, metric, [2.4])[0].value
    outcomes = []
    for _ in range(trial_count):
        reference, equal, better = _simulate_estimates(rng, sample_count, metric, [2.4, 2.4, 3.4])
        low, high = Score.from_distribution(reference.compute_distribution(), metric).confidence_interval
        is_significant = [
            MetricDifference.from_estimates(reference, other).p_value < 0.05 for other in (equal, better)
        ]
        outcomes.append([low <= truth <= high, *is_significant])
    return Rates(*np.mean(outcomes, axis=0).tolist())


def measure_intervals(_: Namespace) -> None:
    """Print the rates for ToLD-Br's label prevalences, from 1,000 trials each."""
    for name in ("macro_f1", "micro_f1", "accuracy"):
        for sample_count in (100, 300, 2100):
            rates = simulate(sample_count, Metric(name), 1000)
            print(name, sample_count, *(f"{field} {value:.1%}" for field, value in rates._asdict().items()))


if __name__ == "__main__":
    run_benchmarks(measure_intervals)
