"""Writing, reading, reusing and removing the runs of a runs directory."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from harness.core.protocols import Answer
from harness.inference.response_cache import ResponseCache
from harness.parsing import ParseResult, SingleLabelParser
from tests.helpers import create_toy_benchmark

COMMAND = "run --model gpt-4o --data toy --task tone"


@pytest.fixture
def run_directory(cli, server):
    """A complete run of `COMMAND`, whose 30 responses are all invalid."""
    server.respond = lambda call: "curt"
    create_toy_benchmark(two_tasks=True)
    return Path(cli.json(COMMAND)[0]["path"])


def test_predictions_file_has_tiald_format(run_directory):
    content = json.loads((run_directory / "predictions.json").read_text())
    expected_config = {"benchmark": "toy", "split": "test", "limit": None, "status": "complete"}
    assert expected_config.items() <= content["config"].items()
    assert content["tone_predictions"]["s0"] == "Invalid"
    assert content["tone_predictions_responses"]["s0"] == "curt"
    assert content["size_predictions"] == {}


def test_changed_parser_rescores_stored_run_without_requests(cli, server, run_directory, monkeypatch):
    monkeypatch.setattr(SingleLabelParser, "parse_response", lambda *_: ParseResult(0, "new rule"))
    for command in (f"score {run_directory}", COMMAND):
        assert cli.json(command)[0]["tasks"]["tone"]["invalid_rate"] == 0
    assert len(server.calls) == 30


def test_run_is_scored_without_its_data_or_cache(cli, run_directory):
    expected = cli.json(f"score {run_directory}")[0]["tasks"]
    Path("toy").rename("gone")
    assert cli.json("score", run_directory.rename("moved"))[0]["tasks"] == expected


def test_edited_data_creates_new_run_from_cached_responses(cli, server, run_directory):
    data_file = Path("toy/test.csv")
    data_file.write_text(data_file.read_text().replace("n29,", "n029,"))
    assert cli.json(COMMAND)[0]["path"] != str(run_directory)
    assert len(server.calls) == 31


def test_newer_run_format_is_rejected(cli, run_directory):
    manifest_file = run_directory / "run.json"
    manifest_file.write_text(json.dumps(json.loads(manifest_file.read_text()) | {"format": 99}))
    assert "Upgrade" in cli.error("score")


def test_newer_cache_format_is_rejected(cli, run_directory):
    with closing(sqlite3.connect("runs/cache.sqlite")) as connection:
        connection.execute("PRAGMA user_version = 99")
    assert "Upgrade" in cli.error("run --model gpt-4o --data toy --seed 1")


def test_run_with_lost_records_is_incomplete_until_rerun(cli, server, run_directory):
    records_file = run_directory / "records.jsonl"
    records_file.write_bytes(b"".join(records_file.read_bytes().splitlines(keepends=True)[:9]))
    assert not cli.json("score", status=1)[0]["complete"]
    assert cli.json(COMMAND)[0]["complete"]
    assert len(server.calls) == 30


def test_cached_response_is_never_overwritten():
    cache = ResponseCache(Path("runs"))
    cache.put("ab", Answer("first"))
    cache.put("ab", Answer("second"))
    assert list(cache.get(["ab", "cd"])) == [Answer("first"), None]


@pytest.fixture
def legacy_scoring_command(cli, tiny_models):
    """A local `--decode score` command, whose stored run has no `probabilities` parameter."""
    create_toy_benchmark(4)
    command = f"run --model {tiny_models.create_decoder()} --data toy --decode score --max-tokens 2"
    manifest_file = Path(cli.json(command)[0]["path"], "run.json")
    manifest = json.loads(manifest_file.read_text())
    del manifest["system"]["model"]["parameters"]["probabilities"]
    manifest_file.write_text(json.dumps(manifest))
    return command


def test_legacy_scoring_run_is_reused(cli, legacy_scoring_command):
    [manifest_file] = Path("runs").glob("*/run.json")
    cli(legacy_scoring_command)
    assert list(Path("runs").glob("*/run.json")) == [manifest_file]


def test_legacy_scoring_run_is_not_grouped_with_new_runs(cli, legacy_scoring_command):
    cli(legacy_scoring_command, "--seeds", 2)
    assert [row["repeats"] for row in cli.json("leaderboard")] == [1, 1]


@pytest.mark.parametrize(("old", "new"), [(b"video", b"film"), (b'"text"', bytes(6))])
def test_run_with_modified_samples_is_corrupt_until_rerun(cli, old, new):
    command = f"train --model majority,tfidf --data {create_toy_benchmark()}"
    _, row = cli.json(command)
    samples_file = Path(row["path"], "samples.jsonl")
    samples_file.write_bytes(samples_file.read_bytes().replace(old, new))
    assert "is corrupt" in cli.error("score", row["path"])
    cli(command)
    assert cli.json("score", row["path"])[0]["score"] == row["score"]


def test_run_is_removed_from_inside_its_directory(cli, monkeypatch):
    [row] = cli.json(f"train --model majority --data {create_toy_benchmark()}")
    directory = Path(row["path"]).absolute()
    monkeypatch.chdir(directory)
    cli("runs --remove . --runs-dir", directory.parent)
    assert not directory.exists()
