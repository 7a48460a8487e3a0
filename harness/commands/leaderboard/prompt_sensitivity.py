"""Prompt sensitivity: how the scores and the ranking of systems change with the prompt template."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from harness.core.config import ScoringSpec
from harness.core.system import System
from harness.evaluation.metric_estimates import MetricEstimate, MetricEstimates, estimate_run_group_metrics
from harness.evaluation.ranking import Leaderboard, LeaderboardEntry, compute_rank
from harness.metrics.confidence_intervals import SIGNIFICANCE_LEVEL
from harness.rendering.score_cells import (
    build_caveat_notes,
    build_score_cell,
    format_metric_title,
    get_caveat_mark,
    get_primary_metric,
)
from harness.rendering.system_names import format_full_system_names, shorten_template_names
from harness.rendering.table import Cell, Note, Table, TableRow, build_percent_cell, build_range_cell
from harness.rendering.top_n import build_top_n_notes, format_top_n_title, select_top_entries

_MAX_LISTED_PAIRS = 3

EstimatesByTemplate = Mapping[str, MetricEstimate]


@dataclass(frozen=True)
class RankReversal:
    """Two systems, each of which outranks the other under some template."""

    pair: tuple[LeaderboardEntry, LeaderboardEntry]
    is_significant: bool  # in both directions, after Bonferroni's correction over all pairs and templates


@dataclass(frozen=True)
class PromptSensitivity:
    task: str | None  # None for the overall score
    values: Mapping[LeaderboardEntry, Mapping[str, float]]  # by template, for the entries that pool several
    # The ranks under each template that all entries share. It is empty unless they share at least two.
    ranks: Mapping[LeaderboardEntry, Mapping[str, int]]
    reversals: Sequence[RankReversal]

    @property
    def systems(self) -> list[System]:
        """One system for each template, sorted by template name."""
        run_group_by_template = {
            template: entry.scores.run_group.by_template[template]
            for entry, values in self.values.items()
            for template in values
        }
        return [run_group_by_template[template].system for template in sorted(run_group_by_template)]


def compute_prompt_sensitivities(leaderboard: Leaderboard, scoring: ScoringSpec) -> list[PromptSensitivity]:
    """Return a result for each task, and then the overall score, that is scored under several templates."""
    pooled_estimates: dict[LeaderboardEntry, dict[str, MetricEstimates]] = {}
    for entry in leaderboard.entries:
        run_groups = entry.scores.run_group.by_template
        if len(run_groups) > 1:
            pooled_estimates[entry] = {
                template: estimate_run_group_metrics(run_group, scoring)
                for template, run_group in run_groups.items()
            }

    sensitivities = []
    for task in (*leaderboard.tasks, None):
        estimates_by_entry = {}
        for entry, estimates_by_template in pooled_estimates.items():
            task_estimates = {
                template: estimates[task]
                for template, estimates in estimates_by_template.items()
                if task in estimates
            }
            if len(task_estimates) > 1:
                estimates_by_entry[entry] = task_estimates
        if estimates_by_entry:
            sensitivities.append(_compute_task_sensitivity(leaderboard, task, estimates_by_entry))
    return sensitivities


def _compute_task_sensitivity(
    leaderboard: Leaderboard,
    task: str | None,
    pooled_estimates: Mapping[LeaderboardEntry, EstimatesByTemplate],
) -> PromptSensitivity:
    values = {
        entry: {template: estimate.value for template, estimate in estimates.items()}
        for entry, estimates in pooled_estimates.items()
    }
    shared_templates = sorted(set.intersection(*(set(estimates) for estimates in pooled_estimates.values())))
    ranked_estimates = dict(pooled_estimates)
    for entry in leaderboard.entries:
        # A system without a prompt has one score, which a prompted model may exceed under some templates.
        if entry.scores.run_group.system.prompt is None and task in entry.scores.estimates:
            ranked_estimates[entry] = dict.fromkeys(shared_templates, entry.scores.estimates[task])
    if len(shared_templates) < 2 or len(ranked_estimates) < 2:
        return PromptSensitivity(task, values, {}, [])

    ranks: dict[LeaderboardEntry, dict[str, int]] = {entry: {} for entry in ranked_estimates}
    for template in shared_templates:
        template_values = [estimates[template].value for estimates in ranked_estimates.values()]
        for entry, estimates in ranked_estimates.items():
            ranks[entry][template] = compute_rank(estimates[template].value, template_values)
    reversals = _find_rank_reversals(ranked_estimates, ranks, shared_templates)
    return PromptSensitivity(task, values, ranks, reversals)


def _find_rank_reversals(
    estimates: Mapping[LeaderboardEntry, EstimatesByTemplate],
    ranks: Mapping[LeaderboardEntry, Mapping[str, int]],
    templates: Sequence[str],
) -> list[RankReversal]:
    pairs = list(combinations(estimates, 2))
    bonferroni_level = SIGNIFICANCE_LEVEL / len(pairs) / len(templates)
    reversals = []
    for first, second in pairs:
        win_templates = [name for name in templates if ranks[first][name] < ranks[second][name]]
        loss_templates = [name for name in templates if ranks[first][name] > ranks[second][name]]
        if win_templates and loss_templates:
            is_significant = all(
                _has_significant_difference(estimates[first], estimates[second], names, bonferroni_level)
                for names in (win_templates, loss_templates)
            )
            reversals.append(RankReversal((first, second), is_significant))
    return reversals


def _has_significant_difference(
    first: EstimatesByTemplate,
    second: EstimatesByTemplate,
    templates: Sequence[str],
    significance_level: float,
) -> bool:
    """Return whether the paired test of `first` against `second` is significant under any of `templates`."""
    return any(
        first[template].compute_difference_from(second[template]).compute_p_value() < significance_level
        for template in templates
    )


def build_prompt_sensitivity_tables(
    leaderboard: Leaderboard, sensitivities: Sequence[PromptSensitivity], top_n: int | None = None
) -> list[Table]:
    """Return a table of the overall score if every pooled entry has one, or else a table for each task."""
    pooled_entries = {entry for sensitivity in sensitivities for entry in sensitivity.values}
    overall_sensitivities = [
        sensitivity
        for sensitivity in sensitivities
        if sensitivity.task is None and sensitivity.values.keys() == pooled_entries
    ]
    task_sensitivities = [sensitivity for sensitivity in sensitivities if sensitivity.task is not None]
    top_entries = select_top_entries(leaderboard, top_n)
    return [
        _build_sensitivity_table(leaderboard, sensitivity, top_entries)
        for sensitivity in overall_sensitivities or task_sensitivities
        if sensitivity.values.keys() & top_entries
    ]


def _build_sensitivity_table(
    leaderboard: Leaderboard, sensitivity: PromptSensitivity, top_entries: Sequence[LeaderboardEntry]
) -> Table:
    task = sensitivity.task
    names = dict(zip(leaderboard.entries, format_full_system_names(leaderboard.run_groups), strict=True))
    template_names = shorten_template_names(sensitivity.systems)
    primary_metric = get_primary_metric((entry.scores for entry in sensitivity.values), task)
    rows: list[TableRow] = []
    for entry, values in sensitivity.values.items():
        if entry not in top_entries:
            continue
        row: TableRow = [
            Cell(names[entry], footnote_marks=get_caveat_mark(entry.scores.run_group)),
            build_score_cell(entry.scores, task, primary_metric),
            build_range_cell(list(values.values())),
        ]
        for template in template_names:
            rank = sensitivity.ranks.get(entry, {}).get(template)
            row.append(replace(build_percent_cell(values.get(template)), detail=f"({rank})" if rank else ""))
        rows.append(row)

    notes: list[Note | str] = [
        f"{format_metric_title(primary_metric)}. The mean's confidence interval includes the variance "
        "between prompt templates."
    ]
    if sensitivity.ranks:
        ranks_other_systems = len(sensitivity.ranks) > len(sensitivity.values)
        scope = ", among these systems and those that use no prompt" if ranks_other_systems else ""
        reversal_note = _format_reversal_note(sensitivity.reversals, names)
        notes.append(f"Parentheses hold the ranks under each prompt{scope}. {reversal_note}")
    if any(len(values) < len(template_names) for values in sensitivity.values.values()):
        notes.append(
            Note("The means are not all over the same prompts.", "Run the missing prompts to compare them.")
        )
    notes += build_caveat_notes([entry.scores.run_group for entry in sensitivity.values])
    notes += build_top_n_notes(len(rows), len(sensitivity.values))

    subject = f"Sensitivity to the prompt: {leaderboard.split}" + (f", {task}" if task else "")
    title = format_top_n_title(subject, len(rows), len(sensitivity.values))
    header = ["System", "Mean [95% CI]", "Range", *template_names.values()]
    return Table(title, header, rows, notes, latex_label=subject)


def _format_reversal_note(reversals: Sequence[RankReversal], names: Mapping[LeaderboardEntry, str]) -> str:
    if not reversals:
        return "The ranking is the same under every prompt: no two systems reverse their order."
    significant_reversals = [reversal for reversal in reversals if reversal.is_significant]
    pair_names = [
        " and ".join(names[entry] for entry in reversal.pair)
        for reversal in significant_reversals or reversals
    ]
    pair_list = "; ".join(pair_names[:_MAX_LISTED_PAIRS])
    if len(pair_names) > _MAX_LISTED_PAIRS:
        pair_list += f"; {len(pair_names) - _MAX_LISTED_PAIRS} more pairs"
    if significant_reversals:
        return (
            "The ranking changes with the prompt. These rank reversals are significant in both directions: "
            f"{pair_list}."
        )
    return (
        "The ranking changes with the prompt, but no rank reversal is significant in both directions: "
        f"{pair_list}."
    )
