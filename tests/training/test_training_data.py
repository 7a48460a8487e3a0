"""Deduplication against later splits, and subsampling with --train-size."""

import numpy as np
import pytest

from harness.core.config import DataSpec
from harness.data.dataset import open_dataset
from harness.training.training_data import TrainingData
from tests.helpers import (
    create_toy_benchmark,
    make_comment_rows,
    make_toy_labels,
    write_csv,
    write_prediction_file,
)
from tests.training.helpers import read_probabilities

LEARNING_CURVE_COMMAND = "train --model tfidf --data toy --train-size 4,64,5000 --seeds 2"


@pytest.fixture
def overlapping_benchmark(isolated_environment):
    """A benchmark whose training split contains the 30 test rows."""
    create_toy_benchmark(train=60)
    write_csv("toy/train.csv", make_comment_rows(60, 500) + make_comment_rows(30))


def test_training_rows_with_test_texts_are_excluded(cli, overlapping_benchmark):
    assert "Excluded 30 training rows" in cli("train --model tfidf --data toy --augment").err


def test_test_labels_do_not_affect_model(cli, overlapping_benchmark):
    command = "train --model tfidf --data toy --augment"
    expected = read_probabilities(cli.json(command)[0])
    flipped_labels = {"rude": "kind", "kind": "rude"}
    write_csv(
        "toy/test.csv", [row | {"label": flipped_labels[row["label"]]} for row in make_comment_rows(30)]
    )
    assert read_probabilities(cli.json(command)[0]) == pytest.approx(expected)


def subsample_toy_data(size, seed=0):
    dataset = open_dataset(DataSpec(data=create_toy_benchmark(train=200, validation=50)))
    return TrainingData.from_dataset(dataset).subsample(size, seed, ["tone"])


def test_smaller_subsample_is_subset_of_larger():
    assert set(subsample_toy_data(2).train.ids) < set(subsample_toy_data(32).train.ids)


def test_subsample_depends_on_seed():
    assert set(subsample_toy_data(32, seed=0).train.ids) != set(subsample_toy_data(32, seed=1).train.ids)


def test_subsample_has_every_label():
    assert np.unique(subsample_toy_data(2).train.gold["tone"].labels).size == 2


def test_subsample_limits_validation_size():
    assert len(subsample_toy_data(32).validation) == 32


def test_learning_curve_has_one_run_group_per_train_size(cli):
    create_toy_benchmark(200, 200, 50)
    assert "Learning curve of tfidf" in cli(LEARNING_CURVE_COMMAND).out
    repeat_counts = {row["name"]: row["repeats"] for row in cli.json("leaderboard")}
    assert repeat_counts == {"tfidf": 2, "tfidf (64 rows)": 2, "tfidf (4 rows)": 2}


def test_learning_curve_reports_train_size_that_beats_other_system(cli):
    create_toy_benchmark(200, 200, 50)
    cli(LEARNING_CURVE_COMMAND)
    write_prediction_file("llm.json", make_toy_labels(200, error_indices=range(30)), prompt_type="zero")
    output = " ".join(cli("leaderboard runs llm.json").out.split())
    assert "significantly better is 64 training rows" in output


def test_fractional_train_size_is_rejected(cli):
    assert "--train-size" in cli.error(
        f"train --model tfidf --data {create_toy_benchmark()} --train-size 0.5"
    )
