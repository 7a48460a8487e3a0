"""Reading multi-label gold labels from each supported table layout."""

import json
from pathlib import Path

import numpy as np
import pytest

import harness
from tests.helpers import ABUSE_KEYWORDS, create_multilabel_benchmark, find_abuse_labels, make_multilabel_rows

ALL_LABELS = list(ABUSE_KEYWORDS)
LIST_COLUMN_KEYS = f'column = "labels"\nlabels = {json.dumps(ALL_LABELS)}'
LABEL_COLUMN_KEYS = f"columns = {json.dumps(ALL_LABELS)}"

# Each layout is a function from a row's labels to its cells, and the task's keys in the benchmark file.
EACH_LAYOUT = pytest.mark.parametrize(
    ("format_cells", "task_keys"),
    [
        (lambda labels: {"labels": ", ".join(labels)}, LIST_COLUMN_KEYS),
        (lambda labels: {"labels": "|".join(labels).upper() or "none"}, LIST_COLUMN_KEYS),
        (lambda labels: {"labels": str(labels)}, LIST_COLUMN_KEYS),
        (
            lambda labels: {"labels": str([*map(ALL_LABELS.index, labels)])},
            f"{LIST_COLUMN_KEYS}\nvalues = [0, 1, 2]",
        ),
        (
            lambda labels: {"labels": str(np.array([int(label in labels) for label in ALL_LABELS]))},
            LIST_COLUMN_KEYS,
        ),
        (
            lambda labels: {label: 2 if label in labels else "" for label in ALL_LABELS},
            f"{LABEL_COLUMN_KEYS}\nthreshold = 1",
        ),
        (
            lambda labels: {label: 2 + (label in labels) for label in ALL_LABELS},
            f"{LABEL_COLUMN_KEYS}\nthreshold = 0.5\nvoters = 5",
        ),
        (
            lambda labels: {label: 0.4 + 0.2 * (label in labels) for label in ALL_LABELS},
            f"{LABEL_COLUMN_KEYS}\nthreshold = 3\nvoters = 5",
        ),
        (
            lambda labels: {
                f"{label}{n}": "x" * (label in labels or n == 2) for label in ALL_LABELS for n in range(3)
            },
            "".join(
                f'annotators."{label}" = {json.dumps([f"{label}{n}" for n in range(3)])}\n'
                for label in ALL_LABELS
            ),
        ),
        (lambda labels: {label: "x" * (label in labels) for label in ALL_LABELS}, None),
        (lambda labels: {label: str(label in labels).upper() for label in ALL_LABELS}, None),
        (
            lambda labels: {label: 1 + (label in labels) for label in ALL_LABELS},
            f"{LABEL_COLUMN_KEYS}\nthreshold = 2",
        ),
        (
            lambda labels: {"a": ";".join(labels) or "none", "b": str(labels), "c": "threat"},
            f'annotators = ["a", "b", "c"]\nlabels = {json.dumps(ALL_LABELS)}',
        ),
    ],
)


def describe_splits(cli, benchmark):
    """Return each split's row count and label counts."""
    return [(split["rows"], split["labels"]["abuse"]) for split in cli.json("data --benchmark", benchmark)]


def count_labelled_rows(cli, benchmark):
    return sum(row_count for row_count, _ in describe_splits(cli, benchmark))


def make_layout_rows(format_cells):
    texts = [row["text"] for row in make_multilabel_rows(100)]
    return [{"text": text, **format_cells(find_abuse_labels(text))} for text in texts]


@EACH_LAYOUT
def test_every_layout_gives_the_same_gold_labels(cli, format_cells, task_keys):
    expected = describe_splits(cli, create_multilabel_benchmark())
    benchmark = create_multilabel_benchmark(rows=make_layout_rows(format_cells), task=task_keys)
    assert describe_splits(cli, benchmark) == expected


@EACH_LAYOUT
def test_table_without_rows_is_reported_as_empty(cli, format_cells, task_keys):
    rows = make_layout_rows(format_cells)
    benchmark = create_multilabel_benchmark(rows=rows, task=task_keys)
    Path("multi.csv").write_text(",".join(rows[0]))
    assert "empty" in cli.error("data --benchmark", benchmark)


def test_blank_cell_is_unlabelled_if_other_cells_are_zero(cli):
    rows = make_multilabel_rows(100)
    rows[1]["threat"] = ""
    assert count_labelled_rows(cli, create_multilabel_benchmark(rows=rows)) == 99


def test_count_in_a_boolean_column_suggests_a_threshold(cli):
    rows = make_multilabel_rows(100)
    rows[1]["threat"] = 2
    message = cli.error("data --benchmark", create_multilabel_benchmark(rows=rows))
    assert "row 2" in message
    assert "threshold" in message


def test_vote_counts_stored_as_class_labels_are_read_as_numbers():
    import datasets

    labels = ["homophobia", "obscene", "insult", "racism", "misogyny", "xenophobia"]
    vote_count = datasets.ClassLabel(names=["zero_votes", "one_vote", "two_votes", "three_votes"])
    columns = {"text": [f"t{index}" for index in range(40)], **{label: [0, 0, 1, 3] * 10 for label in labels}}
    features = datasets.Features({"text": datasets.Value("string"), **dict.fromkeys(labels, vote_count)})
    data = datasets.Dataset.from_dict(columns, features)
    splits = harness.describe(benchmark="told-br-categories", data=data).records
    assert sum(split["labels"]["category"]["racism"] for split in splits) == 20


def create_benchmark_with_blank_annotations(extra_keys=""):
    rows = [
        {"text": row["text"], "a": "insult", "b": "threat" if row["threat"] else ""}
        for row in make_multilabel_rows(50)
    ]
    task_keys = f'annotators = ["a", "b"]\nlabels = {json.dumps(ALL_LABELS)}\nthreshold = 1\n{extra_keys}'
    return create_multilabel_benchmark(rows=rows, task=task_keys)


def test_ambiguous_blank_annotation_is_rejected(cli):
    assert "no label or no vote" in cli.error("data --benchmark", create_benchmark_with_blank_annotations())


def test_unlabelled_key_makes_a_blank_annotation_a_missing_vote(cli):
    assert count_labelled_rows(cli, create_benchmark_with_blank_annotations('unlabelled = [""]')) == 50
