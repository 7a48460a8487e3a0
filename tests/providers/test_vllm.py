"""The vLLM adapter. Tests marked `vllm` need the engine; docs/local-models.md shows how to use a CPU."""

import os
import socket
import subprocess
import sys
import urllib.request
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest

from harness.core.protocols import ModelConfig, Request
from harness.providers import transformers, vllm
from tests.helpers import SMOLLM, create_toy_benchmark, make_comment_rows, read_jsonl, wait_until, write_csv

ENGINE_OPTIONS = "--engine-arg max_model_len=1024 --engine-arg enforce_eager=true"


def read_records(run):
    return read_jsonl(Path(run["path"], "records.jsonl"))


@pytest.fixture
def benchmark_with_long_prompt():
    """A benchmark with 12 test samples, of which the first exceeds the context length."""
    directory = create_toy_benchmark(two_tasks=True)
    long_row = make_comment_rows(1)[0] | {"text": "word " * 9000}
    write_csv(directory / "test.csv", [long_row, *make_comment_rows(11, 1)])
    return directory


@pytest.fixture(scope="module")
def vllm_server_url():
    with socket.socket() as free_port_socket:
        free_port_socket.bind(("127.0.0.1", 0))
        port = free_port_socket.getsockname()[1]
    arguments = f"serve {SMOLLM} --host 127.0.0.1 --port {port} --max-model-len 1024 --enforce-eager".split()
    with subprocess.Popen(
        [sys.executable, "-m", "vllm.entrypoints.cli.main", *arguments],
        env=os.environ | {"VLLM_NO_USAGE_STATS": "1"},
    ) as process:

        def is_healthy():
            assert process.poll() is None
            with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                return True
            return False

        try:
            wait_until(is_healthy, 600)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.terminate()


def test_gemma_loads_text_model_in_bfloat16(tiny_models):
    adapter = vllm.Adapter(tiny_models.create_decoder("gemma3"), ModelConfig())
    assert {"dtype": "bfloat16", "language_model_only": True}.items() <= adapter.engine_arguments.items()


def test_engine_args_extend_defaults(tiny_models):
    adapter = vllm.Adapter(
        tiny_models.create_decoder("gemma3"), ModelConfig(engine_args={"tensor_parallel_size": 2})
    )
    assert {
        "enable_prefix_caching": True,
        "tensor_parallel_size": 2,
    }.items() <= adapter.engine_arguments.items()


def test_identity_excludes_hf_token(tiny_models):
    adapter = vllm.Adapter(
        tiny_models.create_decoder("gemma3"), ModelConfig(engine_args={"hf_token": "secret"})
    )
    assert "secret" not in str(adapter.identity)


@pytest.mark.vllm
@pytest.mark.parametrize("decode", ["generate", "score"])
def test_responses_match_transformers(cli, benchmark_with_long_prompt, decode):
    options = (
        f"--data {benchmark_with_long_prompt} --shots 0,4 --decode {decode} --dtype float32 --max-tokens 8"
    )
    runs = cli.json(f"run --model vllm:{SMOLLM} {options} {ENGINE_OPTIONS}")
    reference_runs = cli.json(f"run --model transformers:{SMOLLM} {options}")
    for run, reference_run in zip(runs, reference_runs, strict=True):
        records = read_records(run)
        assert records[0]["finish"] == "too_long"
        for record, expected in zip(records, read_records(reference_run), strict=True):
            for field in ("answer", "finish", "usage"):
                assert record[field] == expected[field]
            assert record["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-3)


@pytest.mark.vllm
def test_labels_beyond_logprob_token_limit_are_scored():
    vocabulary = vllm.Adapter(SMOLLM, ModelConfig()).chat_formatter.tokenizer.get_vocab()
    words = sorted(word for word in vocabulary if word.isascii() and word.isalpha() and word.islower())
    labels = ("The", "A", "I", *words[::20][:197])
    requests = [Request("0" * 64, [{"role": "user", "content": "Write a sentence."}], labels, 0)]
    settings = ModelConfig("score", dtype="float32")
    adapter = vllm.Adapter(
        SMOLLM, replace(settings, engine_args={"max_model_len": 1024, "enforce_eager": True})
    )
    assert len({tokens[0] for tokens in adapter.chat_formatter.tokenize_labels(labels)}) > 128
    [(_, response)] = adapter.answer(requests)
    [(_, expected)] = transformers.Adapter(SMOLLM, settings).answer(requests)
    assert len(response.probabilities) == 200
    assert response.probabilities == pytest.approx(expected.probabilities, rel=1e-2)


@pytest.mark.vllm
def test_constrained_decoding_returns_only_labels(cli):
    command = f"run --model vllm:{SMOLLM} --data {create_toy_benchmark(12)} --decode constrained"
    [run] = cli.json(command, "--engine-arg", "enforce_eager=true")
    assert {record["answer"] for record in read_records(run)} <= {"rude", "kind"}


@pytest.mark.vllm
def test_error_names_unknown_engine_argument(cli):
    command = f"run --model vllm:{SMOLLM} --data {create_toy_benchmark(2)} --engine-arg unknown_argument=1"
    assert "unknown_argument" in cli.error(command)


def build_server_command(base_url, data, decode):
    return f"run --base-url {base_url} --data {data} --task tone --shots 4 --decode {decode} --max-tokens 40"


@pytest.mark.vllm
@pytest.mark.parametrize("decode", ["generate", "constrained", "score"])
def test_openai_adapter_supports_vllm_server(cli, vllm_server_url, benchmark_with_long_prompt, decode):
    command = build_server_command(vllm_server_url, benchmark_with_long_prompt, decode)
    [run] = cli.json(command, "--model", SMOLLM)
    assert [record["finish"] == "too_long" for record in read_records(run)] == [True] + [False] * 11
    assert run["tasks"]["tone"]["invalid_rate"] < 0.5
    assert ("auroc" in run["tasks"]["tone"]) == (decode == "score")


@pytest.mark.vllm
@pytest.mark.parametrize("decode", ["generate", "constrained", "score"])
def test_unknown_model_on_vllm_server_aborts_run(cli, vllm_server_url, benchmark_with_long_prompt, decode):
    command = build_server_command(vllm_server_url, benchmark_with_long_prompt, decode)
    assert "does not serve this model" in cli.error(command, "--model", "absent", status=1)
