"""External prediction files in TiALD's JSON format."""

import json
import shutil
from pathlib import Path

import pytest

from tests.helpers import (
    create_toy_benchmark,
    make_toy_labels,
    respond_with_gold_label,
    write_prediction_file,
)


def test_all_tiald_files_match_official_scorer(cli, shared_data):
    directory = shared_data / "tiald"
    official_scores = json.loads((directory / "stand-in" / "official-scores.json").read_text())
    rows = cli.json(f"score {directory}/predictions --data {directory}/stand-in")
    scores = {
        Path(row["path"]).relative_to(directory / "predictions").as_posix(): row["tasks"] for row in rows
    }
    assert len(scores) == 79
    assert scores.keys() == official_scores.keys()
    for name, expected_by_task in official_scores.items():
        assert scores[name].keys() == expected_by_task.keys()
        for task, expected in expected_by_task.items():
            actual = scores[name][task] | {"invalid_count": scores[name][task]["invalid_rate"] * 900}
            assert {key: actual[key] for key in expected} == pytest.approx(expected, abs=1e-9)


@pytest.fixture
def tiald_data(shared_data):
    """The --data option for p.json, which is a copy of one of TiALD's prediction files."""
    source = shared_data / "tiald/predictions/open-source-llms/predictions_llama_few_title_1.json"
    shutil.copyfile(source, "p.json")
    return f"--data {shared_data}/tiald/stand-in"


def get_value_types(value):
    if isinstance(value, dict):
        return {key: get_value_types(child) for key, child in value.items()}
    return type(value)


def test_tiald_flags_write_tiald_keys(cli, tiald_data):
    original = json.loads(Path("p.json").read_text())
    assert cli(f"score -p p.json -o m.json -a -q {tiald_data}").out == ""
    metrics = json.loads(Path("m.json").read_text())
    appended = json.loads(Path("p.json").read_text())
    assert get_value_types(appended) == get_value_types(original)
    assert appended == original | metrics
    assert metrics["invalid_predictions"] == original["invalid_predictions"]


def test_output_file_cannot_be_the_prediction_file(cli, tiald_data):
    message = cli.error(f"score --prediction_file p.json --output_file p.json {tiald_data}")
    assert "never overwritten" in message


def test_tiald_file_is_sliced_by_script(cli, tiald_data):
    assert "geez" in cli(f"score p.json {tiald_data} --by script").out


def test_labels_are_scored_as_given_unless_reparsed(cli):
    create_toy_benchmark()
    path = write_prediction_file("p.json", ["RUDE", *make_toy_labels(30)[1:]])
    responses = {"tone_predictions_responses": {"s0": "**rude**", "s1": "Hm"}}
    path.write_text(json.dumps(json.loads(path.read_text()) | responses))
    assert cli.json("audit p.json --data toy")[0]["commonest"][0]["id"] == "s0"
    [reparsed_audit] = cli.json("audit p.json --data toy --reparse")
    assert [response["id"] for response in reparsed_audit["commonest"]] == ["s1"]


def test_missing_predictions_count_as_invalid(cli):
    write_prediction_file("p.json", make_toy_labels(27))
    [row] = cli.json(f"score p.json --data {create_toy_benchmark()} -o m.json", status=1)
    assert row["complete"] is False
    assert (row["tasks"]["tone"]["invalid_rate"], row["tasks"]["tone"]["n"]) == (0.1, 30)
    assert json.loads(Path("m.json").read_text())["missing_predictions"] == {"tone": ["s27", "s28", "s29"]}


def test_file_with_missing_predictions_is_not_ranked(cli):
    write_prediction_file("p.json", make_toy_labels(27))
    write_prediction_file("complete.json", make_toy_labels(30, {1}), model_name="complete-model")
    result = cli(f"leaderboard p.json complete.json --data {create_toy_benchmark()}")
    assert "not ranked: p.json" in result.err
    assert "complete-model" in result.out
    assert "\np " not in result.out


def test_copy_of_run_predictions_scores_like_the_run(cli, server):
    server.respond = respond_with_gold_label
    [row] = cli.json(f"run --model gpt-4o --shots 2 --data {create_toy_benchmark()} --limit 9")
    shutil.copy(Path(row["path"], "predictions.json"), "copy.json")
    [copied_row] = cli.json("score copy.json --data toy")
    for key in ("model", "shots", "limit", "score", "signature"):
        assert copied_row[key] == row[key]


def test_unrecognized_labels_need_label_map(cli):
    create_toy_benchmark()
    write_prediction_file("p.json", [int(label == "rude") for label in make_toy_labels(30)])
    assert "it has '1', '0'" in cli("score p.json --data toy").err
    result = cli("score p.json --data toy --map 1=rude,0=kind --format json")
    assert result.json[0]["score"] == 1
    assert not result.err


@pytest.mark.parametrize(
    ("content", "expected_cause"),
    [
        ('{"tone_predictions": {"s0": "ru', "not valid JSON"),
        ('{"config": {}}', "no predictions"),
        ('{"tone_predictions": ["rude"]}', "not an object"),
        ('{"tone_predictions": {"x": "rude"}}', "other data"),
        ('{"mood_predictions": {"s0": "rude"}}', "not a task of toy"),
    ],
)
def test_invalid_file_error_names_file_and_cause(cli, content, expected_cause):
    Path("p.json").write_text(content)
    message = cli.error(f"score p.json --data {create_toy_benchmark()}")
    assert "p.json" in message
    assert expected_cause in message
