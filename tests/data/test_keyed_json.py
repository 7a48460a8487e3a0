import json
from pathlib import Path

import pandas
import pytest

from harness.data.readers import open_table
from tests.data.helpers import LABEL_COUNTS, LABELLED_ROWS, count_labels, load_split
from tests.helpers import create_toy_benchmark, make_toy_labels


def write_json_file(content):
    Path("mine.json").write_text(json.dumps(content))
    return Path("mine.json")


def test_keys_are_the_ids():
    row_by_id = {f"p{index}": row for index, row in enumerate(LABELLED_ROWS)}
    split = load_split("all", data=write_json_file(row_by_id), id_column="id")
    assert split.ids == list(row_by_id)
    assert split.texts == [row["text"] for row in LABELLED_ROWS]


def test_record_keeps_its_own_id():
    table = open_table(write_json_file({"k": {"ID": 7, "text": "a"}}), ["text"])
    assert table.read_columns(["id", "key"]) == {"id": ["7"], "key": ["k"]}


@pytest.mark.parametrize("orient", ["dict", "list", "index"])
def test_pandas_layouts_give_the_same_rows(cli, orient):
    path = write_json_file(pandas.DataFrame(LABELLED_ROWS).to_dict(orient))
    assert count_labels(cli, f"--data {path}") == LABEL_COUNTS


def test_duplicate_key_is_rejected(cli):
    Path("mine.json").write_text('{"a": {"text": "x", "label": 0}, "a": {"text": "y", "label": 1}}')
    assert "1 duplicate keys" in cli.error("data --data mine.json")


def test_object_of_several_row_lists_is_rejected(cli):
    path = write_json_file({"train": LABELLED_ROWS, "test": LABELLED_ROWS})
    assert "is not a list of rows" in cli.error("data --data", path)


@pytest.mark.parametrize("wrap", [str, lambda label: {"prediction": label}], ids=["labels", "records"])
def test_keyed_predictions_are_matched_by_id(cli, wrap):
    labels = make_toy_labels(30, {0, 1, 2})
    path = write_json_file({f"s{index}": wrap(labels[index]) for index in reversed(range(30))})
    [row] = cli.json(f"score {path} --data {create_toy_benchmark()}")
    assert row["tasks"]["tone"]["accuracy"] == 0.9
