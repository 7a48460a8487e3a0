"""Selection of the engine for a local model, which depends on this machine's hardware."""

from importlib import import_module
from importlib.util import find_spec

from harness.core.errors import require_extra
from harness.core.model_reference import ModelReference
from harness.core.protocols import ModelConfig

from .base import LocalAdapter


def open_local_adapter(
    engine: str | None, name: str, settings: ModelConfig, model_reference: ModelReference | None = None
) -> LocalAdapter:
    """Return the adapter of `engine`. None selects vLLM if it has a GPU, and otherwise transformers."""
    if engine is None:
        engine = "vllm" if _has_vllm_and_gpu() else "transformers"
    require_extra("vllm" if engine == "vllm" else "local", f"{name} runs locally, which", engine, "torch")
    module = import_module(f"harness.providers.{engine}")
    adapter: LocalAdapter = module.Adapter(name, settings, model_reference)
    return adapter


def _has_vllm_and_gpu() -> bool:
    return bool(find_spec("vllm") and import_module("torch").cuda.device_count())
