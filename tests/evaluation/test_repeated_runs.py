"""The variance from seeds, rotated few-shot examples and prompt templates, in intervals and in tables."""

from dataclasses import replace
from pathlib import Path
from statistics import stdev

import numpy as np
import pytest

from harness.commands.leaderboard.prompt_sensitivity import (
    build_prompt_sensitivity_tables,
    compute_prompt_sensitivities,
)
from harness.core.config import Metric, ScoringSpec
from harness.core.system import (
    BASELINE_METHOD,
    FEW_SHOT_METHOD,
    ModelId,
    PromptIdentity,
    System,
    TrainingIdentity,
)
from harness.evaluation.metric_estimates import (
    compute_metric_differences,
    estimate_run_group_metrics,
    find_unmeasured_variance_source,
)
from harness.evaluation.ranking import build_leaderboards
from harness.evaluation.run_groups import RunGroup
from harness.evaluation.scores import score_run_group
from harness.storage.predictions import Predictions, TaskPredictions
from tests.helpers import (
    PROJECT_ROOT,
    create_toy_benchmark,
    make_split,
    make_toy_labels,
    parse_sample_index,
    respond_with_gold_label,
    write_prediction_file,
)

ACCURACY = ScoringSpec(metric=Metric("accuracy"))
SPLIT = make_split(np.arange(1000) % 2, 2)
SINGLE_TEMPLATE_PATH = PROJECT_ROOT / "prompts" / "single.jinja"


def make_run(error_rows, name="m", seed=0, template="a-1", select="fixed", system=None):
    """Return a run on `SPLIT` that is incorrect exactly in `error_rows`."""
    labels = SPLIT.gold["t"].labels.copy()
    labels[error_rows] ^= 1
    system = system or System(
        ModelId(name), FEW_SHOT_METHOD, prompt=PromptIdentity(template, shots=3, select=select)
    )
    tasks = {"t": TaskPredictions(labels, ["given"] * 1000, [""] * 1000)}
    return Predictions(Path(f"{name}-{template}-{seed}"), system, SPLIT, tasks, True, seed)


def compute_interval_width(*runs):
    low, high = score_run_group(RunGroup(runs), ACCURACY).overall.confidence_interval
    return high - low


def compute_p_value(runs_a, runs_b):
    estimates_a = estimate_run_group_metrics(RunGroup(runs_a), ACCURACY)
    estimates_b = estimate_run_group_metrics(RunGroup(runs_b), ACCURACY)
    return compute_metric_differences(estimates_a, estimates_b)[None].p_value


def test_errors_clustered_by_block_widen_the_interval_of_a_rotated_run():
    error_rows = SPLIT.block_indices < 3
    rotated_width = compute_interval_width(make_run(error_rows, select="rotate"))
    assert rotated_width > 4 * compute_interval_width(make_run(error_rows))


def test_errors_clustered_by_block_raise_the_p_value_of_a_rotated_run():
    error_rows, perfect_run = SPLIT.block_indices < 3, make_run([])
    assert compute_p_value([make_run(error_rows)], [perfect_run]) < 0.001
    assert compute_p_value([make_run(error_rows, select="rotate")], [perfect_run]) > 0.05


def test_seed_variance_that_blocks_do_not_explain_widens_the_interval():
    runs = [make_run(slice(100 * (1 + seed)), seed=seed, select="rotate") for seed in range(3)]
    assert compute_interval_width(*runs) > 0.4


def test_runs_are_paired_only_by_seeds_that_gave_the_same_examples():
    runs_a = [make_run(slice(100 * seed + 60), "a", seed) for seed in range(3)]
    runs_b = [make_run(slice(100 * seed), "b", seed) for seed in range(3)]
    assert compute_p_value(runs_a, runs_b[::-1]) < 0.001
    assert compute_p_value(runs_a, [replace(run, seed=run.seed + 3) for run in runs_b]) > 0.3


@pytest.mark.parametrize(
    ("recipe", "expected_source"), [("encoder", "training"), ("bilstm", "training"), ("tfidf", None)]
)
def test_training_variance_is_unmeasured_only_for_one_seed_of_a_stochastic_recipe(recipe, expected_source):
    system = System(ModelId(recipe), BASELINE_METHOD, training=TrainingIdentity(recipe, "data"))
    runs = [make_run([seed], seed=seed, system=system) for seed in range(2)]
    assert find_unmeasured_variance_source(RunGroup(runs[:1])) == expected_source
    assert find_unmeasured_variance_source(RunGroup(runs)) is None


def test_single_run_with_fixed_examples_is_footnoted(cli, server):
    run_output = cli(f"run --model gpt-4o --data {create_toy_benchmark()} --shots 2 --select fixed").out
    [path] = Path("runs").glob("toy*")
    for output in (run_output, cli("leaderboard").out, cli("compare", path, path).out):
        assert "exclude the variance from example selection" in output
    assert cli.json("leaderboard")[0]["interval_leaves_out"] == "examples"


def test_two_seeds_with_fixed_examples_are_not_footnoted(cli, server):
    output = cli(f"run --model gpt-4o --data {create_toy_benchmark()} --shots 2 --select fixed --seeds 2").out
    assert "Means over seeds" in output
    assert "¶" not in output + cli("leaderboard").out


