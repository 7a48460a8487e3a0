"""`harness init`: infer a task from the user's data, and write a commented benchmark file for it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.commands.dataset.options import InitOptions
from harness.commands.overwrite_policy import OverwritePolicy
from harness.core.benchmark import normalize_label
from harness.core.compression import get_file_on_disk
from harness.core.console import warn_once
from harness.core.errors import InputError, quote_values
from harness.core.files import format_relative_path
from harness.data.dataset import DEFAULT_HOLDOUT
from harness.data.file_patterns import get_representative_path, is_file_pattern
from harness.data.schema_inference import (
    UNSCORED_CELL,
    InferredColumns,
    InferredLabels,
    find_label_column,
    infer_column_labels,
    infer_columns,
    infer_labels,
)
from harness.data.sources import DataSource, open_data_source
from harness.data.split_files import find_split_files, is_split_directory
from harness.options.sweep import parse_header
from harness.rendering.results import Results
from harness.tasks.gold import BOOLEAN_CELL_CHOICES

_TEMPLATE_PATH = Path(__file__).with_name("benchmark.toml.txt")


@dataclass(frozen=True)
class _TaskProposal:
    """A task inferred from the data."""

    name: str
    labels: Sequence[str]
    toml_lines: Sequence[str]  # the body of its [tasks.NAME] table
    warning: str | None = None  # an inference that the user should verify


def execute_init(options: InitOptions) -> Results:
    data_path = Path(options.file)
    if not (get_file_on_disk(data_path).exists() or is_file_pattern(data_path)):
        raise InputError(
            f"{data_path} does not exist. Give `harness init` your labelled table, or a directory of "
            "split files."
        )
    if data_path.is_dir():
        default_path = data_path / "benchmark.toml"
    else:
        default_path = get_representative_path(data_path).with_suffix(".toml")
    output_path = Path(options.output or default_path)
    policy = OverwritePolicy(options)
    policy.check_path(output_path)

    text_column = options.text_column or "text"
    task = _propose_task(open_data_source(data_path, parse_header(options)), text_column, options)
    if task.warning:
        warn_once(f"{task.warning} Check the task definition in {output_path}.")

    content = _render_benchmark_file(task, text_column, output_path, options)
    with policy.write_file(output_path) as temporary_path:
        temporary_path.write_text(content, encoding="utf-8")
    message = f"Wrote {output_path}. Edit it, then use it with --benchmark {output_path}."
    return Results([{"path": str(output_path)}], paths=[output_path], text=message)


def _render_benchmark_file(
    task: _TaskProposal, text_column: str, output_path: Path, options: InitOptions
) -> str:
    data_path = Path(options.file)
    split_files = find_split_files(data_path) if is_split_directory(data_path) else {"train": data_path}
    data_lines = [
        _format_assignment(split_name, format_relative_path(path, output_path.parent))
        for split_name, path in split_files.items()
    ]
    if header := parse_header(options):
        data_lines.append(_format_assignment("header", header))
    holdout_line = (
        f"carve = {{ test = {DEFAULT_HOLDOUT.test}, validation = {DEFAULT_HOLDOUT.validation}, "
        f"seed = {DEFAULT_HOLDOUT.seed} }}"
    )
    return _TEMPLATE_PATH.read_text(encoding="utf-8").format(
        name=_format_toml_value(get_representative_path(data_path).resolve().stem),
        data="\n".join(data_lines),
        carve=f"# {holdout_line}" if "test" in split_files else holdout_line,
        text=_format_toml_value(text_column),
        id=_format_assignment("id", options.id_column) if options.id_column else '# id = "id"',
        task=_format_toml_value(task.name),
        label=_format_toml_value(task.labels[0]),
        task_lines="\n".join(task.toml_lines),
    )


def _propose_task(source: DataSource, text_column: str, options: InitOptions) -> _TaskProposal:
    """Return a task for the label column, or if there is none, one inferred from the other columns."""
    label_column = options.label_column or find_label_column(source, text_column)
    other_columns = infer_columns(source, [text_column, *filter(None, [label_column, options.id_column])])
    if label_column is None:
        task = _propose_multilabel_task(other_columns) or _propose_majority_vote_task(other_columns)
        if task:
            return task
    label_column = label_column or "label"
    inferred = infer_column_labels(source, text_column, label_column)
    return _propose_label_column_task(label_column, inferred, other_columns)


def _propose_label_column_task(
    label_column: str, inferred: InferredLabels, other_columns: InferredColumns
) -> _TaskProposal:
    labels = ["Yes", "No"] if inferred.are_fractions else inferred.labels
    lines = [
        _format_assignment("column", label_column),
        *_format_label_lines(labels),
        *_format_cell_lines(inferred),
    ]
    if inferred.list_cell_example:
        lines = ["# A cell lists any number of the labels.", 'kind = "multi"', *lines]
    warnings = [f"The column {label_column!r} holds {inferred.problem}."] if inferred.problem else []
    warnings += _format_typo_warnings(inferred)

    valid_votes = BOOLEAN_CELL_CHOICES.keys() if inferred.are_fractions else {*map(normalize_label, labels)}
    for annotator_columns in other_columns.annotator_groups.values():
        if other_columns.collect_normalized_labels(annotator_columns) <= valid_votes:
            lines.append("# For `harness agreement`: one column per annotator.")
            lines.append(_format_assignment("annotators", annotator_columns))
            warnings.append(f"{len(annotator_columns)} columns look like annotators' votes.")
            break

    if multilabel_task := _propose_multilabel_task(other_columns):
        lines += ["", "# These columns could be a second task.", "# [tasks.category]"]
        lines += [line if line.startswith("#") else f"# {line}" for line in multilabel_task.toml_lines]
    return _TaskProposal(label_column, labels, lines, " ".join(warnings) or None)


def _propose_majority_vote_task(columns: InferredColumns) -> _TaskProposal | None:
    """Return a single-label task for the first group of annotator columns that holds plain labels."""
    for annotator_columns in columns.annotator_groups.values():
        inferred = infer_labels(columns.count_cell_values(annotator_columns))
        if len(inferred.labels) > 1 and not (inferred.are_fractions or inferred.list_cell_example):
            lines = [
                "# One column per annotator. The gold label is the majority vote, and a tie is unlabelled.",
                _format_assignment("annotators", annotator_columns),
                *_format_label_lines(inferred.labels),
                *_format_cell_lines(inferred),
            ]
            warnings = [f"{len(annotator_columns)} columns look like annotators' votes."]
            warnings += _format_typo_warnings(inferred)
            return _TaskProposal("label", inferred.labels, lines, " ".join(warnings))
    return None


def _propose_multilabel_task(columns: InferredColumns) -> _TaskProposal | None:
    """Return a multi-label task if at least two labels have a column, or a group of Boolean votes, each."""
    vote_columns_by_label = {
        label: annotator_columns
        for label, annotator_columns in columns.annotator_groups.items()
        if columns.collect_normalized_labels(annotator_columns) <= BOOLEAN_CELL_CHOICES.keys()
    }
    label_columns = columns.per_label_columns
    labels = label_columns or list(vote_columns_by_label)
    if len(labels) < 2:
        return None
    has_vote_columns = vote_columns_by_label.keys() >= set(labels)

    lines = ["# A sample has any number of the labels.", 'kind = "multi"']
    if label_columns:
        lines.append(_format_assignment("columns", label_columns))
    lines += _format_label_lines([label.replace(",", " ") for label in labels])
    cell_values = columns.collect_normalized_labels(label_columns)
    if UNSCORED_CELL in cell_values:
        lines.append("# Cell values that mark a row as unlabelled.")
        lines.append(_format_assignment("unlabelled", [UNSCORED_CELL]))
    scored_values = cell_values - {UNSCORED_CELL}
    if not scored_values <= BOOLEAN_CELL_CHOICES.keys():
        are_counts = all(map(str.isdecimal, scored_values))
        lines.append("# The columns hold votes. A label applies if its count or fraction is at least this.")
        lines.append(_format_assignment("threshold", 1 if are_counts else 0.5))
        if not has_vote_columns:
            lines.append(
                "# For `harness agreement`: the number of annotators per row, or the column that holds it."
            )
            lines.append("# voters = 3")
    if has_vote_columns:
        lines.append("# For `harness agreement`: the vote columns of each label.")
        for label in labels:
            key = f"annotators.{_format_toml_value(label)}"
            lines.append(_format_assignment(key, vote_columns_by_label[label]))
    warning = f"{len(labels)} labels look like those of a multi-label task."
    return _TaskProposal("category", labels, lines, warning)


def _format_typo_warnings(inferred: InferredLabels) -> list[str]:
    if not inferred.typos:
        return []
    return [f"No label was merged, but a comment shows how to merge {quote_values(inferred.typos)}."]


def _format_label_lines(labels: Sequence[str]) -> list[str]:
    return ["# The labels as they appear in the prompt.", _format_assignment("labels", labels)]


def _format_cell_lines(inferred: InferredLabels) -> list[str]:
    """Return the TOML lines that map cell values to labels: `threshold` or `values`, and `unlabelled`."""
    if inferred.are_fractions:
        lines = [
            "# The column holds numbers. A value of at least this means the first label.",
            "threshold = 0.5",
        ]
    else:
        lines = [
            "# To rename the labels above, list the column's values here. A label may have several values."
        ]
        lines.append(f"# {_format_assignment('values', inferred.labels)}")
        if inferred.one_hot_example:
            lines = ["# A cell is a one-hot vector, in the order of `labels`. Give the labels real names."]
        elif inferred.typos:
            lines += _format_merge_suggestion(inferred)
    lines.append("# Cell values that mark a row as unlabelled, as an empty cell does.")
    if inferred.placeholders:
        lines.append(_format_assignment("unlabelled", inferred.placeholders))
    else:
        lines.append('# unlabelled = ["n/a"]')
    return lines


def _format_merge_suggestion(inferred: InferredLabels) -> list[str]:
    """Return commented TOML lines that would merge each possible typo into the label that it resembles."""
    labels = [label for label in inferred.labels if label not in inferred.typos]
    values = [
        [label, *(typo for typo, similar_label in inferred.typos.items() if similar_label == label)]
        for label in labels
    ]
    return [
        f"# Possible typos: {_format_toml_value([*inferred.typos])}. To merge them, replace `labels` with:",
        f"# {_format_assignment('labels', labels)}",
        f"# {_format_assignment('values', values)}",
    ]


def _format_assignment(key: str, value: object) -> str:
    return f"{key} = {_format_toml_value(value)}"


def _format_toml_value(value: object) -> str:
    """Return a string, number or list as TOML. Its JSON form is valid TOML once DEL is escaped."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
