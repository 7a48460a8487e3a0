"""Which server receives each model's requests, and with which API key."""

from pathlib import Path

import pytest

from tests.helpers import create_toy_benchmark
from tests.loopback import LoopbackServer, MockResponse, make_error_response
from tests.loopback.responses import make_token_logprobs


def respond_with_logprobs(call):
    return MockResponse("rude", logprobs=[make_token_logprobs(rude=0.6, kind=0.4)])


def get_models_and_keys(server):
    return {(call.body["model"], call.headers["Authorization"].split()[-1]) for call in server.calls}


@pytest.fixture
def user_server(server, monkeypatch):
    """The user's own server. The `server` fixture stands for the servers of all providers."""
    monkeypatch.setenv("USER_KEY", "user-key")
    monkeypatch.setenv("GROQ_BASE_URL", f"{server.url}/v1")
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", server.url)
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "sk-planted-azure")
    create_toy_benchmark(4)
    with LoopbackServer() as running_server:
        running_server.respond = server.respond = respond_with_logprobs
        yield running_server


@pytest.fixture
def command(user_server):
    return f"run --data toy --base-url {user_server.url}/v1"


@pytest.mark.parametrize("second_model", ["openai:gpt-4o", "anthropic:claude-haiku-5-5", "azure:deployed"])
def test_second_model_with_a_provider_prefix_uses_that_provider(
    cli, server, user_server, command, second_model
):
    cli(f"{command} --model custom --api-key-env USER_KEY --escalate {second_model}")
    provider, _, name = second_model.partition(":")
    assert get_models_and_keys(user_server) == {("custom", "user-key")}
    assert get_models_and_keys(server) == {(name, f"sk-planted-{provider}")}


@pytest.mark.parametrize(
    ("first_model", "second_model"),
    [("small", "large"), ("small", "gpt-oss-20b"), ("gpt-4o-mini", "gpt-4o"), ("openai:a", "openai:gpt-4o")],
)
def test_two_models_can_share_a_server(cli, server, user_server, command, first_model, second_model):
    assert "server of both" in cli(f"{command} --model {first_model} --escalate {second_model}").err
    assert len(get_models_and_keys(user_server)) == 2
    assert not server.calls


@pytest.mark.parametrize("first_model", ["custom", "gpt-oss-20b"])
def test_vendor_model_with_an_ambiguous_server_is_rejected(cli, server, user_server, command, first_model):
    assert "--escalate openai:gpt-4o" in cli.error(f"{command} --model {first_model} --escalate gpt-4o")
    assert not user_server.calls
    assert not server.calls


def test_base_url_applies_to_the_second_model_if_the_first_is_trained(cli, server, user_server, command):
    [trained_run] = cli.json("train --model majority --data toy")
    cli(f"{command} --model {trained_run['path']} --escalate groq:large --api-key-env USER_KEY")
    assert get_models_and_keys(user_server) == {("large", "user-key")}
    assert not server.calls


@pytest.mark.parametrize("model_options", ["--model groq:a,gpt-4o", "--model groq:a --escalate gpt-4o"])
def test_key_for_two_providers_is_rejected_even_if_one_run_is_complete(
    cli, server, user_server, model_options
):
    command = "run --data toy --api-key-env USER_KEY --decode score"
    cli(f"{command} --model groq:a")
    assert "two providers" in cli.error(f"{command} {model_options}")
    assert get_models_and_keys(server) == {("a", "user-key")}


def test_azure_key_is_not_sent_to_the_server_of_another_model(cli, server, user_server, command):
    assert "AZURE_OPENAI_API_KEY" in cli.error(f"{command} --model custom,azure:deployed")
    assert not user_server.calls
    assert not server.calls


def test_max_cost_needs_the_first_model_price_only_if_it_has_pending_requests(
    cli, server, user_server, command
):
    cascade_command = f"{command} --model custom --escalate openai:gpt-4o --max-cost 1"
    assert "price of custom is unknown" in cli.error(cascade_command)
    cli(f"{command} --model custom --decode score")
    assert cli.json(cascade_command)[0]["complete"]
    assert (len(user_server.calls), len(server.calls)) == (4, 1)


def test_ollama_base_url_may_omit_the_path(cli, server, monkeypatch):
    monkeypatch.setenv("OLLAMA_BASE_URL", server.url)
    assert cli.json(f"run --model ollama:custom --data {create_toy_benchmark(1)}")[0]["complete"]


@pytest.mark.parametrize("path", ["", "/v1/chat/completions"])
def test_wrong_base_url_path_suggests_the_correct_one(cli, server, path):
    command = f"run --model custom --data {create_toy_benchmark(1)} --base-url {server.url}{path}"
    assert f"Set the base URL to {server.url}/v1." in cli.error(command, status=1)


@pytest.mark.parametrize(("model", "path"), [("gpt-4o", "/v1"), ("anthropic:claude-haiku-5-5", "")])
def test_base_url_receives_only_the_key_of_api_key_env(cli, server, monkeypatch, model, path):
    for name in ("OPENAI_ORG_ID", "OPENAI_ADMIN_KEY", "ANTHROPIC_AUTH_TOKEN"):
        monkeypatch.setenv(name, "planted")
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "X-Secret: planted")
    monkeypatch.setenv("USER_KEY", "user-key")
    command = f"run --model {model} --data {create_toy_benchmark()} --limit 1 --base-url {server.url}{path}"
    cli(command)
    cli(command, "--seed", 1, "--api-key-env", "USER_KEY")
    assert not any("planted" in value for call in server.calls for value in call.headers.values())
    assert server.calls[1].headers["Authorization"] == "Bearer user-key"


def test_credentials_appear_in_no_output_or_stored_file(cli, server, monkeypatch):
    def echo_key_in_first_error(call):
        if len(server.calls) == 1:
            return make_error_response(500, f"bad {call.headers['Authorization']}")
        return None

    monkeypatch.setenv("USER_KEY", "sk-planted-user")
    server.respond = echo_key_in_first_error
    url = server.url.replace("//", "//me:planted-password@") + "/v1?key=planted-query"
    create_toy_benchmark()
    results = [
        cli("run --data toy --model gpt-4o,claude-haiku-5-5"),
        cli("run --data toy --model m --base-url", url, "--api-key-env", "USER_KEY"),
        cli("report"),
        cli("audit --format json"),
        cli("run --data toy --model x --base-url", url, "--api-key-env", "sk-planted", status=2),
    ]
    stored_bytes = b"".join(path.read_bytes() for path in Path().rglob("*") if path.is_file())
    assert b"planted" not in stored_bytes
    assert b"USER_KEY" in stored_bytes
    assert not any("planted" in result.out + result.err for result in results)
