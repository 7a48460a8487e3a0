from pathlib import Path

import numpy as np
import pytest

from tests.helpers import write_csv

# The votes of annotators a, b and c on each row: 1 is "rude", 0 is "kind" and "" is no vote.
VOTES = [(1, 1, 1), (1, 1, 0), (0, 0, 0), (0, 1, 0), (0, 0, ""), (1, 0, "")] * 5
ANNOTATORS = 'annotators = ["a", "b", "c"]'
EXPECTED_LABEL_COUNTS = {
    f"{ANNOTATORS}\nvalues = [1, 0]": {"rude": 10, "kind": 15},  # A tie is unlabelled.
    f"{ANNOTATORS}\nthreshold = 1": {"rude": 20, "kind": 10},
    f"{ANNOTATORS}\nthreshold = 0.5": {"rude": 15, "kind": 15},
    'column = "count"\nthreshold = 2\nvoters = "voters"': {"rude": 10, "kind": 20},
    'column = "count"\nthreshold = 0.5\nvoters = "voters"': {"rude": 15, "kind": 15},
    'column = "fraction"\nthreshold = 2\nvoters = "voters"': {"rude": 10, "kind": 20},
}


def create_vote_benchmark(task_keys):
    """Write `VOTES` per annotator, as counts and as fractions, and return the benchmark file's name."""
    rows = []
    for index, row_votes in enumerate(VOTES):
        votes = [vote for vote in row_votes if vote != ""]
        totals = {"count": sum(votes), "voters": len(votes), "fraction": sum(votes) / len(votes)}
        rows.append({"id": index, "text": f"t{index}", **dict(zip("abc", row_votes, strict=True)), **totals})
    write_csv("votes.csv", rows)
    Path("votes.toml").write_text(
        'name = "v"\n[data]\ntest = "votes.csv"\n[columns]\nid = "id"\n'
        f'[tasks.t]\nlabels = ["rude", "kind"]\n{task_keys}'
    )
    return "votes.toml"


@pytest.mark.parametrize(("task_keys", "expected"), EXPECTED_LABEL_COUNTS.items())
def test_gold_labels_are_aggregated_from_votes(cli, task_keys, expected):
    assert cli.json("data --benchmark", create_vote_benchmark(task_keys))[0]["labels"]["t"] == expected


@pytest.mark.parametrize("task_keys", EXPECTED_LABEL_COUNTS)
def test_vote_table_without_rows_is_reported_as_empty(cli, task_keys):
    benchmark = create_vote_benchmark(task_keys)
    Path("votes.csv").write_text("id,text,a,b,c,count,voters,fraction")
    assert "empty" in cli.error("data --benchmark", benchmark)


def test_more_votes_than_voters_are_rejected(cli):
    benchmark = create_vote_benchmark('column = "count"\nthreshold = 2\nvoters = 2')
    assert "row 1" in cli.error("data --benchmark", benchmark)


@pytest.fixture(
    params=[
        f"{ANNOTATORS}\nthreshold = 0.5",
        'column = "fraction"\nthreshold = 0.5',
        'column = "fraction"\nthreshold = 0.5\nvoters = "voters"',
    ]
)
def constant_prediction_scores(request, cli):
    """The task's scores for a prediction of "rude", with probability 0.75, on every row."""
    write_csv("p.csv", [{"prediction": "rude", "prob_rude": 0.75, "prob_kind": 0.25} for _ in VOTES])
    [record] = cli.json("score p.csv --benchmark", create_vote_benchmark(request.param))
    return record["tasks"]["t"]


def test_unanimous_and_disputed_rows_are_scored_separately(constant_prediction_scores):
    unanimous, disputed = constant_prediction_scores["unanimous"], constant_prediction_scores["disputed"]
    assert (unanimous["n"], round(unanimous["accuracy"], 3)) == (15, 0.333)
    assert (disputed["n"], round(disputed["accuracy"], 3)) == (15, 0.667)


def test_vote_distance_is_the_mean_absolute_difference_from_the_vote_fractions(constant_prediction_scores):
    vote_fractions = np.array([1, 2 / 3, 0, 1 / 3, 0, 0.5])
    assert constant_prediction_scores["vote_distance"] == pytest.approx(np.abs(vote_fractions - 0.75).mean())


def test_run_stores_the_votes(cli, server):
    benchmark = create_vote_benchmark(f"{ANNOTATORS}\nthreshold = 1")
    [record] = cli.json("run --model gpt-4o --limit 20 --benchmark", benchmark)
    expected = record["tasks"]["t"]["disputed"]
    assert expected is not None
    Path("votes.csv").unlink()
    assert cli.json("score")[0]["tasks"]["t"]["disputed"] == expected


@pytest.mark.parametrize(("key_column", "key_format"), [("id", "{}"), ("text", "t{}")])
def test_predictions_for_tied_rows_are_excluded(cli, key_column, key_format):
    rows = [{key_column: key_format.format(index), "prediction": "rude"} for index in reversed(range(30))]
    benchmark = create_vote_benchmark(f"{ANNOTATORS}\nvalues = [1, 0]")
    [record] = cli.json("score", write_csv("p.csv", rows), "--benchmark", benchmark)
    assert (record["tasks"]["t"]["n"], record["tasks"]["t"]["accuracy"]) == (25, 0.4)
