"""The behaviour that all training recipes share, tested by training tiny models."""

import json
import shutil
from contextlib import chdir
from pathlib import Path

import pytest

import harness
from tests.helpers import create_toy_benchmark, make_comment_rows, write_csv
from tests.training.helpers import (
    FAST_TRAINING_FLAGS,
    get_model_directory,
    read_model_json,
    read_probabilities,
    read_sample_texts,
    resolve_model_argument,
)

RECIPE_OPTIONS = {
    "tfidf": {"model": "tfidf"},
    "tfidf-nb": {"model": "tfidf-nb", "context": "title"},
    "bilstm": {"model": "bilstm"},
    "bilstm-multi-task": {"model": "bilstm", "multi_task": True},
    "bilstm-transformer": {"model": "bilstm-transformer", "multi_task": True, "learning_rate": 0.002},
    "encoder": {"model": "encoder"},
    "encoder-multi-task": {"model": "encoder", "multi_task": True},
}


@pytest.fixture(scope="module", params=RECIPE_OPTIONS)
def recipe(request):
    return request.param


@pytest.fixture(scope="module")
def training_directory(recipe, tiny_models, tmp_path_factory):
    """A directory with a benchmark of two tasks, a run of `recipe`, and its output in run-output.json."""
    options = {"learning_rate": 0.01, "epochs": 4, "batch_size": 16, "dtype": "float32"} | RECIPE_OPTIONS[
        recipe
    ]
    options["model"] = resolve_model_argument(options["model"], tiny_models)
    directory = tmp_path_factory.mktemp(recipe)
    with chdir(directory):
        results = harness.train(data=create_toy_benchmark(60, 300, 60, two_tasks=True), **options)
        Path("run-output.json").write_text(results.render("json"))
    return directory


@pytest.fixture
def trained_run(training_directory, isolated_environment):
    """The JSON output of a run, whose files are copied to the working directory."""
    shutil.copytree(training_directory, ".", dirs_exist_ok=True)
    [row] = json.loads(Path("run-output.json").read_text())
    return row


def test_recipe_learns_every_task(trained_run):
    assert trained_run["tasks"]["tone"]["macro_f1"] > 0.9
    assert trained_run["tasks"]["size"]["macro_f1"] > 0.9


def test_only_single_task_networks_have_one_classifier_per_task(trained_run, recipe):
    assert read_model_json(trained_run)["parts"] == (2 if recipe in ("bilstm", "encoder") else 1)


def test_saved_model_has_only_json_and_safetensors_files(trained_run):
    suffixes = {path.suffix for path in get_model_directory(trained_run).rglob("*.*")}
    assert suffixes <= {".json", ".safetensors"}


def test_saved_model_reproduces_probabilities(cli, trained_run):
    [rerun] = cli.json(f"run --model {trained_run['path']} --data toy --runs-dir elsewhere")
    assert read_probabilities(rerun) == pytest.approx(read_probabilities(trained_run), abs=1e-5)


@pytest.mark.parametrize("model", ["tfidf", "bilstm", "encoder"])
def test_model_learns_from_context(cli, tiny_models, model):
    create_toy_benchmark()
    for split_name, start in (("train", 1000), ("validation", 2000), ("test", 0)):
        # The texts are distinct and uninformative, so only the title reveals the label.
        rows = [
            row | {"text": f"blank s{index:x}z"[::-1]}
            for index, row in enumerate(make_comment_rows(150, start), start)
        ]
        write_csv(f"toy/{split_name}.csv", rows)
    model_argument = resolve_model_argument(model, tiny_models)
    [row] = cli.json(f"train --model {model_argument} --data toy --context title {FAST_TRAINING_FLAGS}")
    assert row["score"] > 0.95


def test_majority_reproduces_davidson_study_score(cli, shared_data):
    [row] = cli.json(f"train --model majority --data {shared_data}/davidson")
    assert round(row["score"], 4) == 0.2909


def test_leaderboard_ranks_trained_run_groups_with_prompted_runs(cli, server):
    cli(f"train --model majority,tfidf --data {create_toy_benchmark(train=90, validation=0)} --seeds 2")
    cli("run --model gpt-4o --data toy")
    repeat_counts = [(row["model"], row["repeats"]) for row in cli.json("leaderboard")]
    assert repeat_counts == [("tfidf", 2), ("majority", 2), ("gpt-4o", 1)]


def test_model_named_twice_does_not_deadlock(cli):
    rows = cli.json(f"train --model majority,MAJORITY --data {create_toy_benchmark()}")
    assert len({row["path"] for row in rows}) == 1


@pytest.fixture
def perturbation_flags(isolated_environment):
    return f"--data {create_toy_benchmark(90, 90)} --perturb --noise 1"


def test_trained_and_prompted_models_get_same_perturbed_texts(cli, server, perturbation_flags):
    clean_run, perturbed_run = cli.json(f"train --model tfidf {perturbation_flags}")
    _, prompted_run = cli.json(f"run --model gpt-4o {perturbation_flags}")
    clean_texts, perturbed_texts = read_sample_texts(clean_run), read_sample_texts(perturbed_run)
    assert perturbed_texts != clean_texts
    assert read_sample_texts(prompted_run) == perturbed_texts
    assert {call.sample for call in server.calls} == {*clean_texts, *perturbed_texts}


def test_perturbed_training_run_reports_score_change(cli, perturbation_flags):
    clean_run, perturbed_run = cli.json(f"train --model tfidf {perturbation_flags}")
    robustness = perturbed_run["tasks"]["tone"]["robustness"]
    assert robustness["delta"] == pytest.approx(perturbed_run["score"] - clean_run["score"])
    assert set(robustness["per_class"]) == {"rude", "kind"}


def test_perturbed_training_run_prints_robustness_tables(cli, perturbation_flags):
    output = cli(f"train --model tfidf {perturbation_flags}").out
    assert "perturbed minus clean" in output
    assert "Robustness on toy" in output
