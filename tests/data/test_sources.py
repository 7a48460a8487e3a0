import os
from pathlib import Path

import datasets
import numpy as np
import pandas
from huggingface_hub import HfApi
from sklearn.model_selection import train_test_split

from harness.core.benchmark import BUILT_IN_BENCHMARK_DIRECTORY
from harness.core.config import DataSpec
from harness.data.dataset import open_dataset
from tests.data.helpers import load_split
from tests.helpers import create_toy_benchmark, start_cli_process


def open_local_hub_dataset(benchmark_name, subdirectory="", **tables):
    """Return a built-in benchmark's data set, with its Hub id replaced by a directory of Parquet files.

    `datasets.load_dataset` loads such a directory with the same arguments as a Hub id.
    """
    hub_directory = Path("hub").resolve()
    (hub_directory / subdirectory).mkdir(parents=True)
    for split_name, table in tables.items():
        table.to_parquet(hub_directory / subdirectory / f"{split_name}.parquet")
    lines = (BUILT_IN_BENCHMARK_DIRECTORY / f"{benchmark_name}.toml").read_text().splitlines()
    lines = [f'hub = "{hub_directory}"' if line.startswith("hub") else line for line in lines]
    Path("b.toml").write_text("\n".join(lines))
    return open_dataset(DataSpec(benchmark="b.toml"))


def make_class_label_table(columns, label_column, names):
    return datasets.Dataset.from_dict(columns).cast_column(label_column, datasets.ClassLabel(names=names))


def test_davidson_splits_match_the_published_study():
    labels = np.random.default_rng(0).permutation(np.repeat([0, 1, 2], [1430, 19190, 4163]))
    rows = np.arange(len(labels))
    columns = {"tweet": [f"tweet {row}" for row in rows], "class": labels}
    table = make_class_label_table(columns, "class", ["hate speech", "offensive language", "neither"])
    dataset = open_local_hub_dataset("davidson", train=table)

    rest, test = train_test_split(rows, test_size=0.15, random_state=42, stratify=labels)
    train, validation = train_test_split(rest, test_size=0.15 / 0.85, random_state=42, stratify=labels[rest])
    for name, expected_rows in {"train": train, "validation": validation, "test": test}.items():
        assert dataset.load_split(name).texts == [f"tweet {row}" for row in expected_rows]
    test_split = dataset.load_split("test")
    assert np.bincount(test_split.gold["offence"].labels).tolist() == [214, 2879, 625]
    assert test_split.ids[:2] == ["0", "1"]


def test_olid_br_holds_out_a_validation_split():
    texts = [f"t{index}" for index in range(40)]
    frame = pandas.DataFrame({"text": texts, "is_offensive": ["OFF", "NOT"] * 20})
    dataset = open_local_hub_dataset("olid-br", train=frame, test=frame[:4])
    assert [len(dataset.load_split(name)) for name in dataset.split_names] == [34, 6, 4]
    assert dataset.load_split("test").gold["offence"].to_stored() == [0, 1, 0, 1]


def test_told_br_decodes_the_class_labels_in_its_data_directory():
    columns = {"text": ["a", "b", "c"], "label": [0, 1, -1]}
    table = make_class_label_table(columns, "label", ["not-toxic", "toxic"])
    dataset = open_local_hub_dataset("told-br", "binary", train=table, validation=table, test=table)
    split = dataset.load_split("test")
    assert split.texts == ["a", "b"]
    assert split.gold["toxicity"].to_stored() == [1, 0]


def read_tiald_test_frame(directory):
    return pandas.read_json(directory / "test.jsonl", lines=True, dtype=False)


def test_tiald_is_the_same_from_the_hub_and_from_a_directory(shared_data):
    directory = shared_data / "tiald" / "stand-in"
    hub_split = open_local_hub_dataset("tiald", test=read_tiald_test_frame(directory)).load_split("test")
    assert hub_split.content_hash == load_split("test", data=directory).content_hash


def test_another_text_column_keeps_the_fingerprint(shared_data):
    directory = shared_data / "tiald" / "stand-in"
    split = load_split("test", data=directory, text_column="comment_original")
    assert split.texts == read_tiald_test_frame(directory).comment_original.tolist()
    assert split.fingerprint == load_split("test", data=directory).fingerprint


def test_unreachable_hub_error_suggests_the_data_flag(server):
    environment = os.environ | {"HF_ENDPOINT": server.url, "HF_HOME": str(Path("hf").resolve())}
    process = start_cli_process("data", env=environment)
    _, stderr = process.communicate()
    assert process.returncode == 2
    assert stderr.count("\n") == 1
    assert "--data" in stderr


def test_data_accepts_a_hub_id(monkeypatch):
    Path("hub").mkdir()
    columns = {"text": list("abcd"), "label": [0, 1, 1, 0]}
    make_class_label_table(columns, "label", ["neg", "pos"]).to_parquet("hub/test.parquet")
    load_dataset = datasets.load_dataset

    def load_local_dataset(hub_id, *args, **kwargs):
        assert hub_id == "owner/name"
        return load_dataset("hub", *args, **kwargs)

    monkeypatch.setattr(HfApi, "dataset_info", lambda *args, **kwargs: None)
    monkeypatch.setattr(datasets, "load_dataset", load_local_dataset)
    assert open_dataset(DataSpec(data="owner/name")).benchmark.tasks["label"].labels == ("neg", "pos")


def test_directory_of_benchmarks_is_rejected_with_their_names(cli):
    create_toy_benchmark(directory="languages/ar")
    assert "one of the benchmarks in it: 'languages/ar'" in cli.error("data --data languages")
