"""`harness report`: analyzes the runs, and writes the report and its figures."""

from collections.abc import Sequence
from pathlib import Path

from harness.commands.agreement.analysis import AgreementAnalysis, AnnotationSet, analyze_agreement
from harness.commands.agreement.annotations import (
    build_candidate_annotator,
    has_votes,
    select_tasks_with_votes,
)
from harness.commands.agreement.annotator_test import ALT_TEST_EPSILONS
from harness.commands.audit.analysis import audit_run
from harness.commands.leaderboard.command import build_leaderboard_results, build_leaderboards_from_options
from harness.commands.leaderboard.learning_curves import compute_learning_curves
from harness.commands.output_file import write_figures
from harness.commands.overwrite_policy import OverwritePolicy
from harness.commands.report.leaderboard_view import (
    LeaderboardView,
    format_leaderboard_names,
    list_scored_runs,
)
from harness.commands.report.options import ReportOptions
from harness.commands.report.page import ReportPage
from harness.commands.run.ablation import compute_context_ablations
from harness.commands.sources import read_sources
from harness.core.errors import InputError
from harness.evaluation.ranking import Leaderboard
from harness.evaluation.run_scores import score_run
from harness.options.sweep import build_scoring_spec
from harness.rendering.results import Results
from harness.storage.predictions import Predictions


def execute_report(options: ReportOptions) -> Results:
    runs = read_sources(options.sources, options)
    leaderboards = build_leaderboards_from_options(runs, options)
    if not leaderboards:
        raise InputError(
            "No run is complete, so there is nothing to report. Resume one by running its command again."
        )
    views = [
        _analyze_leaderboard(name, leaderboard, options)
        for name, leaderboard in zip(format_leaderboard_names(leaderboards), leaderboards, strict=True)
    ]
    page = ReportPage(
        views,
        leaderboard_tables=build_leaderboard_results(runs, leaderboards, options).tables,
        incomplete_names=[run.path.name for run in runs if not run.is_complete],
        invalid_policy=build_scoring_spec(options).invalid_policy,
    )
    html = page.render_html()

    output_path = Path(options.output)
    overwrite_policy = OverwritePolicy(options)
    with overwrite_policy.write_file(output_path) as temporary_path:
        temporary_path.write_text(html, encoding="utf-8", errors="backslashreplace", newline="\n")
    text = f"Wrote {output_path}."
    figure_paths = []
    if options.figures:
        figure_paths = write_figures(page.build_figure_charts(), Path(options.figures), overwrite_policy)
        text = f"Wrote {output_path}, and {len(figure_paths)} files in {options.figures}."
    record = {
        "path": str(output_path),
        "figures": options.figures and str(options.figures),
        "figure_files": [str(path) for path in figure_paths],
    }
    return Results([record], paths=[output_path], text=text)


def _analyze_leaderboard(name: str, leaderboard: Leaderboard, options: ReportOptions) -> LeaderboardView:
    scoring = build_scoring_spec(options)
    runs = list(dict.fromkeys(run for group in leaderboard.run_groups for run in list_scored_runs(group)))
    return LeaderboardView(
        name,
        leaderboard,
        run_scores={run: score_run(run, scoring) for run in runs},
        ablations=compute_context_ablations(runs, scoring),
        learning_curves=compute_learning_curves(leaderboard),
        audits=[audit for run in runs for audit in audit_run(run)],
        agreement=_analyze_run_agreement(runs),
        top_n=options.top,
    )


def _analyze_run_agreement(runs: Sequence[Predictions]) -> AgreementAnalysis | None:
    """Return the analysis of `harness agreement` for `runs` on the same samples, or None without votes."""
    split = next((run.split for run in runs if has_votes(run.split)), None)
    if split is None:
        return None
    tasks = select_tasks_with_votes(split, ())
    candidates = [build_candidate_annotator(run, split, tasks) for run in runs if run.tasks.keys() & tasks]
    annotations = AnnotationSet(split, tasks, candidates, excludes_ties=True)
    return analyze_agreement(annotations, ALT_TEST_EPSILONS["crowd"])
