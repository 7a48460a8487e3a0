"""Builds the output of `harness estimate`: its warnings, the sentence for a paper, records and tables."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from harness.commands.prevalence.analysis import (
    MAX_COMPARED_GROUPS,
    GroupPrevalence,
    PrevalenceAnalysis,
    PrevalenceBreakdown,
    PrevalenceContrast,
    has_disproportionate_sampling,
)
from harness.core.errors import quote_values
from harness.core.protocols import JsonDict
from harness.metrics.confidence_intervals import SIGNIFICANCE_LEVEL
from harness.metrics.prediction_powered import MIN_ANNOTATED_ROWS_PER_GROUP
from harness.rendering.results import Results
from harness.rendering.score_cells import EMPTY_SLICE_NAME
from harness.rendering.table import (
    Note,
    Table,
    TableRow,
    build_count_cell,
    build_p_value_cell,
    build_percent_cell,
    build_rate_cell,
)

_MAX_SENTENCE_LABELS = 6
_MAX_TABLE_ENTRIES = 20  # contrasts, or groups when some have no estimate
_RANDOM_SAMPLE_NOTE = Note(
    "The confidence interval is valid only if the annotated rows are a random sample of the whole file. Rows "
    "picked by hand make it invalid.",
    "`harness sample` draws a random sample.",
)


@dataclass(frozen=True)
class SamplingDiagnostics:
    """Facts about how the labels were obtained, which determine whether the estimates are valid."""

    prediction_column: str
    has_probabilities: bool
    sampling_method: str | None  # None if the user chose the rows
    skipped_row_count: int
    is_contiguous: bool  # whether the annotated rows form one block of the file
    unpredicted_labels: Sequence[str]

    @property
    def model_output_name(self) -> str:
        """The word for the part of the model's output that the estimator uses."""
        return "probabilities" if self.has_probabilities else "labels"


def build_prevalence_results(
    analysis: PrevalenceAnalysis, diagnostics: SamplingDiagnostics, paths: Sequence[Path]
) -> Results:
    """Return a record for each label, and the tables. `paths` are the input files."""
    sampling_warnings = list(_iter_sampling_warnings(analysis, diagnostics))
    warnings = [*sampling_warnings, *_iter_caveats(analysis, diagnostics)]
    warning_texts = [str(warning) for warning in warnings]
    sentence = None if sampling_warnings else _format_paper_sentence(analysis, diagnostics)
    records = [
        _build_label_record(analysis, index) | {"warnings": warning_texts, "sentence": sentence}
        for index in range(len(analysis.labels))
    ]
    tables = [_build_overall_table(analysis, diagnostics, warnings, sentence)]
    for breakdown in analysis.breakdowns:
        tables.append(_build_group_table(analysis, breakdown))
        if breakdown.contrasts:
            tables.append(_build_contrast_table(analysis, breakdown))
    slice_records = []
    if analysis.breakdowns:
        slice_records = [record | {"warnings": warning_texts} for record in _build_flat_records(analysis)]
    return Results(records, tables, paths, slice_records=slice_records)


def _iter_sampling_warnings(analysis: PrevalenceAnalysis, diagnostics: SamplingDiagnostics) -> Iterator[Note]:
    """Yield a warning for each sign that the annotated rows are not a random sample."""
    overall = analysis.overall
    if skipped_count := diagnostics.skipped_row_count:
        skipped_fraction = skipped_count / (skipped_count + overall.annotated_count)
        yield Note(
            f"Warning: the sheet has gaps, with {skipped_count:,} left empty above the last annotated row. "
            "If they were skipped because of their content, the confidence interval is invalid, and a "
            f"prevalence may be biased by about {100 * skipped_fraction:.1f} percentage points.",
            "Sort by sheet_row and annotate them.",
        )
    if diagnostics.is_contiguous and overall.annotated_count < overall.row_count:
        yield Note(
            "Warning: the annotated rows are one block of the file. Unless the file was shuffled, the "
            "confidence interval is invalid."
        )
    for breakdown in analysis.breakdowns:
        if diagnostics.sampling_method is None and has_disproportionate_sampling(breakdown):
            yield Note(
                f"Warning: the groups of {breakdown.column!r} were annotated at unequal rates, so the "
                "confidence interval for the whole corpus is invalid. A group's interval is valid if its "
                "rows were sampled at random."
            )
    if analysis.is_sample_unrepresentative:
        yield Note(
            "Warning: the model's label distribution differs significantly between the annotated rows and "
            "the corpus. The rows look picked by hand, which makes the confidence interval invalid."
        )


