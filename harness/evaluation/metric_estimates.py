"""Estimates of a run group's metrics, with the variance components for intervals and paired tests."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from harness.core.config import InvalidPolicy, Metric, ScoringSpec
from harness.core.errors import InputError, quote_values
from harness.core.recipes import RECIPES
from harness.core.system import FEW_SHOT_METHOD, MULTI_TASK_METHOD, SINGLE_TASK_METHOD, System
from harness.data.split import Split
from harness.evaluation.run_groups import RunGroup
from harness.metrics.confidence_intervals import SamplingDistribution
from harness.metrics.estimates import PairedEstimate, PairingKey, average_over_repeats, average_over_tasks
from harness.metrics.sampling_design import SamplingDesign
from harness.metrics.significance import PairedPermutationTest
from harness.storage.predictions import Predictions

ACCURACY_METRIC = Metric("accuracy")

VarianceSource = Literal["examples", "training"]


@dataclass(frozen=True)
class Score:
    """A metric's value with its 95% confidence interval."""

    value: float
    confidence_interval: tuple[float, float]

    @staticmethod
    def from_distribution(distribution: SamplingDistribution, metric: Metric) -> Score:
        return Score(distribution.value, distribution.compute_confidence_interval(metric.min_value, 1))


@dataclass(frozen=True)
class MetricEstimate:
    """One metric of a run group, on one task or averaged over all tasks."""

    run_group: RunGroup
    tasks: tuple[str, ...]
    scoring: ScoringSpec
    paired_estimate: PairedEstimate
    seed_values: Sequence[Sequence[float]] = ()  # by prompt template and seed; empty for a mean over tasks

    @property
    def metric(self) -> Metric:
        return self.scoring.metric

    @property
    def value(self) -> float:
        return self.paired_estimate.jackknife_result.value

    def compute_distribution(self) -> SamplingDistribution:
        """Return the sampling distribution of the score, from the jackknife."""
        design = _build_sampling_design(self.run_group.members)
        return design.compute_score_distribution(self.paired_estimate)

    def compute_difference_from(self, before: MetricEstimate) -> SamplingDistribution:
        """Return the distribution of this estimate minus `before`, with its paired permutation test."""
        split, policy = self.run_group.split, self.scoring.invalid_policy
        task_effects = []
        for task in self.tasks:
            labels_before = [run.labels for run in before.run_group.tasks[task]]
            labels_after = [run.labels for run in self.run_group.tasks[task]]
            kind, gold = split.kinds[task], split.gold[task]
            task_effects.append(
                kind.compute_permutation_effects(self.metric, gold, labels_before, labels_after, policy)
            )
        permutation_test = PairedPermutationTest.from_effects(np.mean(task_effects, axis=0))
        estimates = before.paired_estimate, self.paired_estimate
        design = _build_sampling_design([*self.run_group.members, *before.run_group.members])
        return design.compute_difference_distribution(*estimates, permutation_test)


# The keys are the tasks that have the metric. If every task has it, the key None holds their mean.
MetricEstimates = Mapping[str | None, MetricEstimate]


@dataclass(frozen=True)
class MetricDifference:
    """The paired difference `after` minus `before` in one metric."""

    metric: Metric
    before: float
    after: float
    distribution: SamplingDistribution

    @staticmethod
    def from_estimates(before: MetricEstimate, after: MetricEstimate) -> MetricDifference:
        return MetricDifference(
            after.metric, before.value, after.value, after.compute_difference_from(before)
        )

    @property
    def delta(self) -> float:
        return self.distribution.value

    @property
    def confidence_interval(self) -> tuple[float, float]:
        max_difference = 1 - self.metric.min_value
        return self.distribution.compute_confidence_interval(-max_difference, max_difference)

    @property
    def p_value(self) -> float:
        """The two-sided p-value, without a correction for multiple comparisons."""
        return self.distribution.compute_p_value()


def estimate_run_group_metrics(group: RunGroup, scoring: ScoringSpec) -> MetricEstimates:
    """Return the estimate for each task, and their mean if all of the benchmark's tasks share a metric."""
    estimates: dict[str | None, MetricEstimate] = {}
    for task in group.tasks:
        metric = select_task_metric(group.split, task, scoring.metric)
        if estimate := estimate_task_metric(group, task, metric, scoring.invalid_policy):
            estimates[task] = estimate
    metrics = {estimate.metric for estimate in estimates.values()}
    if len(estimates) == len(group.split.benchmark.tasks) and len(metrics) == 1:
        mean = average_over_tasks([estimate.paired_estimate for estimate in estimates.values()])
        estimates[None] = MetricEstimate(
            group, tuple(group.tasks), replace(scoring, metric=metrics.pop()), mean
        )
    return estimates


