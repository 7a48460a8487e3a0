"""A KV cache indexed by a token trie, so that a shared prefix is computed and stored once."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..local.label_trie import TokenSequence
from .attention import AttentionMetadata, SlotMapping

_EMPTY_SLOT_MAPPING: SlotMapping = np.empty(0, dtype=np.int64)
_ROOT_SLOT = -1  # the parent of a sequence's first token
# cuDNN is excluded, since it compiles a kernel for every new shape.
_SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_MAX_QUERY_KEY_PAIRS = 2**25  # per forward pass, which bounds the memory of the attention masks


class Decoder(NamedTuple):
    """A transformers decoder without its LM head, and the settings of its forward passes."""

    module: Any
    attention_dtype: torch.dtype
    max_forward_tokens: int

    def allocate_kv_cache(self, slot_count: int) -> Tensor:
        """Return an uninitialised tensor, (layers, 2, kv_heads, slots, head_dim), for keys and values."""
        config = self.module.config
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        shape = (config.num_hidden_layers, 2, config.num_key_value_heads, slot_count, head_dim)
        return torch.empty(shape, dtype=self.attention_dtype, device=self.module.device)


class PrefixKVCache:
    """Keys and values with one slot per token, in which sequences share the slots of a common prefix.

    Added tokens are pending until `compute_pending_tokens` runs the decoder on all of them.
    """

    def __init__(self, decoder: Decoder, slot_count: int) -> None:
        self._decoder = decoder
        self._kv_cache = decoder.allocate_kv_cache(slot_count)
        self._slot_positions = np.zeros(slot_count, dtype=np.int64)
        self._child_slots: dict[tuple[int, int], int] = {}  # the trie's edges, by parent slot and token
        self._used_slot_count = 0
        self._pending_tokens: list[tuple[int, SlotMapping]] = []  # each with its sequence's slot mapping

    def add_sequence(self, tokens: TokenSequence, prefix: SlotMapping = _EMPTY_SLOT_MAPPING) -> SlotMapping:
        """Append `tokens` to the cached `prefix`, and return the slot mapping of the whole sequence.

        The last token always gets a new slot, so that its hidden state is computed and can be returned.
        """
        cached_slots = self._match_prefix(tokens[:-1], prefix)
        return self._allocate_slots(np.concatenate([prefix, cached_slots]), tokens[len(cached_slots) :])

    def add_prefixes(self, prefixes: Iterable[TokenSequence]) -> None:
        for tokens in prefixes:
            cached_slots = self._match_prefix(tokens)
            self._allocate_slots(cached_slots, tokens[len(cached_slots) :])

    def has_prefix(self, prefix: TokenSequence) -> bool:
        return len(self._match_prefix(prefix)) == len(prefix)

    def copy_prefixes_from(self, source: PrefixKVCache, prefixes: Iterable[TokenSequence]) -> None:
        """Copy as much of each prefix as `source` contains. Neither cache may have pending tokens."""
        first_slot = self._used_slot_count
        slots_to_copy = [_EMPTY_SLOT_MAPPING]
        for tokens in prefixes:
            source_slots, cached_slots = source._match_prefix(tokens), self._match_prefix(tokens)
            self._allocate_slots(cached_slots, tokens[len(cached_slots) : len(source_slots)])
            slots_to_copy.append(source_slots[len(cached_slots) :])
        self._pending_tokens.clear()
        source_indices = torch.as_tensor(np.concatenate(slots_to_copy), device=self._kv_cache.device)
        for layer, source_layer in zip(self._kv_cache, source._kv_cache, strict=True):
            layer[:, :, first_slot : self._used_slot_count] = source_layer.index_select(2, source_indices)

    def compute_pending_tokens(self, sequences: Sequence[SlotMapping] = ()) -> Tensor:
        """Run the decoder on the pending tokens, and return the last hidden state of each of `sequences`.

        `sequences` must be in the order in which they were added. The result is (sequences, hidden_size).
        """
        last_slots = np.array([mapping[-1] for mapping in sequences], dtype=np.int64)
        first_slot = self._used_slot_count - len(self._pending_tokens)
        max_length = int(self._slot_positions.max(initial=0)) + 1
        step = min(self._decoder.max_forward_tokens, _MAX_QUERY_KEY_PAIRS // max_length)
        hidden_states = []
        for start in range(0, len(self._pending_tokens), step):
            tokens, slot_mappings = zip(*self._pending_tokens[start : start + step], strict=True)
            slots = range(first_slot + start, first_slot + start + len(tokens))
            output_indices = last_slots[(last_slots >= slots.start) & (last_slots < slots.stop)] - slots.start
            hidden_states.append(self._run_forward_pass(tokens, slots, slot_mappings, output_indices))
        self._pending_tokens.clear()
        return torch.cat(hidden_states) if hidden_states else torch.empty(0)

    def _run_forward_pass(
        self,
        tokens: TokenSequence,
        slots: range,
        slot_mappings: Sequence[SlotMapping],
        output_indices: NDArray[np.int64],
    ) -> Tensor:
        """Compute `tokens` into `slots`, and return the hidden states at `output_indices`."""
        device = self._kv_cache.device
        # This comes first, so that its CPU work overlaps with the previous forward pass on a GPU.
        metadata = AttentionMetadata(self._kv_cache, slots, slot_mappings, self._slot_positions)
        output_rows = torch.as_tensor(output_indices, device=device)
        positions = self._slot_positions[None, slots.start : slots.stop]
        with sdpa_kernel(_SDPA_BACKENDS):
            output = self._decoder.module(
                input_ids=torch.tensor([tokens], device=device),
                position_ids=torch.as_tensor(positions, device=device),
                use_cache=False,
                attention_metadata=metadata,
            )
        hidden_states: Tensor = output.last_hidden_state[0, output_rows]
        return hidden_states

    def _match_prefix(self, tokens: TokenSequence, prefix: SlotMapping = _EMPTY_SLOT_MAPPING) -> SlotMapping:
        """Return the slots of the longest prefix of `tokens` that is cached as a continuation of `prefix`."""
        slots, slot = [], _get_last_slot(prefix)
        for token in tokens:
            if (slot, token) not in self._child_slots:
                break
            slot = self._child_slots[slot, token]
            slots.append(slot)
        return np.array(slots, dtype=np.int64)

    def _allocate_slots(self, prefix: SlotMapping, new_tokens: TokenSequence) -> SlotMapping:
        """Add `new_tokens` after `prefix` as pending tokens, and return the whole sequence's slot mapping."""
        slots = range(self._used_slot_count, self._used_slot_count + len(new_tokens))
        slot_mapping = np.concatenate([prefix, np.arange(slots.start, slots.stop)])
        self._slot_positions[slots.start : slots.stop] = range(len(prefix), len(slot_mapping))
        parent_slot = _get_last_slot(prefix)
        for token, slot in zip(new_tokens, slots, strict=True):
            self._child_slots.setdefault((parent_slot, token), slot)
            self._pending_tokens.append((token, slot_mapping))
            parent_slot = slot
        self._used_slot_count = slots.stop
        return slot_mapping


def _get_last_slot(slot_mapping: SlotMapping) -> int:
    return int(slot_mapping[-1]) if len(slot_mapping) else _ROOT_SLOT
