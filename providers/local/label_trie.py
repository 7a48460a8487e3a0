"""Label scoring and constrained decoding on a trie of the labels' token ids.

A branch is a prefix of a response after which the labels allow more than one next token.
"""

import math
from collections.abc import Callable, Sequence
from random import Random

from harness.core.errors import InputError, RunAbortedError

TokenSequence = Sequence[int]
TokenIds = tuple[int, ...]
LabelTokenIds = tuple[TokenIds, ...]  # each label's tokens, followed by the end-of-turn token
BranchPoints = dict[TokenIds, list[int]]  # the allowed next tokens, by branch
# For each token of `BranchPoints`, its logit minus the maximum logit over the whole vocabulary.
BranchLogits = dict[TokenIds, list[float]]
LogitMarginFunction = Callable[[BranchLogits], float]  # returns the selected label's margin, in logits

# The minimum total probability of the label tokens, as a fraction of the top token's probability.
MIN_LABEL_MASS = 0.1


def find_branch_points(label_token_ids: Sequence[TokenIds]) -> BranchPoints:
    """Return the allowed next tokens at the trie's root, and at every node with more than one child."""
    children: BranchPoints = {}
    for path in label_token_ids:
        for depth, token in enumerate(path):
            next_tokens = children.setdefault(path[:depth], [])
            if token not in next_tokens:
                next_tokens.append(token)
    return {prefix: tokens for prefix, tokens in children.items() if len(tokens) > 1 or not prefix}


class LabelTrie:
    """The trie of a label set. Logits are needed only at `branch_points`, since other tokens are forced."""

    def __init__(
        self,
        labels: Sequence[str],
        label_token_ids: LabelTokenIds,
        reasoning_tokens: Sequence[int] = (),
        min_label_mass: float = MIN_LABEL_MASS,
    ) -> None:
        """`reasoning_tokens` open a reasoning block. They are scored at the root, after the label tokens."""
        if len(set(label_token_ids)) < len(labels):
            raise InputError("The model's tokenizer maps two labels to the same tokens. Rename one of them.")
        self.labels, self._paths = labels, label_token_ids
        self._min_label_mass = min_label_mass
        self._label_branch_points = find_branch_points(label_token_ids)
        first_tokens = self._label_branch_points[()]
        self.reasoning_tokens = [token for token in reasoning_tokens if token not in first_tokens]
        self.branch_points = {**self._label_branch_points, (): [*first_tokens, *self.reasoning_tokens]}

    def compute_probabilities(self, logits: BranchLogits) -> list[float]:
        """Return each label's probability: the product of its tokens' probabilities at the branch points."""
        distributions = self._compute_branch_distributions(logits, temperature=1.0)
        probabilities = []
        for path in self._paths:
            token_probabilities = [
                distributions[path[:depth]][token]
                for depth, token in enumerate(path)
                if path[:depth] in distributions
            ]
            probabilities.append(math.prod(token_probabilities))
        return probabilities

    def decode_label(self, logits: BranchLogits, temperature: float, rng: Random) -> str:
        """Return the label that constrained decoding selects, token by token. Temperature 0 is greedy."""
        distributions = self._compute_branch_distributions(logits, temperature or 1.0)
        candidates, depth = list(self._paths), 0
        while len(candidates) > 1:
            if distribution := distributions.get(candidates[0][:depth]):
                if temperature:
                    [token] = rng.choices(list(distribution), list(distribution.values()))
                else:
                    token = max(distribution, key=distribution.__getitem__)
                candidates = [path for path in candidates if path[depth] == token]
            depth += 1
        return self.labels[self._paths.index(candidates[0])]

    def compute_top_label_margin(self, logits: BranchLogits) -> float:
        """Return the difference in log-probability between the two most likely labels."""
        return _compute_log_margin(self.compute_probabilities(logits))

    def compute_greedy_margin(self, logits: BranchLogits) -> float:
        """Return the minimum logit margin over the branch points that greedy decoding visits."""
        label = self.decode_label(logits, 0, Random())
        path = self._paths[self.labels.index(label)]
        distributions = self._compute_branch_distributions(logits, temperature=1.0)
        return min(
            _compute_log_margin(list(distributions[branch].values())) for branch in self._find_branches(path)
        )

    def has_sufficient_label_mass(self, logits: BranchLogits) -> bool:
        """Return whether the label tokens have `min_label_mass` at every branch point of the top label.

        If so, unconstrained decoding could plausibly have generated that label.
        """
        probabilities = self.compute_probabilities(logits)
        path = self._paths[probabilities.index(max(probabilities))]
        return all(
            self._compute_label_mass(logits, branch) >= self._min_label_mass
            for branch in self._find_branches(path)
        )

    def starts_reasoning(self, logits: BranchLogits) -> bool:
        """Return whether the first token is likely to open a reasoning block rather than a label."""
        reasoning_logits = logits[()][len(self._label_branch_points[()]) :]
        reasoning_mass = sum(map(math.exp, reasoning_logits))
        return reasoning_mass > 0.5 and self._compute_label_mass(logits, ()) < self._min_label_mass

    def _find_branches(self, path: TokenIds) -> list[TokenIds]:
        """Return the branches that are prefixes of `path`."""
        return [branch for branch in self._label_branch_points if path[: len(branch)] == branch]

    def _compute_label_mass(self, logits: BranchLogits, branch: TokenIds) -> float:
        """Return the total probability of the label tokens after `branch`, relative to the top token's."""
        return sum(map(math.exp, logits[branch][: len(self._label_branch_points[branch])]))

    def _compute_branch_distributions(
        self, logits: BranchLogits, temperature: float
    ) -> dict[TokenIds, dict[int, float]]:
        """Return the softmax over the label tokens at each branch point, by branch and token."""
        distributions = {}
        for branch, tokens in self._label_branch_points.items():
            label_logits = logits[branch][: len(tokens)]
            max_logit = max(label_logits)
            if not math.isfinite(max_logit) or any(map(math.isnan, label_logits)):
                raise RunAbortedError("The model's logits are NaN or infinite. Run it with --dtype float32.")
            weights = [math.exp((logit - max_logit) / temperature) for logit in label_logits]
            total = sum(weights)
            distributions[branch] = {
                token: weight / total for token, weight in zip(tokens, weights, strict=True)
            }
        return distributions


def _compute_log_margin(probabilities: Sequence[float]) -> float:
    """Return the log ratio of the two highest probabilities, or infinity if only one is positive."""
    first, second, *_ = sorted([*probabilities, 0.0], reverse=True)
    return math.log(first / second) if second else math.inf
