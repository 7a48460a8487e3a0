"""Concurrent commands that share a runs directory send each request once."""

import json
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

import harness
from tests.helpers import create_toy_benchmark, respond_with_gold_label, start_cli_process, wait_until


@pytest.mark.parametrize(
    "overlapping_command",
    ["run --data toy --limit 20", "predict --labelled toy --data toy/test.csv --output second.csv"],
)
def test_command_waits_only_for_overlapping_requests(server, overlapping_command):
    create_toy_benchmark(60)
    server.hold()
    first_process = start_cli_process(
        "predict --model gpt-4o --labelled toy --data toy/test.csv --output first.csv"
    )
    wait_until(lambda: server.calls)
    overlapping_process = start_cli_process(f"{overlapping_command} --model gpt-4o")
    disjoint_process = start_cli_process("run --model gpt-4o --data toy --seed 1")
    assert any("Waiting for another command" in line for line in overlapping_process.stderr)
    wait_until(lambda: any(call.body["seed"] == 1 for call in server.calls))
    server.release()
    processes = [first_process, overlapping_process, disjoint_process]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert len(server.calls) == 120
    assert list(Path("runs/.claims").glob("*.keys")) == []


def test_concurrent_processes_share_one_cache(server):
    server.latency, server.respond = 0.01, respond_with_gold_label
    create_toy_benchmark(300)
    processes = [
        start_cli_process(f"run --model gpt-4o --data toy --seed {seed} --concurrency 8 --format json")
        for seed in (0, 0, 1)
    ]
    assert [json.loads(process.communicate()[0])[0]["score"] for process in processes] == [1, 1, 1]
    assert len(server.calls) == 600
    with closing(sqlite3.connect("runs/cache.sqlite")) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_two_threads_send_a_shared_request_once(server):
    server.respond, data = respond_with_gold_label, create_toy_benchmark()
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(harness.run, "gpt-4o", data=data, limit=limit) for limit in (20, 30)]
    assert [future.result().records[0]["score"] for future in futures] == [1, 1]
    assert len(server.calls) == 30
