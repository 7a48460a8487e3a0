"""`harness sample`: draws rows of a corpus for an annotation sheet, which hides the model's output."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from harness.commands.overwrite_policy import OverwritePolicy
from harness.commands.prevalence.annotation_sheet import (
    HUMAN_LABEL_COLUMN,
    SHEET_ROW_COLUMN,
    AnnotationSheet,
    build_sheet_header,
    build_sheet_rows,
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
    select_displayed_columns,
)
from harness.commands.prevalence.labels import (
    LabelHints,
    ModelLabels,
    format_allowed_labels,
    parse_model_labels,
)
from harness.commands.prevalence.options import CorpusOptions, SampleOptions
from harness.commands.prevalence.poisson_sampling import (
    compute_uncertainty_inclusion_probabilities,
    compute_uniform_inclusion_probabilities,
    draw_sequential_poisson_sample,
)
from harness.commands.prevalence.sheet_keys import SampledRow, SamplingPlan
from harness.core.array_types import FloatArray
from harness.core.data_table import DataTable, RowCells
from harness.core.errors import InputError, quote_values
from harness.core.protocols import JsonDict
from harness.data.file_patterns import get_representative_path
from harness.metrics.prediction_powered import MIN_ANNOTATED_ROWS
from harness.options.fields import parse_list
from harness.rendering.results import Results
from harness.rendering.writers import require_table_format


def execute_sample(options: SampleOptions) -> Results:
    output_path = _resolve_output_path(options)
    previous_sheet = None
    if options.checked is not None:
        previous_sheet = read_annotation_sheet(options.checked)
        options = _inherit_sampling_options(options, previous_sheet)
    hints = build_label_hints(options, previous_sheet)

    table = open_corpus_table(options.data, [options.prediction_column, options.text_column])
    model_columns = detect_model_columns(table, options.prediction_column)
    uncertainty_columns = _select_uncertainty_columns(table, model_columns, options)
    displayed_columns = select_displayed_columns(
        table,
        options.text_column,
        extra_columns=parse_list(options.show),
        hidden_columns=[model_columns.prediction, *uncertainty_columns],
    )
    header = build_sheet_header(displayed_columns)
    corpus = read_corpus(
        table,
        model_columns.prediction,
        probability_columns=[*model_columns.probabilities.values(), *uncertainty_columns],
        displayed_columns=displayed_columns,
    )
    model_labels = parse_model_labels(corpus, model_columns.probabilities, hints.kind)

    plan = _build_sampling_plan(options, corpus, displayed_columns)
    uncertainty = None
    if uncertainty_columns:
        uncertainty = _compute_uncertainty(model_labels, model_columns, uncertainty_columns)
    sampled_rows = _draw_rows(plan, corpus, uncertainty)
    annotations = _copy_annotations(previous_sheet, corpus, sampled_rows) if previous_sheet else {}
    allowed_labels = format_allowed_labels(model_labels, hints.declared_labels)
    displayed_cells = _read_displayed_cells(table, displayed_columns, corpus, sampled_rows)
    rows = build_sheet_rows(plan, hints, displayed_cells, annotations, allowed_labels)

    size = f"{plan.sample_size:,} of {plan.corpus_row_count:,} rows"
    instructions = _format_instructions(plan, allowed_labels, len(annotations))
    if output_path is None:
        text = f"Sampled {size}; .to_frame() returns the annotation sheet. {instructions}"
        return Results([dict(zip(header, row, strict=True)) for row in rows], text=text)
    OverwritePolicy(options).write_rows(output_path, header, rows, has_user_work=bool(annotations))
    text = (
        f"Wrote {size} to {output_path}.\n{instructions}\n"
        f"Then run `harness estimate` with the same --data, and --checked {output_path}."
    )
    return Results([_build_record(output_path, plan, corpus, sampled_rows)], paths=[output_path], text=text)


def build_label_hints(options: CorpusOptions, sheet: AnnotationSheet | None) -> LabelHints:
    """Return the values of --kind and --labels, merged with those that `sheet` stores."""
    hints = LabelHints(options.kind, tuple(str(label) for label in parse_list(options.labels)))
    return sheet.label_hints.merge(hints) if sheet else hints


def _resolve_output_path(options: SampleOptions) -> Path | None:
    """Return the validated path of the sheet, or None for an in-memory corpus without --output."""
    if options.output:
        path = Path(options.output)
    elif isinstance(options.data, str | Path):
        corpus_path = get_representative_path(options.data)
        path = corpus_path.parent / f"{corpus_path.stem}-to-check.xlsx"
    else:
        return None
    OverwritePolicy(options).check_path(path)
    require_table_format(path)
    return path


def _inherit_sampling_options(options: SampleOptions, sheet: AnnotationSheet) -> SampleOptions:
    """Return `options` with the design of `sheet`, so that the larger sample starts with the same rows."""
    plan = sheet.sampling_plan
    if options.size <= plan.sample_size:
        raise InputError(
            f"--size is {options.size:,}, and {sheet.name} already has {plan.sample_size:,} rows. Give "
            "--size the new total, which must be larger."
        )
    if options.method not in (None, plan.method) or options.seed not in (None, plan.seed):
        raise InputError(f"{sheet.name} determines --method and --seed. Omit them.")
    text_column, *extra_columns = plan.displayed_columns
    if options.text_column not in (None, text_column) or parse_list(options.show) not in ([], extra_columns):
        raise InputError(f"{sheet.name} determines --text-column and --show. Omit them.")
    return replace(
        options,
        method=plan.method,
        seed=plan.seed,
        prediction_column=options.prediction_column or plan.prediction_column,
        confidence_column=options.confidence_column or plan.confidence_column,
        text_column=text_column,
        show=extra_columns,
    )


def _select_uncertainty_columns(
    table: DataTable, model_columns: ModelColumns, options: SampleOptions
) -> list[str]:
    """Return the probability columns or the confidence column, or none for a simple random sample."""
    if options.method != "uncertain":
        if options.confidence_column:
            raise InputError("--confidence-column requires --method uncertain. Add that, or omit it.")
        return []
    if options.confidence_column:
        return [require_column(table, options.confidence_column, "Correct --confidence-column.")]
    if model_columns.probabilities:
        return list(model_columns.probabilities.values())
    if model_columns.confidence:
        return [model_columns.confidence]
    raise InputError(
        f"{table.name} has no probabilities or confidence, which --method uncertain needs. "
        "Name a column with --confidence-column, or use --method random."
    )


def _build_sampling_plan(
    options: SampleOptions, corpus: Corpus, displayed_columns: list[str]
) -> SamplingPlan:
    if options.size > len(corpus):
        raise InputError(
            f"--size is {options.size:,}, but {corpus.name} has {len(corpus):,} rows. Give at most that many."
        )
    return SamplingPlan(
        method=options.method or "random",
        seed=options.seed or 0,
        sample_size=options.size,
        corpus_row_count=len(corpus),
        prediction_column=corpus.prediction_column,
        confidence_column=options.confidence_column,
        displayed_columns=tuple(displayed_columns),
        corpus_fingerprints=corpus.fingerprints,
    )


def _compute_uncertainty(
    model_labels: ModelLabels, model_columns: ModelColumns, column_names: Sequence[str]
) -> FloatArray:
    """Return each row's uncertainty, from 0 to 1, from the probability columns or one confidence column."""
    corpus = model_labels.corpus
    columns = [corpus.probability_columns[name] for name in column_names]
    if list(column_names) == list(model_columns.probabilities.values()):
        # The label whose probability is nearest to 0.5 decides, for single-label and multi-label tasks alike.
        uncertainty = np.fmax.reduce([np.minimum(column, 1 - column) for column in columns])
    else:
        uncertainty = 1 - columns[0]
    is_known = model_labels.has_prediction & ~np.isnan(uncertainty)
    if not is_known.any():
        raise InputError(
            f"{corpus.name} has no numbers in {quote_values(column_names)}. Use --method random."
        )
    # A row without a prediction or a confidence gets the maximum uncertainty.
    return np.where(is_known, uncertainty, max(uncertainty[is_known].max(), 0.5))


