import math
from random import Random

import pytest

from harness.providers.local.label_trie import LabelTrie

TRIE = LabelTrie(["a", "b c", "b d"], ((1, 9), (2, 3, 9), (2, 4, 9)))
# The most likely label is "a", but the most likely first token is "b".
LOGITS = {(): [math.log(0.4), math.log(0.6)], (2,): [0.1, 0.0]}


def test_branch_points_exclude_forced_tokens():
    assert list(TRIE.branch_points) == [(), (2,)]


def test_label_probability_is_product_over_branch_points():
    conditional = 1 / (1 + math.exp(-0.1))
    expected = [0.4, 0.6 * conditional, 0.6 * (1 - conditional)]
    assert TRIE.compute_probabilities(LOGITS) == pytest.approx(expected)


def test_greedy_decoding_follows_most_likely_token():
    assert TRIE.decode_label(LOGITS, 0, Random(0)) == "b c"


def test_greedy_margin_is_minimum_over_branch_points():
    assert TRIE.compute_greedy_margin(LOGITS) == pytest.approx(0.1)
