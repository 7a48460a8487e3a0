"""The scores of a run group on a split or a slice, averaged over its repeated runs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, variance

import numpy as np

from harness.core.array_types import BoolArray
from harness.core.benchmark import Benchmark
from harness.core.config import Metric, ScoringSpec
from harness.core.version import VERSION
from harness.data.slices import DataSlice
from harness.data.split import Split
from harness.evaluation.metric_estimates import (
    MetricEstimate,
    MetricEstimates,
    Score,
    estimate_run_group_metrics,
    has_rotating_examples,
    select_task_metric,
)
from harness.evaluation.run_groups import RunGroup, group_repeated_runs
from harness.metrics.classification import COUNT_METRICS
from harness.metrics.probabilities import compute_binary_auroc
from harness.parsing.labels import LabelMatcher
from harness.parsing.vocabulary import build_lexicon
from harness.storage.predictions import MISSING_REASON, UNANSWERED_REASON, Predictions, sum_costs
from harness.tasks.kind import ProbabilityScores


@dataclass(frozen=True)
class BiasAucs:
    """The three AUCs of Borkan et al. 2019, which measure how a model's scores shift on one slice.

    An AUC is None if it has no positives or no negatives.

    Attributes:
        positive: The positive label.
        subgroup_auc: The slice's positives against its negatives.
        bpsn_auc: Background positives against the slice's negatives. A low value indicates false positives.
        bnsp_auc: The slice's positives against background negatives. A low value indicates false negatives.
    """

    positive: str
    subgroup_auc: float | None
    bpsn_auc: float | None
    bnsp_auc: float | None


@dataclass(frozen=True)
class TaskScores:
    """A run group's scores on one task. If some samples have no response, every metric is None."""

    metric: Metric
    score: Score | None  # This is also None if `metric` does not apply.
    seed_sd: float | None  # the pooled standard deviation of the score over two or more seeds
    macro_f1: float | None
    micro_f1: float | None
    accuracy: float | None
    weighted_f1: float | None
    invalid_rate: float
    sample_count: int
    missing_count: int  # the samples without a response, summed over the runs
    repeat_count: int
    cost: float | None  # in dollars per run
    probability_scores: ProbabilityScores | None
    bias_aucs: BiasAucs | None = None  # Only a slice has these.


@dataclass(frozen=True)
class RunGroupScores:
    run_group: RunGroup
    tasks: Mapping[str, TaskScores]
    overall: Score | None  # the mean of the tasks' scores, if every task of the benchmark has one
    estimates: MetricEstimates

    def get_score(self, task: str | None) -> Score | None:
        """Return the score of `task`, or the overall score if `task` is None."""
        if task is None:
            return self.overall
        return self.tasks[task].score if task in self.tasks else None


def score_run_group(group: RunGroup, scoring: ScoringSpec) -> RunGroupScores:
    """Return the scores of each task and the overall score, with 95% confidence intervals."""
    estimates = estimate_run_group_metrics(group, scoring)
    tasks = {task: _score_task(group, task, estimates.get(task), scoring) for task in group.tasks}
    return RunGroupScores(group, tasks, _compute_score(estimates.get(None)), estimates)


def score_slice(group: RunGroup, data_slice: DataSlice, scoring: ScoringSpec) -> RunGroupScores:
    """Return the scores of `group` on `data_slice`, with bias AUCs for the tasks that have probabilities."""
    scores = score_run_group(group.take(data_slice.split, data_slice.rows), scoring)
    tasks = dict(scores.tasks)
    for task, task_scores in scores.tasks.items():
        if task_scores.probability_scores:
            label = select_positive_label(group.split.benchmark, task, scoring.metric)
            bias_aucs = compute_bias_aucs(group, task, data_slice.rows, label)
            tasks[task] = replace(task_scores, bias_aucs=bias_aucs)
    return replace(scores, tasks=tasks)


def score_repeated_runs(predictions: Sequence[Predictions], scoring: ScoringSpec) -> list[RunGroupScores]:
    """Return the scores of the run groups that have more than one run of some task."""
    return [
        score_run_group(group, scoring)
        for group in group_repeated_runs(predictions)
        if any(len(runs) > 1 for runs in group.tasks.values())
    ]


def compute_bias_aucs(group: RunGroup, task: str, slice_rows: Sequence[int], label: int) -> BiasAucs | None:
    """Return a slice's bias AUCs, averaged over the runs, or None if `group` has no score in `task`.

    Args:
        group: The runs on the whole split.
        task: The task's name.
        slice_rows: The indices of the slice's samples in that split.
        label: The index of the positive label.
    """
    if not group.can_score(task):
        return None
    kind, gold = group.split.kinds[task], group.split.gold[task]
    is_positive = kind.binarize_one_vs_rest(gold, label)
    is_in_slice = np.zeros(len(gold), dtype=bool)
    is_in_slice[slice_rows] = True

    def average_auc(positive_mask: BoolArray, negative_mask: BoolArray) -> float | None:
        def compute_run_auc(run: Predictions) -> float | None:
            if (probabilities := run.tasks[task].probabilities) is None:
                return None
            scores, is_scorable = probabilities[:, label], gold.mask_scorable_rows(probabilities)
            return compute_binary_auroc(
                scores[is_scorable & positive_mask], scores[is_scorable & negative_mask]
            )

        return group.average_over_runs(task, compute_run_auc)

    return BiasAucs(
        kind.labels[label],
        subgroup_auc=average_auc(is_positive & is_in_slice, ~is_positive & is_in_slice),
        bpsn_auc=average_auc(is_positive & ~is_in_slice, ~is_positive & is_in_slice),
        bnsp_auc=average_auc(is_positive & is_in_slice, ~is_positive & ~is_in_slice),
    )


