"""Requests and helper functions for the tests of the transformers adapter and its engines."""

import math
from contextlib import contextmanager
from pathlib import Path

import torch
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from harness.core.protocols import ModelConfig, Request
from harness.providers.engine.precision import NEAR_TIE_MARGIN
from harness.providers.local.label_trie import MIN_LABEL_MASS
from harness.providers.transformers import Adapter
from tests.helpers import make_comment_rows

# Several labels share their first token, and one is a prefix of others.
LABELS = ("rude", "not rude", "not sure", "not")
SHORT_CONVERSATION = [{"role": "user", "content": "you fool"}]
# The probability of the first of two scripted sequences, whose logits differ by 1.
FIRST_SEQUENCE_PROBABILITY = math.e / (math.e + 1)
# With only two distinct tokens, many sequences share a prefix, are equal, or are a prefix of another.
TOKEN_SEQUENCES = st.lists(st.lists(st.integers(5, 6), min_size=1, max_size=24), min_size=1, max_size=8)


def make_requests(count):
    """Return one-shot requests of varying length. From the fifth on, each has one of two long prefixes."""
    shared_messages = [
        {"role": "system", "content": "Label each comment as rude, not rude or not sure."},
        {"role": "user", "content": "you fool"},
        {"role": "assistant", "content": "rude"},
    ]
    titles = [" ".join(row["text"] for row in make_comment_rows(5, start)) for start in (50, 60)]
    requests = []
    for index, row in enumerate(make_comment_rows(count)):
        title = titles[index % 2] if index > 3 else ""
        message = {"role": "user", "content": f"{title} {row['text'] * (1 + index % 3)}"}
        requests.append(Request(f"{index:064x}", [*shared_messages, message], LABELS, 0))
    return requests


def create_adapter(model, decode="generate", dtype="float32", min_label_mass=MIN_LABEL_MASS, **settings):
    return Adapter(model, ModelConfig(decode, dtype=dtype, **settings), min_label_mass=min_label_mass)


@contextmanager
def use_torch_threads(thread_count):
    """Set torch's thread count. On a CPU, a `PrefixEngine` created with 1 or 2 has that many workers."""
    original_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(original_count)


def collect_responses(adapter, requests, thread_count=2):
    """Return the responses in the order of `requests`.

    Each worker has one thread, since additional threads would busy-wait and slow the other test processes.
    """
    with use_torch_threads(thread_count):
        response_by_key = {request.key: response for request, response in adapter.answer(requests)}
    return [response_by_key[request.key] for request in requests]


def encode_requests(adapter, requests):
    return adapter.chat_formatter.encode([request.messages for request in requests])


def classify_short_conversation(model, decode="generate", labels=("kind", "rude"), **settings):
    request = Request("0" * 64, SHORT_CONVERSATION, labels, 0)
    [(_, response)] = create_adapter(model, decode, **settings).answer([request])
    return response


def render_prompt(adapter, messages=SHORT_CONVERSATION):
    [tokens] = adapter.chat_formatter.encode([messages])
    return adapter.chat_formatter.tokenizer.decode(tokens)


def convert_to_bfloat16(model, transform=lambda key, weight: weight):
    """Store the weights in bfloat16, as in published checkpoints, so that loading in 16 bits is lossless."""
    path = Path(model, "model.safetensors")
    weights = {key: transform(key, weight).bfloat16() for key, weight in load_file(path).items()}
    save_file(weights, path, metadata={"format": "pt"})
    return model


def measure_max_logprob_error(model, dtype, near_tie_margin):
    """Return the maximum absolute difference between label log-probabilities in `dtype` and in float32."""

    def score_requests(dtype, near_tie_margin):
        adapter = Adapter(
            model, ModelConfig("score", dtype=dtype, max_tokens=1), near_tie_margin=near_tie_margin
        )
        responses = collect_responses(adapter, make_requests(6), thread_count=1)
        return [probability for response in responses for probability in response.probabilities]

    pairs = zip(
        score_requests(dtype, near_tie_margin), score_requests("float32", NEAR_TIE_MARGIN), strict=True
    )
    return max(abs(math.log(actual / expected)) for actual, expected in pairs)
