"""`--dtype int8`. perf/precision.py counts the labels that it changes."""

import math

import pytest
import torch
from torch import nn

from harness.core.hardware import select_device
from harness.core.protocols import ModelConfig, UnsupportedSettingError
from harness.providers import transformers, vllm
from harness.providers.engine.quantization import Int8Linear
from tests.helpers import create_toy_benchmark
from tests.providers.local_models import convert_to_bfloat16, measure_max_logprob_error

pytestmark = pytest.mark.skipif(
    select_device().type != "cpu" or not torch.backends.mkldnn.is_available(),
    reason="int8 requires a CPU with oneDNN",
)


def make_layer_and_inputs(in_features):
    """Return a linear layer and 20 tokens' activations, of which one is zero and one is very large."""
    torch.manual_seed(0)
    linear, inputs = nn.Linear(in_features, 48), torch.randn(1, 20, in_features)
    inputs[0, 0] = 0
    inputs[0, 1] *= 1000
    return linear, inputs


@pytest.mark.parametrize("in_features", [7, 40, 256])
@torch.inference_mode()
def test_output_is_close_to_float32(in_features):
    linear, inputs = make_layer_and_inputs(in_features)
    actual, expected = Int8Linear(linear)(inputs), linear(inputs)
    assert ((actual - expected).norm(dim=-1) < 0.03 * expected.norm(dim=-1)).all()


@pytest.mark.parametrize("in_features", [7, 40, 256])
@torch.inference_mode()
def test_output_is_independent_of_other_tokens(in_features):
    linear, inputs = make_layer_and_inputs(in_features)
    torch.testing.assert_close(Int8Linear(linear)(inputs[:, 5:7]), Int8Linear(linear)(inputs)[:, 5:7])


@torch.inference_mode()
def test_outlier_activation_does_not_degrade_output():
    torch.manual_seed(0)
    linear, inputs = nn.Linear(256, 48, bias=False), torch.randn(1, 20, 256)
    inputs[..., 3], linear.weight[:, 3] = 40, 0
    actual, expected = Int8Linear(linear)(inputs), linear(inputs)
    assert (actual - expected).norm() < 0.07 * expected.norm()


@pytest.mark.parametrize("float_dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("architecture", ["llama", "qwen2", "gemma3"])
def test_near_tie_is_scored_in_float32(tiny_models, monkeypatch, architecture, float_dtype):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: float_dtype == "bfloat16")
    model = convert_to_bfloat16(tiny_models.create_decoder(architecture, name=f"bfloat16-{architecture}"))
    assert 1e-3 < measure_max_logprob_error(model, "int8", near_tie_margin=0) < 0.4
    assert measure_max_logprob_error(model, "int8", near_tie_margin=math.inf) < 3e-3


def test_int8_has_separate_cache_key(cli, tiny_models, monkeypatch):
    loaded_dtypes, load = [], transformers.Adapter.load
    monkeypatch.setattr(
        transformers.Adapter, "load", lambda self: loaded_dtypes.append(self.dtype) or load(self)
    )
    command = f"run --model {tiny_models.create_decoder()} --data {create_toy_benchmark(4)} --max-tokens 2"
    paths = [cli.json(command, "--dtype", dtype)[0]["path"] for dtype in ("auto", "int8", "int8")]
    assert loaded_dtypes[1:] == ["int8"]
    assert paths[0] != paths[1] == paths[2]


def test_int8_is_rejected_for_unsupported_architecture(cli, tiny_models):
    command = (
        f"run --model {tiny_models.create_decoder('gpt2')} --data {create_toy_benchmark(4)} --dtype int8"
    )
    assert "int8 supports only unquantized Llama" in cli.error(command)


def test_int8_is_rejected_for_classifier(cli, tiny_models):
    classifier = tiny_models.create_classifier("rude", "kind")
    command = f"run --model {classifier} --data {create_toy_benchmark(4)} --dtype int8"
    assert "does not support --dtype int8" in cli.error(command)


def test_grid_drops_int8_for_unsupported_model(cli, tiny_models):
    models = f"{tiny_models.create_classifier('rude', 'kind')},{tiny_models.create_decoder()}"
    runs = cli.json(f"run --model {models} --data {create_toy_benchmark(4)} --dtype int8 --max-tokens 2")
    assert len(runs) == 2


def test_int8_is_rejected_on_vllm(tiny_models):
    with pytest.raises(UnsupportedSettingError, match="on vLLM, which does not support --dtype int8"):
        vllm.Adapter(tiny_models.create_decoder(), ModelConfig(dtype="int8"))
