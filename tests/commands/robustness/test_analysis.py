"""The comparison of perturbed runs with clean runs, in `train` and `leaderboard`."""

import pytest

from harness.metrics.significance import apply_holm_correction
from tests.helpers import create_toy_benchmark

GRID_COMMAND = "train --model tfidf --data toy --noise 1 --perturbation spacing,leet,typos"


@pytest.fixture
def grid_runs(cli):
    """The records of the clean run and of three perturbed runs."""
    create_toy_benchmark()
    return cli.json(GRID_COMMAND)


def get_robustness_records(runs):
    return [run["tasks"]["tone"]["robustness"] for run in runs[1:]]


def test_each_perturbed_run_reports_its_difference_from_the_clean_run(grid_runs):
    clean_run, *perturbed_runs = grid_runs
    records = get_robustness_records(grid_runs)
    assert [record["perturbation"] for record in records] == ["typos", "leet", "spacing"]
    expected_deltas = [run["score"] - clean_run["score"] for run in perturbed_runs]
    assert [record["delta"] for record in records] == pytest.approx(expected_deltas)


def test_p_values_are_holm_corrected_over_the_perturbations(grid_runs):
    records = get_robustness_records(grid_runs)
    expected = apply_holm_correction([record["p_uncorrected"] for record in records])
    assert [record["p"] for record in records] == expected


def test_leaderboard_nests_the_perturbations_under_the_clean_entry(cli, grid_runs):
    entries = {entry["name"]: entry for entry in cli.json("leaderboard")}
    assert set(entries) == {"tfidf", "tfidf (perturbed)"}
    perturbations = entries["tfidf"]["tasks"]["tone"]["perturbations"]
    assert list(perturbations.values()) == get_robustness_records(grid_runs)


def test_grid_prints_one_robustness_table_within_80_columns(cli, monkeypatch, grid_runs):
    monkeypatch.setenv("COLUMNS", "80")
    for output in (cli(GRID_COMMAND).out, cli("leaderboard").out):
        assert output.count("Robustness on toy") == 1
        assert "perturbed minus clean" not in output
        assert max(map(len, output.splitlines())) <= 80


def test_perturbed_run_is_ranked_if_there_is_no_clean_run(cli, grid_runs):
    leet_path = grid_runs[2]["path"]
    assert [entry["name"] for entry in cli.json("leaderboard", leet_path)] == ["tfidf (perturbed: leet)"]


def test_perturbation_that_changes_no_text_is_reported(cli):
    data = create_toy_benchmark()
    result = cli(f"train --model majority --data {data} --perturbation leet --noise 0 --format json")
    assert "leet changed no text" in result.err
    assert result.json[1]["tasks"]["tone"]["robustness"]["changed"] == 0


def test_perturbations_of_one_kind_are_named_by_their_probability(cli):
    command = f"train --model majority --data {create_toy_benchmark()} --perturbation leet"
    cli(command, "--noise", 0)
    cli(command)
    assert list(cli.json("leaderboard")[0]["tasks"]["tone"]["perturbations"]) == ["leet-0", "leet-0.2"]
