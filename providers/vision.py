"""The adapter for local vision-language models on transformers, which uses a GPU if one is available."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from PIL import Image

from harness.core.errors import InputError
from harness.core.hardware import isolate_torch_rng, resolve_dtype, select_device
from harness.core.model_reference import resolve_model_reference, translate_model_errors
from harness.core.protocols import Answer, JsonDict, ModelConfig, Request, TokenUsage

_OUT_OF_MEMORY_HINT = "Use fewer --frames, a smaller --frame-size or a smaller model."


class Adapter:
    """A `Provider` that generates one response at a time. `settings.max_tokens` is required."""

    def __init__(self, name: str, settings: ModelConfig) -> None:
        assert settings.max_tokens
        self.name = name
        self._model_reference = resolve_model_reference(name, settings.base_directory)
        self._max_tokens = settings.max_tokens
        self._temperature = settings.temperature or 0.0
        self._dtype = resolve_dtype(settings.dtype)
        if not any("vision" in key for key in self._model_reference.config):
            raise InputError(
                f"{name} does not accept images. Set --model to a vision-language model, such as "
                "HuggingFaceTB/SmolVLM-256M-Instruct."
            )

    @property
    def identity(self) -> JsonDict:
        return {
            "provider": "transformers",
            "revision": self._model_reference.revision,
            "dtype": self._dtype,
            "temperature": self._temperature,
            "max_tokens": self._max_tokens,
        }

    def answer(self, requests: Iterable[Request]) -> Iterator[tuple[Request, Answer]]:
        with translate_model_errors(self.name, _OUT_OF_MEMORY_HINT):
            processor, model = self._load_processor_and_model()
            for request in requests:
                yield request, self._generate_response(request, processor, model)

    @isolate_torch_rng()
    def _load_processor_and_model(self) -> tuple[Any, Any]:
        from transformers import AutoModelForImageTextToText, AutoProcessor

        name, revision = self._model_reference.name, self._model_reference.pinned_revision
        processor = AutoProcessor.from_pretrained(name, revision=revision)
        # SmolVLM and related models would otherwise upscale each frame and split it into up to 17 tiles.
        if getattr(processor.image_processor, "do_image_splitting", False):
            processor.image_processor.do_image_splitting = False
        model = AutoModelForImageTextToText.from_pretrained(
            name, revision=revision, dtype=self._dtype, device_map=select_device()
        )
        return processor, model

    @torch.inference_mode()
    @isolate_torch_rng()
    def _generate_response(self, request: Request, processor: Any, model: Any) -> Answer:
        inputs = processor.apply_chat_template(
            _build_conversation(request),
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            enable_thinking=False,
        ).to(model.device, dtype=model.dtype)
        prompt_length = inputs["input_ids"].shape[1]
        max_new_tokens = self._max_tokens
        if context_length := getattr(model.config.get_text_config(), "max_position_embeddings", None):
            max_new_tokens = min(max_new_tokens, context_length - prompt_length)
        if max_new_tokens < 1:
            return Answer(f"{prompt_length:,} tokens; use fewer --frames", "too_long")
        eos_tokens = model.generation_config.eos_token_id
        if not isinstance(eos_tokens, list):
            eos_tokens = [eos_tokens]
        stop_tokens = {*eos_tokens, processor.tokenizer.eos_token_id} - {None}
        # Each request has its own seed, so that a sampled response does not depend on earlier requests.
        torch.manual_seed(int(request.key[:8], 16))
        sequences = model.generate(
            **inputs,
            max_new_tokens=max_new_tokens,
            eos_token_id=sorted(stop_tokens),
            do_sample=bool(self._temperature),
            temperature=self._temperature or None,
        )
        tokens = sequences[0, prompt_length:].tolist()
        text = processor.decode(tokens, skip_special_tokens=True)
        usage = TokenUsage(prompt_length, len(tokens))
        return Answer(text, "stop" if tokens[-1] in stop_tokens else "truncated", usage, model=self.name)


def _build_conversation(request: Request) -> list[JsonDict]:
    """Return the messages in the processor's format, with the images before the last message's text."""
    messages: list[JsonDict] = [
        {"role": message["role"], "content": [{"type": "text", "text": message["content"]}]}
        for message in request.messages
    ]
    images = [{"type": "image", "image": Image.open(image.path).convert("RGB")} for image in request.images]
    messages[-1]["content"][:0] = images
    return messages
