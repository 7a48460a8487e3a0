from pathlib import Path

import pytest

from tests.commands.study.study_files import (
    CASCADE_STEP,
    LEADERBOARD_STEP,
    RUN_STEP,
    TOP_LEVEL,
    TRAIN_STEP,
    write_paper_study,
)
from tests.helpers import make_comment_rows, write_csv


@pytest.mark.parametrize(
    ("step", "expected_message"),
    [
        ({"command": "rnu"}, "Choose from"),
        ({"command": "serve", "model": "gpt-4o"}, "Choose from"),
        ({"command": "run", "model": "gpt-4o", "shot": 5}, "Did you mean 'shots'"),
        ({"command": "run"}, "needs 'model'"),
        ({"command": "run", "model": "gpt-4o", "batch": "no"}, "true or false"),
        ({"command": "run", "model": "gpt-4o", "prompt": "missing.jinja"}, "No template"),
        ({"command": "run", "model": "gemini:flash"}, "GEMINI_API_KEY"),
        ({"command": "run", "model": "gpt-4o", "context": "weather"}, "no context"),
        ({"command": "predict", "model": "gpt-4o", "data": "missing.csv"}, "missing.csv"),
        (
            {"command": "predict", "model": "gpt-4o", "data": "toy/test.csv", "output": "toy/train.csv"},
            "never",
        ),
        ({"command": "leaderboard", "task": "nope"}, "None of its runs"),
        ({"command": "leaderboard", "split": "validation"}, "None of its runs"),
        ({"command": "leaderboard", "benchmark": ["demo", "demo"]}, "one value"),
        ({"command": "prompt", "shots": 900}, "900 examples"),
        ({"command": "audit", "export": "x.zzz"}, ".csv"),
        ({"command": "agreement"}, "votes"),
        ({"command": "ablate"}, "context"),
        ({"command": "compare", "a": "llm", "b": "llm", "cascade": True}, "no probabilities"),
        ({"command": "leaderboard", "by": "dialect"}, "dialect"),
        ({"command": "leaderboard", "metric": "f1:Abusive"}, "no task has that label"),
        ({"command": "leaderboard", "output": "main.docx"}, ".tex"),
        ({"command": "leaderboard", "output": "toy/test.csv"}, "never overwritten"),
        ({"command": "leaderboard", "task": 1}, "a string, in quotes"),
        ({"command": "run", "model": ["gpt-4o", 4.1]}, "a string, in quotes"),
        ({"command": "run", "model.name": "gpt-4o"}, "not a table"),
        ({"command": "report", "output": "report.tex"}, ".html"),
        ({"command": "report", "figures": "paper.toml"}, "a directory"),
        ({"command": "report", "output": "paper.toml/report.html"}, "Cannot write"),
        ({"command": "compare", "a": "llm", "b": "llm", "figures": "drawn"}, "--cascade"),
        ({"command": "estimate", "data": "toy/test.csv"}, "needs annotated rows"),
        (LEADERBOARD_STEP, "also writes tables/main.tex"),
        ({"command": "compare", "a": "llm", "b": "baseline"}, "not a step, model or file"),
        ({"command": "compare", "a": "llm", "b": "gpt-4o"}, "several systems"),
    ],
)
def test_invalid_last_step_is_rejected_before_any_request(cli, server, step, expected_message):
    message = cli.error(
        write_paper_study(RUN_STEP, {"command": "run", "model": "gpt-4o"}, LEADERBOARD_STEP, step)
    )
    assert "Step 4" in message and expected_message in message
    assert not server.calls


def test_step_with_a_trained_model_is_validated_before_any_request(cli, server):
    predict_step = {"command": "predict", "model": "baseline", "data": "missing.csv"}
    assert "missing.csv" in cli.error(write_paper_study(RUN_STEP, TRAIN_STEP, predict_step))
    assert not server.calls


def test_steps_with_the_same_default_output_are_rejected(cli, server):
    write_csv("paper/new.csv", make_comment_rows(5, 700))
    predict_step = {"command": "predict", "model": "gpt-4o", "data": "new.csv"}
    command = write_paper_study(predict_step, predict_step | {"model": "gpt-4.1"})
    assert "also writes new-labelled.csv" in cli.error(command)
    assert not server.calls


def test_unknown_top_level_key_is_rejected(cli):
    assert "Did you mean 'limit'" in cli.error(
        write_paper_study(RUN_STEP, top_level=f"limt = 5\n{TOP_LEVEL}")
    )


def write_study_with_overlapping_runs():
    pilot_step = RUN_STEP | {"name": "pilot", "limit": 5}
    return write_paper_study(TRAIN_STEP, CASCADE_STEP, RUN_STEP, pilot_step, LEADERBOARD_STEP)


def test_dry_run_counts_each_request_once(cli, server, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    estimates = cli.json(write_study_with_overlapping_runs(), "--dry-run")
    assert {estimate["model"]: estimate["to_send"] for estimate in estimates} == {
        "gpt-4o": 20,
        "gpt-4o-mini": 4,
    }


def test_dry_run_writes_no_files(cli, server):
    cli(write_study_with_overlapping_runs(), "--dry-run")
    assert sorted(path.name for path in Path("paper").iterdir()) == ["paper.toml", "toy"]


def test_dry_run_counts_the_escalations_of_each_seed(cli, server):
    command = write_paper_study(TRAIN_STEP, CASCADE_STEP, top_level=f"seeds = 2\n{TOP_LEVEL}")
    assert cli.json(command, "--dry-run")[0]["to_send"] == 8
