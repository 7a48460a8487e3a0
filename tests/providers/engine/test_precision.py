"""Models in 16 bits, compared with the same weights in float32. perf/precision.py counts changed labels."""

import math

import pytest
import torch
from transformers import AutoModelForCausalLM

from harness.providers.engine.generation import GenerationBatch
from harness.providers.engine.prefix_engine import PrefixEngine
from tests.providers.local_models import convert_to_bfloat16, measure_max_logprob_error


@pytest.mark.parametrize("architecture", ["llama", "mistral3", "qwen2", "qwen3", "gemma3"])
def test_near_tie_is_scored_in_float32(tiny_models, architecture):
    model = convert_to_bfloat16(tiny_models.create_decoder(architecture, name=f"bfloat16-{architecture}"))
    assert 1e-3 < measure_max_logprob_error(model, "bfloat16", near_tie_margin=0) < 0.2
    # Gemma scales its embeddings in the weights' dtype.
    tolerance = 3e-3 if "gemma" in architecture else 1e-4
    assert measure_max_logprob_error(model, "bfloat16", near_tie_margin=math.inf) < tolerance


def test_near_tie_at_any_branch_point_is_generated_in_float32(tiny_models):
    model = convert_to_bfloat16(tiny_models.create_decoder(name="bfloat16-llama"))
    vocabulary = list(range(400))
    prompts = torch.randint(4, 400, (200, 12), generator=torch.Generator().manual_seed(0)).tolist()
    branch_points = {(): vocabulary} | {(token,): vocabulary for token in vocabulary}
    generation = GenerationBatch(prompts, [2] * 200, set(), branch_points, 0.0, [""] * 200)

    def generate_completions(dtype, **engine_arguments):
        engine = PrefixEngine(AutoModelForCausalLM.from_pretrained(model, dtype=dtype), **engine_arguments)
        return dict(engine.generate(generation))

    expected = generate_completions("float32")
    assert generate_completions("bfloat16") == expected
    assert generate_completions("bfloat16", near_tie_margin=0) != expected


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_qwen2_attention_is_accurate_with_large_biases(tiny_models, dtype):
    def add_large_biases(key, weight):
        """Bias the lowest-frequency rotary dimensions, which adds a large constant to all scores."""
        if key.endswith(("q_proj.bias", "k_proj.bias")):
            weight.view(-1, 8)[:, 3] = 400
        if key.endswith(("q_proj.weight", "k_proj.weight")):
            weight.view(-1, 8, 32)[:, [3, 7]] = 0
        return weight

    model = convert_to_bfloat16(tiny_models.create_decoder("qwen2", name=f"biased-{dtype}"), add_large_biases)
    assert measure_max_logprob_error(model, dtype, near_tie_margin=0) < 0.05
