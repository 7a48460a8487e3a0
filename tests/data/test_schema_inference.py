import re
from collections import Counter
from pathlib import Path

import numpy as np
import pandas
import pytest

import harness
from harness.core.benchmark import read_benchmark
from tests.data.helpers import LABEL_COUNTS, LABELLED_ROWS, count_labels
from tests.helpers import find_abuse_labels, make_comment_rows, make_multilabel_rows, write_csv, write_jsonl

CSV_AND_JSONL = pytest.mark.parametrize(
    ("write_rows", "filename"), [(write_csv, "mine.csv"), (write_jsonl, "mine.jsonl")]
)
LIST_LABEL_ROWS = [row | {"label": [row["label"]]} for row in LABELLED_ROWS] + [{"text": "none", "label": []}]


@CSV_AND_JSONL
def test_single_item_lists_are_labels(cli, write_rows, filename):
    write_rows(filename, LIST_LABEL_ROWS)
    assert count_labels(cli, f"--data {filename}") == LABEL_COUNTS


@CSV_AND_JSONL
def test_list_of_several_labels_is_rejected(cli, write_rows, filename):
    write_rows(filename, [*LIST_LABEL_ROWS, {"text": "both", "label": ["kind", "rude"]}])
    assert "several labels" in cli.error(f"data --data {filename}")


def test_data_frame_labels_may_be_arrays():
    frame = pandas.DataFrame([row | {"label": np.array([row["label"]])} for row in LABELLED_ROWS])
    assert list(harness.describe(data=frame).records[0]["labels"]["label"]) == ["kind", "rude"]


PLACEHOLDERS = ["n/a", "NULL", "#N/A", "?"]
TYPOS = ["kind.", "'kind'", "knid", "kinf"]


def write_rows_with_extra_label(cell):
    write_csv("mine.csv", [*LABELLED_ROWS, {"text": "one more", "label": cell}])


@pytest.mark.parametrize("cell", PLACEHOLDERS + TYPOS)
def test_placeholder_or_typo_is_rejected_as_a_class(cli, cell):
    write_rows_with_extra_label(cell)
    assert cell in cli.error("data --data mine.csv")


@pytest.mark.parametrize("cell", PLACEHOLDERS)
def test_init_treats_a_placeholder_as_unlabelled(cli, cell):
    write_rows_with_extra_label(cell)
    cli("init mine.csv")
    assert count_labels(cli, "--benchmark mine.toml") == LABEL_COUNTS


@pytest.mark.parametrize("cell", TYPOS)
def test_init_never_merges_a_possible_typo(cli, cell):
    write_rows_with_extra_label(cell)
    assert "No label was merged" in cli("init mine.csv").err
    assert count_labels(cli, "--benchmark mine.toml") == LABEL_COUNTS | {cell: 1}


@pytest.mark.parametrize("cell", TYPOS)
def test_suggested_merge_maps_a_typo_to_the_intended_label(cli, cell):
    write_rows_with_extra_label(cell)
    cli("init mine.csv")
    content = re.sub(r"\nlabels = .*", "", Path("mine.toml").read_text())
    Path("mine.toml").write_text(re.sub(r"# (labels = .*\n)# ", r"\1", content))
    assert count_labels(cli, "--benchmark mine.toml") == LABEL_COUNTS | {"kind": 41}


@pytest.mark.parametrize("options", ["--data mine.csv", "--benchmark mine.toml"])
def test_rare_label_that_resembles_another_is_kept_with_a_warning(cli, options):
    expected = {"ableism": 22, "other": 16, "ageism": 2}
    cells = Counter(expected).elements()
    write_csv("mine.csv", [{"text": f"t{index}", "label": cell} for index, cell in enumerate(cells)])
    assert "resembles 'ableism'" in cli("init mine.csv").err
    assert count_labels(cli, options) == expected


@pytest.mark.parametrize(
    "labels",
    [("racism", "sexism", "none"), ("NA", "A"), ("+", "-", "0"), ("type1", "type2", "type3"), ("0.5", "1")],
)
def test_rare_classes_are_accepted(cli, labels):
    cells = [*labels, *[labels[0]] * (40 - len(labels))]
    write_csv("mine.csv", [{"text": f"t{index}", "label": cell} for index, cell in enumerate(cells)])
    assert set(count_labels(cli, "--data mine.csv")) == set(labels)


