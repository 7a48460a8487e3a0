"""Dynamic int8 quantization of linear layers on a CPU, with the oneDNN kernels that torch includes.

A few of a token's activations are outliers, which would leave few quantization levels for the others. Both
activations and weights are therefore multiplied by a block-diagonal Hadamard matrix first. It spreads each
outlier over its block and, being orthogonal, preserves the product. Activations have one scale per token, so
a token's output does not depend on its batch.
"""

import math

import torch
from scipy.linalg import hadamard
from torch import Tensor, nn

_MAX_HADAMARD_BLOCK_SIZE = 32
_MAX_ACTIVATION_LEVEL = 127
_MAX_WEIGHT_LEVEL = 63  # a CPU without VNNI adds two products in 16 bits, which must not overflow
_ACTIVATION_ZERO_POINT = 128  # oneDNN is fastest with unsigned activations


class Int8Linear(nn.Module):
    """A replacement for `nn.Linear` with int8 weights and int8 activations."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        block_size = math.gcd(linear.in_features, _MAX_HADAMARD_BLOCK_SIZE)
        self._rotation = torch.tensor(hadamard(block_size), dtype=torch.float32) / math.sqrt(block_size)
        quantized_weights, scales = self._quantize_rows(linear.weight.detach(), _MAX_WEIGHT_LEVEL)
        self._packed_weights = torch.ops.onednn.qlinear_prepack(quantized_weights, None)
        self._weight_scales = scales.flatten()
        self._weight_zero_points = torch.zeros(linear.out_features, dtype=torch.int64)
        self.bias = linear.bias

    def forward(self, inputs: Tensor) -> Tensor:
        quantized_inputs, input_scales = self._quantize_rows(inputs, _MAX_ACTIVATION_LEVEL)
        output: Tensor = torch.ops.onednn.qlinear_pointwise(
            qx=quantized_inputs.view(torch.uint8).add_(_ACTIVATION_ZERO_POINT),
            x_scale=1.0,
            x_zero_point=_ACTIVATION_ZERO_POINT,
            qw=self._packed_weights,
            w_scale=self._weight_scales,
            w_zero_point=self._weight_zero_points,
            bias=None,
            output_scale=1.0,
            output_zero_point=0,
            output_dtype=torch.float32,
            post_op_name="none",
            post_op_args=[],
            post_op_algorithm="",
        )
        output *= input_scales
        if self.bias is not None:
            output += self.bias
        return output.to(inputs.dtype)

    def _quantize_rows(self, rows: Tensor, max_level: int) -> tuple[Tensor, Tensor]:
        """Return the rotated `rows` as int8 within ±`max_level`, and each row's absmax scale, (..., 1)."""
        blocks = rows.float().reshape(-1, len(self._rotation))
        rotated = (blocks @ self._rotation).view(rows.shape)
        absmax = torch.maximum(rotated.amax(-1, keepdim=True), -rotated.amin(-1, keepdim=True))
        scales = absmax.clamp(min=1e-30) / max_level
        return rotated.div_(scales).round_().to(torch.int8), scales
