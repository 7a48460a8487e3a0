"""Responses from different snapshots are never combined in one score, and none is discarded."""

from pathlib import Path

import pytest

from tests.helpers import (
    create_toy_benchmark,
    make_comment_rows,
    read_csv,
    respond_with_gold_label,
    write_csv,
)
from tests.loopback import MockResponse


def respond_as_weak(call):
    return MockResponse("kind", model="weak")


def respond_as_strong(call):
    return MockResponse(respond_with_gold_label(call), model="strong")


def count_requests(server):
    return len(server.calls) + sum(server.batches.sizes)


@pytest.fixture(params=["self_hosted", "first_party", "batch"])
def swapped_command(request, cli, server):
    """A command for 30 samples, of which "weak" has answered 14. The server then switches to "strong"."""
    model_options = {
        "self_hosted": f"served --base-url {server.url}/v1",
        "first_party": "claude-haiku-5-5",
        "batch": "gpt-4o --batch",
    }
    command = f"run --data {create_toy_benchmark()} --concurrency 1 --model {model_options[request.param]}"
    server.respond = respond_as_weak
    cli(command, "--limit", 14)
    server.respond = respond_as_strong
    return command


@pytest.fixture
def command():
    return f"run --data {create_toy_benchmark()} --model gpt-4o"


@pytest.fixture
def finished_weak_run(cli, server, command):
    """Complete `command` with the snapshot "weak", and then switch the server to "strong"."""
    server.respond = respond_as_weak
    cli(command)
    server.respond = respond_as_strong


def test_snapshot_change_aborts_the_run(cli, swapped_command):
    message = cli.error(swapped_command, status=1)
    assert "'weak'" in message
    assert "'strong'" in message
    assert "Rerun the command" in message


def test_rerun_sends_all_samples_to_the_new_snapshot(cli, server, swapped_command):
    cli(swapped_command, status=1)
    [record] = cli.json(swapped_command)
    assert (record["score"], record["settings"]["snapshot"]) == (1, "strong")
    assert count_requests(server) == 14 + 30


def test_responses_of_the_earlier_snapshot_stay_cached(cli, server, swapped_command):
    cli(swapped_command, status=1)
    cli(swapped_command)
    assert cli.json(swapped_command, "--limit", 14, "--snapshot", "weak")[0]["score"] < 0.5
    assert count_requests(server) == 14 + 30


def test_run_can_be_finished_with_the_earlier_snapshot(cli, server, swapped_command):
    cli(swapped_command, status=1)
    previous_request_count = count_requests(server)
    server.respond = respond_as_weak
    assert cli.json(swapped_command, "--snapshot", "weak")[0]["score"] == 0.4
    assert count_requests(server) == previous_request_count + 16


def test_one_rerun_moves_a_whole_sweep_to_the_new_snapshot(cli, server):
    command = f"run --data {create_toy_benchmark(40)} --model gpt-4o --shots 0,2 --concurrency 1"
    server.respond = respond_as_weak
    cli(command, "--limit", 5)
    server.respond = respond_as_strong
    assert "Rerun the command" in cli.error(command, status=1)
    assert [record["score"] for record in cli.json(command)] == [1, 1]
    assert len(server.calls) == 10 + 80


def test_snapshot_change_during_a_run_is_never_scored(cli, server, command):
    server.respond = lambda call: respond_as_weak(call) if len(server.calls) < 10 else respond_as_strong(call)
    assert cli.json(command, "--concurrency", 1, status=1)[0]["score"] is None
    assert cli.json(command, "--concurrency", 1)[0]["score"] == 1
    assert len(server.calls) == 9 + 30


def test_new_snapshot_is_logged(cli, command, finished_weak_run):
    assert "instead of 'weak'" in cli(command, "--seed", 1).err


def test_seeds_from_different_snapshots_are_separate_systems(cli, command, finished_weak_run):
    cli(command, "--seed", 1)
    assert [record["score"] for record in cli.json("leaderboard")] == [1, 0.4]
    table = cli("leaderboard").out
    assert "as strong" in table
    assert "as weak" in table


