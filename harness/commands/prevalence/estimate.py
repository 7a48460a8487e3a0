"""`harness estimate`: joins a corpus with its annotations, and estimates each label's prevalence."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from harness.commands.prevalence.analysis import PrevalenceInputs, RowGrouping, analyze_prevalence
from harness.commands.prevalence.annotation_sheet import (
    ANNOTATION_COLUMN_HINT,
    AnnotationSheet,
    read_annotation_sheet,
    require_same_corpus,
)
from harness.commands.prevalence.corpus import (
    Corpus,
    ModelColumns,
    detect_model_columns,
    open_corpus_table,
    read_corpus,
    require_column,
)
from harness.commands.prevalence.labels import (
    HumanLabels,
    ModelLabels,
    parse_human_labels,
    parse_model_labels,
)
from harness.commands.prevalence.options import EstimateOptions
from harness.commands.prevalence.poisson_sampling import compute_uniform_inclusion_probabilities
from harness.commands.prevalence.results import SamplingDiagnostics, build_prevalence_results
from harness.commands.prevalence.sample import build_label_hints
from harness.commands.prevalence.training_strata import poststratify_by_training
from harness.core.array_types import FloatArray, IntArray
from harness.core.console import log_info
from harness.core.data_table import DataTable
from harness.core.errors import InputError, quote_values
from harness.metrics.prediction_powered import MIN_ANNOTATED_ROWS
from harness.options.fields import parse_list
from harness.rendering.results import Results
from harness.storage.external.seen_column import find_seen_column, parse_seen_cells

_MAX_GROUPS = 1000
_CONTIGUITY_FRACTION = 0.75


@dataclass(frozen=True, eq=False)
class _Annotations:
    source_name: str  # for error messages
    rows: IntArray  # indices into the corpus
    cells: list[str]
    inclusion_probabilities: FloatArray


def execute_estimate(options: EstimateOptions) -> Results:
    sheet = None
    if options.checked is not None:
        sheet = read_annotation_sheet(options.checked, options.checked_column)
    table = open_corpus_table(options.data, [options.prediction_column, options.checked_column])
    sampled_column = table.find_first_column(sheet.sampling_plan.prediction_column) if sheet else None
    model_columns = detect_model_columns(table, options.prediction_column or sampled_column)
    crossed_columns = [_resolve_group_columns(table, name) for name in parse_list(options.by)]
    group_columns = [column for columns in crossed_columns for column in columns]
    seen_column = _select_seen_column(table, model_columns, sheet)
    extra_columns = [*group_columns, *filter(None, [seen_column])]
    if sheet is None:
        label_column = str(options.checked_column)
        corpus, annotations = _read_with_annotation_column(table, model_columns, extra_columns, label_column)
    else:
        corpus, annotations = _read_with_annotation_sheet(table, model_columns, extra_columns, sheet)
    min_annotated_rows = min(MIN_ANNOTATED_ROWS, len(corpus))
    if len(annotations.rows) < min_annotated_rows:
        raise InputError(
            f"{annotations.source_name} has {len(annotations.rows)} annotated rows, too few for a valid "
            f"confidence interval. Annotate at least {min_annotated_rows}; a few hundred is typical."
        )

    hints = build_label_hints(options, sheet)
    model_labels = parse_model_labels(corpus, model_columns.probabilities, hints.kind)
    human_labels = parse_human_labels(
        annotations.cells, model_labels, hints.declared_labels, annotations.source_name
    )
    groupings = {"+".join(columns): _group_rows(corpus, columns) for columns in crossed_columns}
    inputs = _build_prevalence_inputs(model_labels, human_labels, annotations)
    if seen_column:
        inputs = _stratify_inputs(inputs, corpus, seen_column, annotations.source_name)
    analysis = analyze_prevalence(inputs, groupings, options.margin)
    diagnostics = SamplingDiagnostics(
        model_columns.prediction,
        has_probabilities=bool(model_columns.probabilities),
        sampling_method=sheet.sampling_plan.method if sheet else None,
        skipped_row_count=sheet.skipped_count if sheet else 0,
        is_contiguous=sheet is None and _is_contiguous(annotations.rows, len(corpus)),
        unpredicted_labels=list(human_labels.new_labels.values()),
    )
    paths = [Path(source) for source in (options.data, options.checked) if isinstance(source, str | Path)]
    return build_prevalence_results(analysis, diagnostics, paths)


def _select_seen_column(
    table: DataTable, model_columns: ModelColumns, sheet: AnnotationSheet | None
) -> str | None:
    """Return the column that marks the model's training rows, unless they cannot depend on the sample.

    A sheet that was drawn from the same predictions is a random sample of the seen and unseen rows alike.
    """
    if sheet and sheet.sampling_plan.prediction_column == model_columns.prediction:
        return None
    return find_seen_column(table, model_columns.prediction)


def _stratify_inputs(
    inputs: PrevalenceInputs, corpus: Corpus, seen_column: str, source_name: str
) -> PrevalenceInputs:
    """Return `inputs` with the rows that `seen_column` marks as a separate stratum, where that is needed."""
    column = corpus.categorical_columns[seen_column]
    is_seen = parse_seen_cells(column.categories, corpus.name, seen_column)[column.codes]
    probabilities = poststratify_by_training(
        is_seen, inputs.annotated_rows, inputs.inclusion_probabilities, source_name
    )
    if probabilities is None:
        return inputs
    return replace(inputs, inclusion_probabilities=probabilities, is_seen_in_training=is_seen)


def _read_with_annotation_column(
    table: DataTable, model_columns: ModelColumns, extra_columns: list[str], label_column: str
) -> tuple[Corpus, _Annotations]:
    """Return the corpus and the non-empty cells of `label_column`, taken as a simple random sample."""
    label_column = require_column(table, label_column, ANNOTATION_COLUMN_HINT)
    if label_column == model_columns.prediction:
        raise InputError(f"{label_column!r} holds the model's labels. {ANNOTATION_COLUMN_HINT}")
    corpus = read_corpus(
        table,
        model_columns.prediction,
        categorical_columns=[*extra_columns, label_column],
        probability_columns=model_columns.probabilities.values(),
        displayed_columns=(),
    )
    labels = corpus.categorical_columns[label_column]
    is_filled = np.array([bool(cell.strip()) for cell in labels.categories])
    rows = np.flatnonzero(is_filled[labels.codes])
    probabilities = compute_uniform_inclusion_probabilities(len(corpus), len(rows))[rows]
    source_name = f"{label_column!r} in {corpus.name}"
    return corpus, _Annotations(source_name, rows, labels.decode_rows(rows), probabilities)


def _read_with_annotation_sheet(
    table: DataTable, model_columns: ModelColumns, extra_columns: list[str], sheet: AnnotationSheet
) -> tuple[Corpus, _Annotations]:
    """Return the corpus, and the annotations of `sheet` joined to its rows."""
    plan = sheet.sampling_plan
    hint = f"Give --data the file that {sheet.name} was drawn from."
    corpus = read_corpus(
        table,
        model_columns.prediction,
        categorical_columns=extra_columns,
        probability_columns=model_columns.probabilities.values(),
        displayed_columns=[require_column(table, name, hint) for name in plan.displayed_columns],
    )
    require_same_corpus(sheet, corpus)
    rows = corpus.get_row_indices(sheet.annotations)
    if corpus.fingerprints.order != plan.corpus_fingerprints.order:
        log_info(
            f"{corpus.name} was sorted after {sheet.name} was drawn. Its rows are matched by their text."
        )
    # The sheet is in random order, so a prefix of it is a sample with proportionally smaller probabilities.
    planned_probabilities = np.array([row.inclusion_probability for row in sheet.annotations])
    probabilities = planned_probabilities * len(rows) / plan.sample_size
    return corpus, _Annotations(sheet.name, rows, list(sheet.annotations.values()), probabilities)


def _is_contiguous(rows: IntArray, corpus_row_count: int) -> bool:
    """Return whether `rows` form one block of the file, allowing for a few cells that were left empty."""
    span = int(np.ptp(rows)) + 1
    is_dense = len(rows) > _CONTIGUITY_FRACTION * span
    return is_dense and (span < _CONTIGUITY_FRACTION * corpus_row_count or span == len(rows))


def _build_prevalence_inputs(
    model_labels: ModelLabels, human_labels: HumanLabels, annotations: _Annotations
) -> PrevalenceInputs:
    names = model_labels.names | human_labels.new_labels
    keys = list(names)
    if not keys:
        raise InputError("Neither the model nor the annotator gave any label. Name the labels with --labels.")
    return PrevalenceInputs(
        labels=list(names.values()),
        shape=model_labels.shape,
        has_prediction=model_labels.has_prediction,
        get_model_labels=lambda index: model_labels.get_label_mask(keys[index]),
        get_model_probabilities=lambda index: model_labels.get_label_probabilities(keys[index]),
        annotated_rows=annotations.rows,
        human_labels=np.array([[key in label_set for label_set in human_labels.label_sets] for key in keys]),
        inclusion_probabilities=annotations.inclusion_probabilities,
    )


def _resolve_group_columns(table: DataTable, expression: str) -> list[str]:
    """Return the columns of one value of --by, which is a column name or several joined by "+"."""
    names = [expression] if table.find_first_column(expression) else expression.split("+")
    return [require_column(table, name.strip(), "Correct --by.") for name in names]


def _group_rows(corpus: Corpus, column_names: list[str]) -> RowGrouping:
    """Return a group for each combination of values that occurs in these columns, sorted by name."""
    columns = [corpus.categorical_columns[name] for name in column_names]
    codes = np.zeros(len(corpus), np.intp)
    for column in columns:
        combined_codes = codes * len(column.categories) + column.codes
        _, first_rows, codes = np.unique(combined_codes, return_index=True, return_inverse=True)
    if len(first_rows) > _MAX_GROUPS:
        raise InputError(
            f"Grouping by {quote_values(column_names)} gives {len(first_rows):,} groups, and the maximum is "
            f"{_MAX_GROUPS:,}. Give --by a column with fewer distinct values."
        )
    combinations = zip(*(column.decode_rows(first_rows) for column in columns), strict=True)
    # Cells that differ only in surrounding whitespace belong to the same group.
    name_by_code = [" + ".join(cell.strip() for cell in cells) for cells in combinations]
    names = sorted(set(name_by_code))
    return RowGrouping(names, np.array([names.index(name) for name in name_by_code])[codes])
