"""Paired comparisons of a system's runs on perturbed text with its runs on clean text."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from statistics import fmean

from harness.core.config import PERTURBATION_KINDS, TYPOS, ScoringSpec
from harness.data.perturbations import parse_perturbation_kind
from harness.evaluation.comparison import Comparison, compare_run_groups
from harness.evaluation.run_groups import RunGroup, group_repeated_runs
from harness.metrics.significance import apply_holm_correction
from harness.storage.predictions import Predictions


@dataclass(frozen=True)
class PerturbationResult:
    """The effect of one perturbation on one system.

    Attributes:
        name: The perturbation's kind, or its full stored name if the system has several of that kind.
        comparison: The perturbed runs (B) minus the clean runs (A).
        changed_fraction: The fraction of the texts that the perturbation changed.
        adjusted_p_values: By task, Holm-corrected over all of the system's perturbations and tasks.
    """

    name: str
    comparison: Comparison
    changed_fraction: float
    adjusted_p_values: Mapping[str, float]


@dataclass(frozen=True)
class RobustnessAnalysis:
    """The effect of every perturbation on one system."""

    clean_group: RunGroup
    perturbation_results: Sequence[PerturbationResult]


def analyze_robustness(
    predictions: Sequence[Predictions], scoring: ScoringSpec, *, pool_prompts: bool = False
) -> list[RobustnessAnalysis]:
    """Return an analysis for each system that has complete runs on both clean and perturbed text."""
    analyses = []
    for clean_group, perturbed_groups in _match_perturbed_groups(predictions, pool_prompts).items():
        comparisons = [compare_run_groups(clean_group, group, scoring) for group in perturbed_groups]
        comparisons = [comparison for comparison in comparisons if comparison.tasks]
        if comparisons:
            analyses.append(RobustnessAnalysis(clean_group, _build_perturbation_results(comparisons)))
    return analyses


def select_runs_to_rank(predictions: Sequence[Predictions]) -> list[Predictions]:
    """Return `predictions` without the perturbed runs, other than `typos`, of systems that have a clean run.

    Otherwise, a grid of perturbations would fill the leaderboard.
    """
    excluded_runs: set[Predictions] = set()
    for group in chain.from_iterable(_match_perturbed_groups(predictions, pool_prompts=False).values()):
        if _get_perturbation_kind(group) != TYPOS:
            excluded_runs.update(group.members)
    remaining_runs = [run for run in predictions if run not in excluded_runs]
    # Excluding a run can expose an earlier duplicate of it, so the selection is repeated.
    return select_runs_to_rank(remaining_runs) if excluded_runs else remaining_runs


def _match_perturbed_groups(
    predictions: Sequence[Predictions], pool_prompts: bool
) -> dict[RunGroup, list[RunGroup]]:
    """Return the perturbed groups of each clean group. Incomplete groups are excluded."""
    if not any(run.system.perturbation for run in predictions):
        return {}
    groups = [
        group for group in group_repeated_runs(predictions, pool_prompts=pool_prompts) if group.is_complete
    ]
    clean_groups = [group for group in groups if not group.system.perturbation]
    perturbed_groups = sorted((group for group in groups if group.system.perturbation), key=_build_sort_key)
    return {
        clean: [perturbed for perturbed in perturbed_groups if _is_perturbation_of(perturbed, clean)]
        for clean in clean_groups
    }


def _is_perturbation_of(perturbed: RunGroup, clean: RunGroup) -> bool:
    """Return whether the groups have the same system, samples and context, and a task in common."""
    if not clean.matches_system(replace(perturbed.system, perturbation=None), perturbed.split):
        return False
    context_hashes = {
        group.split.hash_inputs(group.system.context, include_texts=False) for group in (perturbed, clean)
    }
    return len(context_hashes) == 1 and bool(perturbed.tasks.keys() & clean.tasks.keys())


def _get_perturbation_kind(group: RunGroup) -> str:
    return parse_perturbation_kind(group.system.perturbation or "")


def _build_sort_key(group: RunGroup) -> tuple[int, str]:
    return PERTURBATION_KINDS.index(_get_perturbation_kind(group)), group.system.perturbation or ""


def _build_perturbation_results(comparisons: Sequence[Comparison]) -> list[PerturbationResult]:
    """Return a result for each of one system's comparisons, with Holm's correction over all of them."""
    p_values = [
        task_comparison.difference.p_value
        for comparison in comparisons
        for task_comparison in comparison.tasks.values()
    ]
    adjusted_p_values = iter(apply_holm_correction(p_values))
    kind_counts = Counter(_get_perturbation_kind(comparison.group_b) for comparison in comparisons)
    results = []
    for comparison in comparisons:
        name = kind = _get_perturbation_kind(comparison.group_b)
        if kind_counts[kind] > 1:
            suffix = str(comparison.group_b.system.perturbation).removeprefix(f"{kind}-")
            name = f"{kind}-{suffix}"
        task_p_values = {task: next(adjusted_p_values) for task in comparison.tasks}
        results.append(
            PerturbationResult(name, comparison, _compute_changed_fraction(comparison), task_p_values)
        )
    return results


def _compute_changed_fraction(comparison: Comparison) -> float:
    clean_texts = comparison.group_a.split.texts
    return fmean(
        clean_text != perturbed_text
        for run in comparison.group_b.members
        for clean_text, perturbed_text in zip(clean_texts, run.split.texts, strict=True)
    )