def test_stored_run_with_default_examples_is_scored_by_blocks(cli, server):
    cli(f"run --model gpt-4o --data {create_toy_benchmark()} --shots 0,2")
    zero_shot, few_shot = cli.json("score")
    assert "jackknife:samples" in zero_shot["signature"]
    assert "jackknife:blocks" in few_shot["signature"]
    assert few_shot["interval_leaves_out"] is None


@pytest.fixture
def seeded_files():
    """Three seeds of the systems `a` and `b`, where `b` has 30 more errors with each seed."""
    create_toy_benchmark(600)
    for seed, error_count in enumerate([60, 120, 180]):
        for name, extra_errors in (("a", 0), ("b", 30)):
            labels = make_toy_labels(600, range(error_count + extra_errors))
            write_prediction_file(f"{name}/{seed}.json", labels, model_name=name, seed=seed)


def test_interval_includes_the_variance_between_seeds(cli, seeded_files):
    [scores] = cli.json("leaderboard a --data toy --metric accuracy")[0]["tasks"].values()
    assert scores["seed_sd"] == pytest.approx(stdev([0.9, 0.8, 0.7]))
    assert scores["ci"][0] < 0.7 < 0.9 < scores["ci"][1]


def test_leaderboard_shows_the_standard_deviation_over_seeds(cli, seeded_files):
    assert "Seed SD" in cli("leaderboard a --data toy").out


def test_seed_variance_can_make_a_difference_undetectable(cli, seeded_files):
    assert cli.json("compare a/0.json b/0.json --data toy")[0]["p"] < 0.001
    [comparison] = cli.json("compare a b --data toy")
    assert comparison["p"] > 0.3
    assert comparison["samples_needed"] is None
    assert "more seeds" in cli("compare a b --data toy").out


def build_pooled_leaderboard(**error_counts_by_system):
    """Return the leaderboard of systems with these error counts under the templates a, b and c."""
    runs = [
        make_run(slice(error_count), name, template=f"{template}-1")
        for name, error_counts in error_counts_by_system.items()
        for template, error_count in zip("abc", error_counts, strict=False)
    ]
    [leaderboard] = build_leaderboards(runs, ACCURACY, pool_prompts=True)
    return leaderboard


@pytest.mark.parametrize(
    ("error_counts", "expected_note"),
    [
        ((150, 250, 350), "is the same under every prompt"),
        ((98, 202, 350), "no rank reversal is significant"),
        ((50, 250, 350), "reversals are significant in both directions"),
        ((150, 250), "not all over the same prompts"),
    ],
)
def test_sensitivity_table_states_whether_the_template_changes_the_ranking(error_counts, expected_note):
    leaderboard = build_pooled_leaderboard(one=(100, 200, 300), other=error_counts)
    sensitivities = compute_prompt_sensitivities(leaderboard, ACCURACY)
    [table] = build_prompt_sensitivity_tables(leaderboard, sensitivities)
    assert expected_note in " ".join(table.note_texts)
    assert table.header[-3:] == ["a", "b", "c"]


def test_templates_have_equal_weight_regardless_of_seed_count():
    runs = [make_run(slice(100 + seed), seed=seed) for seed in range(3)]
    runs.append(make_run(slice(301), template="b-1"))
    [leaderboard] = build_leaderboards(runs, ACCURACY, pool_prompts=True)
    scores = leaderboard.entries[0].scores.tasks["t"]
    assert scores.score.value == pytest.approx(0.799) == scores.accuracy


def test_pool_prompts_summarizes_the_templates_of_a_model_in_one_entry(cli, server):
    def respond(call):
        error_count = 60 * sum(index for index in (1, 2) if f"Variant {index}" in str(call.body))
        return "?" if parse_sample_index(call.sample) < error_count else respond_with_gold_label(call)

    server.respond = respond
    create_toy_benchmark(150)
    for index in range(3):
        Path(f"w{index}.jinja").write_text(f"Variant {index}\n{SINGLE_TEMPLATE_PATH.read_text()}")
        cli(f"run --model gpt-4o --data toy --prompt w{index}.jinja")
    assert len(cli.json("leaderboard")) == 3
    [entry] = cli.json("leaderboard --pool-prompts --metric accuracy")
    assert entry["by_prompt"] == pytest.approx({"w0": 1, "w1": 0.6, "w2": 0.2})
    assert (entry["score"], *entry["prompt_range"]) == pytest.approx((0.6, 0.2, 1))
    assert entry["score_ci"][0] < 0.2
    assert entry["ranking_changes"] is None
    assert "20.0 to 100.0" in cli("leaderboard --pool-prompts --metric accuracy").out


@pytest.fixture
def template_grid_output(cli, server):
    """The output of a run with two templates, one of which renames the labels."""
    label_names = '{% set label_names = {"rude": "grob", "kind": "nett"} %}'
    Path("german.jinja").write_text(label_names + SINGLE_TEMPLATE_PATH.read_text())
    return cli(f"run --model gpt-4o --data {create_toy_benchmark()} --prompt chat,german.jinja").out


def test_grid_of_templates_prints_the_sensitivity_table(template_grid_output):
    assert "Sensitivity to the prompt" in template_grid_output


def test_template_that_renames_the_labels_is_pooled(cli, template_grid_output):
    [entry] = cli.json("leaderboard --pool-prompts")
    assert list(entry["by_prompt"]) == ["chat", "german"]
