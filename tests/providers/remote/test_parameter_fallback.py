import json
from pathlib import Path

import pytest

from tests.helpers import create_toy_benchmark, respond_with_gold_label
from tests.loopback import MockResponse, make_error_response
from tests.loopback.responses import make_top_logprobs

MODEL_ALIASES = [
    "gpt-6-luna",
    "ft:gpt-6-luna:org::1",
    "openai:openai/gpt-6-luna",
    "openai:deployment-of-gpt-6-luna",
]


def respond_with_logprobs(call):
    label = respond_with_gold_label(call)
    return MockResponse(label, logprobs=[make_top_logprobs({label: 0.9})])


def read_sent_parameters(run):
    return json.loads(Path(run["path"], "run.json").read_text())["sent"]


@pytest.mark.parametrize("decode", ["generate", "score"])
@pytest.mark.parametrize("model", MODEL_ALIASES)
def test_aliased_model_runs_with_recorded_fallbacks(cli, server, model, decode):
    server.respond = respond_with_logprobs
    [run] = cli.json(f"run --model {model} --data {create_toy_benchmark()} --decode {decode}")
    assert run["score"] == 1
    assert len(server.success_times) == 30
    assert run["tasks"]["tone"].get("auroc") == (1 if decode == "score" else None)
    ignored_fields = {"model", "messages", "seed", "prompt_cache_options"}
    parameters = {name: value for name, value in server.calls[-1].body.items() if name not in ignored_fields}
    assert read_sent_parameters(run) == parameters


@pytest.mark.parametrize("decode", ["generate", "score"])
@pytest.mark.parametrize("model", MODEL_ALIASES)
def test_later_runs_reuse_stored_fallbacks(cli, server, model, decode):
    server.respond = respond_with_logprobs
    command = f"run --model {model} --data {create_toy_benchmark()} --decode {decode}"
    [first_run] = cli.json(command)
    server.calls.clear()
    [cached_run] = cli.json(command, "--limit", 5)
    assert read_sent_parameters(cached_run) == read_sent_parameters(first_run)
    cli(command, "--seed", 1)
    assert len(server.calls) == 30


def test_scoring_with_reasoning_only_deployment_aborts_unbilled(cli, server):
    command = f"run --model openai:deployment-of-gpt-6.3-astra --data {create_toy_benchmark()} --decode score"
    assert "logprobs" in cli.error(command, status=1)
    assert not server.success_times


def test_fallbacks_apply_to_batches(cli, server):
    server.respond = respond_with_gold_label
    [run] = cli.json(f"run --model openai:deployment-of-gpt-6-luna --data {create_toy_benchmark()} --batch")
    assert run["score"] == 1


@pytest.mark.parametrize(
    ("option", "parameter"),
    [("--temperature 0", "temperature"), ("--reasoning-effort none", "reasoning_effort")],
)
def test_explicit_setting_has_no_fallback(cli, server, option, parameter):
    server.respond = lambda call: (
        make_error_response(400, f"{parameter} is not allowed") if parameter in call.body else None
    )
    assert parameter in cli.error(
        f"run --model gpt-6-luna --data {create_toy_benchmark()} {option}", status=1
    )
    assert all(parameter in call.body for call in server.calls)


@pytest.mark.parametrize(
    ("model", "parameter"),
    [
        ("gpt-4o", "seed"),
        ("gpt-4o", "max_completion_tokens"),
        ("gpt-6-luna", "prompt_cache_options"),
        ("claude-haiku-5-5", "output_config"),
    ],
)
def test_unknown_default_parameter_is_omitted(cli, server, model, parameter):
    server.respond = lambda call: (
        make_error_response(400, f"Unknown field '{parameter}'") if parameter in call.body else None
    )
    result = cli(f"run --model {model} --data {create_toy_benchmark()}")
    assert f"no {parameter}" in result.err
    assert len(server.success_times) == 30


def test_sample_rejection_that_mentions_parameter_causes_no_fallback(cli, server):
    server.respond = lambda call: (
        make_error_response(400, "Refused: 'the temperature'") if call.sample.endswith("n9") else None
    )
    [run] = cli.json(f"run --model gpt-4o --data {create_toy_benchmark()} --concurrency 1")
    assert read_sent_parameters(run)["temperature"] == 0
