"""Resolving a model on the Hugging Face Hub or in a directory, and translating its loading errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from harness.core.errors import HarnessError, InputError, OutOfMemoryError, RunAbortedError, summarize_error
from harness.core.files import read_json
from harness.core.paths import expand_home, resolve_path
from harness.core.process_state import count_references
from harness.core.serialization import hash_json


@dataclass(frozen=True)
class ModelReference:
    """The location and revision of a model's weights, with the content of its config.json."""

    name: str
    revision: str  # the Hub's commit, or a hash of the directory listing
    config: dict[str, Any]
    is_on_hub: bool
    unresolved_name: str | None = None  # of a directory, before it was resolved against a base directory

    @property
    def stored_name(self) -> str:
        """The name for keys and stored files, which does not depend on where a study's directory is."""
        return self.unresolved_name or self.name

    @property
    def pinned_revision(self) -> str | None:
        """The `revision` to load, so that the weights are the ones named in the cache's keys."""
        return self.revision if self.is_on_hub else None

    @property
    def is_classifier(self) -> bool:
        return any(
            name.endswith("ForSequenceClassification") for name in self.config.get("architectures") or ()
        )


def resolve_model_reference(name: str, base_directory: Path = Path()) -> ModelReference:
    """Return the model in the directory `name` if that exists, and otherwise the Hub's model `name`."""
    directory = resolve_path(name, base_directory)
    if not directory.is_dir():
        return _resolve_hub_model(name)
    if not (directory / "config.json").is_file():
        raise InputError(
            f"{directory} has no config.json or run.json. Give the directory of a model or of a trained run."
        )
    listing = [
        (path.name, path.stat().st_size, path.stat().st_mtime_ns)
        for path in sorted(directory.iterdir())
        if path.is_file()
    ]
    config = read_json(directory / "config.json")
    return ModelReference(
        str(directory),
        hash_json(listing)[:16],
        config,
        is_on_hub=False,
        unresolved_name=str(expand_home(name)),
    )


@cache
def _resolve_hub_model(name: str) -> ModelReference:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import GatedRepoError

    try:
        config_path = Path(hf_hub_download(name, "config.json"))
    except GatedRepoError:
        raise InputError(
            f"{name} is gated. Accept its licence at https://huggingface.co/{name}, then run `hf auth "
            "login` or set HF_TOKEN."
        ) from None
    except Exception as error:  # The Hub client's exceptions share no base class.
        raise InputError(
            f"{name!r} is not a directory, and downloading it from the Hugging Face Hub failed "
            f"({summarize_error(error)}). Check the name and the network. A gated or private model needs "
            "HF_TOKEN, and an API model is written `openai:NAME` or `anthropic:NAME`."
        ) from None
    return ModelReference(name, config_path.parent.name, read_json(config_path), is_on_hub=True)


@count_references
@contextmanager
def silence_transformers() -> Iterator[None]:
    """Hide the warnings and progress bars of transformers and of its downloads."""
    from huggingface_hub.utils.tqdm import disable_progress_bars
    from transformers.utils import logging

    logger = logging.get_logger("transformers")
    original_level = logger.level
    logger.setLevel(logging.ERROR)
    original_hook = logging.set_tqdm_hook(lambda _, args, kwargs: logging.EmptyTqdm(*args, **kwargs))
    try:
        with disable_progress_bars():
            yield
    finally:
        logging.set_tqdm_hook(original_hook)
        logger.setLevel(original_level)


@contextmanager
def translate_model_errors(name: str, memory_hint: str) -> Iterator[None]:
    """Reraise an exception from loading or running the model `name` as a HarnessError.

    `memory_hint` is the fix to suggest if memory ran out. The logs of transformers are silenced meanwhile.
    """
    try:
        with silence_transformers():
            yield
    except HarnessError:
        raise
    except Exception as error:  # torch, transformers and vLLM share no base class.
        if isinstance(error, OSError) and error.errno:
            raise
        if isinstance(error, MemoryError) or "memory" in str(error).lower():
            raise OutOfMemoryError(f"There is not enough memory for {name}. {memory_hint}") from error
        raise RunAbortedError(
            f"Could not run {name}: {summarize_error(error)}. Check that the model is compatible "
            "with this command."
        ) from error
