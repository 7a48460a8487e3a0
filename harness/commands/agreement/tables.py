"""The tables of `harness agreement`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from harness.commands.agreement.analysis import AgreementAnalysis, AltTestResult, QuestionAgreement
from harness.commands.agreement.annotator_test import MIN_ALT_TEST_ROWS
from harness.commands.agreement.records import format_candidate_names
from harness.rendering.score_cells import EMPTY_SLICE_NAME
from harness.rendering.table import (
    MISSING_VALUE,
    Cell,
    Note,
    Table,
    TableRow,
    build_count_cell,
    build_rate_cell,
)

NamedAgreements = Sequence[tuple[str, QuestionAgreement]]  # each with the name of its table row or section

_SUMMARY_NOTES = (
    "Rows counts the rows with at least two votes.",
    "Alpha is Krippendorff's alpha, with its 95% confidence interval.",
)
_UNDEFINED_NOTE = "– Undefined, because no row has two votes or all votes are identical."
_EXCLUDED_TIES_NOTE = Note(
    "Runs and carved splits exclude any tied rows, so they may overstate agreement.",
    "To use every row, give `harness agreement` --benchmark or --data, and no --split.",
)


def build_agreement_tables(analysis: AgreementAnalysis) -> Iterator[Table]:
    """Yield the tables of coefficients, annotators and alt-test results, and then those of each slice."""
    annotation_set = analysis.annotation_set
    title = str(annotation_set.split).replace(", all split", ", all rows", 1)
    has_one_task = len(annotation_set.tasks) == 1
    agreements = [
        (_format_question_name(agreement, has_one_task), agreement) for agreement in analysis.questions
    ]
    heading = "Label" if has_one_task and analysis.questions[0].question.label else "Task"
    summary = _build_summary_table(f"{title}: agreement", heading, agreements)
    if annotation_set.excludes_ties:
        summary = replace(summary, notes=[*summary.notes, _EXCLUDED_TIES_NOTE])
    yield summary
    # With two annotators, the agreement of each with the other is already in the summary.
    if multi_annotator := [
        (name, agreement) for name, agreement in agreements if len(agreement.annotators) > 2
    ]:
        yield _build_annotator_table(f"{title}: agreement by annotator", multi_annotator)
    yield from _build_alt_test_tables(f"{title}: alternative annotator test", agreements, analysis)
    for column, questions_by_value in analysis.slices.items():
        for index, (name, _) in enumerate(agreements):
            slice_agreements = [
                (value or EMPTY_SLICE_NAME, questions[index])
                for value, questions in questions_by_value.items()
                if questions[index].row_count
            ]
            yield _build_summary_table(f"{title}: {name}, by {column}", column, slice_agreements)
            alt_test_title = f"{title}: {name}, alternative annotator test by {column}"
            yield from _build_alt_test_tables(alt_test_title, slice_agreements, analysis)


def _format_question_name(agreement: QuestionAgreement, has_one_task: bool) -> str:
    label = agreement.question.label
    if label is None:
        return agreement.task
    return label if has_one_task else f"{agreement.task}: {label}"


def _build_coefficient_cell(value: float | None, interval: tuple[float, float] | None = None) -> Cell:
    if value is None:
        return Cell(MISSING_VALUE)
    return Cell(f"{value:z.3f}", f"[{interval[0]:z.2f}, {interval[1]:z.2f}]" if interval else "", value)


def _build_summary_table(title: str, heading: str, agreements: NamedAgreements) -> Table:
    rows: list[TableRow] = [
        [
            name,
            build_count_cell(agreement.row_count),
            build_count_cell(agreement.disputed_count),
            _build_coefficient_cell(agreement.krippendorff_alpha, agreement.alpha_confidence_interval),
            _build_coefficient_cell(agreement.fleiss_kappa),
            _build_coefficient_cell(agreement.mean_cohen_kappa) if agreement.annotators else "",
        ]
        for name, agreement in agreements
    ]
    notes: list[Note | str] = [*_SUMMARY_NOTES]
    if any(len(agreement.pairwise_agreements) > 1 for _, agreement in agreements):
        notes.append(
            Note("Cohen's kappa is the mean over annotator pairs.", "--format json lists each pair.")
        )
    pairs = (pair for _, agreement in agreements for pair in agreement.pairwise_agreements.values())
    if any(pair.row_count < MIN_ALT_TEST_ROWS for pair in pairs):
        notes.append(f"Some pairs share fewer than {MIN_ALT_TEST_ROWS} rows, so Cohen's kappa is imprecise.")
    if any(agreement.krippendorff_alpha is None for _, agreement in agreements):
        notes.append(_UNDEFINED_NOTE)
    header = [heading, "Rows", "Disputed", "Alpha", "Fleiss' kappa", "Cohen's kappa"]
    return Table(title, header, rows, notes).drop_empty_columns("Cohen's kappa")


def _build_annotator_table(title: str, agreements: NamedAgreements) -> Table:
    rows: list[TableRow] = []
    section_headings = {}
    for name, agreement in agreements:
        section_headings[len(rows)] = name
        rows += [
            [
                annotator.name,
                build_count_cell(annotator.agreement_with_others.row_count),
                build_rate_cell(annotator.agreement_with_others.observed_agreement),
                _build_coefficient_cell(annotator.agreement_with_others.cohen_kappa),
                _build_coefficient_cell(annotator.leave_one_out_alpha),
            ]
            for annotator in agreement.annotators
        ]
    notes = [
        "Agreement and Cohen's kappa compare each vote with another on the same row.",
        "All per-annotator and pairwise statistics assume one annotator per column.",
    ]
    header = ["Annotator", "Rows", "Agreement", "Cohen's kappa", "Leave-one-out alpha"]
    return Table(title, header, rows, notes, section_headings)


def _build_alt_test_tables(
    title: str, agreements: NamedAgreements, analysis: AgreementAnalysis
) -> list[Table]:
    """Return one table, or none if no run has predictions for these questions."""
    run_names = format_candidate_names(analysis)
    rows: list[TableRow] = []
    section_headings = {}
    for name, agreement in agreements:
        if agreement.alt_test_results:
            section_headings[len(rows)] = name
            rows += [
                _build_alt_test_row(run_names[result.run], result) for result in agreement.alt_test_results
            ]
    if not rows:
        return []
    header = ["System", "Rows", "Invalid", "Winning rate", "Advantage probability", "Result"]
    notes = list(_iter_alt_test_notes([agreement for _, agreement in agreements], analysis.epsilon))
    return [Table(title, header, rows, notes, section_headings)]


def _build_alt_test_row(run_name: str, result: AltTestResult) -> TableRow:
    row: TableRow = [run_name, build_count_cell(result.row_count), build_count_cell(result.invalid_count)]
    statistics = result.statistics
    if statistics is None:
        return [*row, MISSING_VALUE, MISSING_VALUE, "untested"]
    winning_rate = Cell(
        f"{statistics.win_count} of {len(statistics.comparisons)}", value=statistics.winning_rate
    )
    outcome = Cell("fails")
    if statistics.is_passing:
        outcome = Cell("passes", footnote_marks="†" if result.majority_baseline_passes else "")
    return [*row, winning_rate, build_rate_cell(statistics.advantage_probability), outcome]


def _iter_alt_test_notes(agreements: Sequence[QuestionAgreement], epsilon: float) -> Iterator[str]:
    results = [(agreement, result) for agreement in agreements for result in agreement.alt_test_results]
    completed = [(agreement, result.statistics) for agreement, result in results if result.statistics]
    yield f"The test is that of Calderon et al. 2025, with epsilon {epsilon:g}."
    yield "The model wins a row unless the annotator matches more of the other votes."
    yield "The advantage probability is the fraction of rows that the model wins."
    yield "The model beats an annotator whose advantage is significantly below epsilon."
    yield "The winning rate is the fraction of annotators it beats; at least half passes."
    if any(
        result.statistics and result.statistics.is_passing and result.majority_baseline_passes
        for _, result in results
    ):
        yield "† Always predicting the majority class also passes, so this is weak evidence."
    if any(result.row_count < agreement.row_count for agreement, result in results):
        yield "Rows for which a system has no prediction are excluded from its test."
    if any(len(statistics.comparisons) < len(agreement.annotators) for agreement, statistics in completed):
        yield f"Annotators with fewer than {MIN_ALT_TEST_ROWS} of these rows are not tested."
    if any(len(statistics.comparisons) < 3 for _, statistics in completed):
        yield "With fewer than three annotators tested, one win passes, which is weak evidence."
    for reason in dict.fromkeys(result.skip_reason for _, result in results if result.skip_reason):
        yield f"Untested: {reason}."
