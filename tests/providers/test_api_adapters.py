"""The OpenAI and Anthropic adapters, against the loopback server."""

import asyncio
import json
from pathlib import Path

import pytest
from anthropic.types import Message
from openai.types.chat import ChatCompletion

from harness.core.config import ModelSpec
from harness.core.protocols import ModelConfig, Request, RetryPolicy
from harness.core.serialization import to_json
from harness.inference.model_registry import open_model
from tests.helpers import create_toy_benchmark, parse_sample_index, respond_with_gold_label
from tests.loopback import MockResponse, ReceivedRequest
from tests.loopback.responses import build_response_body, make_token_logprobs

NON_REASONING_PARAMETERS = {"temperature": 0, "max_completion_tokens": 256}
REASONING_PARAMETERS = {"reasoning_effort": "low", "max_completion_tokens": 8192}


@pytest.mark.parametrize(("provider", "response_type"), [("openai", ChatCompletion), ("anthropic", Message)])
def test_loopback_responses_match_sdk_types(provider, response_type):
    request = ReceivedRequest(provider, {"model": "m", "messages": [{"content": "x"}]})
    body = build_response_body(request, MockResponse("rude"))
    assert response_type.model_validate(body).usage is not None


@pytest.mark.parametrize(
    ("model", "expected_parameters"),
    [
        ("gpt-4o", NON_REASONING_PARAMETERS),
        ("gpt-6-luna", NON_REASONING_PARAMETERS | {"reasoning_effort": "none"}),
        ("gpt-5.5-2026-04-23", NON_REASONING_PARAMETERS | {"reasoning_effort": "none"}),
        ("gpt-6-luna --reasoning-effort high", {"reasoning_effort": "high", "max_completion_tokens": 20_000}),
        ("gpt-4o --temperature 0.7 --max-tokens 5", {"temperature": 0.7, "max_completion_tokens": 5}),
        *((name, REASONING_PARAMETERS) for name in ("gpt-5", "o3", "gpt-6.1-sol", "gpt-6.3-astra", "gpt-9")),
        ("openai:gpt-oss-20b", {"temperature": 0}),
        ("claude-haiku-4-5", {"max_tokens": 256}),
        *(
            (name, {"max_tokens": 8192, "output_config": {"effort": "low"}})
            for name in ("claude-haiku-5-5", "claude-sonnet-5-6")
        ),
    ],
)
def test_parameters_depend_on_model_family(cli, server, model, expected_parameters):
    [run] = cli.json(f"run --data {create_toy_benchmark(1)} --model {model}")
    [call] = server.calls
    ignored_fields = ("model", "messages", "system", "seed", "prompt_cache_options")
    parameters = {name: value for name, value in call.body.items() if name not in ignored_fields}
    assert parameters == expected_parameters
    manifest = json.loads(Path(run["path"], "run.json").read_text())
    assert expected_parameters.items() <= manifest["system"]["model"]["parameters"].items()
    assert manifest["reported_models"][0].startswith(call.body["model"])
    assert call.provider in manifest["versions"]


def test_unprefixed_model_name_is_sent_to_base_url_unchanged(cli, server):
    names = ("gemma-3-4b", "llama3:8b", "claude-x")
    cli(f"run --data {create_toy_benchmark(1)} --model {','.join(names)} --base-url {server.url}/v1")
    received = {(call.provider, call.body["model"]) for call in server.calls}
    assert received == {("openai", name) for name in names}


@pytest.mark.parametrize("model", ["gpt-4o", "claude-haiku-5-5"])
def test_constrained_decoding_sends_label_schema(cli, server, model):
    [run] = cli.json(f"run --data {create_toy_benchmark(1)} --model {model} --decode constrained")
    body = server.calls[0].body
    if model == "gpt-4o":
        schema = body["response_format"]["json_schema"]["schema"]
    else:
        schema = body["output_config"]["format"]["schema"]
    assert schema["properties"]["label"]["enum"] == ["rude", "kind"]
    assert run["decode"] == "constrained"


@pytest.mark.parametrize("model", ["gpt-4o", "claude-haiku-5-5"])
def test_response_that_violates_schema_is_invalid(cli, server, model):
    server.respond = lambda call: (
        "I ignore schemas" if parse_sample_index(call.sample) == 0 else respond_with_gold_label(call)
    )
    [run] = cli.json(f"run --data {create_toy_benchmark(10)} --model {model} --decode constrained")
    assert run["tasks"]["tone"]["accuracy"] == pytest.approx(0.9)
    assert run["tasks"]["tone"]["invalid_rate"] == 0.1


