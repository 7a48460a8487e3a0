"""Ties with the best system, and rankings over several benchmarks."""

import pytest

import harness
from tests.helpers import (
    create_toy_benchmark,
    make_toy_labels,
    read_csv,
    respond_with_gold_label,
    write_prediction_file,
)

TEXTCLASS_COLUMNS = {"f1:toxic": "f1_toxic", "macro_f1": "macro_f1", "accuracy": "accuracy"}


def test_tie_with_the_best_is_holm_corrected_over_the_systems(cli):
    create_toy_benchmark(200)
    write_prediction_file("p/best.json", make_toy_labels(200))
    write_prediction_file("p/next.json", make_toy_labels(200, range(7)))
    command = "leaderboard p --data toy --metric accuracy"
    assert not cli.json(command)[1]["tied_with_best"]
    for index in range(5):
        write_prediction_file(f"p/close{index}.json", make_toy_labels(200, [index]))
    assert all(entry["tied_with_best"] for entry in cli.json(command))


def test_mean_over_benchmarks_requires_a_run_on_every_benchmark(cli, server):
    for name, sample_count in (("one", 30), ("two", 60)):
        path = create_toy_benchmark(sample_count, directory=name) / "benchmark.toml"
        path.write_text(path.read_text().replace('"toy"', f'"{name}"\nabout = "{name}"'))
        server.respond = respond_with_gold_label if name == "one" else lambda call: "kind"
        cli(f"run --model gpt-4o --data {name} --shots 2")
    cli("run --model gpt-4.1 --data one")
    means = [(entry["model"], entry["mean"]) for entry in cli.json("leaderboard --metric accuracy")]
    assert means.count(("gpt-4o", pytest.approx(5 / 6))) == 2
    assert ("gpt-4.1", None) in means
    assert "Systems by benchmarks" in cli("leaderboard").out


@pytest.fixture(scope="module")
def textclass_results(shared_data):
    """The leaderboard of the TextClass prediction files, by metric."""
    return {
        metric: harness.leaderboard(shared_data / "textclass", metric=metric, prediction_column="annotation")
        for metric in TEXTCLASS_COLUMNS
    }


def test_textclass_scores_match_the_published_scores(shared_data, textclass_results):
    published_rows = read_csv(shared_data / "textclass/scores.csv")
    for metric, column in TEXTCLASS_COLUMNS.items():
        records = textclass_results[metric].records
        scores = {(record["benchmark"][-2:], record["model"]): record["score"] for record in records}
        expected = {(row["language"], row["model"]): float(row[column]) for row in published_rows}
        assert scores == pytest.approx(expected, abs=1e-6)


def test_textclass_table_averages_each_model_over_the_languages(textclass_results):
    table = textclass_results["accuracy"].tables[-1]
    assert (len(table.rows), len(table.header)) == (8, 5)
    for _, *language_cells, mean_cell in table.cells:
        assert mean_cell.value == pytest.approx(sum(cell.value for cell in language_cells) / 3)
