"""The columns and cells of external prediction tables."""

from pathlib import Path

import pytest

from tests.helpers import create_toy_benchmark, make_comment_rows, make_toy_labels, write_csv


def test_davidson_files_reproduce_study_scores(cli, shared_data):
    directory = shared_data / "davidson"
    rows = cli.json(f"score {directory}/predictions --benchmark davidson --data {directory}")
    metrics = ("macro_f1", "accuracy", "weighted_f1")
    scores = {
        row["model"]: tuple(round(row["tasks"]["offence"][name], 4) for name in metrics) for row in rows
    }
    assert scores == {
        "bert-augmented": (0.7827, 0.9110, 0.9128),
        "bert": (0.7717, 0.9018, 0.9068),
        "majority": (0.2909, 0.7743, 0.6759),
        "tfidf": (0.6595, 0.8951, 0.8778),
    }
    assert rows[0]["tasks"]["offence"]["ci"] == pytest.approx([0.761, 0.804], abs=0.003)


def test_davidson_augmentation_gain_is_not_significant(cli, shared_data):
    directory = shared_data / "davidson"
    files = f"{directory}/predictions/bert.csv {directory}/predictions/bert-augmented.csv"
    [comparison] = cli.json(f"compare {files} --benchmark davidson --data {directory}")
    assert [comparison["delta"], *comparison["ci"]] == pytest.approx([0.011, -0.003, 0.025], abs=0.001)
    assert 0.11 < comparison["p"] < 0.17


@pytest.mark.parametrize(
    ("content", "expected_cause"),
    [
        ("prediction\nrude\n", "1 rows, but"),
        ("id,prediction\n", "no rows"),
        ("id,prediction\ns0,rude\ns0,kind\n", "duplicate id"),
        ("true_label,prediction\n" + "rude,rude\n" * 30, "disagrees"),
        (
            "text,label\n" + "".join(f"x,{label}\n" for label in make_toy_labels(30)),
            "no column of predictions",
        ),
    ],
)
def test_invalid_table_error_names_file_and_cause(cli, content, expected_cause):
    Path("p.csv").write_text(content)
    message = cli.error(f"score p.csv --data {create_toy_benchmark()}")
    assert "p.csv" in message
    assert expected_cause in message


def test_unrecognized_labels_need_label_map(cli):
    create_toy_benchmark()
    write_csv("p.csv", [{"prediction": int(label == "rude")} for label in make_toy_labels(30)])
    assert "it has '1', '0'" in cli("score p.csv --data toy").err
    result = cli("score p.csv --data toy --map 1=rude,0=kind --format json")
    assert result.json[0]["score"] == 1
    assert not result.err


def write_probability_table(rude_cells, kind_cells):
    """Write correct predictions, and return the command that scores them.

    Each argument is the pair (prob_rude, prob_kind) for the rows with that label.
    """
    cells_by_label = {"rude": rude_cells, "kind": kind_cells}
    rows = [
        {"prediction": label, "prob_rude": cells_by_label[label][0], "prob_kind": cells_by_label[label][1]}
        for label in make_toy_labels(30)
    ]
    return f"score {write_csv('p.csv', rows)} --data {create_toy_benchmark()}"


@pytest.mark.parametrize("cells", [(0.8, 0.2), ("0,8", "0,2"), (80, 20), ("80%", "20%")])
def test_probabilities_are_parsed_in_spreadsheet_notations(cli, cells):
    scores = cli.json(write_probability_table(cells, cells[::-1]))[0]["tasks"]["tone"]
    assert (scores["auroc"], scores["ece"]) == pytest.approx((1, 0.2))


def test_missing_probabilities_are_allowed(cli):
    [row] = cli.json(write_probability_table(("NA", ""), (0.3, 0.7)))
    assert row["tasks"]["tone"]["ece"] == pytest.approx(0.3)


def test_non_numeric_probability_is_rejected(cli):
    assert "'inf' in 'prob_kind', at data row 2" in cli.error(write_probability_table((1, 0), (0, "inf")))


@pytest.mark.parametrize("cells", [(-1, -3), (7, 2)])
def test_logits_are_ignored_with_warning(cli, cells):
    result = cli(write_probability_table(cells, cells[::-1]), "--format", "json")
    [row] = result.json
    assert "not all from 0 to 1" in result.err
    assert row["score"] == 1
    assert "ece" not in row["tasks"]["tone"]


def test_missing_rows_get_no_probabilities(cli):
    """The file's ids are floats such as 100.0, as a spreadsheet exports them."""
    write_csv("data/test.csv", [row | {"id": index} for index, row in enumerate(make_comment_rows(30), 100)])
    probabilities = {"rude": {"prob_rude": 1, "prob_kind": 0}, "kind": {"prob_rude": 0, "prob_kind": 1}}
    rows = [
        {"id": f"{index}.0", "prediction": label, **probabilities[label]}
        for index, label in enumerate(make_toy_labels(20), 100)
    ]
    write_csv("p.csv", rows)
    scores = cli.json("score p.csv --data data --id-column id", status=1)[0]["tasks"]["label"]
    assert (scores["missing"], scores["auroc"], scores["ece"]) == (10, 1, 0)


def test_label_map_applies_to_predictions_gold_and_probabilities(cli):
    probabilities = {
        "fine": {"prob_fine": 0.8, "prob_mild": 0.1, "prob_harsh": 0.1},
        "mild": {"prob_fine": 0.4, "prob_mild": 0.5, "prob_harsh": 0.1},
        "harsh": {"prob_fine": 0.4, "prob_mild": 0.1, "prob_harsh": 0.5},
    }
    rude_label_by_size = {"short": "mild", "long": "harsh"}
    labels = [
        "fine" if row["label"] == "kind" else rude_label_by_size[row["size"]] for row in make_comment_rows(30)
    ]
    write_csv("p.csv", [{"gold": label, "prediction": label, **probabilities[label]} for label in labels])
    [row] = cli.json(f"score p.csv --data {create_toy_benchmark()} --map mild=rude,HARSH=rude,fine=kind")
    scores = row["tasks"]["tone"]
    assert (scores["macro_f1"], scores["auroc"]) == (1, 1)
    assert scores["ece"] == pytest.approx(0.4 / 3 + 0.2 * 2 / 3)
