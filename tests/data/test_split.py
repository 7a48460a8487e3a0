"""Hold-out splits of grouped data, in which no group may be in two splits."""

import random
from pathlib import Path

import pytest

from harness.core.config import DataSpec
from harness.data.dataset import open_dataset
from tests.helpers import write_csv

HOLDOUT_DATA_KEYS = 'train = "all.csv"\ncarve = { test = 0.3, validation = 0.1 }'
TWO_FILE_DATA_KEYS = 'train = "all.csv"\ntest = "test.csv"'


def make_video_rows(video_count=80, rows_per_video=8):
    """Return rows in which each video has a unique word and a single random label."""
    rng = random.Random(0)
    rows = []
    for video_index in range(video_count):
        word, label = rng.randbytes(8).hex(), rng.choice(["a", "b"])
        for index in range(rows_per_video):
            rows.append({"text": f"{word} {index}", "label": label, "video": f"v{video_index}"})
    return rows


def create_benchmark(rows, column_keys='group = "video"', data_keys=HOLDOUT_DATA_KEYS):
    write_csv("all.csv", rows)
    Path("b.toml").write_text(
        f'name = "b"\n[data]\n{data_keys}\n[columns]\n{column_keys}\n'
        '[tasks.t]\ncolumn = "label"\nlabels = ["a", "b"]\n'
    )
    return "b.toml"


def load_texts_by_split(rows, **benchmark_keys):
    dataset = open_dataset(DataSpec(create_benchmark(rows, **benchmark_keys)))
    return {name: sorted(dataset.load_split(name).texts) for name in dataset.split_names}


def test_group_names_ignore_surrounding_whitespace():
    rows = make_video_rows()
    padded_rows = [row | {"video": f" {row['video']}" + " " * (index % 3)} for index, row in enumerate(rows)]
    assert load_texts_by_split(padded_rows) == load_texts_by_split(rows)


def test_random_per_group_labels_cannot_be_learned(cli):
    [record] = cli.json("train --model tfidf --benchmark", create_benchmark(make_video_rows()))
    assert record["score"] < 0.7


def test_holdout_splits_share_no_group(cli):
    for split in cli.json("data --benchmark", create_benchmark(make_video_rows())):
        assert not any(split["shared_groups"].values())


def test_fallback_validation_split_shares_no_group_with_train():
    rows = make_video_rows()
    write_csv("test.csv", rows[:80])
    benchmark = create_benchmark(rows[80:], data_keys=TWO_FILE_DATA_KEYS)
    validation, train = open_dataset(DataSpec(benchmark)).validation_and_train_splits
    assert len(validation) > 0
    assert set(validation.groups).isdisjoint(train.groups)


def test_group_assignment_is_independent_of_row_order():
    rows = make_video_rows()
    assert load_texts_by_split(rows) == load_texts_by_split(sorted(rows, key=str))


@pytest.mark.parametrize("format_group", [lambda index: "", str], ids=["empty", "unique"])
def test_singleton_groups_give_the_ungrouped_splits(format_group):
    rows = [row | {"video": format_group(index)} for index, row in enumerate(make_video_rows())]
    assert load_texts_by_split(rows) == load_texts_by_split(rows, column_keys="")


def test_data_reports_groups_shared_between_split_files(cli):
    rows = make_video_rows()
    write_csv("test.csv", rows[:20])
    benchmark = create_benchmark(rows[20:], data_keys=TWO_FILE_DATA_KEYS)
    train, test = cli.json("data --benchmark", benchmark)
    assert test["groups"] == 3
    assert (test["shared_groups"], train["shared_groups"]) == ({"train": 1}, {"test": 1})
    assert "groups" in cli("data --benchmark", benchmark).out.lower()


def test_holdout_from_a_single_group_is_rejected(cli):
    benchmark = create_benchmark([row | {"video": "v"} for row in make_video_rows()])
    assert "too few groups" in cli.error("data --benchmark", benchmark)
