"""Graceful shutdown on signals, progress output, and sending from any thread."""

import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import harness
from tests.helpers import count_cached_responses, create_toy_benchmark, start_cli_process, wait_until

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def start_with_default_signal_handlers(command):
    def reset_signal_handlers():
        for signal_number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(signal_number, signal.SIG_DFL)

    return start_cli_process(command, preexec_fn=reset_signal_handlers)


def read_shutdown_message(process):
    return next(line for line in process.stderr if "in flight" in line)


@pytest.mark.parametrize("signal_number", STOP_SIGNALS)
def test_first_signal_loses_no_response_in_flight(cli, server, signal_number):
    server.hold()
    command = f"run --model gpt-4o --data {create_toy_benchmark(100)}"
    process = start_with_default_signal_handlers(command)
    wait_until(lambda: len(server.calls) == 32)
    process.send_signal(signal_number)
    assert "32 requests" in read_shutdown_message(process)
    if signal_number == signal.SIGHUP:
        process.stderr.close()  # SIGHUP means that the terminal has closed.
    server.release()
    assert process.wait() == 1
    assert count_cached_responses() == len(server.calls) == 32
    assert cli.json(command)[0]["complete"]
    assert len(server.calls) == 100


def test_second_signal_exits_without_waiting(server):
    server.hold()
    process = start_with_default_signal_handlers(f"run --model gpt-4o --data {create_toy_benchmark()}")
    wait_until(lambda: server.calls)
    process.terminate()
    read_shutdown_message(process)
    process.terminate()
    assert process.wait(60) == 1
    assert "Traceback" not in process.stderr.read()


@pytest.mark.parametrize(("signal_number", "max_repeated_count"), [(signal.SIGKILL, 8), (signal.SIGINT, 0)])
def test_killed_run_repeats_at_most_the_requests_in_flight(cli, server, signal_number, max_repeated_count):
    server.latency = 0.02
    command = f"run --model gpt-4o --data {create_toy_benchmark(400)} --concurrency 8"
    process = start_with_default_signal_handlers(command)
    wait_until(lambda: len(server.calls) > 150)
    process.send_signal(signal_number)
    _, stderr = process.communicate()
    assert process.returncode != 0
    assert "Traceback" not in stderr
    assert not cli.json("score", status=1)[0]["complete"]
    assert cli.json(command)[0]["complete"]
    assert len(server.calls) <= 400 + max_repeated_count


def respond_after_sigterm(messages):
    os.kill(os.getpid(), signal.SIGTERM)
    return "kind"


def test_signal_keeps_the_response_that_a_function_is_computing():
    [problem] = harness.run(respond_after_sigterm, data=create_toy_benchmark()).problems
    assert "Interrupted" in problem
    assert count_cached_responses() == 1


def test_interrupted_library_call_restores_the_signal_handler():
    harness.run(respond_after_sigterm, data=create_toy_benchmark())
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_library_call_restores_signal_handlers(server):
    expected_handlers = [signal.getsignal(signal_number) for signal_number in STOP_SIGNALS]
    harness.run("gpt-4o", data=create_toy_benchmark())
    assert [signal.getsignal(signal_number) for signal_number in STOP_SIGNALS] == expected_handlers


def test_progress_shows_the_wait_for_a_slow_server(cli, server):
    server.latency = 7  # A progress line is printed every 5 seconds.
    result = cli(f"run --model gpt-4o --data {create_toy_benchmark(3)}")
    assert re.search(r"waiting for \d+ responses", result.err)


def test_two_threads_send_requests_at_the_same_time():
    data, barrier = create_toy_benchmark(), threading.Barrier(2, timeout=60)

    def run_model(label):
        def respond_in_lockstep(messages):
            barrier.wait()
            return label

        return harness.run(harness.FunctionModel(respond_in_lockstep, label), data=data)

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(run_model, "rude")
        results = [run_model("kind"), future.result()]
    accuracies = [result.records[0]["tasks"]["tone"]["accuracy"] for result in results]
    assert accuracies == pytest.approx([2 / 3, 1 / 3])
