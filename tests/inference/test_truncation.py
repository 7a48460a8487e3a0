"""Detection of prompts that the server truncated to fit its context window."""

import random

import pytest

from harness.inference.truncation import detect_truncated_prompts
from tests.helpers import (
    count_cached_responses,
    create_toy_benchmark,
    make_comment_rows,
    respond_with_gold_label,
    write_csv,
)
from tests.loopback import MockResponse


def make_prompts(prefix_word_count, sample_word_counts, word="word"):
    system_message = {"role": "system", "content": f"{word} " * prefix_word_count}
    return [
        [system_message, {"role": "user", "content": f"{word} " * word_count}]
        for word_count in sample_word_counts
    ]


def find_truncated_rows(prompts, token_counts):
    return detect_truncated_prompts(dict(enumerate(token_counts)), prompts.__getitem__)


def test_long_sample_that_fills_the_context_is_detected():
    assert find_truncated_rows(make_prompts(30, [10, 5000, 1900]), [50, 2048, 2040]) == {1}


def test_dropped_examples_are_detected():
    assert find_truncated_rows(make_prompts(8000, [10, 20, 30]), [4001, 4090, 3950]) == {0, 1, 2}


def test_plateau_is_detected_in_a_script_with_many_tokens_per_word():
    prompts = make_prompts(10, [20, 400, 500, 900], "ሰላምታ")
    assert find_truncated_rows(prompts, [300, 4096, 4096, 4096]) == {1, 2, 3}


@pytest.mark.parametrize("is_first_uncached", [True, False])
@pytest.mark.parametrize("max_word_count", [20, 600])
@pytest.mark.parametrize("seed", range(20))
def test_counts_that_exclude_cached_tokens_are_not_truncation(is_first_uncached, max_word_count, seed):
    rng = random.Random(seed)
    word_counts = [rng.randint(1, max_word_count) for _ in range(200)]
    token_counts = [round(1.3 * word_count) + rng.randrange(128) for word_count in word_counts]
    if is_first_uncached:
        token_counts[0] += 5000
    assert not find_truncated_rows(make_prompts(4000, word_counts), token_counts)


@pytest.mark.parametrize("token_count", [0, 50, 1000, 1024])
def test_constant_placeholder_count_is_not_truncation(token_count):
    assert not find_truncated_rows(make_prompts(20, [5, 50, 100, 150]), [token_count] * 4)


@pytest.fixture
def command(server):
    """A command for a server with a context window of 512 tokens."""
    server.respond = lambda call: MockResponse(
        respond_with_gold_label(call), prompt_tokens=min(call.tokens, 512)
    )
    return f"run --model local --base-url {server.url}/v1 --data toy"


@pytest.fixture
def benchmark_with_long_sample():
    create_toy_benchmark()
    first_row, *other_rows = make_comment_rows(10)
    write_csv("toy/test.csv", [first_row | {"text": "and so on " * 900 + "n0"}, *other_rows])


def test_truncated_prompt_counts_as_too_long(cli, command, benchmark_with_long_sample):
    assert "truncated 1 prompts" in cli(command).err
    assert cli.json("audit")[0]["causes"]["too_long"] == 1


def test_truncated_prompt_is_sent_once(cli, server, command, benchmark_with_long_sample):
    cli(command)
    cli(command, "--limit", 9)
    assert cli.json("audit --limit 9")
    assert len(server.calls) == 10


def test_run_is_aborted_if_every_prompt_is_truncated(cli, command):
    create_toy_benchmark(10, train=200)
    assert "truncated every prompt" in cli.error(command, "--shots", 150, status=1)


def test_fully_truncated_run_is_sent_again_to_a_longer_context(cli, server, command):
    create_toy_benchmark(10, train=200)
    cli(command, "--shots", 150, status=1)
    server.respond = respond_with_gold_label
    assert cli.json(command, "--shots", 150)[0]["score"] == 1
    assert count_cached_responses() == 20
