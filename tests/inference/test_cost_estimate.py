"""The estimate that `--dry-run` shows."""

from pathlib import Path

import pytest

from tests.helpers import create_toy_benchmark


@pytest.fixture
def dry_run_command():
    return f"run --model gpt-4o,claude-haiku-5-5 --shots 0,2 --data {create_toy_benchmark()} --dry-run"


def test_dry_run_counts_the_whole_sweep_without_api_keys(cli, dry_run_command):
    estimates = cli.json(dry_run_command)
    assert [(estimate["requests"], estimate["cached"]) for estimate in estimates] == [(60, 0)] * 2


def test_dry_run_has_no_side_effects(cli, server, dry_run_command):
    cli(dry_run_command)
    assert not server.calls
    assert not Path("runs").exists()


def test_dry_run_excludes_cached_requests(cli, server, dry_run_command):
    full_estimate = cli.json(dry_run_command)[0]
    cli("run --model gpt-4o --data toy --limit 10")
    estimate = cli.json(dry_run_command)[0]
    assert (estimate["cached"], estimate["to_send"]) == (10, 50)
    assert 0 < estimate["cost"] < full_estimate["cost"]


def test_batch_halves_the_estimate(cli, server, dry_run_command):
    expected_cost = cli.json(dry_run_command)[0]["cost"] / 2
    assert cli.json(dry_run_command, "--batch")[0]["cost"] == pytest.approx(expected_cost)


def test_dry_run_table_states_its_assumption_about_geez(cli, dry_run_command):
    assert "Ge'ez" in cli(dry_run_command).out


def test_dry_run_counts_the_default_reasoning_of_gemini(cli):
    models = "gemini-2.0-flash,gemini-3.1-flash-lite,gemini-2.5-flash,openrouter:google/gemini-3.5-flash"
    estimates = cli.json(f"run --data {create_toy_benchmark(1)} --dry-run --model {models}")
    assert [estimate["output_tokens"] for estimate in estimates] == [6, 6, 300, 300]


def test_dry_run_counts_no_reasoning_when_it_is_disabled(cli):
    data = create_toy_benchmark(1)
    [estimate] = cli.json(f"run --data {data} --dry-run --model gemini-2.5-flash --reasoning-effort none")
    assert estimate["output_tokens"] == 6