@pytest.fixture(params=[(0, 1 / 3, 2 / 3, 1), ("0", "0,49", "0,5", "1,0"), ("0%", "33%", "50%", "100%")])
def fractions_file(request):
    rows = [{"text": f"t{index}", "label": request.param[min(index % 5, 3)]} for index in range(50)]
    return write_csv("mine.csv", rows)


def test_fractions_are_rejected_as_classes(cli, fractions_file):
    assert "fractions or scores" in cli.error("train --model majority --data", fractions_file)


def test_init_proposes_a_threshold_for_fractions(cli, fractions_file):
    cli("init", fractions_file)
    assert count_labels(cli, "--benchmark mine.toml") == {"Yes": 30, "No": 20}


@pytest.mark.parametrize("columns", [("rater_1", "rater_2", "rater_3"), ("ana", "bo", "cy")])
def test_init_proposes_annotator_columns(cli, columns):
    rows = []
    for index, row in enumerate(make_comment_rows(60)):
        votes = (row["label"], "kind", row["label"])
        rows.append({"text": f"t{index}", **dict(zip(columns, votes, strict=True))})
    cli("init", write_csv("mine.csv", rows))
    assert sum(split["labels"]["label"]["rude"] for split in cli.json("data --benchmark mine.toml")) == 20


@pytest.mark.parametrize(
    ("make_cells", "expected_labels"),
    [
        (lambda n: {"labels": ["2,7", "2", "0", "0,11"][n % 4]}, ["0", "11", "2", "7"]),
        (lambda n: {"label": ["insult", "insult,racism", "none"][n % 3]}, ["insult", "racism"]),
        (lambda n: {"toxic": n % 3 - 1, "threat": n % 3 and n % 2}, ["toxic", "threat"]),
        (lambda n: {"hate": n % 3, "neither": 3 - n % 3, "class": n % 2}, ["0", "1"]),
        (
            lambda n: {"a": n % 4 / 4, "b": n % 3 / 5, "likes": n % 6, "male": n % 2 / 2 if n % 3 else ""},
            ["a", "b"],
        ),
    ],
)
def test_init_distinguishes_label_columns_from_other_columns(cli, make_cells, expected_labels):
    cli("init", write_csv("mine.csv", [{"text": f"t{index}", **make_cells(index)} for index in range(60)]))
    [task] = read_benchmark("mine.toml").tasks.values()
    assert list(task.labels) == expected_labels
    assert cli("data --benchmark mine.toml").out


def test_init_does_not_treat_numbered_tasks_as_annotators(cli):
    rows = [{"text": f"t{index}", "task1": "ab"[index % 2], "task2": "acd"[index % 3]} for index in range(30)]
    assert "--label-column" in cli.error("init", write_csv("mine.csv", rows))


def test_init_does_not_treat_vote_lists_as_label_lists(cli):
    rows = [{"text": f"t{index}", "label": ["hate", "hate", "normal"]} for index in range(30)]
    assert "lists of votes" in cli.error("init", write_csv("mine.csv", rows))


def write_multilabel_file(format_labels):
    """Write mine.csv with a list column formatted by `format_labels`, or a column per label if it is None."""
    rows = make_multilabel_rows(100)
    if format_labels:
        rows = [{"text": row["text"], "label": format_labels(find_abuse_labels(row["text"]))} for row in rows]
    return write_csv("mine.csv", rows)


@pytest.mark.parametrize("format_labels", [", ".join, str], ids=["commas", "literal"])
def test_label_lists_without_a_benchmark_file_suggest_init(cli, format_labels):
    assert "harness init" in cli.error("data --data", write_multilabel_file(format_labels))


@pytest.mark.parametrize("format_labels", [", ".join, str, None], ids=["commas", "literal", "columns"])
def test_init_proposes_a_multilabel_task(cli, format_labels):
    def respond_with_gold_labels(messages):
        return ", ".join(find_abuse_labels(messages[-1]["content"])) or "none"

    cli("init", write_multilabel_file(format_labels))
    assert harness.run(respond_with_gold_labels, benchmark="mine.toml").records[0]["score"] == 1