@pytest.fixture
def scores_before_and_after_calibration(cli, server):
    """The task's scores in two runs of a model that ranks perfectly, but is biased towards "rude"."""

    def respond_with_bias(call):
        probability = 0.2 if respond_with_gold_label(call) == "kind" else 0.02
        return MockResponse("rude", logprobs=[make_token_logprobs(rude=1 - probability, kind=probability)])

    server.respond = respond_with_bias
    command = f"run --data {create_toy_benchmark()} --model gpt-4o --shots 2 --decode score"
    [uncalibrated_run] = cli.json(command)
    [calibrated_run] = cli.json(command, "--calibrate")
    return uncalibrated_run["tasks"]["tone"], calibrated_run["tasks"]["tone"]


def test_calibration_removes_label_bias(scores_before_and_after_calibration):
    before, after = scores_before_and_after_calibration
    assert (before["macro_f1"], before["auroc"], after["macro_f1"]) == (0.25, 1, 1)
    assert after["ece"] < before["ece"]


def test_calibration_sends_only_validation_requests(server, scores_before_and_after_calibration):
    sample_indices = sorted(parse_sample_index(call.sample) for call in server.calls[30:])
    assert sample_indices == list(range(200_000, 200_020))


def test_calibrated_run_is_separate_leaderboard_entry(cli, scores_before_and_after_calibration):
    assert [entry["score"] for entry in cli.json("leaderboard")] == [1, 0.25]
    assert "gpt-4o (score, calibrated)" in cli("leaderboard").out


def test_calibration_on_training_rows_excludes_sample_from_nearest_examples(cli, server):
    server.respond = lambda call: MockResponse("rude", logprobs=[make_token_logprobs(rude=0.6, kind=0.4)])
    data = create_toy_benchmark(validation=0)
    cli(f"run --data {data} --model gpt-4o --shots 2 --select nearest --calibrate")
    assert len(server.calls) == 6 + 30
    assert not any(call.texts[-1] in call.texts[:-1] for call in server.calls)


@pytest.mark.parametrize("model", ["claude-haiku-5-5", "gpt-6.3-astra"])
def test_scoring_is_rejected_for_model_without_logprobs(cli, server, model):
    message = cli.error(f"run --data {create_toy_benchmark()} --model {model} --decode score")
    assert "no log-probabilities" in message
    assert not server.calls


def test_scoring_aborts_if_responses_lack_logprobs(cli, server):
    message = cli.error(f"run --data {create_toy_benchmark()} --model gpt-4o --decode score", status=1)
    assert "no log-probabilities" in message


@pytest.mark.parametrize(
    ("model", "effort", "expected_message"),
    [
        ("claude-haiku-5-5", "none", "low, medium, high, xhigh, max"),
        ("claude-haiku-4-5", "low", "does not support --reasoning-effort low"),
    ],
)
def test_unsupported_anthropic_effort_is_rejected_before_sending(
    cli, server, model, effort, expected_message
):
    message = cli.error(f"run --data {create_toy_benchmark(1)} --model {model} --reasoning-effort {effort}")
    assert expected_message in message
    assert not server.calls


@pytest.mark.parametrize(
    ("model", "effort", "expected_config"),
    [("claude-haiku-4-5", "none", None), ("claude-haiku-5-5", "max", {"effort": "max"})],
)
def test_anthropic_effort_sets_output_config(cli, server, model, effort, expected_config):
    cli(f"run --data {create_toy_benchmark(1)} --model {model} --reasoning-effort {effort}")
    assert [call.body.get("output_config") for call in server.calls] == [expected_config]


@pytest.mark.parametrize(
    ("provider", "model", "base_path"), [("openai", "gpt-4o", "/v1"), ("anthropic", "claude-haiku-5-5", "")]
)
@pytest.mark.parametrize("has_base_url", [False, True])
def test_request_url_and_headers_match_sdk(server, monkeypatch, provider, model, base_path, has_base_url):
    monkeypatch.setenv("OPENAI_ORG_ID", "org-mine")
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "x-team: mine")
    base_url = server.url.replace("//", "//me:secret@") + f"{base_path}?api-version=7"
    settings = ModelConfig(base_url=base_url if has_base_url else None)
    adapter = open_model(ModelSpec(f"{provider}:{model}", settings)).api
    request = Request("key", [{"role": "user", "content": "ሰላም"}], (), 0)
    received = []
    server.before_route = lambda http_request: received.append(
        (http_request.path_qs, dict(http_request.headers))
    )

    async def send_with_adapter_and_sdk():
        adapter.connect(RetryPolicy())
        await adapter.send_request(request)
        await adapter.post(adapter.completion_path, to_json(adapter.build_body(request)))
        await adapter.close()

    asyncio.run(send_with_adapter_and_sdk())
    (path, headers), (sdk_path, sdk_headers) = received
    sdk_retry_headers = ("x-stainless-retry-count", "x-stainless-read-timeout", "x-stainless-timeout")
    assert path == sdk_path
    assert headers["Authorization"].startswith("Basic" if has_base_url else "Bearer")
    assert headers == {name: value for name, value in sdk_headers.items() if name not in sdk_retry_headers}
