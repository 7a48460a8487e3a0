"""Label probabilities from the top log-probabilities that an API returns for the tokens of a label."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from harness.core.protocols import TokenLogprobs

# All labels together must have this probability at the first token. The threshold is low, because a small
# model that responds with a label often gives the labels a total of only 0.25.
_MIN_TOTAL_LABEL_PROBABILITY = 0.1
_MIN_UNLISTED_PROBABILITY = 1e-6
_DECORATION_BYTES = b" \t\r\n*\"'`"


class _LabelName(NamedTuple):
    normalized_bytes: bytes
    label: int


# An alternative token, given as the label names that it is consistent with and its probability.
type _Branch = tuple[list[_LabelName], float]


def compute_probabilities_from_logprobs(
    tokens: Sequence[TokenLogprobs],
    text: str,
    offset: int,
    indexed_names: Sequence[tuple[str, int]],
    stated_label: int,
) -> list[float] | None:
    """Return each label's probability, normalised over the labels, or None if `tokens` do not determine it.

    The chain rule is applied along the generated tokens until only one label is consistent with them. The
    probability of a token that was not generated is split equally among the labels consistent with it.

    Args:
        tokens: The generated tokens, each with its top alternatives.
        text: The response.
        offset: The position in `text` at which the label starts.
        indexed_names: Each label and alias, with the label's index.
        stated_label: The index of the label that `text` states.
    """
    if not (location := _locate_label_token(tokens, text, offset)):
        return None
    first_token_index, token_prefix = location
    candidates = [_LabelName(_normalize_bytes(_encode_text(name)), label) for name, label in indexed_names]
    probabilities = [0.0] * (1 + max(name.label for name in candidates))
    generated, path_probability = b"", 1.0
    for token in tokens[first_token_index:]:
        next_candidates = _filter_candidates(candidates, generated, token.text, token_prefix)
        branches = [
            (_filter_candidates(candidates, generated, alternative, token_prefix), math.exp(logprob))
            for alternative, logprob in token.top_logprobs
        ]
        is_first_token = not generated
        if is_first_token and (
            stated_label not in _get_labels(next_candidates)
            or _sum_label_probability(branches) < _MIN_TOTAL_LABEL_PROBABILITY
        ):
            return None
        if not (next_candidates and token.top_logprobs):
            break
        branches += _estimate_unlisted_branches(candidates, branches)
        total, next_path_probability = _sum_label_probability(branches), 0.0
        for names, probability in branches:
            if names == next_candidates:
                next_path_probability += path_probability * probability / total
            else:
                _distribute_probability(probabilities, names, path_probability * probability / total)
        candidates, path_probability = next_candidates, next_path_probability
        generated += _encode_text(token.text)
        if len(_get_labels(candidates)) == 1:
            break
    # No later token distinguishes the remaining candidates, so the stated label gets the path's probability.
    stated_names = [name for name in candidates if name.label == stated_label]
    _distribute_probability(probabilities, stated_names or candidates, path_probability)
    return probabilities


def _locate_label_token(tokens: Sequence[TokenLogprobs], text: str, offset: int) -> tuple[int, bytes] | None:
    """Return the index of the token that contains `offset`, and that token's bytes before `offset`.

    `tokens` can start with reasoning that `text` omits, so `text` is searched for from the end.
    """
    encoded_tokens = [_encode_text(token.text) for token in tokens]
    text_before = text[:offset].lstrip()
    text_start = b"".join(encoded_tokens).rfind(_encode_text(text_before + text[offset:].rstrip()))
    if text_start < 0:
        return None
    position = text_start + len(_encode_text(text_before))
    for index, encoded_token in enumerate(encoded_tokens):
        if position < len(encoded_token):
            return index, encoded_token[:position]
        position -= len(encoded_token)
    return None


def _filter_candidates(
    candidates: Sequence[_LabelName], generated: bytes, token: str, token_prefix: bytes
) -> list[_LabelName]:
    """Return the names that `generated` plus `token` is a prefix of, or else the longest it completes."""
    text = generated + _encode_text(token)
    text = _normalize_bytes(text.removeprefix(token_prefix).lstrip(_DECORATION_BYTES))
    if not text:
        return []
    if continued_names := [name for name in candidates if name.normalized_bytes.startswith(text)]:
        return continued_names
    completed_names = [name for name in candidates if _starts_with_whole_name(text, name)]
    max_length = max((len(name.normalized_bytes) for name in completed_names), default=0)
    return [name for name in completed_names if len(name.normalized_bytes) == max_length]


def _starts_with_whole_name(text: bytes, name: _LabelName) -> bool:
    if not text.startswith(name.normalized_bytes):
        return False
    next_character = text[len(name.normalized_bytes) :].decode(errors="ignore")[:1]
    return not next_character.isalnum()


def _estimate_unlisted_branches(
    candidates: Sequence[_LabelName], branches: Sequence[_Branch]
) -> list[_Branch]:
    """Return a branch for each label that is missing from the top log-probabilities.

    Such a label is unlikely but not impossible. These labels share the remaining probability equally, and
    none gets more than the least likely listed token.
    """
    unlisted_labels = _get_labels(candidates) - {name.label for names, _ in branches for name in names}
    listed_probabilities = [probability for _, probability in branches]
    equal_part = (1 - sum(listed_probabilities)) / max(1, len(unlisted_labels))
    probability = max(min(equal_part, min(listed_probabilities)), _MIN_UNLISTED_PROBABILITY)
    return [([name for name in candidates if name.label == label], probability) for label in unlisted_labels]


def _sum_label_probability(branches: Sequence[_Branch]) -> float:
    """Return the total probability of the branches that are consistent with some label."""
    return sum(probability for names, probability in branches if names)


def _distribute_probability(probabilities: list[float], names: Sequence[_LabelName], amount: float) -> None:
    """Add an equal part of `amount` to the entry of `probabilities` for each label among `names`."""
    labels = _get_labels(names)
    for label in labels:
        probabilities[label] += amount / len(labels)


def _get_labels(names: Sequence[_LabelName]) -> set[int]:
    return {name.label for name in names}


def _encode_text(text: str) -> bytes:
    """Return `text` as UTF-8. The surrogate escapes of a partial character become its original bytes."""
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return text.encode(errors="replace")


def _normalize_bytes(encoded: bytes) -> bytes:
    """Return `encoded` case-folded, with underscores and hyphens after the first character as spaces."""
    text = encoded.decode(errors="surrogateescape").casefold()
    return _encode_text(text[:1] + text[1:].replace("_", " ").replace("-", " "))
