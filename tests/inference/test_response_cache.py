"""Which requests the cache answers, and what it preserves."""

import resource
from pathlib import Path

import pytest

from tests.helpers import create_toy_benchmark, read_jsonl, start_cli_process, write_jsonl


@pytest.mark.parametrize("model", ["gpt-4o", "claude-haiku-5-5"])
def test_tiald_sends_each_request_once_across_reruns(cli, server, shared_data, model):
    command = f"run --model {model} --shots 5 --data {shared_data}/tiald/stand-in"
    [result] = cli.json(command)
    records = read_jsonl(Path(result["path"], "records.jsonl"))
    assert result["complete"]
    assert len(records) == 2700
    assert all(record["answer"] for record in records)
    assert len(server.calls) == len({record["key"] for record in records})

    server.calls.clear()
    assert cli.json(command) == [result]
    Path(result["path"], "run.json").unlink()
    assert cli.json(command) == [result]
    assert not server.calls


def test_options_that_can_change_a_response_miss_the_cache(cli, server):
    command = f"run --data {create_toy_benchmark()} --limit 4 --model"
    variants = [
        "gpt-4o",
        "gpt-4o-mini",
        "gpt-4o --temperature 1",
        "gpt-4o --seed 1",
        "gpt-4o --max-tokens 9",
        "gpt-4o --decode constrained",
    ]
    run_paths = {cli.json(f"{command} {variant}")[0]["path"] for variant in variants}
    assert len(run_paths) == len(variants)
    assert len(server.calls) == 4 * len(variants)


def test_scheduler_options_hit_the_cache(cli, server):
    command = f"run --data {create_toy_benchmark()} --limit 4 --model gpt-4o"
    cli(command)
    cli(f"{command} --concurrency 2 --rpm 6000 --batch")
    assert len(server.calls) == 4
    assert not server.batches.stored


def test_higher_limit_sends_only_the_new_samples(cli, server):
    command = f"run --data {create_toy_benchmark()} --model gpt-4o"
    cli(command, "--limit", 4)
    cli(command, "--limit", 6)
    assert len(server.calls) == 6


def test_full_disk_aborts_the_run_resumably(cli, server):
    command = f"run --model gpt-4o --data {create_toy_benchmark(300)} --concurrency 4"
    process = start_cli_process(
        command, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))
    )
    _, stderr = process.communicate()
    assert process.returncode == 1
    assert "disk is full" in stderr
    assert "Traceback" not in stderr
    assert 10 < len(server.calls) < 300
    cli(command)
    assert len(server.calls) <= 308


@pytest.fixture
def surrogate_records_path(cli, server):
    """The records of a run whose texts and responses contain Ge'ez and a lone surrogate."""
    write_jsonl("data.jsonl", [{"text": f"ሰላም \ud83d {index}", "label": index % 2} for index in range(4)])
    server.respond = lambda call: "ሰላም \ude00"
    [result] = cli.json("run --model gpt-4o --data data.jsonl --split all")
    return Path(result["path"], "records.jsonl")


def test_geez_is_stored_unescaped(surrogate_records_path):
    assert "ሰላም" in surrogate_records_path.read_text(encoding="utf-8")


def test_lone_surrogate_is_preserved(surrogate_records_path):
    assert {record["answer"] for record in read_jsonl(surrogate_records_path)} == {"ሰላም \ude00"}


@pytest.mark.parametrize("command", ["audit --export invalid.xlsx", "report"])
def test_lone_surrogate_can_be_exported(cli, surrogate_records_path, command):
    cli(command)
