"""Attention over a shared-prefix KV cache, registered with transformers' `AttentionInterface`.

A forward pass packs tokens from many prompts into one row, without padding. Its queries are split into
chunks, and each chunk attends to one gathered copy of the keys that are visible to any of its queries.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

from .worker_threads import raise_if_cancelled

ATTENTION_IMPLEMENTATION = "harness_shared_prefix"

SlotMapping = NDArray[np.int64]  # the KV cache slot of each token of a sequence, strictly increasing

_PADDING_SLOT = -1
_KEY_TILE_SIZE = 16  # the kernels are fastest if the key count is a multiple of this
_KEY_COPY_COST = 32  # copying a key takes about as long as this many queries attending to it


class AttentionMetadata:
    """The key slots and attention masks of one forward pass, which every layer reuses."""

    def __init__(
        self,
        kv_cache: Tensor,
        slots: range,
        slot_mappings: Sequence[SlotMapping],
        slot_positions: NDArray[np.int64],
    ) -> None:
        """Prepare the forward pass that computes the tokens in `slots`.

        `slot_mappings` has, for each of `slots`, the mapping of a sequence that contains it.
        `slot_positions` has, for every slot of `kv_cache`, its token's position in its sequence.
        """
        self._kv_cache, self._slots = kv_cache, slots
        sequences = list({id(mapping): mapping for mapping in slot_mappings}.values())
        sequence_index_by_id = {id(mapping): index for index, mapping in enumerate(sequences)}
        sequence_indices = np.array([sequence_index_by_id[id(mapping)] for mapping in slot_mappings])

        # `query_slots` and `query_sequences` have shape (chunks, chunk_size), and `key_slots` (chunks, keys).
        chunk_size = _compute_chunk_size(sequences, slots)
        self._query_padding = -len(slots) % chunk_size
        query_slots = np.pad(slots, (0, self._query_padding), mode="edge").reshape(-1, chunk_size)
        query_sequences = sequence_indices[query_slots - slots.start]
        chunk_key_slots = []
        for last_slot, indices in zip(query_slots[:, -1], query_sequences.tolist(), strict=True):
            chunk_sequences = [sequences[index] for index in set(indices)]
            chunk_key_slots.append(_collect_slots(chunk_sequences, last_slot))
        key_slots = _pad_slot_mappings(chunk_key_slots)

        def to_device(array: Any) -> Tensor:
            return torch.as_tensor(array, device=kv_cache.device)

        key_positions = to_device(slot_positions[key_slots.clip(min=0)])[:, None]
        self._distances = to_device(slot_positions[query_slots])[..., None] - key_positions
        # A key is visible to a query if the query's sequence has the key's slot at the key's position.
        slot_table = to_device(_pad_slot_mappings(sequences))
        expected_slots = slot_table[to_device(query_sequences)[..., None], key_positions]
        self._is_visible = (expected_slots == to_device(key_slots)[:, None]) & (self._distances >= 0)
        self._key_slots = to_device(key_slots.clip(min=0))
        self._mask_by_window: dict[int | None, Tensor] = {}

    def compute_attention(
        self,
        layer_index: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scaling: float,
        sliding_window: int | None,
    ) -> Tensor:
        """Store `key` and `value` in the KV cache, and return the output, (tokens, heads, head_dim).

        `query`, `key` and `value` have shape (heads, tokens, head_dim).
        """
        keys = self._store_and_gather(self._kv_cache[layer_index, 0], key)
        values = self._store_and_gather(self._kv_cache[layer_index, 1], value)
        kv_head_count, chunk_count, _, head_dim = keys.shape
        head_count = len(query)
        group_size = head_count // kv_head_count
        # In grouped-query attention, each group of heads becomes one head with `group_size` times as many
        # queries, which every kernel supports.
        query = pad(query.to(keys.dtype), (0, 0, 0, self._query_padding))
        query = query.reshape(kv_head_count, group_size, chunk_count, -1, head_dim)
        grouped_queries = query.transpose(1, 2).flatten(2, 3)
        mask = self._get_mask(sliding_window, group_size)
        grouped_output = _run_attention_kernel(grouped_queries, keys, values, mask, scaling)
        output: Tensor = grouped_output.unflatten(2, (group_size, -1)).permute(1, 3, 0, 2, 4)
        output = output.reshape(-1, head_count, head_dim)
        return output[: len(self._slots)].to(value.dtype)

    def _store_and_gather(self, layer_cache: Tensor, new_states: Tensor) -> Tensor:
        """Store `new_states`, and return each chunk's keys or values, (kv_heads, chunks, keys, head_dim)."""
        layer_cache[:, self._slots.start : self._slots.stop] = new_states
        gathered = layer_cache.index_select(1, self._key_slots.flatten())
        return torch.unflatten(gathered, 1, self._key_slots.shape)

    def _get_mask(self, sliding_window: int | None, group_size: int) -> Tensor:
        """Return the additive attention mask, with shape (chunks, queries, keys)."""
        if sliding_window not in self._mask_by_window:
            is_visible = self._is_visible
            if sliding_window:
                is_visible = is_visible & (self._distances < sliding_window)
            mask = torch.where(is_visible, 0.0, -math.inf).to(self._kv_cache.dtype)
            self._mask_by_window[sliding_window] = mask.repeat(1, group_size, 1)
        return self._mask_by_window[sliding_window]


