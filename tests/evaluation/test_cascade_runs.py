"""Cascades in `run` and `predict`."""

import shutil
from pathlib import Path

import pytest

import harness
from tests.evaluation.uncertain_provider import UncertainProvider, compute_probabilities, run_cascade
from tests.helpers import (
    create_toy_benchmark,
    make_comment_rows,
    parse_sample_index,
    read_csv,
    respond_with_gold_label,
    write_csv,
)
from tests.loopback.responses import MockResponse, make_error_response, make_token_logprobs

UNCERTAIN_INDICES = list(range(0, 50, 5))
SECOND_API_MODEL = "claude-haiku-5-5"


def list_requested_indices(server, model=None):
    calls = [call for call in server.calls if model in (None, call.body["model"])]
    return sorted(parse_sample_index(call.sample) for call in calls)


def test_dry_run_counts_only_the_escalated_requests(server):
    [estimate] = [record for record in run_cascade(dry_run=True).records if record["model"] == "gpt-4o"]
    assert estimate["to_send"] == 10
    assert not server.calls


def test_only_the_least_certain_samples_are_escalated(server):
    server.respond = respond_with_gold_label
    [run] = run_cascade(shots=2).records
    assert list_requested_indices(server) == UNCERTAIN_INDICES
    assert (run["model"], run["method"], run["score"]) == ("uncertain → gpt-4o", "cascade", 1)
    assert run["tasks"]["tone"]["escalated"] == 10


def test_stored_responses_are_reused_by_larger_fractions_and_standalone_runs(cli, server):
    server.respond = respond_with_gold_label
    [run] = run_cascade(shots=2).records
    Path("runs/cache.sqlite").unlink()
    assert run_cascade(shots=2).records[0]["path"] == run["path"]
    run_cascade(shots=2, share=0.3)
    assert len(server.calls) == 15
    [standalone_run] = cli.json("run --model gpt-4o --data toy --shots 2")
    assert list_requested_indices(server) == list(range(50))
    assert standalone_run["score"] == 1


def test_leaderboard_cost_is_proportional_to_the_escalated_fraction(cli, server):
    server.respond = respond_with_gold_label
    run_cascade(shots=2)
    run_cascade(shots=2, share=0.3)
    cli("run --model gpt-4o --data toy --shots 2")
    costs = {entry["name"]: entry["cost_per_1000"] for entry in cli.json("leaderboard")}
    assert len(costs) == 3
    assert costs["uncertain → gpt-4o (20% escalated)"] / costs["gpt-4o"] == pytest.approx(0.2, abs=0.02)


def test_invalid_second_response_falls_back_to_the_first_label(cli, server):
    server.respond = lambda call: (
        "Hm." if parse_sample_index(call.sample) % 10 == 0 else respond_with_gold_label(call)
    )
    run_cascade()
    scores = cli.json("score")[0]["tasks"]["tone"]
    assert (scores["accuracy"], scores["invalid_rate"], scores["answered_by_second"]) == (0.9, 0, 5)


def test_cascade_stopped_by_max_cost_resumes(server):
    server.respond = respond_with_gold_label
    stopped = run_cascade(max_cost=0.0025, max_tokens=5, concurrency=1)
    assert not stopped.complete
    assert stopped.records[0]["score"] is None
    assert 0 < len(server.calls) < 10
    assert run_cascade(max_tokens=5).records[0]["score"] == 1
    assert len(server.calls) == 10


def test_truncated_cascade_run_is_rebuilt_from_the_cache(cli, server):
    server.respond = respond_with_gold_label
    [path] = run_cascade().paths
    lines = (path / "records.jsonl").read_text().splitlines(keepends=True)
    (path / "records.jsonl").write_text("".join(lines[:-3]))
    assert "records.jsonl is truncated" in cli.error(f"score {path}")
    assert run_cascade().records[0]["score"] == 1
    assert len(server.calls) == 10


def test_cascade_uses_the_batch_api(server):
    server.respond = respond_with_gold_label
    assert run_cascade(batch=True).records[0]["score"] == 1
    assert not server.calls


def respond_as_two_apis(call):
    """Respond like `UncertainProvider` as OpenAI, and with the gold label as Anthropic."""
    if call.provider == "anthropic":
        return respond_with_gold_label(call)
    pairs = zip(("rude", "kind"), compute_probabilities(call.sample), strict=True)
    probabilities = dict(sorted(pairs, key=lambda pair: -pair[1]))
    return MockResponse(next(iter(probabilities)), logprobs=[make_token_logprobs(**probabilities)])


@pytest.fixture
def two_api_command(server):
    server.respond = respond_as_two_apis
    data = create_toy_benchmark(50)
    return f"run --model gpt-4o-mini --decode score --escalate {SECOND_API_MODEL} --share 20% --data {data}"


def test_missing_key_of_the_second_api_is_reported_before_any_request(
    cli, server, monkeypatch, two_api_command
):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    assert "ANTHROPIC_API_KEY" in cli.error(two_api_command)
    assert not server.calls


