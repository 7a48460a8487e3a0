"""A study that format 1 stored, with its scores at that time. Its files are never regenerated."""

import json
import shutil
from pathlib import Path

import pytest

import harness
from tests.helpers import (
    FIXTURE_SERVER_PORT,
    make_comment_rows,
    read_jsonl,
    respond_with_gold_label,
    write_csv,
)
from tests.loopback import MockResponse, ReceivedRequest
from tests.loopback.batches import StoredBatch

STUDY_DIRECTORY = Path(__file__).with_name("fixtures") / "format1" / "study"
STORED_SCORES = json.loads((STUDY_DIRECTORY / "scores.json").read_text())
MIXED_SNAPSHOT_RUN_NAME = "toy-served-0shot-seed0-ae3eee2a5c"
MIXED_SNAPSHOT_COMMAND = f"run --model served --base-url http://127.0.0.1:{FIXTURE_SERVER_PORT}/v1 --data toy"
TFIDF_RUN = "runs/toy-tfidf-seed0-3729bbeed2"
ENCODER_RUN = "runs/toy-encoder-seed0-b9891d458c"
COMPLETED_COMMANDS = [
    "run --model gpt-4o --data toy --shots 2 --select fixed --calibrate",
    "run --model gpt-4o --data toy --perturb --noise 0.5",
    "run --model gpt-4o --benchmark toy/reworded.toml",
    f"{MIXED_SNAPSHOT_COMMAND} --limit 4",
    "train --model tfidf --data toy --perturb --noise 0.5",
]


@pytest.fixture(autouse=True)
def stored_study(isolated_environment):
    shutil.copytree(STUDY_DIRECTORY, ".", dirs_exist_ok=True)


def list_run_names():
    return sorted(file.parent.name for file in Path("runs").glob("*/run.json"))


@pytest.mark.parametrize("run_name", sorted(STORED_SCORES.keys() - {MIXED_SNAPSHOT_RUN_NAME}))
def test_run_gives_stored_scores(run_name):
    expected = STORED_SCORES[run_name]
    [row] = harness.score(f"runs/{run_name}").records
    assert row["complete"] == expected["complete"]
    assert expected["settings"].items() <= row["settings"].items()
    assert row["tasks"]["tone"].get("confusion") == expected["confusion"]
    for metric in ("macro_f1", "auroc", "ece", "cost"):
        assert row["tasks"]["tone"].get(metric) == pytest.approx(expected[metric])


@pytest.mark.parametrize("is_cache_deleted", [False, True])
def test_rerun_reuses_stored_runs(cli, fixture_server, is_cache_deleted):
    run_names, leaderboard = list_run_names(), cli.json("leaderboard")
    if is_cache_deleted:
        Path("runs/cache.sqlite").unlink()
    for command in COMPLETED_COMMANDS:
        cli(command)
    assert not fixture_server.calls
    assert list_run_names() == run_names
    assert cli.json("leaderboard") == leaderboard


def test_new_runs_reuse_stored_cache_and_models(cli, fixture_server):
    for command in COMPLETED_COMMANDS:
        cli(command, "--limit", 3)
    assert not fixture_server.calls
    assert not Path("runs/trained-models").exists()


def test_runs_with_different_task_wording_are_separate_systems(cli):
    rows = [row for row in cli.json("leaderboard") if (row["model"], row["shots"]) == ("gpt-4o", 0)]
    assert [row["repeats"] for row in rows] == [1, 1, 1]
    assert "question=Is it rude?" in cli("leaderboard --format csv").out


def test_run_with_mixed_snapshots_has_no_score(cli):
    message = cli.error(f"score runs/{MIXED_SNAPSHOT_RUN_NAME}", status=1)
    assert "mixes the responses of first and second" in message


def test_rerun_of_mixed_snapshots_completes_with_one_snapshot(cli, fixture_server):
    fixture_server.respond = lambda call: MockResponse(respond_with_gold_label(call), model="second")
    [row] = cli.json(MIXED_SNAPSHOT_COMMAND)
    assert row["settings"]["snapshot"] == "second"
    assert len(fixture_server.calls) == 4


def test_open_batch_is_collected(cli, fixture_server):
    bodies = json.loads(Path("batch_0.json").read_text(encoding="utf-8"))
    requests = {key: ReceivedRequest("openai", body) for key, body in bodies.items()}
    fixture_server.batches.stored["batch_0"] = StoredBatch("batch_0", requests)
    fixture_server.respond = respond_with_gold_label
    run_names = list_run_names()
    assert cli.json("run --model gpt-4.1 --data toy --batch")[0]["score"] == 1
    assert fixture_server.batches.sizes == [12]
    assert fixture_server.calls == []
    assert list_run_names() == run_names


def test_probabilities_stored_as_text_are_reused():
    class FailingProvider:
        name = "arrays"
        identity = {"template": "mine"}  # noqa: RUF012

        def answer(self, requests):
            raise AssertionError("The responses should have been cached.")

    assert harness.run(FailingProvider(), data="toy").records[0]["score"] == 1
    assert [row["repeats"] for row in harness.leaderboard().records if row["model"] == "arrays"] == [1]


@pytest.mark.parametrize("run_path", [TFIDF_RUN, ENCODER_RUN])
def test_model_gives_stored_probabilities(cli, run_path):
    [row] = cli.json(f"run --model {run_path} --data toy --runs-dir elsewhere")
    stored_records = read_jsonl(Path(run_path, "records.jsonl"))
    records = read_jsonl(Path(row["path"], "records.jsonl"))
    for stored_record, record in zip(stored_records, records, strict=True):
        assert record["probabilities"] == pytest.approx(stored_record["probabilities"], abs=1e-5)
    assert not row["overlap_unchecked"]


def test_model_on_other_data_reports_unchecked_overlap(cli):
    write_csv("other.csv", make_comment_rows(30, 100_000))
    assert cli.json(f"run --model {TFIDF_RUN} --data other.csv --split all")[0]["overlap_unchecked"]
    assert "overlap unchecked" in cli("leaderboard --data other.csv --format csv").out


def test_model_rejects_its_training_split(cli):
    assert "trained on" in cli.error(f"run --model {TFIDF_RUN} --data toy --split train")


def test_removing_run_preserves_its_model(cli):
    expected = cli.json(f"predict --model {TFIDF_RUN} --text idiot")
    assert "Moved the trained model to" in cli(f"runs --remove {TFIDF_RUN}").err
    assert not Path(TFIDF_RUN).exists()
    [model_directory] = Path("runs/trained-models").iterdir()
    assert cli.json(f"predict --model {model_directory} --text idiot") == expected
    cli(f"run --model {model_directory} --data toy --limit 5")
