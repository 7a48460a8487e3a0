"""The options `--augment`, `--copies` and `--train-where` of `train`."""

import json
import shlex
from pathlib import Path

import pytest

from tests.commands.robustness.trained_runs import read_training_row_counts
from tests.helpers import create_toy_benchmark, make_comment_rows, read_csv


def test_augment_copies_every_row_once(cli):
    [run] = cli.json(f"train --augment --model tfidf --data {create_toy_benchmark()}")
    assert read_training_row_counts(run)["with_copies"] == 2 * len(read_csv("toy/train.csv"))


def test_balanced_copies_equalize_the_classes(cli):
    [run] = cli.json(f"train --copies Balanced --model tfidf --data {create_toy_benchmark()}")
    majority_count = [row["label"] for row in read_csv("toy/train.csv")].count("kind")
    assert read_training_row_counts(run)["with_copies"] == pytest.approx(2 * majority_count, abs=3)
    assert "copies" not in run["settings"]  # Models that version 0.1.0 augmented have the same settings.


@pytest.mark.parametrize("flags", ["--copies 1", "--augment typos"])
def test_explicit_default_gives_the_same_run_as_bare_augment(cli, flags):
    [run] = cli.json(f"train --augment --model tfidf --data {create_toy_benchmark()}")
    assert cli.json(f"train --model tfidf --data toy {flags}")[0]["path"] == run["path"]


@pytest.fixture
def augmented_run(cli):
    """The record of a run that a study created, and that equivalent flags then requested again."""
    create_toy_benchmark()
    Path("study.toml").write_text(
        'data = "toy"\n[[steps]]\ncommand = "train"\nmodel = "tfidf"\naugment = ["leet", "typos"]\n'
        'copies = { RUDE = 2, kind = 0 }\ntrain_where = ["script=ge*"]\nperturbation = ["leet"]\n'
    )
    cli("study study.toml")
    clean_run, _ = cli.json(
        "train --model tfidf --data toy --augment typos,leet --copies rude=2 --train-where script=ge* "
        "--perturbation leet"
    )
    return clean_run


def test_per_label_copies_apply_to_the_filtered_rows(augmented_run):
    expected = {"train": 20, "validation": 10, "with_copies": 20 + 2 * 2 * 6}
    assert read_training_row_counts(augmented_run) == expected


def test_recorded_command_of_a_study_step_reproduces_its_run(cli, augmented_run):
    command = json.loads(Path(augmented_run["path"], "run.json").read_text())["command"]
    assert "--copies RUDE=2,kind=0" in command  # This spelling shows that the study's run was reused.
    assert cli.json("", *shlex.split(command)[1:])[0]["path"] == augmented_run["path"]


def test_system_name_states_the_augmentation_and_the_filter(cli, augmented_run):
    names = [entry["name"] for entry in cli.json("leaderboard")]
    assert "tfidf (augmented: typos+leet, trained on script=ge*)" in names


def test_train_where_filters_by_any_column_with_a_held_out_validation_split(cli):
    data = create_toy_benchmark(validation=0)
    [run] = cli.json(f"train --model majority --data {data} --train-where size=long")
    matching_count = sum(row["size"] == "long" for row in make_comment_rows(40, 100_000))
    assert sum(read_training_row_counts(run).values()) == matching_count < 40
    assert (run["tasks"]["tone"]["n"], run["settings"]["train_where"]) == (30, "size=long")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--perturbation leet,l33t", "'l33t'. Choose from: typos, leet"),
        ("--augment yes", "--augment has 'yes'"),
        ("--copies polite=1", "not a label. Choose from: 'rude', 'kind'"),
        ("--copies rude=-1", "LABEL=N"),
        ("--copies 1,rude=2", "LABEL=N"),
        ("--copies 0", "is 0 for every label"),
        ("--augment leet --copies balanced", "applies only to typos"),
        ("--train-where script", "--train-where is 'script'"),
        ("--train-where dialect=x", "No unique slice matches 'dialect'"),
        ("--train-where script=arabic", "No row of toy, train split"),
        ("--train-where tone=rude", "two labels in train"),
    ],
)
def test_invalid_option_is_rejected_before_training(cli, flags, message):
    assert message in cli.error(f"train --model tfidf --data {create_toy_benchmark()} {flags}")
    assert not list(Path().glob("runs/*/run.json"))
