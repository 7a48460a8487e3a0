"""A trained model on other data: matching its labels by name, or through --map."""

import pytest

from tests.helpers import create_toy_benchmark, make_comment_rows, read_csv, write_csv
from tests.training.helpers import read_probabilities

MAP_FLAG = "--map mild=rude,HARSH=rude,fine=kind"


@pytest.fixture
def toy_model(cli):
    """The path of a run that was trained on the toy benchmark. other.csv has its labels in upper case."""
    write_csv("other.csv", [row | {"label": row["label"].upper()} for row in make_comment_rows(30, 900)])
    return cli.json(f"train --model tfidf --data {create_toy_benchmark(train=90)}")[0]["path"]


def test_model_scores_other_data_with_same_labels(cli, toy_model):
    assert cli.json(f"run --model {toy_model} --data other.csv --split all")[0]["score"] > 0.9


def test_model_rejects_its_training_split(cli, toy_model):
    assert "was trained on" in cli.error(f"run --model {toy_model} --data toy --split train")


def test_model_rejects_data_with_other_labels(cli, toy_model):
    assert "do not match" in cli.error(f"run --model {toy_model} --data other.csv --label-column size")


def test_pretrained_classifier_labels_are_matched_by_name(cli, tiny_models):
    command = f"run --data {create_toy_benchmark()} --model"
    [run] = cli.json(command, tiny_models.create_classifier("RUDE", "KIND"))
    [reversed_run] = cli.json(command, tiny_models.create_classifier("KIND", "RUDE"))
    assert read_probabilities(run) == pytest.approx(read_probabilities(reversed_run)[:, ::-1])


def test_pretrained_classifier_with_default_label_names_is_rejected(cli, tiny_models):
    model = tiny_models.create_classifier("LABEL_0", "LABEL_1")
    assert "'LABEL_0', 'LABEL_1'" in cli.error(f"run --data {create_toy_benchmark()} --model {model}")


@pytest.fixture
def three_label_model(cli):
    """The path of a run whose labels are `fine` for kind texts, and `mild` or `harsh` for rude ones."""
    create_toy_benchmark()
    rude_label_by_size = {"short": "mild", "long": "harsh"}
    rows = [
        {"text": row["text"], "label": "fine" if row["label"] == "kind" else rude_label_by_size[row["size"]]}
        for row in make_comment_rows(120, 500)
    ]
    return cli.json(f"train --model tfidf --data {write_csv('three.csv', rows)}")[0]["path"]


def test_label_mismatch_error_suggests_map(cli, three_label_model):
    message = cli.error(f"run --model {three_label_model} --data toy")
    assert "--map fine=LABEL,harsh=LABEL,mild=LABEL" in message


def test_mapped_model_is_scored_by_slice(cli, three_label_model):
    [run] = cli.json(f"run --model {three_label_model} --data toy {MAP_FLAG} --by script")
    assert run["score"] > 0.9
    assert set(run["tasks"]["tone"]["slices"]["script"]) == {"geez", "latin"}


def test_map_sums_probabilities_of_merged_labels(cli, three_label_model):
    cli(f"predict --model {three_label_model} --data toy/test.csv --output unmapped.csv")
    expected = [
        float(row["label_prob_mild"]) + float(row["label_prob_harsh"]) for row in read_csv("unmapped.csv")
    ]

    [run] = cli.json(f"run --model {three_label_model} --data toy {MAP_FLAG}")
    assert read_probabilities(run)[:, 0] == pytest.approx(expected, abs=1e-5)
    cli(f"predict --model {three_label_model} --data toy/test.csv --output mapped.csv {MAP_FLAG}")
    assert [float(row["label_prob_rude"]) for row in read_csv("mapped.csv")] == pytest.approx(
        expected, abs=1e-5
    )


def test_only_different_maps_are_separate_systems(cli, three_label_model):
    for flag in (MAP_FLAG, "--map fine=Kind,harsh=rude,mild=rude", "--map mild=kind,harsh=rude,fine=kind"):
        cli(f"run --model {three_label_model} --data toy {flag}")
    first_name, second_name = [row["name"] for row in cli.json("leaderboard --data toy")]
    assert "mild=rude" in first_name
    assert "mild=kind" in second_name


def test_invalid_map_error_names_cause(cli, three_label_model):
    expected_cause_by_map = {
        "mild=rude": "fine=LABEL,harsh=LABEL.",
        "mlid=rude": "'mlid'",
        "mild=rud": "'rud'",
        "mild": "FROM=TO",
    }
    for label_map, expected_cause in expected_cause_by_map.items():
        assert expected_cause in cli.error(f"run --model {three_label_model} --data toy --map {label_map}")


def test_map_is_rejected_for_prompted_model(cli, server):
    assert "trained models" in cli.error(f"run --model gpt-4o --data {create_toy_benchmark()} {MAP_FLAG}")
    assert not server.calls


def test_map_is_rejected_for_stored_run(cli, three_label_model):
    assert "external prediction files" in cli.error(f"score {three_label_model} {MAP_FLAG}")
