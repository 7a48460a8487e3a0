import pytest

from tests.helpers import create_toy_benchmark, make_toy_labels, write_csv, write_prediction_file


@pytest.mark.parametrize("filename", ["p.csv", "p.json"])
def test_raw_responses_point_to_reparse(cli, filename):
    labels = make_toy_labels(30)
    cells = [*(f"{label}. It is about the cook." for label in labels[:12]), *labels[12:]]
    write_csv("p.csv", [{"prediction": cell} for cell in cells])
    write_prediction_file("p.json", cells)
    command = f"score {filename} --data {create_toy_benchmark()} --format json"

    result = cli(command)
    assert result.json[0]["tasks"]["tone"]["invalid_rate"] == 0.4
    assert f"{filename}: 12 predictions" in result.err
    assert "--reparse" in result.err
    reparsed_result = cli(command, "--reparse")
    assert (reparsed_result.json[0]["score"], reparsed_result.err) == (1, "")


def test_unparsable_responses_do_not_point_to_reparse(cli):
    write_csv("p.csv", [{"prediction": cell} for cell in ["Hm", *make_toy_labels(30)[1:]]])
    assert "--reparse" not in cli(f"score p.csv --data {create_toy_benchmark()}").err
