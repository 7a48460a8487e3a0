"""Validation and caching of the providers that users write."""

from pathlib import Path

import numpy as np
import pytest

import harness
from harness.core.errors import InputError
from tests.helpers import create_toy_benchmark, parse_sample_index


class CustomProvider:
    """Gives the gold label a probability of 0.75. `convert` is applied to each list of probabilities."""

    name = "custom"

    def __init__(self, identity=None, convert=list):
        self.identity = identity or {}
        self.convert = convert
        self.request_count = 0

    def answer(self, requests):
        for request in requests:
            self.request_count += 1
            gold_label = "rude" if parse_sample_index(request.messages[-1]["content"]) % 3 == 0 else "kind"
            probabilities = [0.75 if label == gold_label else 0.25 for label in request.labels]
            yield request, harness.Answer("", probabilities=self.convert(probabilities))


def to_tensor(probabilities):
    import torch

    return torch.tensor(probabilities)


def to_numpy_scalars(probabilities):
    return [*np.float32(probabilities)]


@pytest.mark.parametrize("key", ["template", "decode", "text_column", "about", "snapshot"])
def test_identity_keys_do_not_collide_with_built_in_settings(key):
    create_toy_benchmark()
    for value in ("first", "second"):
        harness.run(CustomProvider({key: value}), data="toy")
    records = harness.leaderboard().records
    assert len(records) == 2
    for record in records:
        assert {"first", "second"} & {*map(str, record["settings"].values())}


def test_identity_that_is_not_a_dict_is_rejected():
    with pytest.raises(InputError, match="must be a dict"):
        harness.run(CustomProvider("v1"), data=create_toy_benchmark())


@pytest.mark.parametrize("convert", [np.array, np.float32, to_numpy_scalars, tuple, to_tensor])
@pytest.mark.parametrize("decode", ["generate", "score"])
def test_probabilities_may_have_any_numeric_type(convert, decode):
    results = harness.run(CustomProvider(convert=convert), data=create_toy_benchmark(), decode=decode)
    for [record] in (results.records, harness.score(results).records):
        assert (record["score"], record["tasks"]["tone"]["ece"]) == (1, pytest.approx(0.25))


@pytest.mark.parametrize("probabilities", [[1.0], [float("nan"), 1], ["high", "low"], [-0.1, -2.3]])
def test_invalid_probabilities_abort_the_run(probabilities):
    provider = CustomProvider(convert=lambda _: probabilities)
    [problem] = harness.run(provider, data=create_toy_benchmark()).problems
    assert "Correct the provider" in problem


@pytest.mark.parametrize("scale", [4, 0.1])
def test_probabilities_are_normalized(scale):
    provider = CustomProvider(convert=lambda probabilities: scale * np.array(probabilities))
    [record] = harness.run(provider, data=create_toy_benchmark()).records
    assert record["tasks"]["tone"]["ece"] == pytest.approx(0.25)


def test_all_zero_probabilities_are_an_invalid_response():
    [record] = harness.run(CustomProvider(convert=lambda _: [0, 0]), data=create_toy_benchmark()).records
    assert record["tasks"]["tone"]["invalid_rate"] == 1


def test_changed_labels_are_requested_again_even_if_the_prompt_is_unchanged():
    Path("text_only.jinja").write_text("{{ text }}")
    provider, benchmark_file = CustomProvider(), create_toy_benchmark() / "benchmark.toml"
    harness.run(provider, data="toy", prompt="text_only.jinja")
    benchmark_file.write_text(benchmark_file.read_text().replace('["rude", "kind"]', '["kind", "rude"]'))
    assert harness.run(provider, data="toy", prompt="text_only.jinja").records[0]["score"] == 1
    assert provider.request_count == 60


def test_response_without_its_request_aborts_the_run():
    class ResponseOnlyProvider(CustomProvider):
        def answer(self, requests):
            return (response for _, response in super().answer(requests))

    [problem] = harness.run(ResponseOnlyProvider(), data=create_toy_benchmark()).problems
    assert "(request, answer)" in problem
