import pytest

from harness.core.endpoints import ENDPOINTS
from tests.helpers import create_toy_benchmark

COMPATIBLE_PROVIDERS = ["gemini", "azure", "openrouter", "groq", "together", "ollama"]


@pytest.mark.parametrize(
    ("model", "provider"),
    [*((f"{name}:some/model:free", name) for name in COMPATIBLE_PROVIDERS), ("gemini-3-flash", "gemini")],
)
def test_provider_receives_only_its_api_key(cli, server, monkeypatch, model, provider):
    for name in COMPATIBLE_PROVIDERS:
        monkeypatch.setenv(f"{name.upper()}_BASE_URL", f"{server.url}/v1")
        monkeypatch.setenv(ENDPOINTS[name].api_key_env or "OLLAMA_API_KEY", f"secret-{name}")
    monkeypatch.setenv("OPENAI_ORG_ID", "secret-organisation")
    cli(f"run --model {model} --data {create_toy_benchmark(1)}")
    [call] = server.calls
    # The keys that the `server` fixture sets contain "planted".
    secrets = [value for value in call.headers.values() if "secret" in value or "planted" in value]
    assert secrets == ([] if provider == "ollama" else [f"Bearer secret-{provider}"])
    assert call.body["model"] == model.removeprefix(f"{provider}:")


@pytest.mark.parametrize(
    ("model", "variable"), [("groq:llama", "GROQ_API_KEY"), ("azure:mine", "AZURE_OPENAI_ENDPOINT")]
)
def test_error_names_missing_environment_variable(cli, server, model, variable):
    assert variable in cli.error(f"run --data {create_toy_benchmark(1)} --model {model}")


@pytest.fixture
def azure_command(server, monkeypatch):
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", f"{server.url}/")
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "azure-key")
    return f"run --data {create_toy_benchmark(1)} --model azure:mine"


def test_azure_endpoint_is_read_from_environment(cli, server, azure_command):
    cli(azure_command)
    assert len(server.calls) == 1


def test_azure_rejects_batch_option(cli, server, azure_command):
    assert "without --batch" in cli.error(azure_command, "--batch")
    assert not server.calls
