from pathlib import Path

import pytest

import harness
from tests.evaluation.uncertain_provider import UncertainProvider, run_cascade
from tests.helpers import create_toy_benchmark, respond_with_gold_label
from tests.loopback.responses import MockResponse, make_token_logprobs


@pytest.fixture
def run_paths(cli, server):
    """The paths of a run with probabilities that is 80% accurate, and of a perfect run without them."""
    server.respond = respond_with_gold_label
    [first_path] = harness.run(UncertainProvider(), data=create_toy_benchmark(50), decode="score").paths
    [second_run] = cli.json("run --model gpt-4o --data toy")
    return first_path, second_run["path"]


def test_smallest_sufficient_fraction_is_suggested_without_sending_requests(cli, server, run_paths):
    [record] = cli.json("compare --cascade", *run_paths)
    assert record["suggested_share"] == 0.2
    assert len(server.calls) == 50


def test_simulated_point_matches_a_real_cascade(cli, run_paths):
    [record] = cli.json("compare --cascade", *run_paths)
    [point] = [point for point in record["curve"] if point["share"] == 0.1]
    [real_run] = run_cascade(share=0.1).records
    assert point["value"] == real_run["score"] < 1
    assert point["cost_per_1000"] == pytest.approx(1000 * real_run["tasks"]["tone"]["cost"] / 50, rel=0.05)


def test_fraction_chosen_on_the_test_split_is_flagged(cli, run_paths):
    assert cli.json("compare --cascade", *run_paths)[0]["chosen_on_test"] is True
    assert "chosen on the test split" in " ".join(cli("compare --cascade", *run_paths).out.split())


def test_figures_plot_the_score_by_fraction_and_by_cost(cli, run_paths):
    cli("compare --cascade --figures figures", *run_paths)
    assert sorted(path.stem for path in Path("figures").glob("*.pdf")) == ["cascade-cost", "cascade-share"]


def test_first_run_without_probabilities_is_rejected(cli, run_paths):
    assert "no probabilities" in cli.error("compare --cascade", *reversed(run_paths))


def test_trained_second_model_adds_no_cost_to_a_paid_first_model(cli, server):
    server.respond = lambda call: MockResponse("kind", logprobs=[make_token_logprobs(kind=0.9, rude=0.1)])
    [first_run] = cli.json(f"run --model gpt-4o --decode score --data {create_toy_benchmark()}")
    [second_run] = cli.json("train --model tfidf --data toy")
    [record] = cli.json(f"compare {first_run['path']} {second_run['path']} --cascade")
    [cost_per_1000] = {point["cost_per_1000"] for point in record["curve"]}
    assert cost_per_1000 == pytest.approx(1000 * first_run["tasks"]["tone"]["cost"] / 30)
