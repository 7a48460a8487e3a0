from collections import Counter
from pathlib import Path

import pytest

from tests.data.helpers import LABELLED_ROWS, load_split
from tests.helpers import read_csv, write_csv

PATTERN = "languages/*.csv"


@pytest.fixture(autouse=True)
def language_files(isolated_environment):
    write_csv("languages/de.csv", LABELLED_ROWS[:20])
    rows = [{"Label": row["label"], "note": "x", "Text": row["text"]} for row in LABELLED_ROWS[20:]]
    write_csv("languages/en.csv", rows)
    Path("languages/._en.csv").write_bytes(b"\0")


@pytest.fixture
def model_path(cli):
    [record] = cli.json(f"train --model majority --data {PATTERN}")
    return record["path"]


def test_files_are_concatenated_by_column_name():
    split = load_split("all", data=PATTERN)
    assert split.benchmark.name == "languages"
    assert split.texts == [row["text"] for row in LABELLED_ROWS]
    assert split.slices["file"] == ["de.csv"] * 20 + ["en.csv"] * 40


def test_stored_run_has_the_file_slice(cli, model_path):
    [row] = cli.json(f"score {model_path} --by file")
    assert list(row["tasks"]["label"]["slices"]["file"]) == ["de.csv", "en.csv"]


def test_init_declares_the_pattern(cli):
    cli(f"init {PATTERN}")
    split = load_split("all", benchmark="languages.toml")
    assert Counter(split.slices["file"]) == {"de.csv": 20, "en.csv": 40}


def test_file_slice_includes_the_matched_directory():
    assert set(load_split("all", data="*/de.csv").slices["file"]) == {"languages/de.csv"}


def test_file_without_a_required_column_is_named(cli):
    write_csv("languages/fr.csv", [{"text": "a", "class": "kind"}])
    assert "languages/fr.csv has no column 'label'" in cli.error(f"data --data {PATTERN}")


def test_pattern_without_a_match_is_rejected(cli):
    assert "No file matches owner/*" in cli.error("data --data owner/*")


def test_own_file_column_is_kept(cli):
    write_csv("languages/fr.csv", [{"text": "a", "label": "kind", "file": "a.png"}])
    assert "the file names are in 'source_file'" in cli(f"data --data {PATTERN}").err


def test_pattern_over_split_files_warns(cli):
    Path("languages/de.csv").rename("languages/test.csv")
    Path("languages/en.csv").rename("languages/train.csv")
    assert "give --data their directory" in cli(f"data --data {PATTERN}").err


def test_predict_writes_beside_the_directory(cli, model_path):
    cli(f"predict --data {PATTERN} --model {model_path}")
    assert Counter(row["file"] for row in read_csv("languages-labelled.csv")) == {"de.csv": 20, "en.csv": 40}


@pytest.mark.parametrize("output", ["languages/de.csv", "languages/new.csv"])
def test_output_may_not_match_the_pattern(cli, model_path, output):
    assert "matches the input" in cli.error(
        f"predict --data {PATTERN} --model {model_path} --output {output}"
    )
