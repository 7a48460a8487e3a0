"""Matching of an external prediction file to its split, and of its rows to the samples."""

import pytest

from tests.helpers import (
    create_toy_benchmark,
    make_comment_rows,
    make_toy_labels,
    respond_with_gold_label,
    write_csv,
    write_prediction_file,
)

SAMPLE_COUNT = 60


@pytest.fixture(autouse=True)
def toy_benchmark(isolated_environment):
    create_toy_benchmark(SAMPLE_COUNT)


def make_prediction_rows(start=0):
    """Return correct predictions with their texts, and without ids."""
    return [
        {"text": row["text"], "prediction": row["label"]} for row in make_comment_rows(SAMPLE_COUNT, start)
    ]


@pytest.mark.parametrize("limit_flag", ["", "--limit 7"])
def test_rows_are_matched_by_id_or_order(cli, limit_flag):
    labels = {f"s{index}": label.title() for index, label in enumerate(make_toy_labels(SAMPLE_COUNT))}
    write_csv("by-id.csv", [{"ID": key, "Prediction": label} for key, label in reversed(labels.items())])
    write_csv("in-order.csv", [{"prediction": label} for label in labels.values()])
    write_csv("submission.csv", [{"id": key, "label": label} for key, label in labels.items()])
    rows = cli.json(f"score by-id.csv in-order.csv submission.csv --data toy {limit_flag}")
    assert [row["score"] for row in rows] == [1, 1, 1]


@pytest.mark.parametrize("is_renumbered", [False, True])
@pytest.mark.parametrize("limit_flag", ["", "--limit 20"])
def test_sorted_file_is_matched_by_text(cli, is_renumbered, limit_flag):
    rows = sorted(make_prediction_rows(), key=lambda row: row["text"])
    if is_renumbered:
        rows = [row | {"id": f"s{index}"} for index, row in enumerate(rows)]
    write_csv("p.csv", rows)
    assert cli.json(f"score p.csv --data toy {limit_flag}")[0]["score"] == 1


def test_two_swapped_rows_are_matched_by_text(cli):
    first, second, *other_rows = make_prediction_rows()
    write_csv("p.csv", [second, first, *other_rows])
    assert cli.json("score p.csv --data toy")[0]["score"] == 1


def test_one_altered_text_is_tolerated(cli):
    first, *other_rows = make_prediction_rows()
    write_csv("p.csv", [first | {"text": "#NAME?"}, *other_rows])
    assert cli.json("score p.csv --data toy")[0]["score"] == 1


def test_file_of_other_data_with_same_length_is_rejected(cli):
    write_csv("p.csv", make_prediction_rows(start=300))
    assert "60 texts that are not in" in cli.error("leaderboard p.csv --data toy")


def test_file_uses_samples_of_compared_run(cli, server):
    server.respond = respond_with_gold_label
    [row] = cli.json("run --model gpt-4o --data toy")
    write_prediction_file("p.json", make_toy_labels(SAMPLE_COUNT, error_indices={0}))
    assert cli.json("compare p.json", row["path"])[0]["fixed"] == ["s0"]


def test_file_uses_original_texts_of_perturbed_run(cli):
    _, perturbed_row = cli.json("train --model majority --data toy --perturbation homoglyphs --noise 1")
    write_csv("p.csv", make_prediction_rows())
    assert cli.json("score p.csv", perturbed_row["path"])[0]["score"] == 1


def test_file_uses_gold_labels_of_latest_run(cli):
    rows = make_comment_rows(SAMPLE_COUNT)
    write_csv("toy/test.csv", [rows[0] | {"label": "kind"}, *rows[1:]])
    cli("train --model majority --data toy")
    write_csv("toy/test.csv", rows)
    cli("train --model tfidf --data toy")
    write_csv("p.csv", make_prediction_rows())
    assert cli.json("score p.csv runs")[0]["score"] == 1


def test_file_uses_samples_of_compared_runs_directory(cli):
    cli("train --model majority --data toy --runs-dir other")
    write_csv("p.csv", make_prediction_rows())
    assert cli.json("compare p.csv other")[0]["a"] == 1
