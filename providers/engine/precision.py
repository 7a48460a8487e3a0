"""Mixed precision that keeps the logits of a 16-bit or 8-bit model close to those in float32.

Two rounding errors dominate: the residual stream is rounded after every layer, and the error in a shared
prefix biases every sample in the same direction. The residual stream is therefore kept in float32, which
costs little. A float32 decoder with shared weights computes the shared prefixes, and recomputes the few
samples whose labels are in a near tie.
"""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

# In logits. With both corrections, the margin between two labels has an error of about 0.04 in bfloat16.
NEAR_TIE_MARGIN = 0.125


class _Float32Linear(nn.Module):
    """A linear layer that upcasts its weights on each call, so that no float32 copy of the model is kept."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, inputs: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.float()
        if inputs.is_cpu and torch.backends.cpu.get_cpu_capability() == "AVX512":
            # oneDNN also uses AVX-512 on AMD processors, whereas MKL, torch's default, does not.
            return nn.functional.linear(inputs.to_mkldnn(), self.weight.float(), bias).to_dense()
        return nn.functional.linear(inputs, self.weight.float(), bias)


def build_float32_decoder(decoder: Any) -> Any:
    """Return a copy of `decoder` that shares its weights and computes in float32."""
    shared_weights = {id(weight): weight for weight in decoder.parameters()}
    float32_decoder = deepcopy(decoder, memo=shared_weights)
    replace_linear_layers(float32_decoder, _Float32Linear)
    _cast_output(float32_decoder.embed_tokens, torch.float32)
    return float32_decoder


def replace_linear_layers(decoder: nn.Module, convert_layer: Callable[[nn.Linear], nn.Module]) -> None:
    for name, module in list(decoder.named_modules()):
        if isinstance(module, nn.Linear):
            decoder.set_submodule(name, convert_layer(module))


def keep_residual_in_float32(decoder: Any, dtype: torch.dtype) -> None:
    """Register hooks that keep the residual stream in float32, while each layer computes in `dtype`.

    A layer's norms cast their output to `dtype`, and the layer's output is added to the stream in float32.
    """
    _cast_output(decoder.embed_tokens, torch.float32)
    for module in decoder.layers.modules():
        if type(module).__name__.endswith("RMSNorm"):
            _cast_output(module, dtype)
    if not needs_float32_scores(decoder.config.model_type):
        # The rotary embeddings take the token embeddings' dtype, and would promote queries and keys to it.
        decoder.rotary_emb.register_forward_hook(
            lambda _, __, cos_and_sin: tuple(tensor.to(dtype) for tensor in cos_and_sin)
        )


def needs_float32_scores(model_type: str | None) -> bool:
    """Return whether the attention scores of `model_type` must be computed in float32.

    Qwen 2 and 2.5 add large biases to queries and keys, so their dot product loses precision in 16 bits.
    """
    return model_type == "qwen2"


def _cast_output(module: nn.Module, dtype: torch.dtype) -> None:
    module.register_forward_hook(lambda _, __, output: output.to(dtype))