def estimate_task_metric(
    group: RunGroup, task: str, metric: Metric, policy: InvalidPolicy
) -> MetricEstimate | None:
    """Return `metric` averaged over seeds and then over prompt templates, or None if a run lacks it."""
    if not group.can_score(task):
        return None
    kind, gold = group.split.kinds[task], group.split.gold[task]
    runs_by_template = group.repeats[task]
    template_means, seed_values = [], []
    for runs in runs_by_template.values():
        run_estimates = []
        for run in runs:
            predictions = run.tasks[task]
            result = kind.jackknife_metric(
                metric, gold, predictions.labels, predictions.probabilities, policy
            )
            if result is None:
                return None
            run_estimates.append(PairedEstimate(result, has_rotating_examples(run.system)))
        template_means.append(average_over_repeats(run_estimates, _build_seed_pairing_key(runs)))
        seed_values.append([estimate.jackknife_result.value for estimate in run_estimates])
    mean = average_over_repeats(template_means, PairingKey(tuple(runs_by_template)))
    return MetricEstimate(group, (task,), ScoringSpec(policy, metric), mean, seed_values)


def compute_metric_differences(
    before: MetricEstimates, after: MetricEstimates
) -> dict[str | None, MetricDifference]:
    """Return `after` minus `before` for each key that both have."""
    return {
        task: MetricDifference.from_estimates(before[task], after[task]) for task in before if task in after
    }


def validate_metric_label(metric: Metric, splits: Sequence[Split]) -> None:
    """Raise InputError if `metric` is the F1 of a label that no task in `splits` has."""
    kinds = [kind for split in splits for kind in split.kinds.values()]
    if metric.label is not None and all(kind.find_label_index(metric.label) is None for kind in kinds):
        labels = dict.fromkeys(label for kind in kinds for label in kind.labels)
        raise InputError(
            f"--metric is {str(metric)!r}, but no task has that label. Choose from: {quote_values(labels)}."
        )


def select_task_metric(split: Split, task: str, requested_metric: Metric) -> Metric:
    """Return accuracy for a slice with only one gold label, and `requested_metric` otherwise.

    On such a slice, an accuracy of 95% would be reported as a macro-F1 of 49%.
    """
    if split.slice_conditions and split.kinds[task].has_constant_gold_label(split.gold[task]):
        return ACCURACY_METRIC
    return requested_metric


def has_rotating_examples(system: System) -> bool:
    """Return whether any component of `system` is a few-shot model with `--select rotate`."""
    prompts = [component.prompt for component in system.components if component.prompt]
    return any(prompt.shots and prompt.select == "rotate" for prompt in prompts)


def find_unmeasured_variance_source(group: RunGroup) -> VarianceSource | None:
    """Return the source of variance that the intervals exclude because a task has only one run, if any."""
    run_counts = [len(runs) for by_template in group.repeats.values() for runs in by_template.values()]
    if 1 not in run_counts:
        return None
    if any(map(_has_fixed_examples, group.system.components)):
        return "examples"
    if any(map(_has_stochastic_training, group.system.components)):
        return "training"
    return None


def _has_fixed_examples(system: System) -> bool:
    if system.prompt:
        return bool(system.prompt.shots) and system.prompt.select == "fixed"
    # An external prediction file does not record how its examples were selected.
    return system.method == FEW_SHOT_METHOD


def _has_stochastic_training(system: System) -> bool:
    if system.training:
        recipe = RECIPES.get(system.training.recipe)
        has_random_data = bool(system.training.augment or system.training.train_size)
        return recipe is None or recipe.is_neural or has_random_data
    return system.method in (SINGLE_TASK_METHOD, MULTI_TASK_METHOD)


def _build_seed_pairing_key(runs: Sequence[Predictions]) -> PairingKey:
    """Return a key that is equal for two groups if each seed gave both the same examples or weights."""
    system, prompt = runs[0].system, runs[0].system.prompt
    seeds = tuple(run.seed for run in runs)
    identifiers: Hashable
    if None in seeds or len(set(seeds)) < len(seeds):
        identifiers = tuple(run.path for run in runs)
    elif prompt and prompt.shots and not system.escalation:
        key_sources = tuple(run.split.key_source for run in runs if prompt.select in ("rotate", "random"))
        identifiers = seeds, prompt.shots, prompt.per_label, prompt.select, prompt.examples, key_sources
    else:
        identifiers = seeds, replace(system, perturbation=None).key_without_wording
    # A calibration, or a cascade's first model, is fitted once per seed and affects all blocks together.
    has_per_seed_fit = system.escalation or (prompt and prompt.calibrated)
    return PairingKey(identifiers, varies_by_block=has_rotating_examples(system) and not has_per_seed_fit)


def _build_sampling_design(runs: Sequence[Predictions]) -> SamplingDesign:
    """Return the design of `runs`, which have the same samples but may divide them into different blocks."""
    split = runs[0].split
    is_forced = None
    if split.forced_sample_ids:
        is_forced = np.array([sample_id in split.forced_sample_ids for sample_id in split.ids])
    rotated_splits = {run.split.key_source: run.split for run in runs if has_rotating_examples(run.system)}
    partitions = {other.block_indices.tobytes(): other.block_indices for other in rotated_splits.values()}
    blocks = [partitions[key] for key in sorted(partitions)]
    return SamplingDesign(split.group_indices, blocks[0] if blocks else None, is_forced, blocks[1:])
