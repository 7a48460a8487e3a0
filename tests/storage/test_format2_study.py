"""A study that format 2 stored, with its scores at that time. Its files are never regenerated."""

import json
import shutil
from pathlib import Path

import pytest

import harness
from tests.helpers import respond_with_gold_label
from tests.loopback import ReceivedRequest
from tests.loopback.batches import StoredBatch

STUDY_DIRECTORY = Path(__file__).with_name("fixtures") / "format2"
STORED_SCORES = json.loads((STUDY_DIRECTORY / "scores.json").read_text())


@pytest.fixture(autouse=True)
def stored_study(isolated_environment):
    shutil.copytree(STUDY_DIRECTORY, ".", dirs_exist_ok=True)


@pytest.fixture
def model_directory():
    [directory] = Path("runs/trained-models").glob("toy-*")
    return directory


@pytest.mark.parametrize("run_name", STORED_SCORES)
def test_run_gives_stored_scores(run_name):
    expected = dict(STORED_SCORES[run_name])
    [row] = harness.score(f"runs/{run_name}").records
    scores = row["tasks"]["tone"]
    assert scores.get("confusion") == expected.pop("confusion")
    assert {metric: scores.get(metric) for metric in expected} == pytest.approx(expected)


def test_rerun_reuses_stored_runs_and_open_batch(cli, fixture_server):
    bodies = json.loads(Path("batch_0.json").read_text(encoding="utf-8"))
    requests = {key: ReceivedRequest("openai", body) for key, body in bodies.items()}
    fixture_server.batches.stored["batch_0"] = StoredBatch("batch_0", requests)
    fixture_server.respond = respond_with_gold_label
    cli("run --model gpt-6-luna --data toy --shots 2 --calibrate")
    cli("train --model tfidf --data toy")
    assert cli.json("run --model gpt-4.1 --data toy")[0]["score"] == 1
    assert {file.parent.name for file in Path("runs").glob("*/run.json")} == STORED_SCORES.keys()
    assert not fixture_server.calls


def test_new_run_reuses_stored_cache(cli, fixture_server):
    cli("run --model gpt-6-luna --data toy --shots 2 --calibrate --limit 4")
    assert not fixture_server.calls


def test_model_gives_stored_calibration_error(cli, model_directory):
    [row] = cli.json(f"run --model {model_directory} --data toy --runs-dir elsewhere")
    assert row["tasks"]["tone"]["ece"] == pytest.approx(STORED_SCORES[Path(row["path"]).name]["ece"])


def test_model_rejects_its_training_split(cli, model_directory):
    assert "trained on" in cli.error(f"run --model {model_directory} --data toy --split train")
