"""Lists of labels and one-hot vectors, in the notations of annotation tools and programming languages."""

import json
from pathlib import Path

import pytest

from harness.core.benchmark import read_benchmark
from tests.data.helpers import count_labels
from tests.helpers import write_csv, write_jsonl


def make_rows(cells):
    """Return ten rows for each of `cells`."""
    return [{"text": f"t{index}", "label": cell} for index, cell in enumerate(cells * 10)]


def write_data(cells):
    return write_csv("mine.csv", make_rows(cells))


def write_benchmark(kind, labels):
    Path("mine.toml").write_text(
        f'name = "mine"\ndata = {{ test = "mine.csv" }}\n[tasks.label]\nkind = "{kind}"\n'
        f'column = "label"\nlabels = {json.dumps(labels)}'
    )


def score_predictions(cli, cells, options=""):
    write_csv("p.csv", [{"prediction": cell} for cell in cells * 10])
    [record] = cli.json(f"score p.csv --benchmark mine.toml {options}")
    return record["score"]


def format_label_studio_cell(labels):
    return json.dumps({"choices": labels}) if len(labels) > 1 else labels[0]


SEPARATORS = ["#", " # ", "\n", "\t", " ", "/", "+", " & ", " and ", "、", "，"]
LIST_FORMATTERS = {repr(separator): separator.join for separator in SEPARATORS} | {
    "label-studio": format_label_studio_cell,
    "object": lambda labels: str({"labels": labels}),
    "tuple": lambda labels: str(tuple(labels)),
    "set": lambda labels: f"{{{str(labels)[1:-1]}}}",
    "r": lambda labels: f"c({json.dumps(labels)[1:-1]})",
}
LABEL_LISTS = [["spam"], ["insult"], ["spam", "insult"], ["insult", "spam"]]
EACH_NOTATION = pytest.mark.parametrize("format_list", LIST_FORMATTERS.values(), ids=LIST_FORMATTERS)


@EACH_NOTATION
def test_lists_never_become_classes(cli, format_list):
    assert "lists of several labels" in cli.error("data --data", write_data([*map(format_list, LABEL_LISTS)]))


@EACH_NOTATION
def test_init_reads_lists_as_a_multilabel_task(cli, format_list):
    cli("init", write_data([*map(format_list, LABEL_LISTS)]))
    assert count_labels(cli, "--benchmark mine.toml") == {"insult": 30, "spam": 30}


@pytest.mark.parametrize("format_list", ["#".join, format_label_studio_cell])
def test_prediction_files_have_the_same_list_notations(cli, format_list):
    write_data([*map(",".join, LABEL_LISTS)])
    write_benchmark("multi", ["spam", "insult"])
    assert score_predictions(cli, [*map(format_list, LABEL_LISTS)]) == 1


def test_label_map_applies_to_each_joined_label(cli):
    write_data(["spam", "insult", "spam,insult"])
    write_benchmark("multi", ["spam", "insult"])
    assert score_predictions(cli, ["junk", "insult", "junk#insult"], "--map junk=spam") == 1


def test_label_studio_objects_in_json_lines_are_lists(cli):
    cli("init", write_jsonl("mine.jsonl", make_rows([{"choices": labels} for labels in LABEL_LISTS])))
    assert count_labels(cli, "--benchmark mine.toml") == {"insult": 30, "spam": 30}


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["spam", "spam#insult", "threat"], {"insult": 10, "spam": 20, "threat": 10}),
        (["C#", "Java", "C##Java", "Java#C#", "C"], {"C": 10, "C#": 30, "Java": 30}),
        (["hate/offensive", "spam", "spam#hate/offensive"], {"hate/offensive": 20, "spam": 20}),
        (["1", "2", "3", "1 2", "1 3"], {"1": 30, "2": 20, "3": 20}),
        (["1 1 0", "0 1 0", "0 0 1"], {"label 1": 10, "label 2": 20, "label 3": 10}),
        (["1,1,0", "0,1,0", "0,0,1"], {"label 1": 10, "label 2": 20, "label 3": 10}),
    ],
)
def test_init_finds_the_labels_of_lists_in_one_order(cli, cells, expected):
    cli("init", write_data(cells))
    assert count_labels(cli, "--benchmark mine.toml") == expected


@pytest.mark.parametrize(
    "labels",
    [
        ["C", "C#", "C++", "F#"],
        ["C", "C#m", "Am"],
        ["hate/offensive", "neither"],
        ["hate", "offensive", "hate/offensive"],
        ["FOOD#QUALITY", "FOOD#PRICES", "SERVICE#GENERAL"],
        ["#metoo", "#blm", "metoo too"],
        ["positive", "very positive", "negative", "very negative", "not positive"],
        ["en/fr", "fr/en"],
        ["Q&A", "R&D", "LGBTQ+"],
        ["1,0", "0,1"],
    ],
)
def test_labels_that_contain_a_separator_are_classes(cli, labels):
    assert count_labels(cli, f"--data {write_data(labels)}") == dict.fromkeys(labels, 10)


def test_line_break_inside_a_label_is_a_space(cli):
    path = write_data(["hate\nspeech", "hate speech", "other"])
    assert count_labels(cli, f"--data {path}") == {"hate speech": 20, "other": 10}


def test_one_hot_vectors_without_a_benchmark_file_suggest_init(cli):
    message = cli.error("data --data", write_data(["[1, 0]", "[0, 1]"]))
    assert "one-hot" in message
    assert "harness init" in message


@pytest.mark.parametrize(
    ("cells", "expected_counts"),
    [
        (["[1, 0]", "[0, 1]", "[0, 1]"], [10, 20]),
        (["[1. 0.]", "[0. 1.]", "n/a", ""], [10, 10]),
        (["[0.0, 0.0, 1.0]", "[0.0, 0.0, 1.0]", "[0.0, 1.0, 0.0]", "[1.0, 0.0, 0.0]"], [10, 10, 20]),
    ],
)
def test_init_reads_one_hot_vectors_as_a_single_label_task(cli, cells, expected_counts):
    cli("init", write_data(cells))
    assert read_benchmark("mine.toml").tasks["label"].kind == "single"
    assert list(count_labels(cli, "--benchmark mine.toml").values()) == expected_counts


def test_one_hot_vectors_follow_the_order_of_the_labels(cli):
    write_data(["[1, 0]", "[0, 1]"])
    write_benchmark("single", ["lovely", "dreadful"])
    assert score_predictions(cli, ["lovely", "[0, 1]"]) == 1


def test_one_hot_pairs_are_rejected_as_lists_of_the_labels_0_and_1(cli):
    write_data(["[1, 0]", "[0, 1]"])
    write_benchmark("multi", ["0", "1"])
    assert "one-hot" in cli.error("data --benchmark mine.toml")


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["[true, false]", "[false, true]"], "the same labels in every row"),
        (["[0.9, 0.1]", "[0.1, 0.9]"], "the same labels in every row"),
        (["[0.9, 0.1]", "[0.3, 0.7]"], "lists of scores"),
        (['{"spam": true, "ham": false}', '{"spam": false, "ham": true}'], "objects"),
        (['[{"label": "spam"}]', '[{"label": "ham"}]'], "objects"),
    ],
)
def test_init_rejects_collections_that_state_no_labels(cli, cells, expected):
    assert expected in cli.error("init", write_data(cells))
