"""A study resolves its paths against its file's directory, whatever the working directory is."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from pathlib import Path

import pytest

import harness
from harness.commands.registry import COMMANDS
from harness.options.fields import get_option_fields
from harness.options.paths import PATH_OPTIONS
from tests.commands.study.study_files import format_steps
from tests.helpers import (
    create_toy_benchmark,
    make_comment_rows,
    read_csv,
    respond_with_gold_label,
    write_csv,
)


def write_study(directory, *steps):
    Path(directory, "study.toml").write_text(format_steps(steps))
    return f"{directory}/study.toml"


def read_outputs(directory):
    return {path.name: path.read_bytes() for path in Path(directory, "out").iterdir()}


def read_recorded_commands(directory):
    manifest_paths = Path(directory).glob("runs/*/run.json")
    return {path.parent.name: json.loads(path.read_text())["command"] for path in manifest_paths}


def test_concurrent_studies_write_their_own_scores(server, monkeypatch):
    """Each study waits at its first progress message until the other has started too."""
    barrier = threading.Barrier(2, timeout=60)
    monkeypatch.setattr("harness.commands.study.command.log_info", lambda message: barrier.wait())
    row_counts = {"first": 12, "second": 21}
    study_files = []
    for directory, row_count in row_counts.items():
        create_toy_benchmark(row_count, directory=f"{directory}/toy")
        train = {"command": "train", "model": "majority", "data": "toy"}
        study_file = write_study(directory, train, {"command": "score", "output": "scores.json"})
        study_files.append(Path(study_file).absolute())
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(harness.study, study_files))
    for study_file, row_count in zip(study_files, row_counts.values(), strict=True):
        [record] = json.loads(study_file.with_name("scores.json").read_text())
        assert record["tasks"]["tone"]["n"] == row_count


@pytest.mark.parametrize("is_absolute", [False, True])
def test_outputs_do_not_depend_on_working_directory(server, tmp_path, is_absolute):
    server.respond = respond_with_gold_label
    create_toy_benchmark(20, directory="inside/toy")
    write_csv("inside/corpus.csv", make_comment_rows(40, 700))
    write_csv("inside/other.csv", [{"id": row["id"], "prediction": "kind"} for row in make_comment_rows(20)])
    Path("inside/prompt.jinja").write_text("Choose from {{ labels }}: {{ text }}")
    Path("inside/synonyms.txt").write_text("fool, clown\n")
    data = {"data": "./toy/"}
    benchmark = {"benchmark": "toy/benchmark.toml"}
    write_study(
        "inside",
        {"command": "init", "file": "corpus.csv", "output": "out/corpus.toml"},
        {"command": "train", "name": "a", "model": "tfidf", "output": "out/train.txt"} | data,
        {"command": "train", "model": "majority", "perturb": True, "synonyms": "synonyms.txt"} | data,
        {"command": "ensemble", "sources": ["a", "majority"], "output": "out/ensemble.json"},
        {"command": "run", "name": "b", "model": "gpt-4o", "prompt": "prompt.jinja"} | benchmark,
        {"command": "run", "model": "a", "escalate": "gpt-4o"} | benchmark,
        {"command": "predict", "model": "a", "data": "corpus.csv", "output": "out/labelled.csv"},
        {"command": "sample", "data": "out/labelled.csv", "size": 30, "output": "out/sheet.csv"},
        {"command": "estimate", "data": "out/labelled.csv", "checked_column": "label", "output": "out/e.txt"},
        {"command": "score", "prediction_file": ["other.csv"], "output": "out/other.json"} | data,
        {"command": "audit", "sources": "b", "output": "out/audit.txt", "export": "out/audit.csv"},
        {"command": "compare", "a": "a", "b": "b", "output": "out/compare.txt"},
        {"command": "leaderboard", "sources": ["runs", "other.csv"], "output": "out/leaderboard.json"},
        {"command": "report"},
    )
    shutil.copytree("inside", "outside")
    with chdir("inside"):
        expected = harness.study("study.toml")

    results = harness.study(Path(tmp_path if is_absolute else "", "outside/study.toml"))

    assert results.complete and results.records == expected.records
    assert read_outputs("outside") == read_outputs("inside")
    assert Path("outside/report.html").read_bytes() == Path("inside/report.html").read_bytes()
    commands = read_recorded_commands("outside")
    assert commands == read_recorded_commands("inside")
    assert (
        "harness train --model tfidf --runs-dir runs --data ./toy/ --output out/train.txt"
        in commands.values()
    )
    assert all(path.is_dir() for path in results.paths)
    assert sorted(path.name for path in Path().iterdir()) == ["inside", "outside"]


def test_local_models_keep_their_relative_names(tiny_models):
    create_toy_benchmark(3, directory="paper/toy")
    shutil.copytree(tiny_models.create_decoder(), "paper/gpt-local")
    shutil.copytree(tiny_models.create_classifier("kind", "rude"), "paper/classifier")
    shutil.copytree(tiny_models.create_encoder(), "paper/encoder")
    Path("paper/words.vec").write_text("1 2\nshort 0.5 0.25\n")
    study_file = write_study(
        "paper",
        {"command": "run", "model": ["gpt-local", "classifier"], "data": "toy", "decode": "score"},
        {"command": "train", "model": "encoder", "data": "toy", "epochs": 1},
        {"command": "train", "model": "bilstm", "embeddings": "words.vec", "data": "toy", "epochs": 1},
        {"command": "leaderboard", "output": "leaderboard.csv"},
    )
    results = harness.study(study_file)
    models = sorted(row["model"] for row in read_csv("paper/leaderboard.csv"))
    assert models == ["bilstm", "classifier", "encoder", "gpt-local"]
    with chdir("paper"):
        assert harness.study("study.toml").records == results.records


def test_moved_study_finds_its_frozen_encoder(tiny_models):
    create_toy_benchmark(3, directory="paper/toy")
    write_csv("paper/corpus.csv", make_comment_rows(2, 700))
    shutil.copytree(tiny_models.create_encoder(), "paper/encoder")
    train = {"command": "train", "name": "probe", "model": "encoder", "frozen": True, "data": "toy"}
    harness.study(write_study("paper", train))
    Path("paper").rename("moved")
    harness.study(write_study("moved", train, {"command": "predict", "model": "probe", "data": "corpus.csv"}))
    assert len(read_csv("moved/corpus-labelled.csv")) == 2


@pytest.mark.parametrize("option", ["data", "benchmark"])
def test_study_does_not_read_from_working_directory(option):
    create_toy_benchmark()
    Path("paper").mkdir()
    with pytest.raises(harness.InputError, match="toy"):
        harness.study(write_study("paper", {"command": "train", "model": "majority", option: "toy"}))


def test_every_path_option_is_resolved():
    path_options = {
        option_field.name
        for command in COMMANDS.values()
        for option_field in get_option_fields(command.options_class)
        if option_field.metadata["argument"].get("metavar") in ("FILE", "FOLDER", "DIRECTORY", "PATH")
    }
    assert path_options - {"prompt"} == set(PATH_OPTIONS)  # `prompt` can also be a shipped template's name
