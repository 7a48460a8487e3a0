"""A first model for the tests of cascades."""

import harness
from tests.helpers import create_toy_benchmark, parse_sample_index


class UncertainProvider:
    """Is incorrect with low confidence on every fifth sample, and correct with high confidence otherwise."""

    name = "uncertain"
    identity = {"greedy": True}  # noqa: RUF012

    def answer(self, requests):
        for request in requests:
            probabilities = compute_probabilities(request.messages[-1]["content"])
            yield request, harness.Answer("", probabilities=probabilities)


def compute_probabilities(text):
    """Return the probabilities of `rude` and `kind` for a sample of the toy benchmark."""
    index = parse_sample_index(text)
    gold_probability = 0.45 if index % 5 == 0 else 0.99 - index % 1000 / 10_000
    if index % 3 == 0:
        return [gold_probability, 1 - gold_probability]
    return [1 - gold_probability, gold_probability]


def run_cascade(**options):
    """Run a cascade on 50 samples, which by default escalates the 10 uncertain samples to gpt-4o."""
    defaults = {"escalate": "gpt-4o", "share": 0.2, "data": create_toy_benchmark(50)}
    return harness.run(UncertainProvider(), **defaults | options)
