"""Given fixed splits, rewriting a test file's texts changes no other row's label, request or leak status."""

import tempfile
import unicodedata
from contextlib import chdir
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

import harness
from tests.helpers import create_toy_benchmark, make_comment_rows, read_csv, read_jsonl, write_csv

TRAIN_ROW_COUNT, TEST_ROW_COUNT = 12, 8
PREFIXES = ["", "@user ", "'@user ", "=São ", "- à ", "+한국어 ", "'tis ", " @ế\n", '"é", ']
PREFIX_LISTS = st.lists(
    st.sampled_from(PREFIXES),
    min_size=TRAIN_ROW_COUNT + TEST_ROW_COUNT,
    max_size=TRAIN_ROW_COUNT + TEST_ROW_COUNT,
)
TEST_ROW_SETS = st.sets(st.integers(0, TEST_ROW_COUNT - 1), min_size=1, max_size=TEST_ROW_COUNT - 1)


def prepare_benchmark(prefixes, leaked_indices):
    """Train a model, then copy training texts into the test rows at `leaked_indices`.

    Return the model's path and the test rows.
    """
    create_toy_benchmark()
    rows = [
        row | {"text": f"{prefix}{row['text']} café"}
        for prefix, row in zip(prefixes, make_comment_rows(len(prefixes), 1000), strict=True)
    ]
    train_rows, test_rows = rows[:TRAIN_ROW_COUNT], rows[TRAIN_ROW_COUNT:]
    write_csv("toy/train.csv", train_rows)
    [model_path] = harness.train("tfidf", data="toy").paths
    for index in leaked_indices:
        test_rows[index] |= {"text": train_rows[index]["text"]}
    return model_path, test_rows


def observe_rows(model_path, test_rows):
    """Return each test row's label, few-shot request key and leak status, by id."""
    write_csv("toy/test.csv", test_rows)
    harness.predict(model_path, data="toy/test.csv", output="labelled.csv")
    [trained_run] = harness.run(model_path, data="toy").paths
    prompted_model = harness.FunctionModel(lambda messages: "kind", "constant", version="1")
    [prompted_run] = harness.run(prompted_model, data="toy", shots=2).paths
    scored_ids = {record["id"] for record in read_jsonl(Path(trained_run, "records.jsonl"))}
    keys = {record["id"]: record["key"] for record in read_jsonl(Path(prompted_run, "records.jsonl"))}
    return {
        row["id"]: {
            "label": row["tone_prediction"],
            "request": keys[row["id"]],
            "is_marked": row["tone_seen_in_training"] == "True",
            "is_excluded": row["id"] not in scored_ids,
        }
        for row in read_csv("labelled.csv")
    }


@settings(max_examples=8)
@given(PREFIX_LISTS, TEST_ROW_SETS, TEST_ROW_SETS)
def test_decomposing_accents_changes_no_other_row(prefixes, leaked_indices, decomposed_indices):
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        model_path, rows = prepare_benchmark(prefixes, leaked_indices)
        expected = observe_rows(model_path, rows)
        for index in decomposed_indices:
            rows[index] |= {"text": unicodedata.normalize("NFD", rows[index]["text"])}
        actual = observe_rows(model_path, rows)
    for index, row in enumerate(rows):
        observation = actual[row["id"]]
        assert observation["is_marked"] == observation["is_excluded"] == (index in leaked_indices)
        assert index in decomposed_indices or observation == expected[row["id"]]


@settings(max_examples=8)
@given(PREFIX_LISTS, TEST_ROW_SETS)
def test_passing_a_file_through_predict_changes_no_row(prefixes, leaked_indices):
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        model_path, rows = prepare_benchmark(prefixes, leaked_indices)
        expected = observe_rows(model_path, rows)
        assert observe_rows(model_path, read_csv("labelled.csv")) == expected
