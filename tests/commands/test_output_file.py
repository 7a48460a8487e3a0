"""Writing a command's results with `--output`."""

import shutil
from pathlib import Path

import pytest

import harness
from harness.data.readers import open_table
from tests.helpers import create_toy_benchmark, make_toy_labels, read_csv, write_csv, write_prediction_file

LEADERBOARD = "leaderboard external --data toy"


@pytest.fixture
def external_predictions():
    """Write four prediction files, which rank in the order b, c, d, a."""
    create_toy_benchmark()
    systems = [("a", 12, "zero_shot"), ("b", 2, "few_shot"), ("c", 7, "zero_shot"), ("d", 9, "")]
    for name, error_count, prompt_type in systems:
        labels = make_toy_labels(30, range(error_count))
        write_prediction_file(f"external/{name}.json", labels, prompt_type=prompt_type)


@pytest.fixture
def invalid_prediction():
    create_toy_benchmark()
    write_prediction_file("a.json", ["Hm", *make_toy_labels(30)[1:]])


@pytest.mark.parametrize(
    ("extension", "output_format"), [("md", "markdown"), ("csv", "csv"), ("json", "json"), ("txt", "table")]
)
def test_extension_selects_format(cli, external_predictions, extension, output_format):
    path = Path(f"new/directory/t.{extension}")
    result = cli(f"{LEADERBOARD} --format {output_format} --output {path}")
    assert path.read_text(encoding="utf-8") == result.out
    assert f"Wrote {path}" in result.err


def test_extension_is_case_insensitive(external_predictions):
    results = harness.leaderboard("external", data="toy", output="t.TEX")
    assert Path("t.TEX").read_text(encoding="utf-8") == results.render("latex") + "\n"


def test_html_output_declares_encoding(external_predictions):
    harness.leaderboard("external", data="toy").write("t.html")
    assert 'charset="utf-8"' in Path("t.html").read_text(encoding="utf-8")


def test_xlsx_output_contains_records():
    harness.describe(data=create_toy_benchmark(), output=Path("t.xlsx"))
    table = open_table(Path("t.xlsx"), ["rows"])
    assert [int(row[table.get_column_index("rows")]) for row in table.read_rows()] == [40, 20, 30]


@pytest.mark.parametrize("command", ["score {0}/external", "compare {0}/external/a.json {0}/external/b.json"])
def test_output_is_independent_of_input_location_and_terminal(
    cli, external_predictions, command, monkeypatch
):
    shutil.copytree("external", "moved/external")
    for name in ("t.tex", "t.md"):
        cli(f"{command.format(Path.cwd())} --data toy --output {name}")
        monkeypatch.setenv("COLUMNS", "50")
        cli(f"{command.format('moved')} --data toy --output again/{name}")
        assert Path(name).read_bytes() == Path("again", name).read_bytes()


@pytest.mark.parametrize(
    ("output", "expected_message"),
    [
        ("t.pdf", ".tex, .md"),
        ("toy", "never overwritten"),
        ("toy/train.csv", "never overwritten"),
        ("toy/test.csv/t.tex", "not a writable directory"),
        ("words.txt --synonyms words.txt", "never overwritten"),
    ],
)
def test_invalid_output_is_rejected_before_any_request(cli, server, output, expected_message):
    Path("words.txt").write_text("fool clown\n")
    assert expected_message in cli.error(
        f"run --model gpt-4o --data {create_toy_benchmark()} --output {output}"
    )
    assert not server.calls


@pytest.mark.parametrize(
    "command",
    [LEADERBOARD, "compare external/a.json external/deep --data toy", "score -p external --data toy"],
)
def test_prediction_file_is_not_overwritten(cli, external_predictions, command):
    write_csv("external/deep/e.csv", [{"id": f"s{index}", "prediction": "kind"} for index in range(30)])
    Path("link.json").symlink_to("external/a.json")
    for output in ("external/a.json", "external/deep/e.csv", "link.json"):
        assert "never overwritten" in cli.error(f"{command} --output {output}")


def test_earlier_output_in_source_directory_is_replaced(cli, external_predictions):
    write_csv("external/deep/e.csv", [{"id": f"s{index}", "prediction": "kind"} for index in range(30)])
    for output in ["external/leaderboard.csv", "external/leaderboard.json"] * 2:
        assert f"Wrote {output}" in cli(f"{LEADERBOARD} --output {output}").err


def test_benchmark_containing_prediction_file_is_not_overwritten(cli):
    write_prediction_file(create_toy_benchmark() / "predictions/a.json", make_toy_labels(30))
    assert "never overwritten" in cli.error("leaderboard toy/predictions --output toy/test.csv")


def test_audit_output_in_data_format_exports_rows(cli, invalid_prediction):
    cli("audit a.json --data toy --output rows.csv")
    assert [row["answer"] for row in read_csv("rows.csv")] == ["Hm"]


def test_audit_writes_tables_and_export_together(invalid_prediction):
    harness.audit("a.json", data="toy", output="t.md", export="rows.csv")
    assert "by cause" in Path("t.md").read_text(encoding="utf-8")
    assert len(read_csv("rows.csv")) == 1


def test_same_path_for_two_outputs_is_rejected(cli, invalid_prediction):
    assert "two outputs" in cli.error("audit a.json --data toy --output x.csv --export x.csv")


def test_quiet_score_still_writes_output(cli, external_predictions):
    assert not cli("score external/a.json --data toy --quiet --output t.md").out
    assert "Macro-F1" in Path("t.md").read_text(encoding="utf-8")
