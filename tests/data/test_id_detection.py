"""An undeclared `id` column identifies the samples, and prediction files are matched to it."""

import json
import random
from pathlib import Path

import pytest

import harness
from tests.helpers import make_comment_rows, read_jsonl, write_csv

SCORE_COMMAND = "score system.csv --data data.csv --split all"


def write_data(ids, path="data.csv", id_column="id"):
    rows = [
        {id_column: sample_id, "text": row["text"], "label": row["label"]}
        for sample_id, row in zip(ids, make_comment_rows(len(ids)), strict=True)
    ]
    write_csv(path, rows)
    return rows


def write_predictions(rows, *columns):
    """Write a correct prediction for each of `rows`, with their `columns`."""
    write_csv(
        "system.csv", [{name: row[name] for name in columns} | {"prediction": row["label"]} for row in rows]
    )


def assert_perfect_score(cli, command=SCORE_COMMAND):
    result = cli(command, "--format", "json")
    assert [record["score"] for record in result.json] == [1]
    return result.err


def run_constant_model(**keywords):
    model = harness.FunctionModel(lambda _: "kind", "constant", version="1")
    [path] = harness.run(model, **keywords).paths
    return Path(path)


@pytest.fixture
def shuffled_ids():
    return random.Random(0).sample(range(30), 30)


@pytest.mark.parametrize("id_column", ["id", "ID", " Id"])
def test_table_is_matched_to_undeclared_id_column(cli, shuffled_ids, id_column):
    rows = write_data(shuffled_ids, id_column=id_column)
    write_predictions(sorted(rows, key=lambda row: row[id_column]), id_column)
    assert "row numbers" not in assert_perfect_score(cli)


def test_json_file_is_matched_to_undeclared_id_column(cli, shuffled_ids):
    predictions = {row["id"]: row["label"] for row in write_data(shuffled_ids)}
    Path("system.json").write_text(json.dumps({"label_predictions": predictions}))
    assert_perfect_score(cli, "score system.json --data data.csv --split all")


def test_ids_can_repeat_across_split_files(cli, shuffled_ids):
    write_data(range(30), "splits/train.csv")
    write_predictions(write_data(shuffled_ids, "splits/test.csv")[::-1], "id")
    assert_perfect_score(cli, "score system.csv --data splits")


def test_held_out_split_keeps_ids(cli, shuffled_ids):
    rows = write_data(shuffled_ids)
    run_directory = run_constant_model(data="data.csv")
    id_by_text = {sample["text"]: sample["id"] for sample in read_jsonl(run_directory / "samples.jsonl")}
    assert len(id_by_text) == 6
    assert id_by_text.items() <= {row["text"]: str(row["id"]) for row in rows}.items()
    write_predictions([row for row in rows if row["text"] in id_by_text], "id")
    assert_perfect_score(cli, "score system.csv --data data.csv")


def test_stored_run_supplies_ids(cli, shuffled_ids):
    write_predictions(write_data(shuffled_ids)[::-1], "id")
    run_directory = run_constant_model(data="data.csv", split="all")
    records = cli.json(f"score system.csv {run_directory} --split all")
    assert max(record["score"] for record in records) == 1


def test_row_numbers_are_rejected_if_data_has_ids(cli):
    rows = write_data(range(1, 31))
    write_predictions([row | {"id": index} for index, row in enumerate(rows)], "id")
    assert "If they are row numbers, use the data's ids" in cli.error(SCORE_COMMAND)


def test_texts_override_row_numbers_that_resemble_ids(cli, shuffled_ids):
    rows = write_data(shuffled_ids)
    write_predictions([row | {"id": index} for index, row in enumerate(rows)], "id", "text")
    assert_perfect_score(cli)


@pytest.mark.parametrize(
    ("last_id", "expected_problem"), [("", "data row 30 has no id"), (7, "2 rows have the id '7'")]
)
def test_unusable_id_column_is_never_replaced_by_row_numbers(cli, last_id, expected_problem):
    rows = write_data([*range(29, 0, -1), last_id])
    write_predictions(rows[:-1], "id")
    assert expected_problem in cli.error(SCORE_COMMAND)

    write_predictions(rows[::-1], "id", "text")
    assert f"the id column is ignored, because {expected_problem}" in assert_perfect_score(cli)
    write_predictions(rows)
    assert_perfect_score(cli)


def test_run_on_data_with_duplicate_ids_has_scorable_predictions_file(cli):
    write_data([1] * 30)
    run_directory = run_constant_model(data="data.csv", split="all")
    [record] = cli.json(f"score {run_directory}/predictions.json --data data.csv --split all")
    assert record["tasks"]["label"]["accuracy"] == pytest.approx(2 / 3)


def test_matching_to_row_numbers_is_reported(cli):
    rows = write_data(range(30), id_column="case")
    write_predictions([row | {"id": row["case"]} for row in rows[::-1]], "id")
    assert "are read as row numbers from 0" in assert_perfect_score(cli)


@pytest.mark.parametrize("id_column", ["comment_id", "tweetId"])
def test_unused_id_column_of_table_is_reported(cli, id_column):
    write_predictions(write_data(range(30), id_column=id_column), id_column)
    assert f"To match them by {id_column!r}" in assert_perfect_score(cli)


def test_table_in_file_order_can_include_unlabelled_rows(cli, shuffled_ids):
    rows = write_data(shuffled_ids)
    write_predictions(rows)
    write_csv("data.csv", [rows[0] | {"label": ""}, *rows[1:]])
    assert_perfect_score(cli)


def test_edited_ids_give_run_with_new_ids(shuffled_ids):
    write_data(range(30))
    run_constant_model(data="data.csv", split="all")
    write_data(shuffled_ids)
    run_directory = run_constant_model(data="data.csv", split="all")
    assert [int(sample["id"]) for sample in read_jsonl(run_directory / "samples.jsonl")] == shuffled_ids