def _iter_caveats(analysis: PrevalenceAnalysis, diagnostics: SamplingDiagnostics) -> Iterator[Note]:
    """Yield the notes that qualify the estimates without showing that they are invalid."""
    if diagnostics.sampling_method is None and analysis.overall.annotated_count < analysis.overall.row_count:
        yield _RANDOM_SAMPLE_NOTE
    if analysis.seen_count:
        yield Note(
            f"The model saw {analysis.seen_count:,} rows in training. They count in the prevalence as a "
            "separate stratum, and only the other annotated rows measure its errors on the rest."
        )
    if diagnostics.unpredicted_labels:
        yield Note(
            f"The model never predicted {quote_values(diagnostics.unpredicted_labels)}, so the estimate for "
            "such a label uses only the annotated rows.",
            "If it is a typo, correct it.",
        )
    if analysis.unlabelled_count:
        yield Note(
            f"Rows without a model label ({analysis.unlabelled_count:,}) count in the prevalence, but not in "
            "the uncorrected prevalence."
        )


def _format_paper_sentence(analysis: PrevalenceAnalysis, diagnostics: SamplingDiagnostics) -> str | None:
    """Return a sentence that states the estimates and the method, or None if every row is annotated."""
    overall = analysis.overall
    if overall.annotated_count == overall.row_count:
        return None
    by_prevalence = sorted(range(len(analysis.labels)), key=lambda i: -(overall.estimates[i].value or 0))
    phrases = []
    for index in sorted(by_prevalence[:_MAX_SENTENCE_LABELS]):
        estimate = overall.estimates[index]
        low, high = estimate.confidence_interval or (0, 1)
        phrases.append(f'{estimate.value:.1%} "{analysis.labels[index]}" (95% CI {low:.1%} to {high:.1%})')
    prevalences = phrases[-1] if len(phrases) == 1 else f"{', '.join(phrases[:-1])} and {phrases[-1]}"
    design = "at random"
    if diagnostics.sampling_method == "uncertain":
        design += ", with inclusion probabilities that increase with the model's uncertainty,"
    stratification = (
        ", post-stratified by whether the model was trained on them" if analysis.seen_count else ""
    )
    return (
        f"The {overall.row_count:,} texts are an estimated {prevalences}, by prediction-powered inference "
        f"(Angelopoulos et al., 2023) from the model's {diagnostics.model_output_name} and "
        f"{overall.annotated_count:,} texts drawn {design} and annotated by a person{stratification}."
    )


def _build_label_record(analysis: PrevalenceAnalysis, label_index: int) -> JsonDict:
    record = {
        "label": analysis.labels[label_index],
        **_build_estimate_record(analysis.overall, label_index),
        "unlabelled": analysis.unlabelled_count,
        "margin": analysis.margin_of_error,
        "more_checks": analysis.additional_annotation_counts[label_index],
    }
    if analysis.breakdowns:
        record["groups"] = _build_group_records(analysis, label_index)
        record["differences"] = [
            {
                "by": breakdown.column,
                "a": contrast.group_a,
                "b": contrast.group_b,
                "delta": contrast.delta,
                "ci": list(contrast.confidence_interval),
                "p": contrast.adjusted_p_value,
                "p_uncorrected": contrast.p_value,
            }
            for breakdown in analysis.breakdowns
            for contrast in breakdown.contrasts
            if contrast.label_index == label_index
        ]
    return record


def _build_flat_records(analysis: PrevalenceAnalysis) -> list[JsonDict]:
    """Return a record for each label in the whole corpus and in each group, for flat formats such as CSV."""
    records = []
    for index, label in enumerate(analysis.labels):
        overall = {"by": None, "group": None, **_build_estimate_record(analysis.overall, index)}
        records += [
            {"label": label, **record} for record in (overall, *_build_group_records(analysis, index))
        ]
    return records


def _build_group_records(analysis: PrevalenceAnalysis, label_index: int) -> list[JsonDict]:
    return [
        {"by": breakdown.column, "group": group.name, **_build_estimate_record(group, label_index)}
        for breakdown in analysis.breakdowns
        for group in breakdown.groups
    ]


def _build_estimate_record(group: GroupPrevalence, label_index: int) -> JsonDict:
    estimate = group.estimates[label_index]
    return {
        "share": estimate.value,
        "ci": list(estimate.confidence_interval) if estimate.confidence_interval else None,
        "naive": estimate.naive_value,
        "rows": group.row_count,
        "checked": group.annotated_count,
        "found": estimate.annotated_positive_count,
    }


