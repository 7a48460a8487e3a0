"""`--decode score`, on tiny models that generate scripted sequences."""

import pytest

from tests.helpers import create_toy_benchmark
from tests.providers.local_models import FIRST_SEQUENCE_PROBABILITY, classify_short_conversation


@pytest.mark.parametrize(
    ("family", "preamble", "change_case"),
    [
        ("plain", "\n", str),
        ("plain", "\n*", str),
        ("plain", "\n* ", str.upper),
        ("implicit-reasoning", "\n<think>?</think>", str),
        ("magistral", "\n[THINK]?[/THINK]", str),
    ],
)
def test_probabilities_are_computed_at_stated_label(tiny_models, family, preamble, change_case):
    sequences = [f"{preamble}{change_case(label)}<end>" for label in ("rude", "kin")]
    model = tiny_models.create_scripted_model(family, *sequences)
    response = classify_short_conversation(model, "score", ("kin", "rude"))
    expected = [1 - FIRST_SEQUENCE_PROBABILITY, FIRST_SEQUENCE_PROBABILITY]
    assert response.probabilities == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("family", "sequence", "finish_reason"),
    [
        ("plain", "\nNo.<end>", "stop"),
        ("plain", "\n*rude?<end>", "stop"),
        ("plain", "\n*rudely<end>", "stop"),
        ("implicit-reasoning", "\n<think>rude<end>", "stop"),
        ("implicit-reasoning", "\n<think>rude..", "truncated"),
    ],
)
def test_response_without_label_has_no_probabilities(tiny_models, family, sequence, finish_reason):
    model = tiny_models.create_scripted_model(family, sequence)
    response = classify_short_conversation(model, "score", max_tokens=12)
    assert (response.probabilities, response.finish) == (None, finish_reason)
    assert response.text.startswith(sequence.strip().removesuffix("<end>"))


def test_common_first_token_of_labels_is_not_scored_as_label(tiny_models):
    model = tiny_models.create_scripted_model("plain", "\n#?<end>")
    response = classify_short_conversation(model, "score", ("#1", "#2"))
    assert (response.text, response.probabilities) == ("#?", None)


@pytest.fixture(scope="module")
def refusing_model(tiny_models):
    return tiny_models.create_scripted_model("plain", "\nNo way<end>")


def test_refusal_is_invalid_response(cli, refusing_model):
    [run] = cli.json(f"run --model {refusing_model} --data {create_toy_benchmark(4)} --decode score")
    assert run["tasks"]["tone"]["invalid_rate"] == 1


def test_calibration_fails_without_probabilities(cli, refusing_model):
    message = cli.error(
        f"run --model {refusing_model} --data {create_toy_benchmark(4)} --calibrate", status=1
    )
    assert "has probabilities to calibrate" in message
