"""Batching of token sequences: partitioning, prefix reuse and out-of-memory recovery."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from harness.providers.engine.batching import find_shared_prefixes, partition_into_batches
from harness.providers.engine.generation import GenerationBatch
from harness.providers.engine.padded_engine import PaddedEngine
from harness.providers.engine.prefix_engine import PrefixEngine
from tests.providers.local_models import TOKEN_SEQUENCES, use_torch_threads


def make_block_prompts(block_count, block_size):
    """Return prompts with 10 instruction tokens, 40 example tokens shared by a block, and 3 sample tokens."""
    instructions = range(10, 20)
    return [
        [*instructions, *[20 + block] * 40, 100 + row, 7, 8]
        for row in range(block_size)
        for block in range(block_count)
    ]


def make_generation_batch(prompts, max_new_tokens=3, temperature=0.0):
    seeds = [str(prompt) for prompt in prompts]
    return GenerationBatch(prompts, [max_new_tokens] * len(prompts), set(), {}, temperature, seeds)


def simulate_memory_limit(model, max_tokens):
    """Make a forward pass of more than `max_tokens` raise OOM, and return a list that records each one."""
    failed_inputs = []

    def raise_if_too_large(_, inputs):
        if inputs[0].numel() > max_tokens:
            failed_inputs.append(inputs)
            raise torch.OutOfMemoryError

    model.get_input_embeddings().register_forward_pre_hook(raise_if_too_large)
    return failed_inputs


@pytest.fixture
def model(tiny_models):
    """A model whose engine has one worker."""
    with use_torch_threads(1):
        yield AutoModelForCausalLM.from_pretrained(tiny_models.create_decoder())


@settings(max_examples=50, derandomize=True, deadline=None)
@given(
    prompts=TOKEN_SEQUENCES,
    max_new_tokens=st.integers(0, 5),
    max_batch_tokens=st.integers(1, 100),
    worker_count=st.integers(1, 2),
)
def test_every_prompt_is_in_exactly_one_batch(prompts, max_new_tokens, max_batch_tokens, worker_count):
    batches = partition_into_batches(prompts, max_new_tokens, max_batch_tokens, worker_count)
    assert all(batches)
    assert sorted(index for batch in batches for index in batch) == list(range(len(prompts)))


@settings(max_examples=50, derandomize=True, deadline=None)
@given(prompts=TOKEN_SEQUENCES)
def test_shared_prefix_excludes_last_token(prompts):
    for prompt, prefix in zip(prompts, find_shared_prefixes(prompts), strict=True):
        assert tuple(prompt[:-1][: len(prefix)]) == prefix


def test_shared_prefixes_are_computed_once_across_batches(model, monkeypatch):
    engine = PrefixEngine(model)
    monkeypatch.setattr(engine, "_max_batch_tokens", 70)
    token_counts = []
    model.get_input_embeddings().register_forward_hook(
        lambda _, inputs, __: token_counts.append(inputs[0].numel())
    )
    completions = dict(engine.generate(make_generation_batch(make_block_prompts(4, 10), max_new_tokens=1)))
    assert len(completions) == 40
    assert sum(token_counts) == 10 + 4 * 40 + 40 * 3


@pytest.mark.parametrize("engine_class", [PrefixEngine, PaddedEngine])
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_batch_split_on_oom_gives_same_completions(model, engine_class, temperature):
    engine = engine_class(model)
    generation = make_generation_batch(make_block_prompts(1, 60), temperature=temperature)
    expected = sorted(engine.generate(generation))
    failed_inputs = simulate_memory_limit(model, max_tokens=110)
    assert sorted(engine.generate(generation)) == expected
    assert failed_inputs


@pytest.mark.parametrize("engine_class", [PrefixEngine, PaddedEngine])
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_oom_on_single_prompt_is_raised(model, engine_class, temperature):
    engine = engine_class(model)
    simulate_memory_limit(model, max_tokens=1)
    with pytest.raises(torch.OutOfMemoryError):
        list(engine.generate(make_generation_batch(make_block_prompts(1, 60), temperature=temperature)))
