"""Shuffling and deleting rows changes no other row's request, label or leak status, given fixed splits."""

import zlib
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import harness
from tests.helpers import make_comment_rows, read_csv, read_jsonl, write_csv

TRAIN_ROWS = make_comment_rows(30, 1000)
TEST_ROWS = make_comment_rows(20)
COLUMN_SETS = pytest.mark.parametrize("columns", [("text", "label"), ("id", "text", "label")], ids="+".join)
PROPERTY_SETTINGS = settings(
    max_examples=4, phases=[Phase.generate], suppress_health_check=[HealthCheck.function_scoped_fixture]
)


def shuffle_and_delete(rows):
    """Return a strategy for permutations of `rows` without up to three of them."""
    return st.builds(lambda shuffled, count: shuffled[count:], st.permutations(rows), st.integers(0, 3))


def write_splits(test_rows, columns):
    for name, rows in {"train": TRAIN_ROWS, "test": test_rows}.items():
        write_csv(f"data/{name}.csv", [{column: row[column] for column in columns} for row in rows])


def create_model(sent_prompts):
    """Return a model whose label depends on the whole prompt, which it appends to `sent_prompts`."""

    def respond(messages):
        sent_prompts.append(messages)
        return ["rude", "kind"][zlib.crc32(str(messages).encode()) % 2]

    return harness.FunctionModel(respond, "checksum", version="1")


def run_and_read_records(model, *fields, **keywords):
    """Return the `fields` of each record of the last run, by the sample's clean text."""
    *_, path = harness.run(model, data="data", **keywords).paths
    samples = read_jsonl(Path(path, "samples.jsonl"))
    text_by_id = {sample["id"]: sample.get("own_text", sample["text"]) for sample in samples}
    records = read_jsonl(Path(path, "records.jsonl"))
    return {text_by_id[record["id"]]: [record[field] for field in fields] for record in records}


@COLUMN_SETS
@pytest.mark.parametrize(
    "keywords",
    [
        *({"shots": 2, "select": select} for select in ("rotate", "random", "fixed", "nearest")),
        {"shots": 2, "perturbation": "typos", "noise": 0.5},
    ],
    ids=lambda keywords: keywords.get("select", "typos"),
)
@PROPERTY_SETTINGS
@given(edited_rows=shuffle_and_delete(TEST_ROWS))
def test_edited_test_split_sends_no_request(columns, keywords, edited_rows):
    sent_prompts = []
    write_splits(TEST_ROWS, columns)
    expected = run_and_read_records(create_model([]), "key", "answer", **keywords)
    write_splits(edited_rows, columns)
    actual = run_and_read_records(create_model(sent_prompts), "key", "answer", **keywords)
    assert actual == {row["text"]: expected[row["text"]] for row in edited_rows}
    assert sent_prompts == []


@COLUMN_SETS
@pytest.mark.parametrize("select", ["rotate", "random"])
@PROPERTY_SETTINGS
@given(edited_rows=shuffle_and_delete([*TEST_ROWS[:10], *make_comment_rows(10, 500)]))
def test_predict_on_edited_file_reuses_responses(columns, select, edited_rows):
    def predict_labels(rows, sent_prompts):
        write_csv("new.csv", [{"text": row["text"]} for row in rows])
        keywords = {"labelled": "data", "data": "new.csv", "shots": 2, "select": select}
        Path("labelled.csv").unlink(missing_ok=True)
        harness.predict(create_model(sent_prompts), output="labelled.csv", **keywords)
        return {row["text"]: row["label_prediction"] for row in read_csv("labelled.csv")}

    write_splits(TEST_ROWS, columns)
    responses = run_and_read_records(create_model([]), "answer", shots=2, select=select)
    expected = predict_labels(make_comment_rows(10, 500), [])
    expected |= {text: response for text, [response] in responses.items()}
    sent_prompts = []
    assert predict_labels(edited_rows, sent_prompts) == {
        row["text"]: expected[row["text"]] for row in edited_rows
    }
    assert sent_prompts == []


@COLUMN_SETS
@PROPERTY_SETTINGS
@given(edited_rows=shuffle_and_delete([*TEST_ROWS, *TRAIN_ROWS[:10]]))
def test_trained_model_excludes_and_labels_same_rows_of_edited_split(columns, edited_rows):
    write_splits(TEST_ROWS, columns)
    [model_path] = harness.train("tfidf-nb", data="data").paths
    expected = run_and_read_records(str(model_path), "answer")
    write_splits(edited_rows, columns)
    actual = run_and_read_records(str(model_path), "answer")
    assert actual == {row["text"]: expected[row["text"]] for row in edited_rows if row in TEST_ROWS}


def test_undeclared_id_column_gives_same_requests_as_declared_one():
    write_splits(TEST_ROWS, ("id", "text", "label"))
    expected = run_and_read_records(create_model([]), "key", shots=2, id_column="id")
    assert run_and_read_records(create_model([]), "key", shots=2) == expected
