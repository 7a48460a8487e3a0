"""`--rebuild` uses the runs of one version of the study, whatever their directories are called."""

import shutil
from pathlib import Path

import pytest

from tests.commands.study.study_files import RUN_STEP, write_paper_study
from tests.helpers import make_comment_rows, write_csv

MAJORITY_STEP = {"command": "train", "name": "baseline", "model": "majority"}
TABLE_PATH = Path("paper/tables/main.md")


@pytest.fixture
def command(cli, server):
    """The command of a completed study, whose first step is free and whose other steps are billed."""
    command = write_paper_study(
        MAJORITY_STEP,
        RUN_STEP,
        RUN_STEP | {"name": "more", "shots": 3},
        {"command": "leaderboard", "output": "tables/main.md"},
    )
    cli(command)
    return command


def replace_training_data():
    write_csv("paper/toy/train.csv", make_comment_rows(40, 300_000))


@pytest.mark.parametrize("max_cost", [0, 0.009])
def test_rebuild_rejects_an_interrupted_study(cli, command, max_cost):
    replace_training_data()
    cli(command, "--max-cost", max_cost, status=1)
    assert "without --rebuild" in cli.error(command, "--rebuild")


def test_rebuild_accepts_a_resumed_study(cli, command):
    replace_training_data()
    cli(command, "--max-cost", 0, status=1)
    cli(command)
    expected = TABLE_PATH.read_text()
    TABLE_PATH.unlink()
    cli(command, "--rebuild")
    assert TABLE_PATH.read_text() == expected


def test_rebuild_accepts_a_study_whose_interrupted_step_was_removed(cli, command):
    study_file = Path("paper/paper.toml")
    original_content = study_file.read_text()
    study_file.write_text(original_content.replace("shots = 2", "shots = 4"))
    cli(command, "--max-cost", 0, status=1)
    study_file.write_text(original_content)
    cli(command, "--rebuild")


@pytest.mark.parametrize("is_rerun", [False, True])
def test_rebuild_finds_renamed_runs(cli, command, is_rerun):
    expected = TABLE_PATH.read_text()
    for prefix in ("first", "second"):
        if is_rerun:
            cli(command)
        for index, manifest in enumerate(sorted(Path("paper/runs").glob("*/run.json"))):
            manifest.parent.rename(f"paper/runs/{prefix}-{index}")
    TABLE_PATH.unlink()
    cli(command, "--rebuild")
    assert TABLE_PATH.read_text() == expected


def test_rebuild_rejects_another_run_under_a_stored_name(cli, command):
    [two_shot_path] = Path("paper/runs").glob("*2shot*")
    [three_shot_path] = Path("paper/runs").glob("*3shot*")
    shutil.rmtree(two_shot_path)
    shutil.copytree(three_shot_path, two_shot_path)
    assert "without --rebuild" in cli.error(command, "--rebuild")
