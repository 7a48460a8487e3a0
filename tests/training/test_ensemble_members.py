"""An ensemble with a format-1 member, whose model is inside its run and has no record of its texts."""

import shutil
from pathlib import Path

import pytest

from tests.helpers import PROJECT_ROOT, make_comment_rows, read_csv, write_csv

FORMAT1_RUN = "runs/toy-tfidf-seed0-3729bbeed2"


@pytest.fixture(autouse=True)
def format1_study(isolated_environment):
    shutil.copytree(PROJECT_ROOT / "tests/storage/fixtures/format1/study", ".", dirs_exist_ok=True)


def create_ensemble(cli, data="toy"):
    """Return the path of an ensemble of the format-1 run and a model that is trained on `data`."""
    [trained] = cli.json(f"train --model tfidf-nb --data {data}")
    [member] = cli.json(f"run --model {trained['path']} --data toy")
    [ensemble] = cli.json(f"ensemble {FORMAT1_RUN} {member['path']}")
    return ensemble["path"]


def test_ensemble_excludes_the_recovered_texts_of_a_format1_member(cli):
    shutil.copytree("toy", "other")
    write_csv("other/train.csv", make_comment_rows(40, 500_000))
    ensemble = create_ensemble(cli, "other")
    assert "has only rows that" in cli.error(f"run --model {ensemble} --data toy --split train")
    assert not cli.json(f"run --model {ensemble} --data toy --limit 5")[0]["overlap_unchecked"]


def test_unrecorded_member_does_not_hide_the_texts_of_the_others(cli):
    ensemble, training_rows = create_ensemble(cli), read_csv("toy/train.csv")
    write_csv("mixed.csv", training_rows + make_comment_rows(10, 700_000))
    [record] = cli.json(f"run --model {ensemble} --data mixed.csv --split all")
    assert (record["left_out"], record["overlap_unchecked"]) == (len(training_rows), True)


def test_ensemble_survives_the_removal_of_its_members_runs(cli):
    ensemble = create_ensemble(cli)
    expected = cli.json(f"predict --model {ensemble} --text idiot")
    cli("runs --remove", FORMAT1_RUN, *Path("runs").glob("toy-tfidf-nb-*"))
    assert cli.json(f"predict --model {ensemble} --text idiot") == expected
    assert not cli.json(f"run --model {ensemble} --data toy --limit 5")[0]["overlap_unchecked"]
