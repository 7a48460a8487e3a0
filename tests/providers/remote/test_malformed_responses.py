import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.core.protocols import Answer, ModelConfig
from harness.core.serialization import to_json
from harness.providers import anthropic, openai
from tests.helpers import create_toy_benchmark
from tests.loopback import MockResponse, ReceivedRequest, make_error_response
from tests.loopback.responses import build_response_body, make_top_logprobs

API_KEY = "sk-planted-key"
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "x", API_KEY, "9" * 400]),
    lambda children: (
        st.lists(children, max_size=2) | st.dictionaries(st.sampled_from(["error", "text", "code"]), children)
    ),
    max_leaves=4,
)


def iter_json_locations(value):
    """Yield the container and key of every value nested in `value`."""
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield value, key
            yield from iter_json_locations(child)


@pytest.mark.parametrize("model", ["gpt-4o", "claude-haiku-5-5"])
def test_non_http_response_is_retried(cli, server, model):
    def corrupt_first_response(request, response):
        if len(server.calls) == 1:
            request.transport.write(b"no status line\r\n\r\n")
            request.transport.close()

    server.intercept = corrupt_first_response
    cli(f"run --data {create_toy_benchmark(1)} --model {model}")
    assert len(server.calls) == 2


@pytest.mark.parametrize("finish_reason", ["content_filter: PROHIBITED_CONTENT", "SAFETY"])
def test_filtered_choice_without_message_is_not_retried(cli, server, finish_reason):
    body = {"choices": [{"finish_reason": finish_reason}], "usage": {"prompt_tokens": 4}}
    server.respond = lambda call: MockResponse(body=body) if call.sample.endswith("n1") else None
    cli(f"run --model gpt-4o --data {create_toy_benchmark(5)}")
    assert cli.json("audit")[0]["causes"]["filtered"] == 1
    assert len(server.calls) == 5


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_fuzzed_body_yields_valid_answer_or_redacted_error(monkeypatch, provider):
    monkeypatch.setenv(f"{provider.upper()}_API_KEY", API_KEY)
    if provider == "openai":
        adapter = openai.Adapter("gpt-4o", ModelConfig("score"), provider)
    else:
        adapter = anthropic.Adapter("claude-5", ModelConfig(), provider)
    request = ReceivedRequest(provider, {"model": "m", "messages": [{"content": "x"}]})

    @settings(max_examples=400)
    @given(st.data(), JSON_VALUES, st.sampled_from([200, 200, 400, 429, 500]))
    def check_fuzzed_body(data, value, status):
        if status == 200:
            response = MockResponse("rude", logprobs=[make_top_logprobs({"rude": 0.9})])
        else:
            response = make_error_response(status)
        # The body is wrapped in a list, so that it can also be replaced as a whole.
        root = [json.loads(json.dumps(build_response_body(request, response)))]
        container, key = data.draw(st.sampled_from(list(iter_json_locations(root))))
        container[key] = value
        outcome = adapter.classify_response(status, root[0], {})
        if isinstance(outcome, Answer):
            assert isinstance(outcome.text, str)
            assert b"NaN" not in to_json(outcome)
        else:
            assert "sk-planted" not in str(outcome)

    check_fuzzed_body()
