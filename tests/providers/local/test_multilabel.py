"""Multi-label decoding, compared with unbatched forward passes of transformers."""

from dataclasses import replace
from itertools import permutations

import pytest
import torch
from transformers import AutoModelForCausalLM

from harness.core.answer_formats import format_checklist
from tests.providers.local_models import collect_responses, create_adapter, encode_requests, make_requests

LABELS = ("rude", "not kind", "kind", "long")
REQUESTS = [replace(request, labels=LABELS, none="none") for request in make_requests(6)]


@pytest.fixture(params=["llama", "gpt2"])
def model(tiny_models, request):
    return tiny_models.create_decoder(request.param)


@pytest.fixture
def reference_model(model):
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)


@torch.no_grad()
def decode_greedily(reference_model, prompt_tokens, candidates):
    """Return the token sequence among `candidates` that greedy decoding selects, and its probability."""
    depth, probability = 0, 1.0
    while len(candidates) > 1:
        allowed_tokens = sorted({tokens[depth] for tokens in candidates})
        input_ids = torch.tensor([[*prompt_tokens, *candidates[0][:depth]]])
        distribution = reference_model(input_ids).logits[0, -1, allowed_tokens].softmax(-1)
        candidates = [
            tokens for tokens in candidates if tokens[depth] == allowed_tokens[distribution.argmax()]
        ]
        probability *= distribution.max().item()
        depth += 1
    return candidates[0], probability


def test_probability_of_yes_is_conditional_on_previous_lines(model, reference_model):
    # With random weights, the labels have less mass than the default threshold.
    adapter = create_adapter(model, "score", min_label_mass=0)
    responses = collect_responses(adapter, REQUESTS)
    for prompt_tokens, response in zip(encode_requests(adapter, REQUESTS), responses, strict=True):
        decisions = []
        for probability in response.probabilities:
            checklists = [format_checklist(LABELS, [*decisions, is_yes]) for is_yes in (True, False)]
            candidates = adapter.chat_formatter.tokenize_labels(checklists)
            selected, selected_probability = decode_greedily(reference_model, prompt_tokens, candidates)
            decisions.append(selected == candidates[0])
            expected = selected_probability if decisions[-1] else 1 - selected_probability
            assert probability == pytest.approx(expected, abs=1e-3)
        assert response.text == format_checklist(LABELS, decisions)
        assert len(decisions) == len(LABELS)


def test_constrained_response_matches_greedy_decoding_over_all_lists(model, reference_model):
    texts = ["none", *(", ".join(labels) for size in range(1, 5) for labels in permutations(LABELS, size))]
    adapter = create_adapter(model, "constrained")
    responses = collect_responses(adapter, REQUESTS)
    candidates = adapter.chat_formatter.tokenize_labels(texts)
    for prompt_tokens, response in zip(encode_requests(adapter, REQUESTS), responses, strict=True):
        selected, _ = decode_greedily(reference_model, prompt_tokens, candidates)
        assert response.text == texts[candidates.index(selected)]


def test_insufficient_label_mass_falls_back_to_generation(model):
    responses = collect_responses(create_adapter(model, "score", min_label_mass=10, max_tokens=3), REQUESTS)
    assert all(response.probabilities is None and response.usage.output for response in responses)