def select_positive_label(benchmark: Benchmark, task: str, metric: Metric) -> int:
    """Return the index of the positive label.

    In order of preference, it is the label in `f1:LABEL`, the label that means yes, a label that another
    label negates, or the first label.
    """
    definition = benchmark.tasks[task]
    if metric.label is not None and (index := definition.find_label_index(metric.label)) is not None:
        return index
    matcher = LabelMatcher(task, definition, build_lexicon(benchmark.words))
    return matcher.label_by_boolean.get(True, next(iter(matcher.negation_by_label), 0))


def find_absent_labels(split: Split, task: str) -> list[str]:
    """Return the labels of `task` that have no gold sample in `split`, and that macro averages exclude."""
    kind = split.kinds[task]
    support = kind.count_label_support(split.gold[task])
    return [label for label, count in zip(kind.labels, support, strict=True) if not count]


def format_score_signature(groups: Sequence[RunGroup], scoring: ScoringSpec) -> str:
    """Return a signature, as in sacreBLEU, of the data and settings behind these groups' scores.

    All `groups` must be on the same split.
    """
    split = groups[0].split
    sampling_unit = (
        "samples" if split.group_indices is None else f"{int(split.group_indices.max()) + 1}-groups"
    )
    units = sorted({"blocks" if has_rotating_examples(group.system) else sampling_unit for group in groups})
    return (
        f"benchmark:{split.benchmark.name}|split:{split.name}|n:{len(split)}|data:{split.fingerprint}"
        f"|metric:{scoring.metric}|invalid:{scoring.invalid_policy}|jackknife:{'+'.join(units)}|harness:{VERSION}"
    )


def _compute_score(estimate: MetricEstimate | None) -> Score | None:
    return Score.from_distribution(estimate.compute_distribution(), estimate.metric) if estimate else None


def _score_task(
    group: RunGroup, task: str, estimate: MetricEstimate | None, scoring: ScoringSpec
) -> TaskScores:
    runs, kind, gold = group.get_task_runs(task), group.split.kinds[task], group.split.gold[task]
    sample_count, can_score = int(gold.is_labelled.sum()), group.can_score(task)
    confusion_counts = {
        run: kind.compute_confusion_counts(gold, run.tasks[task].labels, scoring.invalid_policy)
        for run in runs
    }
    failed_counts = {run: run.tasks[task].reasons.count(UNANSWERED_REASON) for run in runs}
    absent_count = sum(run.tasks[task].reasons.count(MISSING_REASON) for run in runs)

    def average_metric(name: str) -> float | None:
        if not can_score:
            return None
        return group.average_over_runs(task, lambda run: float(COUNT_METRICS[name](confusion_counts[run])))

    def compute_invalid_rate(run: Predictions) -> float:
        return (len(run.find_invalid_rows(task)) - failed_counts[run]) / sample_count

    total_cost = sum_costs(run.tasks[task].cost for run in runs)
    return TaskScores(
        metric=select_task_metric(group.split, task, scoring.metric),
        score=_compute_score(estimate),
        seed_sd=_compute_pooled_standard_deviation(estimate.seed_values) if estimate else None,
        macro_f1=average_metric("macro_f1"),
        micro_f1=average_metric("micro_f1"),
        accuracy=average_metric("accuracy"),
        weighted_f1=average_metric("weighted_f1"),
        invalid_rate=group.average_over_runs(task, compute_invalid_rate) or 0.0,
        sample_count=sample_count,
        missing_count=sum(failed_counts.values()) + absent_count,
        repeat_count=len(runs),
        cost=None if total_cost is None else total_cost / len(runs),
        probability_scores=_average_probability_scores(group, task) if can_score else None,
    )


def _average_probability_scores(group: RunGroup, task: str) -> ProbabilityScores | None:
    """Return the mean AUROC and ECE over the runs, or None unless every run has probabilities."""
    kind, gold = group.split.kinds[task], group.split.gold[task]
    scores = {}
    for run in group.get_task_runs(task):
        if (probabilities := run.tasks[task].probabilities) is None:
            return None
        scores[run] = kind.compute_probability_scores(gold, probabilities)
    return ProbabilityScores(
        auroc=group.average_over_runs(task, lambda run: scores[run].auroc),
        ece=group.average_over_runs(task, lambda run: scores[run].ece),
    )


def _compute_pooled_standard_deviation(value_groups: Sequence[Sequence[float]]) -> float | None:
    """Return the root of the unweighted mean sample variance of the groups that have two or more values."""
    variances = [variance(values) for values in value_groups if len(values) > 1]
    return math.sqrt(fmean(variances)) if variances else None
