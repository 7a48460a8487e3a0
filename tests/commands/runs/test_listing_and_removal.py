from pathlib import Path

import pytest

from tests.helpers import create_toy_benchmark

RUN = "run --model gpt-4o --data toy --shots 0,2"


@pytest.fixture
def listed_runs(cli, server):
    """The records of a zero-shot run, a two-shot run and a trained baseline."""
    create_toy_benchmark(10)
    cli(RUN)
    cli("train --model majority --data toy")
    return cli.json("runs")


def test_listing_has_name_status_cost_and_command(listed_runs):
    zero_shot, two_shot, baseline = listed_runs
    assert (two_shot["name"], two_shot["status"]) == ("gpt-4o, 2-shot", "complete")
    assert two_shot["cost"] > zero_shot["cost"] > 0 == baseline["cost"]
    assert two_shot["command"] == f"harness {RUN}"


def test_remove_requires_an_existing_run(cli, listed_runs):
    assert "--remove needs" in cli.error("runs --remove")
    assert "No run" in cli.error("runs --remove toy")


@pytest.mark.parametrize("has_cache", [True, False])
def test_removal_keeps_billed_responses(cli, server, listed_runs, has_cache):
    zero_shot, two_shot, _ = listed_runs
    if not has_cache:
        Path("runs/cache.sqlite").unlink()
    Path(zero_shot["path"], "run.json").write_text("{")
    assert cli.json("runs")[-1]["status"] == "damaged"

    cli("runs --remove", zero_shot["id"], two_shot["path"])

    assert [record["model"] for record in cli.json("leaderboard")] == ["majority"]
    assert len(list(Path("runs").glob(".removed*"))) == (0 if has_cache else 2)
    assert len(cli.json(RUN)) == 2 and len(server.calls) == 20