def test_finished_run_warns_about_a_newer_snapshot(cli, command, finished_weak_run):
    cli(command, "--seed", 1, "--limit", 3)
    assert "--snapshot" in cli(command).err


def test_snapshot_option_repeats_a_finished_run_on_the_new_snapshot(cli, command, finished_weak_run):
    cli(command, "--seed", 1, "--limit", 3)
    assert cli.json(command, "--snapshot", "strong")[0]["score"] == 1
    assert len(cli.json("leaderboard")) == 3


def test_requested_snapshot_that_is_not_served_aborts_immediately(cli, server, command):
    server.respond = respond_as_strong
    assert "must come from" in cli.error(f"{command} --snapshot weak --concurrency 1", status=1)
    assert len(server.calls) <= 2


def test_predict_labels_a_file_with_one_snapshot(cli, server):
    file_options = f"--labelled {create_toy_benchmark()} --data toy/test.csv --output out.csv"
    command = f"predict --model gpt-4o {file_options} --concurrency 1"
    server.respond = respond_as_weak
    cli(command, "--limit", 10)
    server.respond = respond_as_strong
    cli(command, status=1)
    cli(command)
    assert all(row["tone_prediction"] == row["label"] for row in read_csv("out.csv"))


@pytest.fixture
def predict_command(cli, server):
    """A command for 30 rows that "weak" has labelled. The server then switches to "strong"."""
    write_csv("corpus.csv", make_comment_rows(30, 500))
    command = f"predict --model gpt-4o --labelled {create_toy_benchmark()} --data corpus.csv --output out.csv"
    server.respond = respond_as_weak
    cli(command)
    server.respond = respond_as_strong
    return command


def test_predict_stops_once_before_it_resends_a_file(cli, server, command, predict_command):
    cli(command, "--limit", 1)  # Another command receives the first response of the new snapshot.
    write_csv("corpus.csv", make_comment_rows(31, 500))

    stderr = cli(predict_command, status=1).err
    assert "30 requests" in stderr
    assert "'weak'" in stderr
    assert (len(server.calls), len(read_csv("out.csv"))) == (31, 30)

    cli(predict_command)
    assert len(server.calls) == 31 + 31
    assert all(row["tone_prediction"] == row["label"] for row in read_csv("out.csv"))


def test_predict_stops_before_it_resends_a_later_chunk(cli, server, predict_command):
    write_csv("corpus.csv", make_comment_rows(40, 490))
    cli(predict_command, "--chunk-size", 10, status=1)
    assert len(server.calls) == 30 + 10
    cli(predict_command, "--chunk-size", 10)
    assert len(server.calls) == 30 + 40


def test_predict_resends_a_file_to_a_requested_snapshot(cli, server, predict_command):
    cli(predict_command, "--snapshot", "strong")
    assert len(server.calls) == 30 + 30


def test_predict_does_not_stop_for_a_few_repeated_texts(cli, server, command, predict_command):
    cli(command, "--limit", 1)
    write_csv("corpus.csv", make_comment_rows(30, 529))
    cli(predict_command)
    assert len(server.calls) == 31 + 30


@pytest.mark.parametrize("removed", [["weak"], ["weak", "strong"]])
def test_removal_without_a_cache_keeps_each_snapshot(cli, server, command, finished_weak_run, removed):
    cli(command, "--snapshot", "strong")
    paths = {record["settings"]["snapshot"]: record["path"] for record in cli.json("runs")}
    Path("runs/cache.sqlite").unlink()
    cli("runs --remove", *(paths[snapshot] for snapshot in removed))
    scores = [cli.json(command, "--snapshot", snapshot)[0]["score"] for snapshot in ("strong", "weak")]
    assert (scores, len(server.calls)) == ([1, 0.4], 60)


def test_removal_keeps_a_snapshot_that_a_new_cache_lacks(cli, server, command, finished_weak_run):
    [weak_run] = cli.json("runs")
    Path("runs/cache.sqlite").unlink()
    Path(weak_run["path"]).rename("archived")
    cli(command)
    cli("runs --remove archived")
    assert cli.json(command, "--snapshot", "weak")[0]["score"] == 0.4
    assert len(server.calls) == 60
