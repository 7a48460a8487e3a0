"""The transformers adapter. Both engines are compared with unbatched forward passes of transformers."""

import json
import math
import os
import shutil
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from harness.providers.engine.padded_engine import PaddedEngine
from harness.providers.engine.prefix_engine import PREFIX_ENGINE_ARCHITECTURES, PrefixEngine
from harness.providers.transformers import Adapter
from tests.helpers import SMOLLM, create_toy_benchmark, make_comment_rows, start_cli_process, write_csv
from tests.providers.local_models import (
    LABELS,
    classify_short_conversation,
    collect_responses,
    create_adapter,
    encode_requests,
    make_requests,
    use_torch_threads,
)
from tests.tiny_models import get_auto_model_class

SLIDING_WINDOW = 16  # of the tiny models


@torch.no_grad()
def compute_reference_probabilities(reference_model, prompt_tokens, label_token_ids):
    """Return each label's probability under constrained decoding, with one forward pass per label."""
    probabilities = []
    for label_tokens in label_token_ids:
        input_ids = torch.tensor([[*prompt_tokens, *label_tokens[:-1]]])
        logits = reference_model(input_ids).logits[0, len(prompt_tokens) - 1 :]
        probability = 1.0
        for depth, token in enumerate(label_tokens):
            allowed_tokens = sorted(
                {other[depth] for other in label_token_ids if other[:depth] == label_tokens[:depth]}
            )
            probability *= logits[depth, allowed_tokens].softmax(-1)[allowed_tokens.index(token)].item()
        probabilities.append(probability)
    return probabilities


def reduce_token_limits(engine):
    """Make every prompt span several forward passes, and limit a batch to a few prompts."""
    assert engine._max_batch_tokens > 200
    engine._max_batch_tokens = 200
    engine._decoder = engine._float32_decoder = engine._decoder._replace(max_forward_tokens=24)


def assert_matches_reference(model, request_count, expected_engine, use_small_limits=False):
    """Assert that label log-probabilities and greedy completions match those of transformers."""
    requests = make_requests(request_count)
    thread_count = 1 if use_small_limits else 2

    def run_requests(adapter):
        with use_torch_threads(thread_count):
            adapter.load()
        assert type(adapter.engine) is expected_engine
        if use_small_limits:
            reduce_token_limits(adapter.engine)
        return collect_responses(adapter, requests, thread_count)

    adapter = create_adapter(model, "score")
    scored_responses = run_requests(adapter)
    generated_responses = run_requests(create_adapter(model, max_tokens=8))

    model_class = get_auto_model_class(AutoConfig.from_pretrained(model).model_type)
    reference_model = model_class.from_pretrained(model, dtype=torch.float32)
    label_token_ids = adapter.chat_formatter.tokenize_labels(LABELS)
    prompts = encode_requests(adapter, requests)
    for tokens, scored, generated in zip(prompts, scored_responses, generated_responses, strict=True):
        assert len(tokens) > SLIDING_WINDOW
        expected = compute_reference_probabilities(reference_model, tokens, label_token_ids)
        assert [*map(math.log, scored.probabilities)] == pytest.approx([*map(math.log, expected)], abs=1e-3)
        input_ids = torch.tensor([tokens])
        expected_tokens = reference_model.generate(
            input_ids, attention_mask=torch.ones_like(input_ids), max_new_tokens=8, do_sample=False
        )[0, len(tokens) :]
        assert generated.text == adapter.chat_formatter.tokenizer.decode(
            expected_tokens, skip_special_tokens=True
        )
        assert generated.usage.output == len(expected_tokens)


@pytest.mark.parametrize("architecture", [*PREFIX_ENGINE_ARCHITECTURES, "llama-3.2"])
def test_prefix_engine_matches_reference(tiny_models, architecture):
    assert_matches_reference(tiny_models.create_decoder(architecture), 22, PrefixEngine)


@pytest.mark.parametrize("request_count", [1, 6])
def test_chunked_prefill_matches_reference(tiny_models, request_count):
    model = tiny_models.create_decoder("gemma3_text")
    assert_matches_reference(model, request_count, PrefixEngine, use_small_limits=True)


def test_smollm2_matches_reference():
    assert_matches_reference(SMOLLM, 3, PrefixEngine)


