"""The coverage of confidence intervals, the type I error rate of tests, and the leaderboard's speed."""

import random
from argparse import Namespace
from itertools import combinations
from pathlib import Path
from statistics import fmean, median, stdev

import numpy as np

import harness as api
from harness.core.config import DataSpec, Metric, RunQuery, SampleSpec
from harness.evaluation.metric_estimates import MetricDifference, Score
from harness.evaluation.ranking import compute_rank_results
from harness.evaluation.run_groups import RunGroup
from harness.storage.loading import load_predictions
from perf.measure import run_benchmarks, time_harness
from perf.simulation import DAVIDSON, SimulatedTestSet, SimulationConfig, compute_metric_estimate, simulate
from tests.helpers import SMOLLM

TRIAL_COUNT = 2000  # so a rate of 95% has a standard error of 0.5
_ROTATED = {"examples_sd": 0.5, "gain": 0.3}
_SEEDS = {"seed_sd": 0.1, "gain": 0.3}
_RARE = {"shares": DAVIDSON, "gain": 0.6}

TARGETS = {
    "One run": SimulationConfig(),
    "One run, 60 groups": SimulationConfig(groups=60),
    "Rotated examples": SimulationConfig(**_ROTATED),
    "Rotated, 60 groups": SimulationConfig(groups=60, **_ROTATED),
    "Rotated, 3 seeds": SimulationConfig(seeds=3, **_ROTATED),
    "3 seeds": SimulationConfig(seeds=3, **_SEEDS),
    "3 seeds, 60 groups": SimulationConfig(seeds=3, groups=60, **_SEEDS),
    "5 seeds": SimulationConfig(seeds=5, **_SEEDS),
    "5 seeds, 60 groups": SimulationConfig(seeds=5, groups=60, **_SEEDS),
    "3 seeds that hardly vary": SimulationConfig(seeds=3, seed_sd=0.03),
    "3 seeds that vary widely": SimulationConfig(seeds=3, seed_sd=0.25, gain=0.6),
    "5 prompts, pooled": SimulationConfig(prompts=5, prompt_sd=0.15, gain=0.3),
    "A 6% class, 50 samples": SimulationConfig(50, **_RARE),
    "A 6% class, 100 samples": SimulationConfig(100, **_RARE),
    "A 6% class, 200 samples": SimulationConfig(200, **_RARE),
    "A 6% class, 50 samples, rotated": SimulationConfig(50, examples_sd=0.5, **_RARE),
}
HARD_CASES = {
    "2 seeds": SimulationConfig(seeds=2, **_SEEDS),
    "3 seeds, some far worse": SimulationConfig(seeds=3, seed_sd=0.25, is_skewed=True, gain=0.6),
    "12 groups": SimulationConfig(groups=12, gain=0.3),
    "A 1% class, 100 samples": SimulationConfig(100, (0.01, 0.8, 0.19), skill=1.6, gain=0.6),
    "20 classes, 200 samples": SimulationConfig(200, (0.05,) * 20, gain=0.3),
    "A large difference, 50 samples": SimulationConfig(50, DAVIDSON, skill=0.1, gain=1.5),
    "The mean of 3 tasks, 50 samples": SimulationConfig(50, tasks=3, skill=1.3, gain=0.6),
    "--limit 50, a 6% class": SimulationConfig(50, limited_from=1000, **_RARE),
    "--limit 50, a 1% class": SimulationConfig(50, (0.01, 0.8, 0.19), limited_from=1000, gain=0.6),
}
METRICS = {
    f"{metric}, --invalid {policy}": SimulationConfig(
        200, DAVIDSON, gain=0.4, invalid=0.3, metric=metric, policy=policy
    )
    for metric, policy in [
        (Metric("macro_f1"), "error"),
        (Metric("macro_f1"), "miss"),
        (Metric("micro_f1"), "miss"),
        (Metric("weighted_f1"), "error"),
        (Metric("accuracy"), "error"),
        (Metric("mcc"), "error"),
        (Metric("auroc"), "error"),
        (Metric("f1", "c0"), "error"),
    ]
}


