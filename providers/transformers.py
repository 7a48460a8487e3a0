"""The adapter for local models on transformers, which uses a GPU if one is available."""

import math
from collections.abc import Iterable, Iterator
from random import Random
from typing import Any

import torch

from harness.core.capabilities import TRANSFORMERS
from harness.core.errors import InputError, require_extra
from harness.core.hardware import isolate_torch_rng, resolve_float_dtype, select_device
from harness.core.model_reference import ModelReference, translate_model_errors
from harness.core.protocols import Answer, JsonDict, ModelConfig, Request, TokenUsage, UnsupportedSettingError

from .engine.generation import GenerationBatch
from .engine.precision import NEAR_TIE_MARGIN, needs_float32_scores
from .local.base import LocalAdapter
from .local.label_trie import MIN_LABEL_MASS, BranchLogits, find_branch_points
from .local.prompt import GenerationOutput, PromptGroup, TokenizedPrompt


class Adapter(LocalAdapter):
    """Runs a model on `PrefixEngine` if that supports its architecture, and otherwise on `PaddedEngine`."""

    provider = "transformers"
    capabilities = TRANSFORMERS
    out_of_memory_hint = (
        "Use a smaller model, --dtype bfloat16, or vLLM with --engine-arg for quantization or more GPUs."
    )

    def __init__(
        self,
        name: str,
        settings: ModelConfig,
        model_reference: ModelReference | None = None,
        *,
        min_label_mass: float = MIN_LABEL_MASS,
        near_tie_margin: float = NEAR_TIE_MARGIN,
    ) -> None:
        """If the logit margin between two labels is below `near_tie_margin`, it is recomputed in float32."""
        super().__init__(name, settings, model_reference, min_label_mass=min_label_mass)
        self._near_tie_margin = near_tie_margin
        config = self.model_reference.config
        if config.get("is_encoder_decoder"):
            raise InputError(
                f"{name} is an encoder-decoder model. Choose a chat model, such as smollm2-135m."
            )
        if any(class_name.endswith("ForMaskedLM") for class_name in config.get("architectures") or ()):
            raise InputError(
                f"{name} is an encoder, which cannot be prompted. Fine-tune it with `harness train`."
            )
        self.dtype = self._float_dtype = resolve_float_dtype(settings.dtype)
        if settings.dtype == "int8":
            self._require_int8_support()
            self.dtype = "int8"

    @property
    def _is_quantized(self) -> bool:
        """Whether the checkpoint itself is quantized, as that of gpt-oss is."""
        return bool(self.model_reference.config.get("quantization_config"))

    def _require_int8_support(self) -> None:
        from transformers import AutoConfig

        if select_device().type != "cpu" or not torch.backends.mkldnn.is_available():
            reason = "--dtype int8 requires a CPU with oneDNN, on a machine without a GPU"
            hint = "Remove --dtype, or quantize on vLLM with --engine-arg"
            raise UnsupportedSettingError("dtype", reason, hint)
        with translate_model_errors(self.name, self.out_of_memory_hint):
            config = AutoConfig.from_pretrained(
                self.model_reference.name, revision=self.model_reference.pinned_revision
            )
        if self._is_quantized or not _supports_prefix_engine(config):
            reason = (
                "--dtype int8 supports only unquantized Llama, Mistral, Qwen and Gemma 3 models, "
                f"not {self.name}"
            )
            raise UnsupportedSettingError("dtype", reason, "Remove --dtype")

    @property
    def identity(self) -> JsonDict:
        identity = super().identity
        if self.dtype == "int8":
            identity["float_dtype"] = self._float_dtype
        model_type = self.model_reference.config.get("model_type")
        if needs_float32_scores(model_type) and self._float_dtype != "float32":
            identity["attention_scores"] = "float32"
        # The end-of-turn token decides between a label and a longer label of which it is a prefix.
        tokenizer, end_of_turn_token = self.chat_formatter.tokenizer, self.chat_formatter.end_of_turn_token
        differs_from_eos = tokenizer.chat_template and end_of_turn_token != tokenizer.eos_token_id
        if self.settings.decode == "constrained" and differs_from_eos:
            identity["turn_end"] = tokenizer.convert_ids_to_tokens(end_of_turn_token)
        return identity

    @isolate_torch_rng()
    def load(self) -> None:
        from .engine.padded_engine import PaddedEngine
        from .engine.prefix_engine import PrefixEngine

        model = self._load_model()
        max_positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        self.context_length = max_positions or self.chat_formatter.tokenizer.model_max_length
        if _supports_prefix_engine(model.config):
            self.engine = PrefixEngine(
                model, use_int8=self.dtype == "int8", near_tie_margin=self._near_tie_margin
            )
        else:
            self.engine = PaddedEngine(model)

    def _load_model(self) -> Any:
        from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

        model_type = self.model_reference.config.get("model_type")
        model_class = AutoModelForImageTextToText if model_type == "mistral3" else AutoModelForCausalLM
        arguments: JsonDict = {"revision": self.model_reference.pinned_revision, "dtype": self._float_dtype}
        if self._is_quantized:  # such weights are unpacked for one device, and cannot be moved afterwards
            require_extra("local", f"{self.name} has quantized weights, and loading them", "accelerate")
            arguments["device_map"] = select_device()
        model = model_class.from_pretrained(self.model_reference.name, **arguments)
        if model_type in ("gemma3", "mistral3"):
            model.model.vision_tower = model.model.multi_modal_projector = None
        return model if self._is_quantized else model.to(select_device())

    def unload(self) -> None:
        super().unload()
        torch.cuda.empty_cache()

    @torch.inference_mode()
    def score(self, groups: Iterable[PromptGroup]) -> Iterator[tuple[TokenizedPrompt, BranchLogits]]:
        for group in groups:
            trie = self.get_label_trie(group[0])
            prompts = [prompt.tokens for prompt in group]
            for index, logits in self.engine.score(
                prompts, trie.branch_points, trie.compute_top_label_margin
            ):
                yield group[index], logits

    @torch.inference_mode()
    def generate_constrained(self, groups: Iterable[PromptGroup]) -> Iterator[tuple[Request, Answer]]:
        for group in groups:
            trie = self.get_label_trie(group[0])
            prompts = [prompt.tokens for prompt in group]
            # Near ties affect only greedy decoding, so a sampled label has an infinite margin.
            compute_margin = (lambda _: math.inf) if self.temperature else trie.compute_greedy_margin
            for index, logits in self.engine.score(prompts, trie.branch_points, compute_margin):
                prompt = group[index]
                self.require_no_reasoning(prompt, logits)
                label = trie.decode_label(logits, self.temperature, Random(prompt.request.key))
                yield prompt.request, Answer(label, "stop", TokenUsage(len(prompt.tokens)), model=self.name)

    @torch.inference_mode()
    def generate(self, groups: Iterable[PromptGroup]) -> Iterator[tuple[TokenizedPrompt, GenerationOutput]]:
        for group in groups:
            generation = GenerationBatch(
                prompts=[prompt.tokens for prompt in group],
                max_new_tokens=[prompt.max_new_tokens for prompt in group],
                stop_tokens=self.chat_formatter.stop_tokens,
                branch_points=find_branch_points(group[0].label_token_ids),
                temperature=self.temperature,
                seeds=[prompt.request.key for prompt in group],
            )
            for index, tokens in self.engine.generate(generation):
                yield group[index], GenerationOutput(tokens, tokens[-1] in generation.stop_tokens)


def _supports_prefix_engine(config: Any) -> bool:
    from .engine.prefix_engine import PREFIX_ENGINE_ARCHITECTURES

    text_config = config.get_text_config()
    if not {config.model_type, text_config.model_type}.issubset(PREFIX_ENGINE_ARCHITECTURES):
        return False
    # These RoPE scaling methods depend on the longest sequence in the batch.
    rope_parameters = str(getattr(text_config, "rope_parameters", ""))
    if "dynamic" in rope_parameters or "longrope" in rope_parameters:
        return False
    # `PrefixEngine` does not apply logit soft-capping.
    return not getattr(text_config, "final_logit_softcapping", None)
