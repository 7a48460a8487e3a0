"""No score includes a text that the model was trained on."""

import random
import shutil

import pandas
import pytest

import harness
from tests.helpers import make_comment_rows, write_csv
from tests.training.helpers import get_model_directory, read_sample_texts


def make_random_rows(count, seed=0):
    """Return rows with random texts and labels, which a model can predict only by memorizing them."""
    rng = random.Random(seed)
    return [
        {"text": f"{rng.randbytes(9).hex()} {rng.randbytes(9).hex()}", "label": rng.choice(["a", "b"])}
        for _ in range(count)
    ]


ROWS = make_random_rows(400)
EDITED_FILES = {
    "sorted": ("data.csv", sorted(ROWS, key=lambda row: row["text"])),
    "extended": ("data.csv", ROWS + make_random_rows(100, seed=1)),
    "renamed": ("other.csv", ROWS[::-1]),
    "uppercased": ("data.csv", [row | {"text": f" {row['text'].upper()}"} for row in ROWS[::-1]]),
}


@pytest.fixture
def trained_run(cli):
    return cli.json(f"train --model tfidf --data {write_csv('data.csv', ROWS)}")[0]


@pytest.mark.parametrize("edit", EDITED_FILES)
@pytest.mark.parametrize("split", ["test", "all"])
def test_seen_texts_are_excluded_from_edited_file(cli, trained_run, edit, split):
    data_file = write_csv(*EDITED_FILES[edit])
    result = cli(f"run --model {trained_run['path']} --data {data_file} --split {split} --format json")
    [run] = result.json
    seen_texts = {row["text"] for row in ROWS} - set(read_sample_texts(trained_run))
    assert seen_texts.isdisjoint(text.strip().lower() for text in read_sample_texts(run))
    assert run["left_out"] > 0
    assert f"Excluded {run['left_out']}" in result.err
    assert run["score"] < 0.7


def test_copied_model_directory_keeps_seen_texts(cli, trained_run):
    shutil.copytree(get_model_directory(trained_run), "copied-model")
    test_texts = set(read_sample_texts(trained_run))
    shutil.rmtree("runs")
    [run] = cli.json("run --model copied-model --data data.csv --split all")
    assert set(read_sample_texts(run)) == test_texts
    assert run["score"] == pytest.approx(trained_run["score"])


def test_original_test_split_reuses_training_run(cli, trained_run):
    [rerun] = cli.json(f"run --model {trained_run['path']} --data data.csv")
    assert (rerun["path"], rerun["left_out"]) == (trained_run["path"], 0)


def test_no_row_of_unrelated_data_frame_is_excluded():
    results = harness.train("tfidf", data=pandas.DataFrame(make_comment_rows(200)))
    other_data = pandas.DataFrame(make_comment_rows(40, 5000))
    [run] = harness.run(results.paths[0], data=other_data, split="all").records
    assert (run["tasks"]["label"]["n"], run["left_out"]) == (40, 0)
    assert run["score"] > 0.9