def _print_rates(configs: dict[str, SimulationConfig]) -> None:
    print("study | coverage | width | bias | false positives | power | for a gain of | its coverage")
    for name, config in configs.items():
        print(
            name, *(f"{100 * rate:.1f}" for rate in vars(simulate(config, TRIAL_COUNT)).values()), sep=" | "
        )


def measure_targets(_: Namespace) -> None:
    _print_rates(TARGETS)


def measure_hard_cases(_: Namespace) -> None:
    _print_rates(HARD_CASES)


def measure_metrics(_: Namespace) -> None:
    _print_rates(METRICS)


def measure_ties(_: Namespace) -> None:
    """Print how often 20 equally good systems are marked as tied with the best."""
    rng, config, tie_flags = np.random.default_rng(0), SimulationConfig(), []
    for _ in range(TRIAL_COUNT // 2):
        test_set = SimulatedTestSet(config, rng)
        estimates = [
            compute_metric_estimate(test_set.simulate_run_group(str(index)), config) for index in range(20)
        ]
        values = {index: estimate.value for index, estimate in enumerate(estimates)}
        rank_results = compute_rank_results(
            values,
            lambda other, best, estimates=estimates: estimates[other].compute_difference_from(
                estimates[best]
            ),
        )
        tie_flags.append([rank_result.is_tied_with_best for rank_result in rank_results.values()])
    print(f"Of 20 equal systems, each is tied with the best {np.mean(tie_flags):.1%} of the time,")
    print(f"and all are at once {np.mean(np.all(tie_flags, axis=1)):.1%} of the time.")


def measure_rotated_seeds(arguments: Namespace) -> None:
    """Compare the seeds of one real system with each other. --runs gives existing runs to read."""
    runs = arguments.runs or Path("seeds")
    if not arguments.runs:
        data = arguments.data / "davidson"
        settings = "--shots 3 --select rotate --decode score --limit 600 --seeds 12"
        time_harness(f"run --model {SMOLLM} --data {data} {settings} --runs-dir {runs}")
    loaded = load_predictions((), RunQuery(runs, DataSpec(), SampleSpec()))
    estimates = [
        compute_metric_estimate(RunGroup([run]), SimulationConfig()) for run in loaded if run.is_complete
    ]
    values = [estimate.value for estimate in estimates]
    intervals = [
        Score.from_distribution(estimate.compute_distribution(), estimate.metric).confidence_interval
        for estimate in estimates
    ]
    is_significant = [
        MetricDifference.from_estimates(*pair).p_value < 0.05 for pair in combinations(estimates, 2)
    ]
    print(f"{len(estimates)} seeds on {len(loaded[0].split):,} samples")
    print(f"{sum(is_significant)} of {len(is_significant)} pairs differ")
    print(f"macro-F1 {100 * min(values):.1f} to {100 * max(values):.1f}, SD {100 * stdev(values):.1f}")
    covering_count = sum(low <= fmean(values) <= high for low, high in intervals)
    print(
        f"{covering_count} intervals hold the mean; their mean width is {100 * np.diff(intervals).mean():.1f}"
    )


class _RandomProvider:
    def __init__(self, index: int) -> None:
        self.name, self.identity = f"guesser-{index}", {"number": index}

    def answer(self, requests):
        rng = random.Random(self.name)
        for request in requests:
            yield request, api.Answer(rng.choice(request.labels))


def measure_speed(arguments: Namespace) -> None:
    """Time the leaderboard. With --runs, it reads those runs instead of making 300 of TiALD."""
    tiald = arguments.data / "tiald"
    runs = arguments.runs or Path("many")
    if not arguments.runs:
        api.run([*map(_RandomProvider, range(300))], data=tiald / "stand-in", runs_dir=runs)
    for name, command_line in {
        "TiALD's 79 files": f"leaderboard {tiald}/predictions --data {tiald}/stand-in",
        f"{len([*runs.glob('*/run.json')])} runs": f"leaderboard {runs}",
    }.items():
        print(f"{name}: {median(time_harness(command_line).seconds for _ in range(3)):.2f} s")


if __name__ == "__main__":
    run_benchmarks(
        measure_targets,
        measure_hard_cases,
        measure_metrics,
        measure_ties,
        measure_rotated_seeds,
        measure_speed,
    )
