"""`harness serve`: its options, models, cache, budget and shutdown."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import harness
from tests.commands.serve.client import SERVE_OPTIONS, label_comment, open_event_stream, submit_comment
from tests.helpers import count_cached_responses, create_toy_benchmark, start_cli_process, wait_until
from tests.loopback.responses import MockResponse, make_error_response


@pytest.fixture(autouse=True)
def toy_benchmark(isolated_environment):
    create_toy_benchmark()


@pytest.fixture
def get_serve_error(cli, server):
    """A function that returns the error of `serve` with the given arguments. No request may be sent."""
    yield lambda arguments: cli.error(f"serve --data toy --no-browser {arguments}")
    assert not server.calls


def test_cache_is_shared_with_predict(server):
    harness.predict("gpt-4o", text="seen before", labelled="toy")
    with harness.serve("gpt-4o", decode="generate", **SERVE_OPTIONS) as results:
        assert "Raw response" in label_comment(results.url, "seen before")
    assert len(server.calls) == 1


def test_max_cost_blocks_only_uncached_comments(server):
    with harness.serve("gpt-4o", decode="generate", max_cost=0.006, **SERVE_OPTIONS) as results:
        accepted_count = next(
            index for index in range(30) if "is reached" in label_comment(results.url, f"comment {index}")
        )
        assert accepted_count > 1
        assert len(server.calls) == accepted_count
        assert "Raw response" in label_comment(results.url, "comment 0")
        assert len(server.calls) == accepted_count


def test_model_recovers_after_an_error(server):
    def raise_key_error(messages):
        raise KeyError("a bug in a custom model")

    with harness.serve([raise_key_error, "claude-haiku-5-5"], **SERVE_OPTIONS) as results:
        server.respond = lambda call: make_error_response(401)
        events = label_comment(results.url, "first")
        assert "ANTHROPIC_API_KEY" in events
        assert "KeyError" in events
        server.respond = lambda call: "kind"
        assert "Raw response" in label_comment(results.url, "second")


def test_snapshot_can_change_between_comments(server):
    with harness.serve("claude-haiku-5-5", **SERVE_OPTIONS) as results:
        for snapshot in ("old", "new"):
            server.respond = lambda call, snapshot=snapshot: MockResponse("kind", model=snapshot)
            assert "Raw response" in label_comment(results.url, f"a comment for the {snapshot} snapshot")


def test_models_are_loaded_once(tiny_models):
    decoder_path = shutil.copytree(tiny_models.create_decoder(), "decoder")
    [trained_path] = harness.train("tfidf", data="toy").paths
    with harness.serve([decoder_path, trained_path], shots="0,2", **SERVE_OPTIONS) as results:
        for weights_path in Path().rglob("*.safetensors"):
            weights_path.unlink()
        for comment in ("thanks", "you fool"):
            assert "error-message" not in label_comment(results.url, comment)
            assert count_cached_responses()
    assert count_cached_responses() == 4


def test_port_in_use_is_rejected(get_serve_error):
    with socket.create_server(("127.0.0.1", 0)) as listening_socket:
        port = listening_socket.getsockname()[1]
        assert f"Cannot use port {port}" in get_serve_error(f"--model gpt-4o --port {port}")


def test_untrained_recipe_is_rejected(get_serve_error):
    assert "trained first" in get_serve_error("--model tfidf --port 0")


def test_options_for_many_samples_are_rejected(get_serve_error):
    assert "--batch" in get_serve_error("--model gpt-4o --batch")
    with pytest.raises(harness.InputError, match="one at a time"):
        harness.serve("gpt-4o", escalate="gpt-4.1")


def test_missing_api_key_is_reported_at_startup(get_serve_error, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    assert "ANTHROPIC_API_KEY" in get_serve_error("--model gpt-4o,claude-haiku-5-5 --port 0")


def test_missing_gradio_names_the_extra(server):
    # A new process is needed, since in this one an import of Gradio at module level may already have run.
    script = (
        "import sys; sys.modules['gradio'] = None; from harness.cli import main; sys.exit(main(sys.argv[1:]))"
    )
    arguments = ["serve", "--data", "toy", "--no-browser", "--model", "gpt-4o"]
    process = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert process.returncode == 2
    [message] = process.stderr.splitlines()
    assert 'pip install ".[serve]"' in message
    assert not server.calls


def test_ctrl_c_caches_the_response_in_flight(server):
    browser_path = Path("browser").absolute()
    browser_path.write_text('#!/bin/sh\necho "$1" > opened\n')
    browser_path.chmod(0o755)
    environment = os.environ | {"BROWSER": str(browser_path), "GRADIO_SERVER_NAME": "0.0.0.0"}
    with start_cli_process("serve --model claude-haiku-5-5 --data toy --port 0", env=environment) as process:
        try:
            url = process.stderr.readline().split()[2]
            assert url.startswith("http://127.0.0.1:")
            wait_until(lambda: Path("opened").exists() and Path("opened").read_text())
            assert Path("opened").read_text().strip() == url

            server.hold()
            _, session_hash = submit_comment(url, "hello")
            stream = open_event_stream(url, session_hash)
            wait_until(lambda: server.in_flight)
            process.send_signal(signal.SIGINT)
            assert any("in flight" in line for line in process.stderr)
            server.release()
            stdout, stderr = process.communicate(timeout=60)
            stream.close()
        finally:
            process.kill()
    assert process.returncode == 0
    assert stdout.startswith("Stopped. $")
    assert count_cached_responses() == 1
    assert all("received 1 response" in line or "left" in line for line in stderr.splitlines()), stderr
