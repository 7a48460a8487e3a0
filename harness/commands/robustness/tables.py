"""Tables of each system's scores under each perturbation."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from harness.commands.compare.tables import build_difference_table
from harness.commands.robustness.analysis import RobustnessAnalysis
from harness.evaluation.comparison import Comparison
from harness.metrics.confidence_intervals import SIGNIFICANCE_LEVEL
from harness.rendering.score_cells import (
    build_caveat_notes,
    build_difference_cell,
    format_metric_title,
    get_caveat_mark,
)
from harness.rendering.system_names import format_full_system_names
from harness.rendering.table import (
    MISSING_VALUE,
    Cell,
    Table,
    TableRow,
    build_p_value_cell,
    build_percent_cell,
    build_rate_cell,
)

_LEGEND_NOTE = (
    "Δ is the paired difference from the score on clean text. Changed is the fraction of texts that the "
    "perturbation changed. The p-values are Holm-corrected over one system's perturbations and tasks, and Δ "
    "is bold if p is below 0.05."
)


def build_robustness_tables(analyses: Sequence[RobustnessAnalysis]) -> list[Table]:
    """Return a table for each set of samples, with a section for each system."""
    analyses_by_fingerprint = defaultdict(list)
    for analysis in analyses:
        analyses_by_fingerprint[analysis.clean_group.split.fingerprint].append(analysis)
    return [*map(_build_robustness_table, analyses_by_fingerprint.values())]


def build_perturbation_class_tables(comparisons: Sequence[Comparison]) -> list[Table]:
    """Return a table of per-class differences for each comparison of perturbed with clean runs."""
    names = format_full_system_names([comparison.group_a for comparison in comparisons])
    notes = ["The p-values are not corrected for multiple comparisons."]
    return [
        build_difference_table(f"{name}: perturbed minus clean", comparison, ("Clean", "Perturbed"), notes)
        for name, comparison in zip(names, comparisons, strict=True)
    ]


def _build_robustness_table(analyses: Sequence[RobustnessAnalysis]) -> Table:
    clean_groups = [analysis.clean_group for analysis in analyses]
    rows: list[TableRow] = []
    section_headings = {}
    for name, analysis in zip(format_full_system_names(clean_groups), analyses, strict=True):
        section_headings[len(rows)] = name
        rows += _build_system_rows(analysis)
    metrics = dict.fromkeys(
        task_comparison.difference.metric
        for analysis in analyses
        for result in analysis.perturbation_results
        for task_comparison in result.comparison.tasks.values()
    )
    metric_heading = " or ".join(map(format_metric_title, metrics))
    header = ["Task", "Perturbation", "Changed", metric_heading, "Δ [95% CI]", "p"]
    notes = [_LEGEND_NOTE, *build_caveat_notes(clean_groups)]
    split = clean_groups[0].split
    table = Table(f"Robustness on {split}", header, rows, notes, section_headings)
    return table if len(split.benchmark.tasks) > 1 else table.drop_columns("Task")


def _build_system_rows(analysis: RobustnessAnalysis) -> Iterator[TableRow]:
    """Yield, for each task, a row for the clean score and a row for each perturbation."""
    empty_cell = Cell(MISSING_VALUE)
    for task in analysis.clean_group.tasks:
        results = [result for result in analysis.perturbation_results if task in result.comparison.tasks]
        if not results:
            continue
        clean_cell = Cell("clean", footnote_marks=get_caveat_mark(analysis.clean_group))
        clean_score = results[0].comparison.tasks[task].difference.before
        yield [task, clean_cell, empty_cell, build_percent_cell(clean_score), empty_cell, empty_cell]
        for result in results:
            difference, p_value = result.comparison.tasks[task].difference, result.adjusted_p_values[task]
            yield [
                task,
                result.name,
                build_rate_cell(result.changed_fraction),
                build_percent_cell(difference.after),
                build_difference_cell(difference, is_bold=p_value < SIGNIFICANCE_LEVEL),
                build_p_value_cell(p_value),
            ]