def _build_overall_table(
    analysis: PrevalenceAnalysis,
    diagnostics: SamplingDiagnostics,
    warnings: Sequence[Note],
    sentence: str | None,
) -> Table:
    overall, column = analysis.overall, diagnostics.prediction_column
    rows: list[TableRow] = [
        [
            label,
            *_build_estimate_cells(overall, index),
            build_count_cell(overall.estimates[index].annotated_positive_count),
            build_count_cell(analysis.additional_annotation_counts[index]),
        ]
        for index, label in enumerate(analysis.labels)
    ]
    margin = f"{100 * analysis.margin_of_error:g} points"
    notes: list[Note | str] = [
        f"Prevalence uses the model's {diagnostics.model_output_name} and the annotations, with a 95% CI.",
        "The uncorrected prevalence uses only the model's labels.",
        "Positives counts the rows that are annotated with the label.",
        *warnings,
        Note(hint=f"More annotations estimates how many are needed for a --margin of {margin}."),
    ]
    if sentence:
        notes.append(Note(hint=f"For a paper: {sentence}"))
    return Table(
        f"{column}: prevalence in {overall.row_count:,} rows, {overall.annotated_count:,} of them annotated",
        ["Label", "Prevalence", "Uncorrected", "Positives", "More annotations"],
        rows,
        notes,
        latex_label=f"shares {column}",  # Users' papers refer to this label.
        hint_columns=["More annotations"],
    )


def _build_group_table(analysis: PrevalenceAnalysis, breakdown: PrevalenceBreakdown) -> Table:
    groups = breakdown.groups
    estimated_groups = [group for group in groups if group.has_estimate]
    displayed_groups = groups
    if len(groups) > _MAX_TABLE_ENTRIES:
        displayed_groups = estimated_groups or groups[:_MAX_TABLE_ENTRIES]
    rows: list[TableRow] = []
    section_headings = {}
    for index, label in enumerate(analysis.labels):
        section_headings[len(rows)] = label
        rows += [
            [
                f"  {group.name or EMPTY_SLICE_NAME}",
                *_build_estimate_cells(group, index),
                build_count_cell(group.row_count),
                build_count_cell(group.annotated_count),
            ]
            for group in displayed_groups
        ]
    notes = []
    if unestimated_count := len(groups) - len(estimated_groups):
        row_kind = "annotated rows unseen in training" if analysis.seen_count else "annotated rows"
        notes.append(
            f"Groups with fewer than {MIN_ANNOTATED_ROWS_PER_GROUP} {row_kind} have no estimate: "
            f"{unestimated_count:,} of {len(groups):,}."
        )
    if len(estimated_groups) > MAX_COMPARED_GROUPS:
        notes.append(f"Differences are tested among at most {MAX_COMPARED_GROUPS} groups.")
    header = [breakdown.column, "Prevalence", "Uncorrected", "Rows", "Annotated"]
    return Table(f"Prevalence by {breakdown.column}", header, rows, notes, section_headings)


def _build_estimate_cells(group: GroupPrevalence, label_index: int) -> TableRow:
    estimate = group.estimates[label_index]
    return [
        build_percent_cell(estimate.value, estimate.confidence_interval, unit="%"),
        build_rate_cell(estimate.naive_value),
    ]


def _build_contrast_table(analysis: PrevalenceAnalysis, breakdown: PrevalenceBreakdown) -> Table:
    contrasts = list(breakdown.contrasts)
    notes: list[Note | str] = [
        "Differences are in percentage points, with 95% confidence intervals.",
        "The p-values are Holm-corrected over all differences; the intervals are not.",
    ]
    if analysis.is_binary:
        contrasts = [contrast for contrast in contrasts if contrast.label_index == 0]
        notes.append(f"For {quote_values(analysis.labels[1:])}, each sign is reversed.")
    if len(contrasts) > _MAX_TABLE_ENTRIES:
        text = f"These are the {_MAX_TABLE_ENTRIES} most significant of {len(contrasts):,} differences."
        notes.append(Note(text, "--format json lists all of them."))
        most_significant = sorted(contrasts, key=lambda contrast: contrast.p_value)[:_MAX_TABLE_ENTRIES]
        contrasts = sorted(most_significant, key=lambda contrast: contrast.label_index)
    section_headings: dict[int, str] = {}
    for index, contrast in enumerate(contrasts):
        if index == 0 or contrast.label_index != contrasts[index - 1].label_index:
            section_headings[index] = analysis.labels[contrast.label_index]
    rows = [_build_contrast_row(contrast) for contrast in contrasts]
    header = ["A", "B", "Difference", "p"]
    return Table(f"B minus A, by {breakdown.column}", header, rows, notes, section_headings)


def _build_contrast_row(contrast: PrevalenceContrast) -> TableRow:
    delta_cell = build_percent_cell(contrast.delta, contrast.confidence_interval, sign="+")
    return [
        f"  {contrast.group_a or EMPTY_SLICE_NAME}",
        contrast.group_b or EMPTY_SLICE_NAME,
        replace(delta_cell, is_bold=contrast.adjusted_p_value < SIGNIFICANCE_LEVEL),
        build_p_value_cell(contrast.adjusted_p_value),
    ]
