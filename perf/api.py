"""The throughput and cost of API runs, against the tests' loopback server."""

import asyncio
import json
import re
import sys
import threading
import time
from argparse import Namespace
from itertools import product
from statistics import median

from harness.rendering.writers import write_table
from perf.measure import PROJECT_ROOT, run_benchmarks, time_harness, time_process, time_with_empty_cache
from perf.peers import time_inspect, time_lm_eval, write_lm_eval_task
from tests.helpers import create_toy_benchmark, make_comment_rows
from tests.loopback import LoopbackServer, RateLimit, make_error_response


def _time_lm_eval(arguments: Namespace, server: LoopbackServer, task: str, connections: int) -> float:
    settings = (
        f"model=gpt-4o,base_url={server.url}/v1/chat/completions,num_concurrent={connections},max_retries=20"
    )
    return time_lm_eval(
        arguments.peers, "local-chat-completions", settings, task, env=server.environment
    ).seconds


def measure_instant(arguments: Namespace) -> None:
    """Time Davidson's test split with five shots on a server without latency, beside the peers."""
    flags = write_lm_eval_task("davidson", 5, data=arguments.data / "davidson")
    with LoopbackServer(keep_calls=False) as server:
        env = server.environment
        peer_seconds = median(_time_lm_eval(arguments, server, "davidson", 64) for _ in range(3))
        print(f"lm-eval, 64 connections: {peer_seconds:.2f} s")
        print(
            "Inspect, 64 connections: "
            f"{time_inspect(arguments.peers, 'davidson', env, '--max-connections', 64)}"
        )
        min_seconds = median(
            time_process(sys.executable, PROJECT_ROOT / "perf/bare_sdk.py", 3718, env=env).seconds
            for _ in range(3)
        )
        print(
            f"OpenAI's SDK alone, storing nothing: {min_seconds:.2f} s, {peer_seconds / min_seconds:.1f}x "
            "lm-eval"
        )
        for model in ("gpt-4o", "claude-haiku-5-5"):
            harness_seconds = median(
                time_with_empty_cache(f"run --model {model} {flags}", env).seconds for _ in range(5)
            )
            print(f"harness, {model}: {harness_seconds:.2f} s, {peer_seconds / harness_seconds:.1f}x lm-eval")
        reruns = [time_harness(f"run --model gpt-4o {flags}", env).seconds for _ in range(6)][1:]
        print(f"harness, cached rerun: {median(reruns):.2f} s")


def measure_limited(arguments: Namespace) -> None:
    """Time 900 samples at 50 requests/s and 0.4 s of latency. lm-eval gets 20 connections instead of 1."""
    flags = write_lm_eval_task("limited", 5, data=arguments.data / "davidson", limit=900)
    tools = {
        "harness": lambda server: (
            time_with_empty_cache(f"run --model gpt-4o {flags}", server.environment).seconds
        ),
        "lm-eval, 20 connections": lambda server: _time_lm_eval(arguments, server, "limited", 20),
        "Inspect": lambda server: time_inspect(arguments.peers, "limited", server.environment).seconds,
    }
    for name, tool in tools.items():
        with LoopbackServer(keep_calls=False) as server:
            server.limit, server.latency = RateLimit(50), 0.4
            print(
                f"{name}: {tool(server):.1f} s, {server.rate_limited_count} rate-limited; the minimum is "
                f"{900 / 50 + 0.4} s"
            )


def measure_rate_limits(_: Namespace) -> None:
    """Time 20 seconds' worth of requests under each rate limit, with the default settings."""
    for limit in (5, 50, 500):
        create_toy_benchmark(count := 20 * limit)
        for sends_headers in (True, False):
            for latency in (0.1, 3):
                with LoopbackServer(keep_calls=False) as server:
                    server.limit, server.latency = RateLimit(limit, sends_headers=sends_headers), latency
                    seconds = time_with_empty_cache(
                        "run --model gpt-4o --data toy", server.environment
                    ).seconds
                min_seconds = 20 + 2 * latency  # one latency for the first response, and one for the last
                sending_seconds = max(server.success_times) - min(server.success_times) + latency
                print(
                    f"{limit}/s, {latency} s, {'headers' if sends_headers else 'no headers'}: "
                    f"{seconds / min_seconds:.2f}x the minimum ({sending_seconds / min_seconds:.2f}x from "
                    "the "
                    f"first request), {server.rate_limited_count / count:.1%} rate-limited, "
                    f"{len(server.success_times)} of {count} answered"
                )


