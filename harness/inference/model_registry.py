"""Resolves a model's name or Python object to its provider and server, and opens the adapter that runs it."""

import inspect
import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import TypeGuard

from harness.core.capabilities import (
    ANY_LOCAL_ENGINE,
    CUSTOM_PROVIDER,
    FUNCTION,
    LOCAL_VISION_MODEL,
    TRANSFORMERS,
    VLLM,
    Capabilities,
)
from harness.core.config import ModelSpec
from harness.core.console import warn_once
from harness.core.endpoints import ENDPOINTS
from harness.core.errors import InputError, require_extra
from harness.core.paths import resolve_path
from harness.core.protocols import JsonDict, Provider, RemoteProvider
from harness.core.serialization import hash_json, to_json
from harness.inference.custom_models import FunctionModel, ValidatingProvider
from harness.inference.response_cache import ResponseCache

# The local engines. Each name is a module of harness.providers with a class `Adapter(name, settings)`.
ENGINES = {"vllm": VLLM, "transformers": TRANSFORMERS}

MODEL_ALIASES = {
    "gemma-3-4b": "google/gemma-3-4b-it",
    "llama-3.2-3b": "meta-llama/Llama-3.2-3B-Instruct",
    "smollm2-135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
}

_OPEN_WEIGHTS_PREFIX = "gpt-oss"  # These models are named like OpenAI's, but are usually self-hosted.


@dataclass(frozen=True, eq=False)
class PromptedModel:
    """A model to prompt. Either `api` is set, for a remote model, or `provider`, for one in this process."""

    name: str
    identity: JsonDict
    api: RemoteProvider | None = None
    provider: Provider | None = None
    reads_labels: bool = False  # whether even its generated text may depend on `Request.labels`
    libraries: tuple[str, ...] = ()  # whose versions a run records

    @cached_property
    def key(self) -> str:
        return hash_json([self.name, self.identity])

    @property
    def is_custom(self) -> bool:
        """Whether the user wrote the model. Unlike a local engine's, its responses may be billed."""
        return isinstance(self.provider, FunctionModel | ValidatingProvider)

    @property
    def is_greedy(self) -> bool:
        """Whether its response is the same for every seed."""
        return bool(self.identity.get("greedy"))

    def load_parameter_fallbacks(self, cache: ResponseCache) -> None:
        """Apply the parameter changes that the model's server required in earlier commands."""
        if self.api:
            stored_fallbacks = cache.get_parameter_fallbacks(self.key)
            self.api.parameter_fallbacks = self.api.parameter_fallbacks | stored_fallbacks


def open_model(spec: ModelSpec, *, for_images: bool = False) -> PromptedModel:
    """Return the model of `spec`. No weights are loaded and no SDK is imported until a request is sent.

    Raises UnsupportedSettingError if the model does not support one of the settings in `spec`.
    """
    source = spec.source
    get_capabilities(spec, for_images=for_images).require_support(get_model_name(source), spec)
    if _is_custom_provider(source):
        custom_provider = ValidatingProvider(source)
        identity = _normalize_identity(custom_provider)
        return PromptedModel(custom_provider.name, identity, provider=custom_provider, reads_labels=True)
    if not isinstance(source, str | Path):
        if for_images:
            raise InputError("A function receives only text. To send it images, write a harness.Provider.")
        return _open_function_model(source)
    provider, name = resolve_model_name(source, spec.settings.base_url, spec.settings.base_directory)
    if provider in ENDPOINTS:
        module = import_module(f"harness.providers.{ENDPOINTS[provider].adapter_module}")
        api: RemoteProvider = module.Adapter(name, spec.settings, provider)
        return PromptedModel(api.name, _normalize_identity(api), api=api, libraries=(api.sdk_name,))
    return _open_local_model(provider, name, spec, for_images)


def get_capabilities(spec: ModelSpec, *, for_images: bool = False) -> Capabilities:
    """Return the row of the capability table for a prompted model. No adapter is imported."""
    if not isinstance(spec.source, str | Path):
        return CUSTOM_PROVIDER if _is_custom_provider(spec.source) else FUNCTION
    provider, _ = resolve_model_name(spec.source, spec.settings.base_url, spec.settings.base_directory)
    if provider in ENDPOINTS:
        return ENDPOINTS[provider].capabilities
    if for_images:
        return LOCAL_VISION_MODEL
    return ENGINES[provider] if provider else ANY_LOCAL_ENGINE


def get_model_name(source: object) -> str:
    """Return the name by which the user knows a model: as it was typed, or that of the Python object."""
    if isinstance(source, str | Path):
        return str(source)
    if isinstance(source, Provider):
        return source.name
    return getattr(source, "__name__", type(source).__name__)


def resolve_model_name(
    model: str | Path, base_url: str | None, base_directory: Path = Path()
) -> tuple[str | None, str]:
    """Return the provider and the model's full name. The provider is None if any local engine may run it."""
    name = str(model)
    if provider := parse_provider_prefix(name):
        name = name.removeprefix(f"{provider}:")
    else:
        provider = "openai" if base_url else infer_vendor(name, base_directory)
    if provider in ENDPOINTS:
        return provider, name
    return provider, MODEL_ALIASES.get(name.lower(), name)


