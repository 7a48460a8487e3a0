"""The registry of remote API endpoints, by provider name. An OpenAI-compatible service needs one entry."""

from typing import NamedTuple

from harness.core.capabilities import ANTHROPIC_API, COMPATIBLE_API, OPENAI_API, Capabilities


class Endpoint(NamedTuple):
    """The connection defaults and capabilities of one provider."""

    adapter_module: str  # a module of harness.providers, with a class `Adapter(name, settings, provider)`
    base_url: str | None  # None if it differs by account. <PROVIDER>_BASE_URL overrides it.
    api_key_env: str | None
    model_name_prefixes: tuple[str, ...] = ()  # a model name with one of these needs no `PROVIDER:`
    capabilities: Capabilities = COMPATIBLE_API
    default_path: str = ""  # appended to a base URL without a path, which the provider's tools accept
    base_url_env: str | None = None  # the provider's own name for <PROVIDER>_BASE_URL


ENDPOINTS = {
    "openai": Endpoint(
        "openai",
        "https://api.openai.com/v1",
        "OPENAI_API_KEY",
        ("gpt-", "chatgpt-", "ft:gpt-", "ft:o", "o1", "o3", "o4"),
        capabilities=OPENAI_API,
    ),
    "anthropic": Endpoint(
        "anthropic",
        "https://api.anthropic.com",
        "ANTHROPIC_API_KEY",
        ("claude-",),
        capabilities=ANTHROPIC_API,
    ),
    "gemini": Endpoint(
        "openai", "https://generativelanguage.googleapis.com/v1beta/openai", "GEMINI_API_KEY", ("gemini-",)
    ),
    "azure": Endpoint(
        "openai",
        None,
        "AZURE_OPENAI_API_KEY",
        default_path="/openai/v1",
        base_url_env="AZURE_OPENAI_ENDPOINT",
    ),
    "openrouter": Endpoint("openai", "https://openrouter.ai/api/v1", "OPENROUTER_API_KEY"),
    "groq": Endpoint("openai", "https://api.groq.com/openai/v1", "GROQ_API_KEY", default_path="/openai/v1"),
    "together": Endpoint("openai", "https://api.together.xyz/v1", "TOGETHER_API_KEY"),
    "ollama": Endpoint("openai", "http://localhost:11434/v1", None, default_path="/v1"),
}
