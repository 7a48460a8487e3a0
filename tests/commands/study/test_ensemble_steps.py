"""Studies with an `ensemble` step."""

import shutil
from pathlib import Path

import pytest

from tests.commands.study.study_files import LEADERBOARD_STEP, RUN_STEP, write_paper_study
from tests.commands.study.test_command import read_tables
from tests.helpers import make_comment_rows, read_csv, write_csv

TRAIN_SEEDS_STEP = {"command": "train", "name": "seeds", "model": "tfidf", "train_size": 24, "seeds": 2}
ENSEMBLE_STEP = {"command": "ensemble", "name": "all"}
PERTURB_STEP = {"command": "run", "model": "all", "perturb": True}


def test_later_steps_rank_compare_and_apply_ensemble(cli, server):
    write_csv("paper/new.csv", make_comment_rows(5, 900))
    predict_step = {"command": "predict", "model": "all", "data": "new.csv"}
    compare_step = {"command": "compare", "a": "llm", "b": "all", "output": "tables/gain.md"}
    ensemble_step = ENSEMBLE_STEP | {"sources": "seeds"}
    command = write_paper_study(
        LEADERBOARD_STEP, predict_step, compare_step, ensemble_step, RUN_STEP, TRAIN_SEEDS_STEP
    )
    for flags in ("--dry-run", "", "", "--rebuild"):
        cli(f"{command} {flags}")
    assert "2 × TF-IDF" in Path("paper/tables/gain.md").read_text()
    assert "TF-IDF" in Path("paper/tables/main.tex").read_text()
    assert len(read_csv("paper/new-labelled.csv")) == 5


@pytest.fixture(params=[{}, {"sources": "seeds"}, {"sources": "tfidf"}])
def cascade_study_command(request, server):
    """The command of a study whose cascade has its ensemble as the first stage."""
    ensemble_step = ENSEMBLE_STEP | {"output": "tables/all.md"} | request.param
    cascade_step = {"command": "run", "model": "all", "escalate": "gpt-4o", "share": 0.2}
    return write_paper_study(LEADERBOARD_STEP, cascade_step, PERTURB_STEP, ensemble_step, TRAIN_SEEDS_STEP)


def test_cascade_from_ensemble_sends_only_escalated_samples(cli, server, cascade_study_command):
    assert cli.json(cascade_study_command, "--dry-run")[0]["to_send"] == 4
    assert [len(step["runs"]) for step in cli.json(cascade_study_command)] == [0, 1, 2, 1, 2]
    assert len(server.calls) == 4
    assert b"GPT-4o" in read_tables("paper")["main.tex"]


def test_cascade_from_ensemble_is_reproduced_without_api_key(cli, monkeypatch, cascade_study_command):
    cli(cascade_study_command)
    expected_tables = read_tables("paper")
    monkeypatch.delenv("OPENAI_API_KEY")
    assert cli.json(cascade_study_command, "--dry-run")[0]["to_send"] == 0
    for flags in ("", "--rebuild"):
        shutil.rmtree("paper/tables")
        cli(f"{cascade_study_command} {flags}")
        assert read_tables("paper") == expected_tables


def test_member_without_probabilities_is_rejected_before_requests(cli, server):
    assert "gives no probabilities" in cli.error(write_paper_study(ENSEMBLE_STEP, RUN_STEP, TRAIN_SEEDS_STEP))
    assert not server.calls


@pytest.mark.parametrize(
    ("step", "expected_cause"),
    [
        ({"command": "run", "model": "all"}, "not trained models"),
        ({"command": "predict", "model": "all", "text": "hello"}, "not trained models"),
        (TRAIN_SEEDS_STEP | {"name": "alone", "seeds": 1, "split": "validation"}, "on the same samples"),
        ({"command": "ensemble", "name": "again", "sources": "again"}, "circular dependency"),
    ],
)
def test_invalid_ensemble_is_rejected_before_requests(cli, server, step, expected_cause):
    scoring_step = {"command": "run", "model": "gpt-4o", "decode": "score"}
    assert expected_cause in cli.error(write_paper_study(scoring_step, TRAIN_SEEDS_STEP, ENSEMBLE_STEP, step))
    assert not server.calls


def test_steps_after_ensemble_are_validated_before_requests(cli, server):
    ensemble_step = ENSEMBLE_STEP | {"sources": "seeds"}
    command = write_paper_study(
        RUN_STEP, TRAIN_SEEDS_STEP, ensemble_step, PERTURB_STEP, LEADERBOARD_STEP | {"by": "dialect"}
    )
    assert "dialect" in cli.error(command)
    assert not server.calls
