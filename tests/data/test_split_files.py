from pathlib import Path

import pytest

from harness.core.errors import InputError
from harness.data.split_files import find_split_files
from tests.data.helpers import load_split
from tests.helpers import make_comment_rows, write_csv


def find_split_filenames(filenames):
    Path("data").mkdir()
    for filename in filenames.split():
        Path("data", filename).touch()
    return {name: path.name for name, path in find_split_files(Path("data")).items()}


def test_prefixed_files_are_the_splits():
    for name, row_count in {"train": 20, "dev": 6, "test": 10}.items():
        write_csv(f"data/Parks_{name}.csv", make_comment_rows(row_count))
    assert [len(load_split(name, data="data")) for name in ("train", "validation", "test")] == [20, 6, 10]


@pytest.mark.parametrize(
    ("train", "test", "other_files"),
    [
        ("en.train.jsonl", "en.test.jsonl", "contest.csv latest.csv"),
        ("olid-training-v1.tsv", "test_a.tsv", "train_test_ids.csv"),
        ("ParksTrain.csv", "ParksTest.csv", "ParksTest.txt"),
        ("training.csv", "test.csv", ""),
        ("train.csv", "test.csv", "training.csv bert_test.csv test-labelled.csv"),
        ("train.csv.gz", "test.csv", "test.csv.gz test.zip ._train.csv"),
        ("a_train.csv", "a_test.csv", "a_test-labelled.csv"),
        ("train-00000-of-00001.parquet", "test-00000-of-00001.parquet", ""),
        ("train_text.txt", "test_text.txt", "train_labels.txt test_labels.txt mapping.txt"),
    ],
)
def test_split_is_a_word_of_the_filename(train, test, other_files):
    assert find_split_filenames(f"{train} {test} {other_files}") == {"train": train, "test": test}


@pytest.mark.parametrize(
    "filenames",
    [
        "en_train.csv en_test.csv de_train.csv de_test.csv",
        "train-0-of-2.csv train-1-of-2.csv dev-0-of-1.csv test-0-of-1.csv",
        "train.csv train.tsv",
    ],
)
def test_two_files_for_one_split_are_rejected(filenames):
    with pytest.raises(InputError, match="could both be"):
        find_split_filenames(filenames)


def test_ignored_file_of_a_missing_split_is_reported(cli):
    write_csv("data/train.csv", make_comment_rows(60))
    write_csv("data/bert_test.csv", make_comment_rows(10))
    assert "Ignored 'bert_test.csv'" in cli("data --data data").err
