"""The findings and warnings that open the report. Each finding claims only what a test supports."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from harness.commands.audit.tables import format_label_collapse_warning
from harness.commands.leaderboard.tables import HIGH_INVALID_RATE
from harness.commands.report.charts import format_context_level
from harness.commands.report.effects import (
    ContextEffect,
    RankingSummary,
    find_cheapest_tied_entry,
    list_context_effects,
    summarize_rankings,
)
from harness.commands.report.leaderboard_view import LeaderboardView
from harness.evaluation.metric_estimates import find_unmeasured_variance_source
from harness.rendering.score_cells import build_difference_cell
from harness.rendering.system_names import format_full_system_names
from harness.rendering.table import build_cost_cell, build_interval_cell, build_percent_cell


@dataclass(frozen=True)
class Finding:
    topic: str
    text: str
    section_id: str  # the HTML id of the section that has the evidence
    items: Sequence[str] = ()  # a list of systems that follows `text`


def build_findings(view: LeaderboardView) -> list[Finding]:
    findings: list[Finding] = []
    for summary in summarize_rankings(view.leaderboard):
        if summary.task is None:
            findings += _build_overall_findings(view, summary)
        else:
            text = f"{_format_best_score(view, summary)}. {_format_ties(summary)}"
            findings.append(Finding(f"Best at {summary.task}", text, "scores"))
    if context_finding := _build_context_finding(view):
        findings.append(context_finding)
    return findings


def _build_overall_findings(view: LeaderboardView, summary: RankingSummary) -> Iterator[Finding]:
    best_score_text = _format_best_score(view, summary)
    task_count = len(view.leaderboard.split.benchmark.tasks)
    if task_count > 1:
        best_score_text += f", as the mean of {task_count} tasks"
    if len(view.system_names) == 1:
        yield Finding("Only system", f"{best_score_text}.", "leaderboard")
        return
    yield Finding("Best", f"{best_score_text}.", "leaderboard")

    tied_items = [
        f"{view.system_names[entry]}: {build_percent_cell(entry.scores.estimates[None].value).text}"
        for entry in summary.tied_entries
    ]
    yield Finding("Ties", _format_ties(summary), "leaderboard", tied_items)

    if cheapest_entry := find_cheapest_tied_entry(summary):
        yield Finding(
            "Cost",
            f"{view.system_names[cheapest_entry]} is not significantly worse than the best, and costs "
            f"{build_cost_cell(cheapest_entry.cost_per_1000).text} per 1,000 samples against "
            f"{build_cost_cell(summary.best_entry.cost_per_1000).text}.",
            "cost",
        )


def _format_best_score(view: LeaderboardView, summary: RankingSummary) -> str:
    return (
        f"{view.system_names[summary.best_entry]}: {view.metric_title} {build_interval_cell(summary.score)}"
    )


def _format_ties(summary: RankingSummary) -> str:
    tied_count = len(summary.tied_entries)
    other_count = tied_count + summary.significantly_worse_count
    if other_count == 0:
        return "No other system has this score."
    if other_count == 1:
        return f"The other system is {'not ' if tied_count else ''}significantly worse."
    if tied_count == 0:
        return f"All {other_count} other systems are significantly worse."
    if tied_count == other_count:
        return f"None of the {other_count} other systems is significantly worse."
    verb = "is" if tied_count == 1 else "are"
    return f"{tied_count} of the {other_count} other systems {verb} not significantly worse."


def _build_context_finding(view: LeaderboardView) -> Finding | None:
    effects = list_context_effects(view.ablations)
    if not effects:
        return None
    baseline_groups = [ablation.baseline.scores.run_group for ablation in view.ablations]
    names = dict(zip(baseline_groups, format_full_system_names(baseline_groups), strict=True))

    def format_effect(effect: ContextEffect) -> str:
        name = names[effect.ablation.baseline.scores.run_group]
        task_suffix = f", in {effect.task}" if effect.task else ""
        difference_cell = build_difference_cell(effect.difference)
        return f"{name}, with {format_context_level(effect.level)}{task_suffix}: {difference_cell}"

    significant_effects = [effect for effect in effects if effect.is_significant]
    gain_count = sum(effect.difference.delta > 0 for effect in significant_effects)
    loss_count = len(significant_effects) - gain_count
    comparisons = f"{len(effects)} comparison{'s' if len(effects) > 1 else ''} with the text alone"
    if significant_effects:
        text = (
            f"Of {comparisons}, context significantly raises the score in {gain_count or 'none'} and lowers "
            f"it in {loss_count or 'none'} (with Holm's correction within each system)."
        )
    else:
        text = f"There is no significant change in {comparisons}."
    return Finding("Context", text, "context", [format_effect(effect) for effect in significant_effects])


def build_warning_findings(view: LeaderboardView) -> list[Finding]:
    """Return the caveats that apply to any of the scores, each with the affected systems."""
    invalid_rates = [
        (scores.invalid_rate, f"{name}, {task}")
        for entry, name in view.system_names.items()
        for task, scores in entry.scores.tasks.items()
    ]
    invalid_rate_items = [
        f"{name}: {rate:.1%}"
        for rate, name in sorted(invalid_rates, reverse=True)
        if rate >= HIGH_INVALID_RATE
    ]
    label_collapse_items = [
        f"{name}, {audit.task}: {warning}"
        for name, audit in view.named_audits
        if (warning := format_label_collapse_warning(audit))
    ]
    unchecked_overlap_names = [
        name for entry, name in view.system_names.items() if entry.scores.run_group.is_overlap_unchecked
    ]
    single_run_names = [
        name
        for entry, name in view.system_names.items()
        if find_unmeasured_variance_source(entry.scores.run_group)
    ]
    findings = [
        Finding(
            "Invalid responses",
            "A high rate of invalid responses lowers these scores.",
            "audit",
            invalid_rate_items,
        ),
        Finding(
            "Label collapse",
            "These runs predict one label for nearly all samples.",
            "audit",
            label_collapse_items,
        ),
        Finding(
            "Training overlap",
            "These models may have been trained on the evaluation samples.",
            "leaderboard",
            unchecked_overlap_names,
        ),
        Finding(
            "Single run",
            f"{len(single_run_names)} of {len(view.system_names)} systems had one training seed or one set "
            "of few-shot examples. Their confidence intervals and tests exclude the variance from that "
            "choice, so they may overstate the significance of a difference.",
            "leaderboard",
            single_run_names,
        ),
    ]
    return [finding for finding in findings if finding.items]
