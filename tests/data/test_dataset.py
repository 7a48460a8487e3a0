from pathlib import Path

import datasets
import pandas
import pytest

import harness
from harness.core.config import DataSpec
from harness.data.dataset import open_dataset
from tests.data.helpers import LABELLED_ROWS, load_split
from tests.helpers import create_toy_benchmark, make_comment_rows, write_csv, write_jsonl


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        ([0, 1], ("0", "1")),
        ([False, True], ("False", "True")),
        ([0.0, 1.0], ("0", "1")),
        (["None", "Some"], ("None", "Some")),
    ],
)
def test_falsy_label_is_not_a_missing_value(values, labels):
    rows = [{"text": f"t{index}", "label": values[index % 2]} for index in range(10)]
    for data in (
        write_jsonl("a.jsonl", rows),
        write_csv("a.csv", rows),
        pandas.DataFrame(rows),
        datasets.Dataset.from_list(rows),
    ):
        dataset = open_dataset(DataSpec(data=data))
        assert dataset.benchmark.tasks["label"].labels == labels
        assert dataset.load_split("all").gold["label"].to_stored() == [0, 1] * 5


@pytest.fixture
def untidy_data_result(cli):
    """The result of `harness data` on labels with mixed case, extra spaces and blank cells."""
    labels = ["Rude", "Rude", " rude ", "KIND", "Kind", "Kind", "", " "] * 5
    write_csv("mine.csv", [{"Comment": f"t{index}", "Tone": label} for index, label in enumerate(labels)])
    return cli("data --data mine.csv --text-column comment --label-column tone --format json")


def test_labels_ignore_case_and_whitespace(untidy_data_result):
    assert untidy_data_result.json[2]["labels"] == {"tone": {"Kind": 3, "Rude": 3}}


def test_unlabelled_rows_are_excluded_with_a_warning(untidy_data_result):
    assert "excluded 10 of 40 rows, which have no label" in untidy_data_result.err
    assert "21 train, 6 test, 3 validation" in untidy_data_result.err


def test_row_unlabelled_for_one_task_is_scored_for_the_other(cli, server):
    create_toy_benchmark(two_tasks=True)
    rows = make_comment_rows(30)
    write_csv("toy/test.csv", [row | {"size": ""} for row in rows[:10]] + rows[10:])
    [record] = cli.json("run --model gpt-4o --data toy")
    assert [task["n"] for task in record["tasks"].values()] == [30, 20]
    assert len(server.calls) == 50
    assert [audit["invalid"] for audit in cli.json("audit")] == [0, 0]


@pytest.fixture
def overlapping_splits(cli):
    """The records of a train split with a conflicting duplicate, and of a test split with the same texts."""
    create_toy_benchmark(validation=0)
    rows = make_comment_rows(3)
    write_csv("toy/train.csv", [*rows, rows[0] | {"id": "duplicate", "label": "kind"}])
    return cli.json("data --data toy")


def test_data_reports_duplicates_and_conflicts(overlapping_splits):
    train, _ = overlapping_splits
    assert (train["duplicates"], train["conflicts"]) == (1, 1)


def test_data_reports_overlap_between_splits(overlapping_splits):
    train, test = overlapping_splits
    assert (train["overlap"], test["overlap"]) == ({"test": 4}, {"train": 3})


def test_init_writes_a_benchmark_that_gives_the_same_split(cli):
    write_csv("mine.csv", [row | {"label": row["label"] + ' "é"'} for row in make_comment_rows(50)])
    cli("init mine.csv")
    expected = load_split("test", data="mine.csv")
    assert load_split("test", benchmark="mine.toml").content_hash == expected.content_hash


@pytest.mark.parametrize("content", ["", "text,label\n"])
def test_empty_split_is_skipped_with_a_warning(cli, server, content):
    write_csv("mine/test.csv", LABELLED_ROWS)
    Path("mine/train.csv").write_text(content)
    result = cli("data --data mine --format json")
    assert [split["split"] for split in result.json] == ["test"]
    assert "empty" in result.err
    assert cli.json("run --model gpt-4o --data mine")[0]["complete"]


@pytest.fixture
def custom_directory():
    for name, rows in {"train": LABELLED_ROWS[:40], "test": LABELLED_ROWS[40:]}.items():
        write_csv(f"mine/{name}.csv", [{"tweet": row["text"], "sentiment": row["label"]} for row in rows])
    Path("mine/test.txt").write_text("Notes on the test split.")
    return "mine"


def test_custom_directory_is_not_read_as_the_default_benchmark(cli, custom_directory):
    assert "no column 'text'" in cli.error("data --data", custom_directory)


def test_init_accepts_a_directory_of_splits(cli, custom_directory):
    cli(f"init {custom_directory} --text-column tweet --label-column sentiment")
    assert [split["rows"] for split in cli.json("data --data", custom_directory)] == [40, 20]


@pytest.mark.parametrize("options", [{"data": "~/toy"}, {"benchmark": "~/toy/benchmark.toml"}])
def test_benchmark_file_is_found_under_a_tilde_path(monkeypatch, options):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    create_toy_benchmark(two_tasks=True)
    assert list(harness.describe(**options).records[0]["labels"]) == ["tone", "size"]


@pytest.mark.parametrize(
    ("task_keys", "expected_message"),
    [
        ('values = [["a", "b"], "B"]', "distinct"),
        ('values = [[], "b"]', "distinct"),
        ("values = [1, 0]\nthreshold = 1", "threshold"),
    ],
)
def test_contradictory_values_are_rejected(cli, task_keys, expected_message):
    Path("b.toml").write_text(f'name = "b"\n[tasks.t]\ncolumn = "label"\nlabels = ["x", "y"]\n{task_keys}')
    assert expected_message in cli.error("data --benchmark b.toml")


def test_hatecheck_directory_inherits_the_built_in_annotator_columns(cli, shared_data):
    records = cli.json(f"agreement --benchmark hatecheck --data {shared_data}/hatecheck")
    assert records[0]["alpha"] == pytest.approx(0.93902, abs=1e-5)
