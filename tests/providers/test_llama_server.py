"""The OpenAI adapter against a real `llama-server` from PATH, with the SmolLM2 file at $GGUF."""

import os
import socket
import subprocess
import urllib.request
from contextlib import contextmanager, suppress

import pytest

from tests.helpers import create_toy_benchmark, make_comment_rows, wait_until, write_csv

pytestmark = pytest.mark.llama


@contextmanager
def start_llama_server(flags):
    """Start the server with `flags`, and yield a `run` command that uses it."""
    with socket.create_server(("127.0.0.1", 0)) as free_port_socket:
        port = free_port_socket.getsockname()[1]
    command = (
        f"llama-server -m {os.environ['GGUF']} --host 127.0.0.1 --port {port} -t 2 --cache-ram 0 {flags}"
    )

    def is_healthy():
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
            return True
        return False

    with subprocess.Popen(command.split(), stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(is_healthy)
            url = f"http://127.0.0.1:{port}/v1"
            yield f"run --model smol --base-url {url} --data toy --select fixed --shots 4"
        finally:
            process.kill()


@pytest.mark.parametrize("decode", ["generate", "constrained", "score"])
def test_every_decoding_mode_returns_labels(cli, decode):
    create_toy_benchmark(12)
    with start_llama_server("-np 2 -c 2048") as command:
        scores = cli.json(command, "--decode", decode, "--max-tokens", 16)[0]["tasks"]["tone"]
    assert scores["invalid_rate"] <= 0.25
    assert ("auroc" in scores) == (decode == "score")


@pytest.mark.parametrize("decode", ["generate", "constrained", "score"])
def test_kv_cache_overflow_marks_only_long_sample_too_long(cli, decode):
    """The four slots share a KV cache for about two prompts, and one prompt exceeds the whole cache."""
    create_toy_benchmark()
    rows = make_comment_rows(12)
    write_csv("toy/test.csv", [*rows[:5], rows[5] | {"text": "and so on " * 400}, *rows[6:]])
    with start_llama_server("-np 4 -c 512 --kv-unified") as command:
        assert cli.json(command, "--decode", decode, "--max-tokens", 16)[0]["complete"]
    [audit] = cli.json("audit")
    assert audit["causes"]["too_long"] == 1
    assert audit["invalid"] <= 4


def test_few_shot_prefix_exceeding_context_aborts_run(cli):
    create_toy_benchmark(12)
    with start_llama_server("-np 1 -c 512") as command:
        assert "longer context" in cli.error(command, "--shots", 40, status=1)