def test_second_api_gets_no_request_until_the_first_stage_is_complete(cli, server, two_api_command):
    server.respond = lambda call: (
        make_error_response(401) if parse_sample_index(call.sample) == 49 else respond_as_two_apis(call)
    )
    assert cli.json(two_api_command, status=1)[0]["score"] is None
    assert not list_requested_indices(server, SECOND_API_MODEL)
    server.respond = respond_as_two_apis
    assert cli.json(two_api_command)[0]["score"] == 1
    assert list_requested_indices(server, SECOND_API_MODEL) == UNCERTAIN_INDICES
    assert [entry["score"] for entry in cli.json("leaderboard")] == [1]


def test_rerun_of_a_two_api_cascade_sends_no_requests(cli, server, two_api_command):
    [run] = cli.json(two_api_command)
    request_count = len(server.calls)
    assert cli.json(two_api_command)[0]["path"] == run["path"]
    assert len(server.calls) == request_count


@pytest.mark.parametrize("command", ["run --data toy", "predict --labelled toy --data toy/test.csv"])
def test_first_stage_with_only_truncated_prompts_is_sent_once(cli, server, command):
    create_toy_benchmark(10, train=200)
    server.respond = lambda call: MockResponse(
        "rude", logprobs=[make_token_logprobs(rude=0.6, kind=0.4)], prompt_tokens=512
    )
    message = cli.error(f"{command} --model gpt-4o-mini --escalate gpt-4o --shots 150", status=1)
    assert "truncated every prompt" in message
    assert len(server.calls) == 10


@pytest.fixture
def trained_cascades(cli, server):
    """The runs of a cascade on two tasks, whose first model was trained with two seeds."""
    data = create_toy_benchmark(two_tasks=True)
    first_runs = cli.json(f"train --model tfidf --train-size 8 --seeds 2 --data {data}")
    first_paths = ",".join(run["path"] for run in first_runs)
    return cli.json(f"run --model {first_paths} --escalate gpt-4o --data toy --shots 2")


def test_cascade_takes_the_seed_of_its_trained_first_model(cli, trained_cascades):
    assert [run["seed"] for run in trained_cascades] == [0, 1]
    assert [entry["repeats"] for entry in cli.json("leaderboard") if entry["method"] == "cascade"] == [2]


def test_fraction_is_escalated_separately_for_each_task(server, trained_cascades):
    assert len(server.calls) == 2 * 2 * 7  # seeds * tasks * floor(0.25 * 30)


def test_report_shows_the_prompt_of_the_second_model(cli, trained_cascades):
    assert "You label" in Path(cli.json("report")[0]["path"]).read_text(encoding="utf-8")


def test_cascade_run_is_rejected_as_a_model(cli, trained_cascades):
    assert "no trained model" in cli.error(f"run --model {trained_cascades[0]['path']} --data toy")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model claude-haiku-5-5 --escalate gpt-4o", "first model must give probabilities"),
        ("--model gpt-4o --share 0.2", "--escalate"),
        ("--model gpt-4o-mini --escalate gpt-4o --share 25", "from 0 to 1"),
        ("--model gpt-4o-mini --escalate claude-haiku-5-5 --temperature 0", "temperature"),
    ],
)
def test_invalid_cascade_is_rejected_before_any_request(cli, server, flags, message):
    assert message in cli.error(f"run --data {create_toy_benchmark()} {flags}")
    assert not server.calls


def test_predict_escalates_a_fraction_of_the_whole_file_across_chunks(server):
    server.respond = respond_with_gold_label
    uncertain_first = sorted(make_comment_rows(40), key=lambda row: parse_sample_index(row["text"]) % 5)
    results = harness.predict(
        UncertainProvider(),
        escalate="gpt-4o",
        share=0.2,
        labelled=create_toy_benchmark(),
        data=write_csv("new.csv", uncertain_first),
        chunk_size=10,
    )
    output_rows = read_csv("new-labelled.csv")
    assert [row["tone_answered_by"] for row in output_rows] == ["gpt-4o"] * 8 + ["uncertain"] * 32
    assert all(row["tone_prediction"] == row["label"] for row in output_rows)
    assert len(server.calls) == 8
    assert results.records[0]["labels"] == {"tone": {"rude": 14, "kind": 26}}
    assert "rude 14 (35.0%)" in results.text
    assert "harness estimate" in results.text


@pytest.fixture
def predict_command(cli, server):
    """A `predict` command with a trained first model whose benchmark has been deleted."""
    [first_run] = cli.json(f"train --model tfidf --data {create_toy_benchmark()}")
    shutil.rmtree("toy")
    data = write_csv("new.csv", make_comment_rows(20, 900))
    return f"predict --model {first_run['path']} --escalate gpt-4o --data {data}"


def test_predict_prompts_with_the_task_of_the_trained_first_model(cli, server, predict_command):
    assert cli.json(f"{predict_command} --dry-run")[0]["to_send"] == 5
    cli(predict_command)
    assert len(server.calls) == 5
    assert server.calls[0].labels == ["rude", "kind"]


def test_predict_with_shots_requires_labelled_data(cli, predict_command):
    assert "--labelled" in cli.error(f"{predict_command} --shots 2")


def test_predict_escalates_all_duplicates_of_a_text_with_one_request(server):
    server.respond = lambda call: "Hm."
    data = write_csv("new.csv", make_comment_rows(5) * 8)
    results = harness.predict(
        UncertainProvider(), escalate="gpt-4o", share=0.3, labelled=create_toy_benchmark(), data=data
    )
    assert "second model received 8 rows, and labelled 0" in results.text
    assert len(server.calls) == 1
