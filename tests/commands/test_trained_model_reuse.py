"""`harness train` reuses a stored model for as long as it exists."""

import json
from pathlib import Path

import pytest

from harness.training.estimators import tfidf
from tests.helpers import create_toy_benchmark


@pytest.fixture
def trained_run(cli):
    return cli.json(f"train --model tfidf --data {create_toy_benchmark(train=90)}")[0]["path"]


@pytest.mark.parametrize("options", ["--limit 10", "--split validation", "--perturb", "--metric accuracy"])
def test_evaluation_options_do_not_cause_retraining(cli, trained_run, monkeypatch, options):
    monkeypatch.delattr(tfidf, "fit")
    assert all(record["score"] for record in cli.json(f"train --model tfidf --data toy {options}"))
    assert len(list(Path("runs/trained-models").glob("*/model.json"))) == 1


def test_run_recorded_with_removed_flag_is_reused(cli, trained_run, monkeypatch):
    manifest_path = Path(trained_run, "run.json")
    manifest = json.loads(manifest_path.read_text())
    manifest["command"] += " --resamples 500"
    manifest_path.write_text(json.dumps(manifest))
    monkeypatch.delattr(tfidf, "fit")
    assert cli.json("train --model tfidf --data toy")[0]["path"] == trained_run
    assert cli.json("runs")[0]["command"] == manifest["command"]


def test_run_with_missing_model_is_rejected(cli, trained_run):
    Path("runs/trained-models").rename("elsewhere")
    assert "no longer in" in cli.error(f"run --model {trained_run} --data toy --limit 5")


def test_missing_model_is_retrained(cli, trained_run):
    Path("runs/trained-models").rename("elsewhere")
    assert cli.json("train --model tfidf --data toy")[0]["path"] == trained_run
    cli(f"run --model {trained_run} --data toy --limit 5")