def parse_provider_prefix(model: object) -> str | None:
    """Return the provider that `model` starts with, such as "groq" for `groq:NAME`, or None."""
    prefix, _, name = str(model).partition(":")
    return prefix if name and prefix in (*ENDPOINTS, *ENGINES) else None


def infer_vendor(name: str, base_directory: Path) -> str | None:
    """Return the API provider whose first-party models are named like `name`, or None."""
    if "/" in name or resolve_path(name, base_directory).is_dir():
        return None
    for provider, endpoint in ENDPOINTS.items():
        if name.startswith(endpoint.model_name_prefixes):
            return provider
    return None


def resolve_second_model_server(first: ModelSpec, second: ModelSpec, flag: str) -> ModelSpec:
    """Return `second`, the model that `flag` names, with the --base-url and --api-key-env that apply to it.

    It shares the server of `first`, unless its prefix names another provider.
    """
    if not (second.settings.base_url and _get_api_provider(first) and _get_api_provider(second)):
        return second
    second_prefix = parse_provider_prefix(second.source)
    if second_prefix and second_prefix != parse_provider_prefix(first.source):
        return replace(second, settings=replace(second.settings, base_url=None, api_key_env=None))
    vendor = _infer_proprietary_vendor(second)
    if vendor and not second_prefix and not _infer_proprietary_vendor(first):
        # A server with one model may accept any name, so its responses would be taken for the vendor's.
        raise InputError(
            f"Requests for {second.source} would be sent to --base-url, like those for {first.source}. To "
            f"send them to its provider, write {flag} {vendor}:{second.source}. If that server has both "
            "models, write openai: before both names."
        )
    warn_once(f"--base-url is the server of both {first.source} and {second.source}.")
    return second


def require_isolated_api_keys(specs: Iterable[ModelSpec]) -> None:
    """Raise InputError if an API key would be sent to another provider's server.

    `specs` must be all the models of a command, including those whose responses are all cached.
    """
    api_models = [(provider, spec.settings) for spec in specs if (provider := _get_api_provider(spec))]
    providers_with_key = {provider for provider, settings in api_models if settings.api_key_env}
    if len(providers_with_key) > 1:
        raise InputError(
            "--api-key-env would send one key to two providers. Set each provider's own environment variable."
        )
    providers_with_base_url = {provider for provider, settings in api_models if settings.base_url}
    for provider in providers_with_base_url:
        endpoint = ENDPOINTS[provider]
        # A provider without a default address uses --base-url as its address, and sends its key there.
        if endpoint.base_url is None and len(providers_with_base_url) > 1:
            raise InputError(
                f"--base-url would send {endpoint.api_key_env} to another model's server. Run the "
                f"{provider}: model in a separate command."
            )


def _is_custom_provider(source: object) -> TypeGuard[Provider]:
    return isinstance(source, Provider) and not isinstance(source, FunctionModel)


def _open_function_model(source: object) -> PromptedModel:
    if isinstance(source, FunctionModel):
        model = source
    elif callable(source) and not inspect.iscoroutinefunction(source):
        model = FunctionModel(source, get_model_name(source))
    else:
        raise InputError(
            "A model must be a name, a path, a Provider, or a synchronous function from messages to text."
        )
    return PromptedModel(model.name, model.identity, provider=model)


def _open_local_model(engine: str | None, name: str, spec: ModelSpec, for_images: bool) -> PromptedModel:
    adapter: Provider
    if for_images:
        if engine == "vllm":
            raise InputError(
                f"vLLM accepts images only as a server. Run `vllm serve {name}`, and pass --base-url."
            )
        require_extra("local", f"{name} runs locally, which", "transformers", "torch")
        adapter = import_module("harness.providers.vision").Adapter(name, spec.settings)
    elif spec.replicas > 1:
        ray_replicas = import_module("harness.providers.local.ray_replicas")
        adapter = ray_replicas.RayReplicas(engine, name, spec.settings, spec.replicas)
    else:
        engine_selection = import_module("harness.providers.local.engine_selection")
        adapter = engine_selection.open_local_adapter(engine, name, spec.settings)
    identity = _normalize_identity(adapter)
    return PromptedModel(adapter.name, identity, provider=adapter, libraries=(identity["provider"], "torch"))


def _normalize_identity(adapter: RemoteProvider | Provider) -> JsonDict:
    """Return the adapter's identity after a JSON round trip, so that it equals one read from a run."""
    identity: JsonDict = json.loads(to_json(adapter.identity))
    return identity


def _get_api_provider(spec: ModelSpec) -> str | None:
    """Return the provider's name in `ENDPOINTS`, or None if the model is not served by an API."""
    if not isinstance(spec.source, str | Path):
        return None
    provider, _ = resolve_model_name(spec.source, spec.settings.base_url, spec.settings.base_directory)
    return provider if provider in ENDPOINTS else None


def _infer_proprietary_vendor(spec: ModelSpec) -> str | None:
    """Return the vendor that the model's name suggests, or None for a model with open weights."""
    _, name = resolve_model_name(str(spec.source), spec.settings.base_url)
    if name.startswith(_OPEN_WEIGHTS_PREFIX):
        return None
    return infer_vendor(name, spec.settings.base_directory)