def _draw_rows(plan: SamplingPlan, corpus: Corpus, uncertainty: FloatArray | None) -> list[SampledRow]:
    """Return a sequential Poisson sample in sheet order. Without `uncertainty`, the sample is uniform."""
    size = plan.sample_size
    if uncertainty is None:
        probabilities = compute_uniform_inclusion_probabilities(plan.corpus_row_count, size)
    else:
        probabilities = compute_uncertainty_inclusion_probabilities(uncertainty[corpus.canonical_order], size)
    uniform_draws = np.random.RandomState(plan.seed).random_sample(plan.corpus_row_count)
    canonical_indices = draw_sequential_poisson_sample(probabilities, size, uniform_draws).tolist()
    return [
        SampledRow(sheet_index, canonical_index, float(probabilities[canonical_index]))
        for sheet_index, canonical_index in enumerate(canonical_indices)
    ]


def _copy_annotations(
    sheet: AnnotationSheet, corpus: Corpus, sampled_rows: list[SampledRow]
) -> dict[int, str]:
    """Return the annotations of `sheet`, by canonical row index.

    Each must keep its position in `sampled_rows`, so that a prefix of the new sheet is also a valid sample.
    That fails when uncertainty sampling is extended to most of the corpus.
    """
    require_same_corpus(sheet, corpus)
    if any(sampled_rows[row.sheet_index].canonical_index != row.canonical_index for row in sheet.annotations):
        raise InputError(
            f"The uncertainty sample of {sheet.name} cannot be extended to {len(sampled_rows):,} of the "
            f"corpus's {len(corpus):,} rows. Give a smaller --size."
        )
    return {row.canonical_index: label for row, label in sheet.annotations.items()}


