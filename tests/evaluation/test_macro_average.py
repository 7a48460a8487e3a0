"""The labels of a macro average depend only on the gold labels."""

from pathlib import Path

import numpy as np
import pytest

from harness.core.config import Metric
from harness.metrics.multilabel import compute_multilabel_permutation_effects, jackknife_multilabel_metric
from tests.helpers import make_split, write_csv

GOLD_CELLS = ["racism", "misogyny"] * 20


def write_benchmark(kind, gold_cells=GOLD_CELLS):
    rows = [
        {"text": f"t{index}", "label": cell, "part": "first" if index < 20 else "second"}
        for index, cell in enumerate(gold_cells)
    ]
    write_csv("data.csv", rows)
    Path("b.toml").write_text(
        f'name = "b"\ndata = {{ test = "data.csv" }}\n[tasks.c]\nkind = "{kind}"\ncolumn = "label"\n'
        'labels = ["racism", "misogyny", "threat"]'
    )


def write_predictions(path, cells):
    write_csv(path, [{"prediction": cell} for cell in cells])


@pytest.fixture
def multilabel_systems():
    """Two systems, of which b.csv has one false positive for a label with no gold sample."""
    write_benchmark("multi")
    write_predictions("a.csv", GOLD_CELLS)
    write_predictions("b.csv", ["racism, threat", *GOLD_CELLS[1:]])


def test_multilabel_systems_are_averaged_over_the_same_labels(cli, multilabel_systems):
    first, second = cli.json("leaderboard a.csv b.csv --benchmark b.toml")
    assert first["score"] == second["score"] == 1


def test_multilabel_paired_difference_ignores_an_absent_label(cli, multilabel_systems):
    [record] = cli.json("compare a.csv b.csv --benchmark b.toml")
    assert (record["delta"], record["p"]) == (0, 1)


@pytest.mark.parametrize("command", ["score", "leaderboard", "compare"])
def test_note_names_the_absent_label(cli, multilabel_systems, command):
    assert "the average excludes 'threat'" in cli(f"{command} a.csv b.csv --benchmark b.toml").out


def test_single_label_prediction_of_an_absent_label_is_one_false_negative(cli):
    write_benchmark("single")
    write_predictions("b.csv", ["threat", *GOLD_CELLS[1:]])
    [record] = cli.json("score b.csv --benchmark b.toml")
    assert record["score"] == pytest.approx((38 / 39 + 1) / 2)
    assert record["tasks"]["c"]["macro_precision"] == 1
    assert record["tasks"]["c"]["left_out"] == ["threat"]


def test_slice_is_averaged_over_its_own_gold_labels(cli):
    gold_cells = [*GOLD_CELLS[:-1], "threat"]
    write_benchmark("single", gold_cells)
    write_predictions("b.csv", ["threat", *gold_cells[1:]])
    [record] = cli.json("score b.csv --benchmark b.toml --where part=first")
    assert record["score"] == pytest.approx((18 / 19 + 1) / 2)


def test_audit_keeps_a_label_whose_responses_are_all_invalid(cli):
    write_benchmark("single")
    write_predictions("b.csv", ["racism", "unsure"] * 20)
    [record] = cli.json("audit b.csv --benchmark b.toml")
    assert record["macro_f1"]["valid_only"] == 0.5


def test_single_label_permutation_effects_sum_to_the_difference():
    gold = np.array([0, 1] * 20)
    predicted = np.array([2, *gold[1:]])
    split = make_split(gold, 3)
    effects = split.kinds["t"].compute_permutation_effects(
        Metric("macro_f1"), split.gold["t"], [gold], [predicted], "error"
    )
    assert effects.sum() == pytest.approx((38 / 39 - 1) / 2, rel=1e-3)


@pytest.mark.parametrize("metric", ["macro_f1", "mcc"])
def test_multilabel_inference_is_unchanged_by_an_absent_label(metric):
    gold = np.array([[1, 0, 0], [0, 1, 0]] * 20)
    predicted = gold | [0, 0, 1]
    is_included = np.ones(len(gold), dtype=bool)
    result = jackknife_multilabel_metric(metric, gold, predicted, is_included, "error")
    expected = jackknife_multilabel_metric(metric, gold[:, :2], gold[:, :2], is_included, "error")
    assert result.value == pytest.approx(1)
    assert result.pseudo_count_variance == pytest.approx(expected.pseudo_count_variance)
    effects = compute_multilabel_permutation_effects(metric, gold, [gold], [predicted], "error")
    assert effects == pytest.approx(0)
