"""The `ensemble` command, which averages the probabilities of stored runs."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import harness
from tests.helpers import (
    create_multilabel_benchmark,
    create_toy_benchmark,
    make_comment_rows,
    parse_sample_index,
    read_csv,
    write_csv,
)
from tests.training.helpers import read_probabilities


@pytest.fixture(params=["single-label", "multi-label"])
def data_flag(request, isolated_environment):
    if request.param == "multi-label":
        return f"--benchmark {create_multilabel_benchmark()}"
    return f"--data {create_toy_benchmark(two_tasks=True)}"


@pytest.fixture
def seed_runs(cli, data_flag):
    return cli.json(f"train --model tfidf {data_flag} --train-size 24 --seeds 3")


def test_probabilities_are_mean_of_members(cli, seed_runs):
    [ensemble] = cli.json("ensemble")
    member_probabilities = [read_probabilities(run) for run in seed_runs]
    assert read_probabilities(ensemble) == pytest.approx(np.mean(member_probabilities, axis=0))
    assert read_probabilities(ensemble) != pytest.approx(member_probabilities[0])


def test_saved_ensemble_reproduces_probabilities(cli, seed_runs, data_flag):
    [ensemble] = cli.json("ensemble")
    [rerun] = cli.json(f"run --model {ensemble['path']} {data_flag} --runs-dir elsewhere")
    assert read_probabilities(rerun) == pytest.approx(read_probabilities(ensemble))


def test_ensemble_is_reported_as_separate_system(cli, seed_runs):
    cli("ensemble")
    methods = {row["name"]: row["method"] for row in cli.json("leaderboard")}
    assert methods == {"3 × tfidf": "ensemble", "tfidf (24 rows)": "baseline"}
    cli("report")


@pytest.fixture
def context_runs(cli):
    """The unperturbed runs without and with context. The runs directory also has their perturbed runs."""
    command = f"train --model tfidf --data {create_toy_benchmark()} --context none,title --perturb"
    plain_run, _, title_run, _ = cli.json(command)
    return plain_run, title_run


def test_order_copies_and_perturbed_runs_do_not_change_ensemble(cli, context_runs):
    plain_run, title_run = context_runs
    [ensemble] = cli.json("ensemble")
    shutil.copytree(plain_run["path"], "runs/copy")
    for sources in ("", f"{title_run['path']} {plain_run['path']}"):
        assert [row["path"] for row in cli.json(f"ensemble {sources}")] == [ensemble["path"]]


def test_perturbing_ensemble_reuses_its_unperturbed_run(cli, context_runs):
    [ensemble] = cli.json("ensemble")
    clean_run, perturbed_run = cli.json(f"run --model {ensemble['path']} --data toy --perturb")
    assert clean_run["path"] == ensemble["path"]
    assert "robustness" in perturbed_run["tasks"]["tone"]


def test_predict_gives_ensemble_probabilities(cli, context_runs):
    [ensemble] = cli.json("ensemble")
    write_csv("new.csv", make_comment_rows(30))
    cli(f"predict --model {ensemble['path']} --data new.csv")
    rude_probabilities = [float(row["tone_prob_rude"]) for row in read_csv("new-labelled.csv")]
    assert rude_probabilities == pytest.approx(read_probabilities(ensemble)[:, 0], abs=1e-3)


def test_model_with_two_runs_after_slice_edit_is_one_member(cli):
    cli(f"train --model tfidf --data {create_toy_benchmark()}")
    benchmark_file = Path("toy/benchmark.toml")
    benchmark_file.write_text(benchmark_file.read_text().replace('["script"]', '["script", "size"]'))
    cli("train --model tfidf,tfidf-nb --data toy")
    assert len(cli.json("runs")) == 3
    assert cli.json("ensemble")[0]["settings"]["members"].count("seed") == 2


@pytest.fixture
def two_dataset_ensemble(cli):
    """The path of an ensemble whose members were trained on the rows from 100,000 and from 500."""
    [first_run] = cli.json(f"train --model tfidf --data {create_toy_benchmark()}")
    write_csv("toy/train.csv", make_comment_rows(40, 500))
    [second_run] = cli.json("train --model tfidf --data toy")
    [ensemble] = cli.json("ensemble", first_run["path"], second_run["path"])
    return ensemble["path"]


def test_training_texts_of_every_member_are_excluded(cli, two_dataset_ensemble):
    seen_rows = make_comment_rows(5, 100_000) + make_comment_rows(7, 500)
    write_csv("other.csv", seen_rows + make_comment_rows(20, 900))
    result = cli(f"run --model {two_dataset_ensemble} --data other.csv --split all")
    assert "Excluded 12 of the 32" in result.err


def test_missing_member_model_is_reported(cli, two_dataset_ensemble):
    shutil.rmtree(next(Path("runs/trained-models").glob("toy-tfidf*")))
    assert "needs the model" in cli.error(f"predict --model {two_dataset_ensemble} --text hello")


def test_members_keep_their_label_map(cli):
    members = cli.json(f"train --model tfidf --data {create_toy_benchmark()} --train-size 24 --seeds 2")
    label_map = {"rude": "bad", "kind": "good"}
    write_csv("other.csv", [row | {"label": label_map[row["label"]]} for row in make_comment_rows(20, 900)])
    data_flags = "--data other.csv --split all"
    member_paths = ",".join(member["path"] for member in members)
    cli(f"run --model {member_paths} {data_flags} --map rude=bad,kind=good")
    [ensemble] = cli.json(f"ensemble {data_flags}")
    [rerun] = cli.json(f"run --model {ensemble['path']} {data_flags} --runs-dir elsewhere")
    assert read_probabilities(rerun) == pytest.approx(read_probabilities(ensemble))


class BilledProvider:
    """Gives `rude` probability 0.8 for $0.01 per request, and refuses the samples in `refused_indices`."""

    identity = {"endpoint": "test"}  # noqa: RUF012

    def __init__(self, name, refused_indices):
        self.name, self.refused_indices = name, refused_indices

    def answer(self, requests):
        for request in requests:
            if parse_sample_index(request.messages[-1]["content"]) in self.refused_indices:
                yield request, harness.Answer("I cannot help with that.", cost=0.01)
            else:
                yield request, harness.Answer("", probabilities=[0.8, 0.2], cost=0.01)


@pytest.fixture
def prompted_runs(isolated_environment):
    """Two runs on 10 samples. Both refuse sample 0, and one refuses sample 1."""
    providers = [BilledProvider("one", refused_indices=[0, 1]), BilledProvider("two", refused_indices=[0])]
    harness.run(providers, data=create_toy_benchmark(10))


def test_sample_is_invalid_only_if_all_members_refuse(cli, prompted_runs):
    [ensemble] = cli.json("ensemble")
    assert ensemble["tasks"]["tone"]["invalid_rate"] == 0.1


def test_refusing_member_is_omitted_from_mean(cli, prompted_runs):
    [trained_run] = cli.json("train --model tfidf --data toy")
    [ensemble] = cli.json("ensemble")
    rude_probabilities = read_probabilities(trained_run)[:3, 0]
    expected = (rude_probabilities + np.array([0, 0.8, 1.6])) / [1, 2, 3]
    assert read_probabilities(ensemble)[:3, 0] == pytest.approx(expected)


def test_cost_is_sum_of_member_costs(cli, prompted_runs):
    cli("ensemble")
    cli("train --model tfidf --data toy")
    cli("ensemble")
    costs = {row["name"]: row["cost_per_1000"] for row in cli.json("leaderboard")}
    assert costs["one + tfidf + two"] == pytest.approx(20)


def test_ensemble_with_prompted_member_cannot_predict(cli, prompted_runs):
    cli("train --model tfidf --data toy")
    [ensemble] = cli.json("ensemble")
    assert "holds no trained model" in cli.error(f"predict --model {ensemble['path']} --text hello")


@pytest.fixture
def single_run(cli):
    cli(f"train --model tfidf --data {create_toy_benchmark()}")


def test_single_run_is_rejected(cli, single_run):
    assert "at least two runs" in cli.error("ensemble")


def test_runs_on_different_samples_are_rejected(cli, single_run):
    cli("train --model majority --data toy --split validation")
    assert "No other run has the samples" in cli.error("ensemble")


def test_run_without_probabilities_is_rejected(cli, server, single_run):
    [prompted_run] = cli.json("run --model gpt-4o --data toy")
    assert f"{prompted_run['path']} has no probabilities" in cli.error("ensemble")
