"""Scores on the subsets of samples that `--where`, `--by` and `--limit` select."""

import pytest

import harness
from tests.evaluation.scored_systems import create_two_prediction_files, get_tone_scores, parse_csv
from tests.helpers import (
    create_toy_benchmark,
    parse_sample_index,
    read_csv,
    respond_with_gold_label,
    write_csv,
)


@pytest.fixture
def prediction_files():
    create_two_prediction_files()


def test_where_keeps_the_samples_that_match_every_pattern(cli, prediction_files):
    [record] = cli.json("score p/geez.json --data toy --where 'script=g*' --where 'id=s?'")
    scores = get_tone_scores(record)
    assert (scores["n"], scores["accuracy"], record["where"]) == (5, 0, "script=g* and id=s?")


def test_audit_accepts_where(prediction_files):
    assert harness.audit("p/geez.json", data="toy", where="script=latin").records[0]["n"] == 60


def test_crossed_columns_give_a_slice_for_each_combination(cli, prediction_files):
    [record] = cli.json("score p/geez.json --data toy --by script,script+tone")
    assert len(get_tone_scores(record)["slices"]["script+tone"]) == 4


def test_audit_accepts_crossed_columns(cli, prediction_files):
    [record] = cli.json("audit p/geez.json --data toy --by script+tone")
    assert list(record["by_slice"]) == ["script+tone"]


def test_slice_with_one_gold_label_is_scored_by_accuracy(cli, prediction_files):
    [record] = cli.json("score p/geez.json --data toy --by script,script+tone")
    slices = get_tone_scores(record)["slices"]
    assert slices["script"]["geez"]["metric"] == "macro_f1"
    scores = slices["script+tone"]["geez + rude"]
    assert (scores["metric"], scores["n"], scores["value"]) == ("accuracy", 20, pytest.approx(13 / 20))
    assert scores["ci"][0] < 0.65 < scores["ci"][1]


def test_leaderboard_shows_each_slice_with_its_size(cli, prediction_files):
    assert "geez (60)" in cli("leaderboard p --data toy --by script").out


@pytest.mark.parametrize("command", ["leaderboard", "score"])
def test_csv_has_a_row_for_each_system_and_slice(cli, prediction_files, command):
    rows = parse_csv(cli(f"{command} p --data toy --by script --format csv").out)
    accuracies = {(row["model"], row["slice"]): float(row["tone.accuracy"]) for row in rows}
    expected = {
        ("geez", "geez"): 2 / 3,
        ("geez", "latin"): 1,
        ("good", "geez"): 1,
        ("good", "latin"): 59 / 60,
    }
    assert len(rows) == 4
    assert accuracies == pytest.approx(expected)


def test_ties_with_the_best_are_tested_within_each_slice(cli, prediction_files):
    _, worse_entry = cli.json("leaderboard p --data toy --by script")
    slices = get_tone_scores(worse_entry)["slices"]["script"]
    assert [scores["tied_with_best"] for scores in slices.values()] == [False, True]


def test_compare_applies_the_holm_correction_over_slices(cli, prediction_files):
    geez, latin = parse_csv(cli("compare p/geez.json p/good.json --data toy --by script --format csv").out)
    assert float(geez["p"]) == pytest.approx(2 * float(geez["p_uncorrected"]))
    assert float(latin["p"]) > 0.5


@pytest.fixture
def pilot_run(cli, server):
    server.respond = respond_with_gold_label
    cli(f"run --model gpt-4o --data {create_toy_benchmark()} --limit 20")


def test_slicing_by_an_unstored_column_requires_the_data(cli, pilot_run):
    assert "give --data" in cli.error("score --by size")
    slices = get_tone_scores(cli.json("score --by size --data toy")[0])["slices"]["size"]
    assert list(slices) == ["long", "short"]
    assert sum(scores["n"] for scores in slices.values()) == 20


def test_data_with_different_texts_supplies_no_slice_column(cli, pilot_run):
    write_csv("toy/test.csv", [row | {"text": "Another text"} for row in read_csv("toy/test.csv")])
    assert "No unique slice matches" in cli.error("score --by size --data toy")


def test_ablation_tests_the_overall_score_and_repeats_for_each_slice(cli, server):
    server.respond = lambda call: respond_with_gold_label(call) if "On being" in str(call.body) else "kind"
    data = create_toy_benchmark(60, two_tasks=True)
    records = cli.json(f"ablate --model gpt-4o --data {data} --context title,description --by script")
    assert [record["where"] for record in records] == [None] * 3 + ["script=geez"] * 3 + ["script=latin"] * 3
    baseline, _, with_title = records[:3]
    assert 0 < with_title["score_delta_ci"][0] < with_title["score_delta"] < with_title["score_delta_ci"][1]
    assert with_title["score_p"] == pytest.approx(2 * with_title["score_p_uncorrected"])
    assert baseline["score_p"] is None


def test_limit_scores_full_runs_and_files_on_the_samples_of_a_pilot_run(cli, server, prediction_files):
    server.respond = lambda call: (
        respond_with_gold_label(call) if parse_sample_index(call.sample) % 4 else "kind"
    )
    cli("run --model gpt-4o --data toy")
    [pilot] = cli.json("run --model gpt-4.1 --data toy --limit 30")
    cli("run --model gpt-4.1 --data toy --limit 50")
    result = cli("leaderboard runs p --data toy --limit 30 --format json")
    entries = {entry["model"]: entry for entry in result.json}
    assert len(result.json) == 4
    assert len({entry["data"] for entry in entries.values()}) == 1
    assert entries["gpt-4o"]["score"] == pilot["score"]
    assert "Skipped 1 of the runs" in result.err
    assert get_tone_scores(cli.json("leaderboard --limit 500")[0])["n"] == 120


@pytest.fixture
def rare_label_command():
    """A command whose `--limit` forces in ten rare labels, all of which the system misclassifies."""
    labels = ["yes", "no"] * 500 + [f"rare{index}" for index in range(10)]
    write_csv("data.csv", [{"text": f"t{row}", "label": label} for row, label in enumerate(labels)])
    write_csv("model.csv", [{"prediction": "no" if "rare" in label else label} for label in labels])
    return "score model.csv --data data.csv --split all --metric accuracy --limit 30"


def test_interval_with_forced_samples_covers_the_score_of_the_whole_split(cli, rare_label_command):
    [record] = cli.json(rare_label_command)
    assert record["score"] < 0.7
    assert record["score_ci"][1] > 1000 / 1010


def test_forced_samples_are_footnoted(cli, rare_label_command):
    assert "over-represented" in cli(rare_label_command).out
