"""`harness leaderboard`: the grouping, ranking and marking of runs."""

import shutil
from pathlib import Path

import pytest

import harness
from tests.commands.report.report_runs import ScriptedProvider
from tests.helpers import (
    create_toy_benchmark,
    make_toy_labels,
    respond_with_gold_label,
    write_prediction_file,
)
from tests.loopback.responses import MockResponse, make_token_logprobs


@pytest.fixture
def ranked_files():
    """The directory `p`, with the best system, a tied one, and a worse one of another method."""
    create_toy_benchmark(120)
    write_prediction_file("p/best.json", make_toy_labels(120, range(10)), prompt_type="few_shot")
    write_prediction_file("p/tied.json", make_toy_labels(120, range(10, 22)), prompt_type="few_shot")
    write_prediction_file("p/worse.json", ["?"] * 50 + make_toy_labels(120)[50:], prompt_type="zero_shot")


@pytest.fixture
def markdown_rows(cli, ranked_files):
    """The rows of the leaderboard of `ranked_files`, by model name."""
    lines = cli("leaderboard p --data toy --format markdown").out.splitlines()
    return {line.split()[1]: line for line in lines if line.startswith("|")}


@pytest.fixture
def run_paths(cli, server):
    """The paths of a run on all samples and of one with `--limit`. A third run has another temperature."""
    command = f"run --model gpt-4o --data {create_toy_benchmark()}"
    [full_record] = cli.json(command)
    cli(f"{command} --temperature 1")
    [limited_record] = cli.json(f"{command} --limit 10")
    return full_record["path"], limited_record["path"]


def test_best_score_is_bold_and_italic(markdown_rows):
    assert "***" in markdown_rows["best"]


def test_tied_score_has_only_a_dagger(markdown_rows):
    assert "†" in markdown_rows["tied"]
    assert "*" not in markdown_rows["tied"]


def test_best_score_of_another_method_is_only_italic(markdown_rows):
    assert " *" in markdown_rows["worse"]
    assert "**" not in markdown_rows["worse"]
    assert "†" not in markdown_rows["worse"]


def test_high_invalid_rate_has_a_double_dagger(markdown_rows):
    assert "41.7%‡" in markdown_rows["worse"]


def test_ranks_span_all_methods(cli, ranked_files):
    assert [record["rank"] for record in cli.json("leaderboard p --data toy")] == [3, 1, 2]


def test_equal_scores_are_sorted_by_shot_count():
    runs = harness.run(lambda messages: "kind", data=create_toy_benchmark(6), shots=[10, 2])
    assert [record["shots"] for record in harness.leaderboard(runs).records] == [2, 10]


def test_each_task_is_averaged_over_the_runs_that_have_it(cli, server):
    server.respond = lambda call: (
        respond_with_gold_label(call) if call.body["seed"] == 0 and "rude" in call.labels else None
    )
    command = f"run --model gpt-4o --data {create_toy_benchmark(two_tasks=True)}"
    [two_task_run] = cli.json(command)
    [tone_run] = cli.json(command, "--task", "tone", "--seed", 1)
    cli(command, "--task", "tone")
    [record] = cli.json("leaderboard")
    expected_tone = (1 + tone_run["tasks"]["tone"]["macro_f1"]) / 2
    expected_size = two_task_run["tasks"]["size"]["macro_f1"]
    task_scores = [task["macro_f1"] for task in record["tasks"].values()]
    assert task_scores == pytest.approx([expected_tone, expected_size])
    assert tone_run["score"] is None
    assert record["score"] == pytest.approx((expected_tone + expected_size) / 2)
    assert record["path"] is None


def test_runs_on_different_samples_get_separate_leaderboards(cli, run_paths):
    result = cli("leaderboard")
    assert result.out.count("Leaderboard:") == 2
    assert "ranked separately" in result.err
    assert "temperature=1)" in result.out


def test_limit_option_prefers_the_run_with_that_limit(cli, run_paths):
    full_path, limited_path = run_paths
    paths = [record["path"] for record in cli.json("leaderboard --limit 10")]
    assert len(paths) == 2
    assert limited_path in paths
    assert full_path not in paths


def test_compare_rejects_runs_on_different_samples(cli, run_paths):
    assert "different data" in cli.error("compare", *run_paths)


def test_compare_pairs_samples_by_id(cli):
    create_toy_benchmark(300)
    path_a = write_prediction_file("a.json", make_toy_labels(300, range(100)))
    path_b = write_prediction_file("b.json", make_toy_labels(300, [*range(12, 100), 200]))
    [record] = cli.json("compare --data toy", path_a, path_b)
    assert record["fixed"] == [f"s{index}" for index in range(12)]
    assert record["broken"] == ["s200"]
    # The two confidence intervals overlap widely, so only a paired test detects the difference.
    assert record["delta"] > 0
    assert record["p"] < 0.01
    assert record["ci"][0] > 0


def test_note_names_a_label_excluded_from_macro_f1(cli, server):
    server.respond = respond_with_gold_label
    output = cli(f"run --model gpt-4o --data {create_toy_benchmark(1)}").out
    assert "100.00" in output
    assert "the average excludes 'kind'" in output


def test_runs_with_different_context_values_are_not_repeats(cli, server):
    command = f"run --model gpt-4o --data {create_toy_benchmark()} --context title"
    cli(command)
    Path("toy/test.csv").write_text(Path("toy/test.csv").read_text().replace("On being", "About the"))
    cli(command)
    assert [record["repeats"] for record in cli.json("leaderboard")] == [1, 1]


def test_benchmark_is_selected_by_name_without_its_files(cli):
    for directory, sample_count in (("first", 30), ("second", 12)):
        benchmark_path = create_toy_benchmark(sample_count, directory=directory) / "benchmark.toml"
        benchmark_path.write_text(benchmark_path.read_text().replace('"toy"', f'"{directory}-set"'))
        cli(f"train --model majority --data {directory}")
        shutil.rmtree(directory)
    write_prediction_file("external.json", make_toy_labels(12))
    records = cli.json("leaderboard runs external.json --benchmark second-set")
    assert [record["tasks"]["tone"]["n"] for record in records] == [12, 12]
    assert "There is no benchmark 'third-set'" in cli.error("leaderboard --benchmark third-set")


def test_cost_column_includes_custom_models_and_partly_paid_cascades(server):
    server.respond = lambda call: MockResponse("kind", logprobs=[make_token_logprobs(kind=0.7, rude=0.3)])
    harness.run("gpt-4o", escalate=lambda messages: "rude", share=0.5, data=create_toy_benchmark(6))
    harness.run(ScriptedProvider("custom", error_count=0, price=0.002), data="toy")
    harness.train("majority", data="toy")
    results = harness.leaderboard(cost=True)
    costs = [row[-1].value for row in results.tables[0].cells]
    assert costs == [record["cost_per_1000"] or None for record in results.records]
    assert costs.count(None) == 1


def test_learning_curve_marks_the_sizes_with_one_seed():
    table = harness.train("majority", data=create_toy_benchmark(6), train_size=[8, 16]).tables[-1]
    assert table.title.startswith("Learning curve")
    assert table.note_texts[-1].startswith("¶")
    assert [str(row[table.header.index("Runs")]) for row in table.rows] == ["1¶", "1¶"]
