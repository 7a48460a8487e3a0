"""External prediction files without a header row."""

from pathlib import Path

import pytest

from tests.helpers import create_toy_benchmark, make_toy_labels, write_csv

LINES = list("1001010101")  # The first two are wrong.


@pytest.fixture(autouse=True)
def coded_data(isolated_environment):
    write_csv("data/test.csv", [{"text": f"note {index}", "label": index % 2} for index in range(10)])


def get_task_scores(cli, lines, options="", filename="system.txt", data="data"):
    Path(filename).write_text("".join(f"{line}\n" for line in lines))
    [row] = cli.json(f"score {filename} --data {data} {options}")
    [scores] = row["tasks"].values()
    return scores


@pytest.mark.parametrize("filename", ["system.txt", "system.csv", "system.pred"])
@pytest.mark.parametrize("options", ["", "--header prediction", "--prediction-column 1"])
def test_one_label_per_line_is_scored_in_order(cli, options, filename):
    assert get_task_scores(cli, LINES, options, filename)["accuracy"] == 0.8


def test_blank_line_is_an_invalid_prediction(cli):
    scores = get_task_scores(cli, [*LINES[:4], "", *LINES[5:], ""])
    assert (scores["accuracy"], scores["invalid_rate"]) == (0.7, 0.1)


def test_extra_blank_lines_are_skipped(cli):
    assert get_task_scores(cli, ["", *LINES[:4], "", *LINES[4:], ""])["accuracy"] == 0.8


@pytest.mark.parametrize(
    ("lines", "expected_cause"),
    [([*LINES[:9], ""], "has 9 rows"), (["0", *LINES], "has 11 rows"), (["bert", *LINES[:9]], "--header")],
)
def test_wrong_line_count_is_rejected(cli, lines, expected_cause):
    Path("system.txt").write_text("\n".join(lines) + "\n")
    assert expected_cause in cli.error("score system.txt --data data")


def test_numbered_header_of_pandas_is_not_a_prediction(cli):
    assert get_task_scores(cli, ["0", *LINES], "--prediction-column 0", "system.csv")["accuracy"] == 0.8


def test_header_flag_reads_an_invalid_first_line(cli):
    assert get_task_scores(cli, ["unsure", *LINES[1:]], "--header prediction")["invalid_rate"] == 0.1


def test_coded_lines_are_translated_by_map(cli):
    lines = [int(label == "rude") for label in make_toy_labels(30)]
    assert get_task_scores(cli, lines, "--map 1=rude,0=kind", data=create_toy_benchmark())["accuracy"] == 1


def test_header_flag_names_several_columns(cli):
    lines = [f"s{index}\t{label}" for index, label in enumerate(make_toy_labels(30))][::-1]
    assert get_task_scores(cli, lines, "--header id,prediction", data=create_toy_benchmark())["accuracy"] == 1


def test_header_flag_with_text_and_label_applies_to_the_data(cli):
    Path("data/test.csv").write_text("".join(f"note {index},{index % 2}\n" for index in range(10)))
    assert get_task_scores(cli, LINES, "--header text,label")["accuracy"] == 0.8