def measure_recovery(_: Namespace) -> None:
    """Print the recovery time when a limit of 100 requests/s halves after 8 s, or after a 30 s outage."""
    create_toy_benchmark(2000)
    for event, sends_headers in (("halves", True), ("halves", False), ("outage", True), ("outage", False)):
        with LoopbackServer(keep_calls=False) as server:
            server.limit, server.latency, change_time = (
                RateLimit(100, sends_headers=sends_headers),
                0.5,
                time.monotonic() + 8,
            )
            if event == "halves":
                threading.Timer(8, setattr, (server.limit, "per_second", 50)).start()
            else:
                server.respond = lambda call, outage_start=change_time: (
                    make_error_response(503) if outage_start < call.time < outage_start + 30 else None
                )
            time_with_empty_cache("run --model gpt-4o --data toy", server.environment)
        recovery_time, allowed_rate = change_time + 30 * (event == "outage"), server.limit.per_second
        recovery_seconds = next(
            second
            for second in range(60)
            if sum(
                recovery_time + second <= timestamp < recovery_time + second + 3
                for timestamp in server.success_times
            )
            >= 2.7 * allowed_rate
        )
        print(
            f"{event}, {'headers' if sends_headers else 'no headers'}: at 90% of the limit after "
            f"{recovery_seconds} s, "
            f"{server.rate_limited_count} rate-limited, {len(server.success_times)} of 2000 answered"
        )


def measure_queue(_: Namespace) -> None:
    """Time a server with two slots and a latency of 0.2 s."""
    create_toy_benchmark(200)
    with LoopbackServer(keep_calls=False) as server:
        server.slots, server.latency = asyncio.Semaphore(2), 0.2
        timing = time_with_empty_cache(f"run --model local --base-url {server.url}/v1 --data toy")
    print(f"{timing.seconds / 20:.2f}x the minimum, at most {server.max_in_flight} requests waiting")


def measure_caching(arguments: Namespace) -> None:
    """Print the cost of TiALD's three tasks under `rotate` and `fixed`, at 500 requests/s and 3 s.

    The server bills 1.5 tokens per Ge'ez character and 5 per response, so the dry run's estimate is
    higher, especially for a reasoning model.
    """
    settings = ("--shots 5", "--shots-per-label 2", "--shots 5 --context title+description", "--shots 20")
    for setting, model in product(settings, ("gpt-6-luna", "claude-sonnet-5-6", "gpt-4o")):
        command = f"run --model {model} --data {arguments.data / 'tiald/stand-in'} {setting}"
        rotate, fixed = (_read_billed_cost(f"{command} --select {select}") for select in ("rotate", "fixed"))
        [cost_estimate] = json.loads(time_with_empty_cache(f"{command} --dry-run --format json").output)
        print(
            f"{model} {setting}: ${rotate:.3f} under rotate, {rotate / fixed:.2f}x fixed; "
            f"--dry-run says ${cost_estimate['cost']:.3f}"
        )


def _read_billed_cost(command: str) -> float:
    with LoopbackServer() as server:
        server.limit, server.latency = RateLimit(500), 3
        return float(
            re.findall(
                r"reasoning\), \$([\d.]+\d)", time_with_empty_cache(command, server.environment).output
            )[0]
        )


def measure_scale(_: Namespace) -> None:
    for count in (50_000, 500_000):
        # Row by row, since a child's peak memory starts from its parent's.
        rows = ([*make_comment_rows(1, 1_000_000 + index)[0].values()] for index in range(count))
        write_table(create_toy_benchmark() / "test.csv", list(make_comment_rows(1)[0]), rows)
        with LoopbackServer(keep_calls=False) as server:
            timing = time_with_empty_cache(
                "run --model gpt-4o --data toy --shots 5 --select fixed", server.environment
            )
        print(f"{count:,} requests: {timing}, {1000 * timing.seconds / count:.3f} ms each")


if __name__ == "__main__":
    run_benchmarks(
        measure_instant,
        measure_limited,
        measure_rate_limits,
        measure_recovery,
        measure_queue,
        measure_caching,
        measure_scale,
    )
