"""The layers that the BiLSTM recipes apply to token embeddings."""

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from harness.core.hardware import resolve_training_dtype, select_device
from harness.training.network import Network

_HIDDEN_SIZE = 128  # per direction


class RecurrentNetwork(Network):
    """A bidirectional LSTM, optional Transformer blocks, max pooling, a dense layer, and a head per task.

    The names of the submodules are keys of the saved weights, so they must not change.
    """

    def __init__(self, embedding_size: int, class_counts: list[int], dtype: str, block_count: int) -> None:
        super().__init__()
        if select_device().type == "cuda":  # on a CPU, anything but float32 is slower
            self.dtype = resolve_training_dtype(dtype)
        self.lstm = nn.LSTM(embedding_size, _HIDDEN_SIZE, batch_first=True, bidirectional=True)
        self.dense = nn.Sequential(
            nn.Dropout(0.5), nn.Linear(2 * _HIDDEN_SIZE, 64), nn.ReLU(), nn.Dropout(0.5)
        )
        self.heads = nn.ModuleList(nn.Linear(64, count) for count in class_counts)
        self.blocks = nn.ModuleList(_create_transformer_block(2 * _HIDDEN_SIZE) for _ in range(block_count))

    def compute_logits(self, embeddings: Tensor, attention_mask: Tensor) -> list[Tensor]:
        """Return each task's logits. `embeddings` has shape (rows, tokens, embedding size)."""
        lengths = attention_mask.sum(1).cpu()
        packed = pack_padded_sequence(embeddings, lengths, batch_first=True, enforce_sorted=False)
        states, _ = pad_packed_sequence(self.lstm(packed)[0], batch_first=True)
        is_padding = attention_mask == 0
        for block in self.blocks:
            states = block(states, src_key_padding_mask=is_padding)
        features = self.dense(states.masked_fill(is_padding.unsqueeze(-1), -torch.inf).amax(1))
        return [head(features) for head in self.heads]


def _create_transformer_block(width: int) -> nn.Module:
    """Return a block without positional encoding, since the LSTM's states already encode the order."""
    block = nn.TransformerEncoderLayer(
        width, nhead=4, dim_feedforward=2 * width, batch_first=True, norm_first=True
    )
    # The block starts as the identity, since random residuals would dominate the LSTM's small states.
    for weight in (*block.self_attn.out_proj.parameters(), *block.linear2.parameters()):
        nn.init.zeros_(weight)
    return block
