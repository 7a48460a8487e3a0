"""Recovery of responses: a run's records replace a lost cache, and the cache rebuilds a corrupt run."""

import shutil
from pathlib import Path

import pytest

from tests.helpers import create_toy_benchmark, read_jsonl, respond_with_gold_label
from tests.loopback import MockResponse, make_error_response

RUN_FILENAMES = ["run.json", "records.jsonl", "samples.jsonl", "prefixes.jsonl", "predictions.json"]
COMMAND = "run --model gpt-4o --data toy --shots 2 --concurrency 1"


def delete_cache():
    for file in Path("runs").glob("cache.sqlite*"):
        file.unlink()


def count_stored_responses(row):
    return sum(record["answer"] is not None for record in read_jsonl(Path(row["path"], "records.jsonl")))


@pytest.fixture(autouse=True)
def toy_benchmark(isolated_environment, server):
    server.respond = respond_with_gold_label
    create_toy_benchmark()


def test_resuming_without_cache_keeps_stored_responses(cli, server):
    def fail_after_12_requests(call):
        return make_error_response(401) if len(server.calls) > 12 else respond_with_gold_label(call)

    server.respond = fail_after_12_requests
    assert count_stored_responses(cli.json(COMMAND, status=1)[0]) == 12
    delete_cache()
    assert count_stored_responses(cli.json(COMMAND, status=1)[0]) == 12
    delete_cache()
    server.respond = respond_with_gold_label
    assert cli.json(COMMAND, "--dry-run")[0]["to_send"] == 18
    assert cli.json(COMMAND)[0]["score"] == 1
    assert len(server.success_times) == 30


@pytest.mark.parametrize("flags", ["", "--limit 10", "--perturb --noise 0", "--dry-run"])
def test_complete_run_replaces_deleted_cache(cli, server, flags):
    cli(COMMAND)
    delete_cache()
    cli(f"{COMMAND} {flags}")
    cli("predict --model gpt-4o --labelled toy --shots 2 --data toy/test.csv --output out.csv")
    assert len(server.calls) == 30


def test_calibration_responses_are_recovered_from_run(cli, server):
    def respond_with_logprobs(call):
        tokens = [{"token": "rude", "logprob": -0.4}, {"token": "kind", "logprob": -1.2}]
        return MockResponse("rude", logprobs=[tokens[0] | {"top_logprobs": tokens}])

    server.respond = respond_with_logprobs
    cli(COMMAND, "--calibrate", "--limit", 10)
    delete_cache()
    cli(COMMAND, "--calibrate")
    assert len(server.calls) == 20 + 30


def corrupt_file(file, remaining_fraction):
    """Truncate `file` to `remaining_fraction` of its size, or delete it if that is None."""
    if remaining_fraction is None:
        file.unlink()
    else:
        content = file.read_bytes()
        file.write_bytes(content[: int(remaining_fraction * len(content))])


@pytest.mark.parametrize("filename", RUN_FILENAMES)
@pytest.mark.parametrize("remaining_fraction", [0, 0.5, None])
def test_corrupt_file_affects_only_its_run_until_rerun(cli, server, filename, remaining_fraction):
    [row] = cli.json(COMMAND)
    [other_row] = cli.json("train --model majority --data toy")
    file = Path(row["path"], filename)
    original_size = file.stat().st_size
    corrupt_file(file, remaining_fraction)
    assert other_row["path"] in [entry["path"] for entry in cli.json("leaderboard")]

    [rebuilt_row] = cli.json(COMMAND)
    assert (rebuilt_row["path"], rebuilt_row["score"]) == (row["path"], 1)
    assert len(server.calls) == 30
    assert file.stat().st_size == original_size
    assert len(cli.json("leaderboard")) == 2


def test_only_responses_lost_from_both_run_and_cache_are_requested(cli, server):
    records_file = Path(cli.json(COMMAND)[0]["path"], "records.jsonl")
    lines = records_file.read_bytes().splitlines(keepends=True)
    records_file.write_bytes(b"".join(lines[:20]) + lines[20][:50])
    delete_cache()
    assert cli.json(COMMAND)[0]["score"] == 1
    assert len(server.calls) == 40


def test_copied_run_is_reused_under_any_directory_name(cli, server):
    [row] = cli.json(COMMAND, "--runs-dir", "other-runs")
    shutil.copytree(row["path"], "runs/copied")
    assert cli.json(COMMAND)[0]["path"] == "runs/copied"
    assert len(server.calls) == 30
