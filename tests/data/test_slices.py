from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from harness.data.slices import find_slice_column
from tests.helpers import create_toy_benchmark, make_comment_rows, make_split, write_csv


@pytest.mark.parametrize(
    ("requested_name", "expected_name"),
    [("id", "id"), ("t", "t"), ("age", None), ("script", "commentScript")],
)
def test_suffix_matches_only_whole_words_and_after_exact_names(requested_name, expected_name):
    slices = {name: ["a", "b"] for name in ("video_id", "language", "first_t", "commentScript")}
    column = find_slice_column(replace(make_split([0, 1], 2), slices=slices), requested_name)
    assert (column and column.name) == expected_name


@pytest.fixture
def expected_bias_aucs():
    """Write predictions to p.csv, and return Borkan et al.'s AUCs of "rude" for the slice script=geez."""
    create_toy_benchmark(90)
    rows = make_comment_rows(90)
    scores = np.random.default_rng(1).random(90).round(1)
    write_csv(
        "p.csv", [{"prediction": "rude", "prob_rude": score, "prob_kind": 1 - score} for score in scores]
    )
    is_rude = np.array([row["label"] == "rude" for row in rows])
    is_geez = np.array([row["script"] == "geez" for row in rows])
    masks = {"subgroup_auc": is_geez, "bpsn_auc": is_rude != is_geez, "bnsp_auc": is_rude == is_geez}
    return {name: roc_auc_score(is_rude[mask], scores[mask]) for name, mask in masks.items()}


@pytest.mark.parametrize("command", ["score", "leaderboard"])
def test_slice_bias_aucs_match_scikit_learn(cli, expected_bias_aucs, command):
    [record] = cli.json(f"{command} p.csv --data toy --by script")
    slice_record = record["tasks"]["tone"]["slices"]["script"]["geez"]
    assert slice_record["positive"] == "rude"
    assert {name: slice_record[name] for name in expected_bias_aucs} == pytest.approx(expected_bias_aucs)


def test_slice_bias_aucs_use_the_label_of_the_metric(cli, expected_bias_aucs):
    [record] = cli.json("score p.csv --data toy --by script --metric f1:kind")
    slice_record = record["tasks"]["tone"]["slices"]["script"]["geez"]
    assert slice_record["bnsp_auc"] == pytest.approx(expected_bias_aucs["bpsn_auc"])
