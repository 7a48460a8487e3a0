"""Simulated experiments with known true scores, which the product's own code scores."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
from sklearn import metrics as reference

from harness.core.benchmark import Benchmark
from harness.core.config import InvalidPolicy, Metric, ScoringSpec
from harness.core.system import FEW_SHOT_METHOD, ModelId, PromptIdentity, System
from harness.data.split import FEW_SHOT_BLOCK_COUNT, Split
from harness.evaluation.metric_estimates import (
    MetricDifference,
    MetricEstimate,
    Score,
    estimate_run_group_metrics,
)
from harness.evaluation.run_groups import RunGroup
from harness.storage.predictions import Predictions, TaskPredictions
from harness.tasks.gold import GoldLabels

MACRO_F1 = Metric()
DAVIDSON = (0.06, 0.77, 0.17)
# Standard deviations of the random effects of a sample or a group: shared by all systems, shared by one
# system's runs, and independent for each run.
_SAMPLE_SD, _SYSTEM_SD, _RUN_SD = 0.6, 0.6, 0.4
_GROUP_SD, _GROUP_SYSTEM_SD = 0.25, 0.2
_POPULATION_SIZE = 500_000


@dataclass(frozen=True)
class SimulationConfig:
    """A system is correct where its skill plus the random effects is positive (a probit model).

    All are on the scale of a standard normal, on which 0.1 is about three points of accuracy.
    """

    samples: int = 900
    prevalences: tuple[float, ...] = (0.5, 0.3, 0.2)
    limited_from: int = 0  # the size of the split from which --limit takes the samples
    skill: float = 0.7
    gain: float = 0.15  # the skill that a better system has on top
    tasks: int = 1
    groups: int = 0  # of unequal sizes, each with a dominant label, and suiting each system differently
    seeds: int = 1
    seed_sd: float = 0.0
    is_skewed: bool = False  # most seeds are a little better than the mean, and a few far worse
    prompts: int = 1
    prompt_sd: float = 0.0
    examples_sd: float = 0.0  # of each block's examples, on each label
    invalid: float = 0.0  # the fraction of the errors that are invalid responses
    metric: Metric = MACRO_F1
    policy: InvalidPolicy = "error"


@dataclass(frozen=True)
class Rates:
    coverage: float
    width: float
    bias: float
    false_positives: float  # two equally good systems differ
    power: float  # the better of two is found better
    gain: float  # by which it is better
    gain_coverage: float


class _SplitWithCachedBlocks(Split):
    @property
    def block_indices(self):
        return _compute_block_indices(len(self), self.groups and tuple(self.groups))


@cache
def _compute_block_indices(size: int, groups: tuple[str, ...] | None):
    """Return the product's few-shot block indices, hashed once for all trials."""
    ids = [*map(str, range(size))]
    return Split(_build_benchmark(2, 1), "test", ids, ids, {}, groups=groups and list(groups)).block_indices


@cache
def _build_benchmark(classes: int, tasks: int) -> Benchmark:
    labels = [f"c{index}" for index in range(classes)]
    return Benchmark(
        name="made-up",
        tasks={f"t{index}": {"column": f"t{index}", "labels": labels} for index in range(tasks)},
    )


class SimulatedTestSet:
    """One simulated test set, on which systems can be simulated."""

    def __init__(self, config: SimulationConfig, rng: np.random.Generator) -> None:
        self.config, self.rng = config, rng
        size, classes = config.limited_from or config.samples, len(config.prevalences)
        # The same sizes in every trial: the largest group is about ten times the smallest.
        weights = np.geomspace(1, 10, max(config.groups, 1))
        self.groups = np.searchsorted(np.cumsum(weights) / weights.sum(), (np.arange(size) + 0.5) / size)
        gold = {}
        for task in _build_benchmark(classes, config.tasks).tasks:
            labels = rng.choice(classes, size, p=config.prevalences)
            if config.groups:
                dominant_labels = rng.choice(classes, config.groups, p=config.prevalences)[self.groups]
                labels = np.where(rng.random(size) < 0.3, dominant_labels, labels)
            gold[task] = GoldLabels(labels, np.ones(size, dtype=bool))
        ids = [*map(str, range(size))]
        groups = [*map(str, self.groups.tolist())] if config.groups else None
        full_split = _SplitWithCachedBlocks(
            _build_benchmark(classes, config.tasks), "test", ids, ids, gold, groups=groups
        )
        self.split = full_split.subsample(config.samples)
        self.ease = self._draw_random_effects(_SAMPLE_SD, _GROUP_SD)

    def _draw_random_effects(self, sample_sd: float, group_sd: float):
        effects = sample_sd * self.rng.standard_normal((self.config.tasks, self.config.samples))
        if self.config.groups:
            effects += group_sd * self.rng.standard_normal(self.config.groups)[self.groups]
        return effects

    def simulate_run_group(self, name: str, gain: float = 0.0) -> RunGroup:
        config, rng = self.config, self.rng
        ease = self.ease + self._draw_random_effects(_SYSTEM_SD, _GROUP_SYSTEM_SD) + config.skill + gain
        select = "rotate" if config.examples_sd else "fixed"
        members = []
        for index in range(config.prompts):
            # `examples` differs by system, so no two are paired seed by seed.
            prompt = PromptIdentity(f"p{index}", shots=3, select=select, examples=name)
            system = System(ModelId(name), FEW_SHOT_METHOD, prompt=prompt)
            prompt_ease = ease + config.prompt_sd * rng.standard_normal()
            for seed in range(config.seeds):
                effect = 1 - rng.exponential() if config.is_skewed else rng.standard_normal()
                skill = prompt_ease + config.seed_sd * effect + self._draw_random_effects(_RUN_SD, 0)
                tasks = {
                    task: self._simulate_task(task, task_skill)
                    for task, task_skill in zip(self.split.gold, skill, strict=True)
                }
                members.append(Predictions(Path(name), system, self.split, tasks, True, seed))
        return RunGroup(members)

    def _simulate_task(self, task: str, skill) -> TaskPredictions:
        config, gold = self.config, self.split.gold[task].labels
        if config.examples_sd:
            shared_effects = self.rng.standard_normal((FEW_SHOT_BLOCK_COUNT, 1))
            effects = (
                shared_effects + self.rng.standard_normal((FEW_SHOT_BLOCK_COUNT, len(config.prevalences)))
            ) / np.sqrt(2)
            skill = skill + config.examples_sd * effects[self.split.block_indices, gold]
        return _simulate_predictions(config, self.rng, gold, skill)