def _read_displayed_cells(
    table: DataTable, displayed_columns: list[str], corpus: Corpus, sampled_rows: list[SampledRow]
) -> dict[SampledRow, RowCells]:
    """Return the cells of each sampled row. This reads `table` again, since `corpus` has only hashes."""
    row_indices = corpus.get_row_indices(sampled_rows).tolist()
    selected_indices = set(row_indices)
    rows_by_index = {index: row for index, row in enumerate(table.read_rows()) if index in selected_indices}
    columns = table.read_columns(displayed_columns, [rows_by_index[index] for index in row_indices])
    return dict(zip(sampled_rows, zip(*columns.values(), strict=True), strict=True))


def _build_record(path: Path, plan: SamplingPlan, corpus: Corpus, sampled_rows: list[SampledRow]) -> JsonDict:
    row_indices = corpus.get_row_indices(sampled_rows).tolist()
    return {
        "path": str(path),
        "rows": plan.sample_size,
        "corpus_rows": plan.corpus_row_count,
        "method": plan.method,
        "seed": plan.seed,
        "drawn": [
            {
                SHEET_ROW_COLUMN: row.sheet_index + 1,
                "corpus_row": index + 1,
                "chance": row.inclusion_probability,
            }
            for row, index in zip(sampled_rows, row_indices, strict=True)
        ],
    }


def _format_instructions(plan: SamplingPlan, allowed_labels: str, copied_count: int) -> str:
    columns = quote_values(plan.displayed_columns)
    lines = [
        f"The annotator reads {columns}, and fills in {HUMAN_LABEL_COLUMN!r} with {allowed_labels}.",
        "Annotate from the top without skipping rows. Stopping early is valid.",
    ]
    if copied_count:
        lines.append(f"The {copied_count:,} earlier annotations were copied to the new sheet.")
    if plan.sample_size < min(MIN_ANNOTATED_ROWS, plan.corpus_row_count):
        lines.append(f"An estimate needs at least {MIN_ANNOTATED_ROWS} annotated rows.")
    return "\n".join(lines)
