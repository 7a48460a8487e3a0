"""The `frozen` recipe: logistic regression on a frozen encoder's embeddings."""

import shutil
from pathlib import Path

import pytest

from tests.helpers import create_multilabel_benchmark, create_toy_benchmark, read_jsonl


@pytest.fixture
def train_command(tiny_models, isolated_environment):
    shutil.copytree(tiny_models.create_encoder(), "encoder")
    return "train --model encoder --frozen"


@pytest.fixture
def trained_run(cli, train_command):
    return cli.json(f"{train_command} --data {create_toy_benchmark(60, 300, 60, two_tasks=True)}")[0]


def read_probabilities_by_target(run):
    records = read_jsonl(Path(run["path"], "records.jsonl"))
    return {(record["id"], record["task"]): record["probabilities"] for record in records}


def test_probe_learns_single_label_task(trained_run):
    assert trained_run["method"] == "baseline"
    assert trained_run["tasks"]["size"]["macro_f1"] > 0.8


def test_probe_learns_multi_label_task(cli, train_command):
    assert cli.json(f"{train_command} --benchmark {create_multilabel_benchmark(200)}")[0]["score"] > 0.5


def test_saved_probe_reproduces_probabilities_without_copy_of_encoder(cli, trained_run):
    expected = read_probabilities_by_target(trained_run)
    [rerun] = cli.json(f"run --model {trained_run['path']} --data toy --limit 10")
    for target, probabilities in read_probabilities_by_target(rerun).items():
        assert probabilities == pytest.approx(expected[target], abs=1e-3)
    assert not list(Path("runs").rglob("tokenizer*"))