def _simulate_predictions(config: SimulationConfig, rng: np.random.Generator, gold, skill) -> TaskPredictions:
    classes, size = len(config.prevalences), len(gold)
    wrong = (gold + rng.integers(1, classes, size)) % classes
    if config.invalid:
        wrong[rng.random(size) < config.invalid] = -1
    probabilities = None
    if config.metric.name == "auroc":
        scores = rng.standard_normal((size, classes)) / 2
        scores[np.arange(size), gold] += skill + 0.5
        probabilities = np.exp(scores) / np.exp(scores).sum(axis=1, keepdims=True)
    return TaskPredictions(np.where(skill > 0, gold, wrong), (), (), probabilities)


def _compute_reference_score(config: SimulationConfig, gold, labels, probabilities=None) -> float:
    """Return the score that scikit-learn computes."""
    name, classes = config.metric.name, [*range(len(config.prevalences))]
    if name == "auroc":
        return np.mean([reference.roc_auc_score(gold == label, probabilities[:, label]) for label in classes])
    if name == "mcc":
        return reference.matthews_corrcoef(gold, labels)
    if name == "accuracy":
        return reference.accuracy_score(gold, labels)
    if name == "f1":
        return reference.f1_score(
            gold == int(config.metric.label[1:]), labels == int(config.metric.label[1:])
        )
    return reference.f1_score(gold, labels, labels=classes, average=name.removesuffix("_f1"))


def _compute_true_score(config: SimulationConfig, gain: float) -> float:
    """Return the population score, averaged over seeds and prompts by Gaussian quadrature."""
    if config.policy == "error":  # which stands for a wrong label drawn at random
        config = replace(config, invalid=0)
    repeat_sd = float(np.hypot(config.seed_sd, config.prompt_sd))
    effects, weights = np.polynomial.hermite_e.hermegauss(3 if repeat_sd else 1)
    if config.is_skewed:
        losses, weights = np.polynomial.laguerre.laggauss(5)
        effects = 1 - losses
    variance = _SAMPLE_SD**2 + _SYSTEM_SD**2 + _RUN_SD**2 + config.examples_sd**2
    if config.groups:
        variance += _GROUP_SD**2 + _GROUP_SYSTEM_SD**2
    scores = []
    for effect in effects:
        rng = np.random.default_rng(1)
        gold = rng.choice(len(config.prevalences), _POPULATION_SIZE, p=config.prevalences)
        skill = (
            config.skill
            + gain
            + repeat_sd * effect
            + np.sqrt(variance) * rng.standard_normal(_POPULATION_SIZE)
        )
        predictions = _simulate_predictions(config, rng, gold, skill)
        scores.append(_compute_reference_score(config, gold, predictions.labels, predictions.probabilities))
    return float(np.average(scores, weights=weights))


def compute_metric_estimate(run_group: RunGroup, config: SimulationConfig) -> MetricEstimate:
    return estimate_run_group_metrics(run_group, ScoringSpec(config.policy, config.metric))[None]


def simulate(config: SimulationConfig, trials: int) -> Rates:
    rng = np.random.default_rng(0)
    truth = _compute_true_score(config, 0)
    gain = _compute_true_score(config, config.gain) - truth
    outcomes: list[Sequence[float]] = []
    while len(outcomes) < trials:
        test_set = SimulatedTestSet(config, rng)
        if config.metric.name == "auroc" and len(set(test_set.split.gold["t0"].labels)) < 2:
            continue  # there is no AUROC
        run_groups = (
            test_set.simulate_run_group("a"),
            test_set.simulate_run_group("twin"),
            test_set.simulate_run_group("better", config.gain),
        )
        a, equal, better = (compute_metric_estimate(run_group, config) for run_group in run_groups)
        low, high = Score.from_distribution(a.compute_distribution(), config.metric).confidence_interval
        difference = MetricDifference.from_estimates(a, better)
        difference_low, difference_high = difference.confidence_interval
        is_false_positive = MetricDifference.from_estimates(a, equal).p_value < 0.05
        outcomes.append(
            [
                low <= truth <= high,
                high - low,
                a.value - truth,
                is_false_positive,
                difference_low > 0,
                gain,
                difference_low <= gain <= difference_high,
            ]
        )
    return Rates(*np.mean(outcomes, axis=0).tolist())
