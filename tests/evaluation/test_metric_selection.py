"""The effect of `--metric` on scores, rankings and comparisons."""

from pathlib import Path

import pytest

from tests.evaluation.scored_systems import create_two_prediction_files, get_tone_scores
from tests.helpers import create_toy_benchmark, make_toy_labels, write_csv, write_prediction_file


@pytest.fixture
def biased_systems():
    """One system with 20 false negatives for `rude`, and one with 24 false positives."""
    create_toy_benchmark(120)
    write_prediction_file("p/precise.json", make_toy_labels(120, range(0, 60, 3)))
    write_prediction_file("p/sensitive.json", make_toy_labels(120, [row for row in range(36) if row % 3]))


def test_metric_determines_the_ranking(cli, biased_systems):
    entries = cli.json("leaderboard p --data toy --metric accuracy")
    assert [entry["model"] for entry in entries] == ["precise", "sensitive"]


def test_selected_metric_does_not_replace_the_macro_f1_key(cli, biased_systems):
    best_entry, _ = cli.json("leaderboard p --data toy --metric f1:RUDE")
    scores = get_tone_scores(best_entry)
    assert best_entry["score"] == scores["value"] == pytest.approx(80 / 104) != scores["macro_f1"]


def test_compare_uses_the_selected_metric(cli, biased_systems):
    [comparison] = cli.json("compare p/precise.json p/sensitive.json --data toy --metric accuracy")
    assert comparison["delta"] == pytest.approx(-4 / 120)


def test_f1_label_matches_a_name_before_the_value_of_another_label(cli):
    write_csv("stars/test.csv", [{"text": f"t{row}", "label": row % 2} for row in range(20)])
    Path("stars/benchmark.toml").write_text(
        'name = "stars"\n[data]\ntest = "test.csv"\n'
        '[tasks.stars]\ncolumn = "label"\nlabels = ["1", "2"]\nvalues = [0, 1]\n'
    )
    write_csv("stars/predictions/low.csv", [{"prediction": 0}] * 20)
    assert cli.json("score stars/predictions --metric f1:1")[0]["score"] == pytest.approx(2 / 3)


def test_mcc_can_be_negative(cli):
    create_toy_benchmark(60)
    path = write_prediction_file("a.json", make_toy_labels(60, range(60)))
    [record] = cli.json("score --data toy --metric mcc", path)
    low, high = record["score_ci"]
    assert record["score"] == pytest.approx(-1)
    assert low == -1
    assert high < -0.6


def test_auroc_without_probabilities_is_null(cli):
    create_two_prediction_files()
    assert [entry["score"] for entry in cli.json("leaderboard p --data toy --metric auroc")] == [None, None]


def test_score_explains_a_missing_auroc(cli):
    create_two_prediction_files()
    assert "needs probabilities" in cli("score p --data toy --metric auroc").out


def test_compare_rejects_auroc_without_probabilities(cli):
    create_two_prediction_files()
    assert "needs probabilities" in cli.error("compare p/geez.json p/good.json --data toy --metric auroc")


def test_report_is_written_despite_a_missing_auroc(cli):
    create_two_prediction_files()
    assert "Wrote" in cli("report p --data toy --metric auroc").out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--metric f2", "Choose from: macro_f1"),
        ("--metric f1:", "f1:LABEL"),
        ("--metric f1:nice", "'rude', 'kind'"),
        ("--where script", "COLUMN=PATTERN"),
        ("--where script=cyrillic", "'latin', 'geez'"),
        ("--where colour=red", "No unique slice matches 'colour'"),
        ("--by script+", "No unique slice matches ''"),
    ],
)
def test_invalid_scoring_option_is_rejected_before_any_request(cli, server, flags, message):
    create_two_prediction_files()
    assert message in cli.error(f"leaderboard p --data toy {flags}")
    assert message in cli.error(f"ablate --model gpt-4o --data toy {flags}")
    assert not server.calls
