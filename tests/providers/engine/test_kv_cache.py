import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from harness.providers.engine.attention import ATTENTION_IMPLEMENTATION
from harness.providers.engine.kv_cache import Decoder, PrefixKVCache
from tests.providers.local_models import TOKEN_SEQUENCES

NEXT_TOKEN = 9


@pytest.fixture(scope="module")
def decoder_modules(tiny_models):
    """The same decoder with transformers' eager attention, and with shared-prefix attention."""
    model = tiny_models.create_decoder("gemma3_text")
    return [
        AutoModelForCausalLM.from_pretrained(model, attn_implementation=implementation).get_decoder()
        for implementation in ("eager", ATTENTION_IMPLEMENTATION)
    ]


@settings(max_examples=25, derandomize=True, deadline=None)
@given(sequences=TOKEN_SEQUENCES, cached_prefixes=TOKEN_SEQUENCES, max_forward_tokens=st.integers(3, 64))
def test_hidden_states_match_eager_attention(decoder_modules, sequences, cached_prefixes, max_forward_tokens):
    reference_module, module = decoder_modules
    with torch.inference_mode():
        decoder = Decoder(module, torch.float32, max_forward_tokens)
        prefix_cache = PrefixKVCache(decoder, slot_count=200)
        prefix_cache.add_prefixes(cached_prefixes)
        prefix_cache.compute_pending_tokens()

        kv_cache = PrefixKVCache(decoder, slot_count=200)
        kv_cache.copy_prefixes_from(prefix_cache, [tokens[:-1] for tokens in sequences])
        slot_mappings = [kv_cache.add_sequence(tokens) for tokens in sequences]
        prefill_states = kv_cache.compute_pending_tokens(slot_mappings)
        extended_mappings = [kv_cache.add_sequence([NEXT_TOKEN], mapping) for mapping in slot_mappings]
        decode_states = kv_cache.compute_pending_tokens(extended_mappings)

        for tokens, *states in zip(sequences, prefill_states, decode_states, strict=True):
            expected = reference_module(torch.tensor([[*tokens, NEXT_TOKEN]])).last_hidden_state[0, -2:]
            torch.testing.assert_close(torch.stack(states), expected, atol=1e-4, rtol=0)