@pytest.mark.parametrize("architecture", ["gpt2", "gpt_oss", "gemma2", "gemma3-capped"])
def test_padded_engine_matches_reference(tiny_models, architecture):
    assert_matches_reference(tiny_models.create_decoder(architecture), 8, PaddedEngine)


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_sampling_is_seeded_per_request(tiny_models, architecture):
    model, requests = tiny_models.create_decoder(architecture), make_requests(6)
    sampling_adapter = create_adapter(model, temperature=1.0, max_tokens=5)
    responses = collect_responses(sampling_adapter, requests)
    assert responses[2:4] == collect_responses(sampling_adapter, requests[2:4])
    assert responses != collect_responses(create_adapter(model, max_tokens=5), requests)


def test_constrained_decoding_returns_only_labels(tiny_models):
    responses = collect_responses(
        create_adapter(tiny_models.create_decoder(), "constrained"), make_requests(6)
    )
    assert {response.text for response in responses} <= set(LABELS)


def test_gpt_oss_loads_from_mxfp4_weights(tiny_models, monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "0")
    directory = Path(shutil.copytree(tiny_models.create_chat_model("gpt-oss", "gpt_oss"), "quantized"))
    weights = load_file(directory / "model.safetensors")
    for key in [key for key in weights if key.endswith(("gate_up_proj", "down_proj"))]:
        expert_count, in_features, out_features = weights.pop(key).shape
        # Each block has 32 weights of 4 bits, and one scale.
        block_shape = (expert_count, out_features, in_features // 32)
        weights[f"{key}_blocks"] = torch.randint(256, (*block_shape, 16), dtype=torch.uint8)
        weights[f"{key}_scales"] = torch.full(block_shape, 123, dtype=torch.uint8)
    save_file(weights, directory / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((directory / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (directory / "config.json").write_text(json.dumps(config))
    for dtype in ("bfloat16", "float32"):
        response = classify_short_conversation(str(directory), "score", dtype=dtype)
        assert sum(response.probabilities) == pytest.approx(1)


def test_prompt_exceeding_context_is_only_invalid_sample(cli, tiny_models):
    create_toy_benchmark()
    write_csv("toy/test.csv", [make_comment_rows(1)[0] | {"text": "word " * 3000}, *make_comment_rows(4, 1)])
    cli(f"run --model {tiny_models.create_decoder()} --data toy --decode constrained")
    [audit] = cli.json("audit")
    assert (audit["invalid"], audit["causes"]["too_long"]) == (1, 1)


@pytest.fixture
def loaded_adapters(monkeypatch):
    """A list that receives the adapter of each call to `load`."""
    adapters, load = [], Adapter.load
    monkeypatch.setattr(Adapter, "load", lambda self: adapters.append(self) or load(self))
    return adapters


@pytest.fixture
def run_command(tiny_models):
    """A short run of a copy of a model, in the directory `model`."""
    shutil.copytree(tiny_models.create_decoder(), "model")
    return f"run --model model --data {create_toy_benchmark(4)} --max-tokens 2"


def test_grid_loads_and_unloads_model_once(cli, run_command, loaded_adapters):
    assert len(cli.json(run_command, "--shots", "0,2", "--context", "none,title")) == 4
    [adapter] = loaded_adapters
    assert adapter.engine is None


def test_greedy_responses_are_shared_between_seeds(cli, run_command, loaded_adapters):
    cli(run_command)
    cli(run_command, "--seed", 1)
    assert len(loaded_adapters) == 1


def test_modified_weights_invalidate_cached_responses(cli, run_command, loaded_adapters):
    cli(run_command)
    Path("model/model.safetensors").touch()
    cli(run_command)
    assert len(loaded_adapters) == 2


def test_out_of_memory_error_is_translated(cli, run_command, monkeypatch):
    monkeypatch.setattr(Adapter, "load", lambda self: torch.empty(10**15))
    assert "not enough memory" in cli.error(run_command, status=1)


def test_gated_model_error_mentions_hf_token():
    class GatedRepositoryHandler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), GatedRepositoryHandler) as hub:
        Thread(target=hub.serve_forever, daemon=True).start()
        env = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": "hf"}
        process = start_cli_process(f"run --model gemma-3-4b --data {create_toy_benchmark()}", env=env)
        _, stderr = process.communicate()
        hub.shutdown()
    assert "google/gemma-3-4b-it is gated" in stderr
    assert "HF_TOKEN" in stderr


def test_smollm2_has_low_invalid_rate_on_davidson(cli, shared_data):
    benchmark = shared_data / "davidson" / "benchmark.toml"
    [run] = cli.json(f"run --model smollm2-135m --benchmark {benchmark} --shots 5 --select fixed --limit 20")
    assert run["tasks"]["offence"]["invalid_rate"] < 0.2