def _run_attention_kernel(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scaling: float
) -> Tensor:
    if not (queries.is_cpu and queries.dtype == torch.bfloat16):
        return scaled_dot_product_attention(queries, keys, values, mask[None], scale=scaling)
    # In bfloat16 on a CPU, plain matrix products are twice as fast as the fused kernel. They are computed
    # per head, so that the attention scores fit in the CPU cache.
    head_outputs = [
        torch.baddbmm(mask, query, key.mT, alpha=scaling).softmax(-1) @ value
        for query, key, value in zip(queries, keys, values, strict=True)
    ]
    return torch.stack(head_outputs)


def _compute_chunk_size(sequences: Sequence[SlotMapping], slots: range) -> int:
    """Return the number of queries per chunk that minimises the estimated time.

    Larger chunks copy a shared prefix less often, but compute more attention scores that are masked out.
    """
    mean_length = sum(map(len, sequences)) / len(sequences)
    keys_per_query = len(_collect_slots(sequences, slots[-1])) / len(slots)
    optimal_size = math.sqrt(_KEY_COPY_COST * mean_length / keys_per_query)
    chunk_count = math.ceil(len(slots) / max(optimal_size, 1))
    return math.ceil(len(slots) / chunk_count)


def _collect_slots(sequences: Sequence[SlotMapping], max_slot: int) -> SlotMapping:
    """Return the distinct slots of `sequences` up to and including `max_slot`, in increasing order."""
    slots = np.concatenate(sequences)
    is_used = np.zeros(max_slot + 1, dtype=bool)
    is_used[slots[slots <= max_slot]] = True
    return np.flatnonzero(is_used)


def _pad_slot_mappings(slot_mappings: Sequence[SlotMapping]) -> NDArray[np.int64]:
    """Return a table with one row per mapping, right-padded to a multiple of `_KEY_TILE_SIZE`."""
    width = math.ceil(max(map(len, slot_mappings)) / _KEY_TILE_SIZE) * _KEY_TILE_SIZE
    table = np.full((len(slot_mappings), width), _PADDING_SLOT)
    for row, mapping in zip(table, slot_mappings, strict=True):
        row[: len(mapping)] = mapping
    return table


def _compute_shared_prefix_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _attention_mask: None,
    *,
    attention_metadata: AttentionMetadata,
    scaling: float,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Return the attention output and no attention weights, as `AttentionInterface` expects."""
    raise_if_cancelled()
    output = attention_metadata.compute_attention(
        module.layer_idx, query[0], key[0], value[0], scaling, sliding_window
    )
    return output[None], None


AttentionInterface.register(ATTENTION_IMPLEMENTATION, _compute_shared_prefix_attention)
