"""Constrained decoding and scoring for multi-label tasks.

A trie of all label sets would be exponentially large, so a response is built one label at a time. Each step
selects one of a few candidate texts, which the engine scores like the labels of a single-label task.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from random import Random
from typing import TYPE_CHECKING

from harness.core.answer_formats import format_checklist
from harness.core.protocols import Answer, Request, TokenUsage

from .label_trie import BranchLogits, LabelTrie
from .prompt import PromptGroup, TokenizedPrompt

if TYPE_CHECKING:
    from .base import LocalAdapter


@dataclass
class _LabelListState:
    """A partial response that is a comma-separated list of labels."""

    prompt: TokenizedPrompt
    text: str = ""

    @property
    def is_complete(self) -> bool:
        return bool(self.text) and not self.text.endswith(",")

    def list_candidates(self) -> tuple[str, ...]:
        """Return `text` extended by each unused label, with and without a trailing comma.

        At the first step, the response that no label applies is also a candidate.
        """
        request = self.prompt.request
        used_labels = self.text.removesuffix(",").split(", ")
        unused_labels = [label for label in request.labels if label not in used_labels]
        complete = [f"{self.text} {label}".lstrip() for label in unused_labels]
        continued = [f"{text}," for text in complete] if len(unused_labels) > 1 else []
        return (*complete, *continued) if self.text else (*complete, *continued, str(request.none))


@dataclass
class _ChecklistState:
    """A partial response that has one "yes" or "no" line per label."""

    prompt: TokenizedPrompt
    probabilities: list[float] = field(default_factory=list)  # of "yes", for each line so far

    @property
    def decisions(self) -> list[bool]:
        return [probability > 0.5 for probability in self.probabilities]

    @property
    def remaining_count(self) -> int:
        return len(self.prompt.request.labels) - len(self.probabilities)

    def list_candidates(self) -> tuple[str, ...]:
        """Return the checklist up to each possible next "yes", and finally with only "no" remaining."""
        continuations = [[False] * no_count + [True] for no_count in range(self.remaining_count)]
        continuations.append([False] * self.remaining_count)
        labels, decisions = self.prompt.request.labels, self.decisions
        return tuple(format_checklist(labels, decisions + continuation) for continuation in continuations)

    def advance_to_next_yes(self, candidate_probabilities: list[float]) -> None:
        """Append the probability of each line, up to and including the first whose decision is "yes".

        Line `i` is reached by candidates `i` and later, so its conditional probability of "yes" is that of
        candidate `i` divided by their total.
        """
        for index in range(self.remaining_count):
            probability = candidate_probabilities[index] / math.fsum(candidate_probabilities[index:])
            self.probabilities.append(probability)
            if probability > 0.5:
                return


def decode_constrained_label_lists(
    adapter: LocalAdapter, groups: Iterable[PromptGroup]
) -> Iterator[tuple[Request, Answer]]:
    """Yield each request with a response that is constrained to a list of distinct labels, or `none`."""
    for group in groups:
        states = {prompt.request.key: _LabelListState(prompt) for prompt in group}
        while states:
            for key, step_prompt, trie, logits in _score_candidates(adapter, states):
                state = states[key]
                adapter.require_no_reasoning(step_prompt, logits)
                state.text = trie.decode_label(logits, adapter.temperature, Random(key + state.text))
                if state.is_complete:
                    del states[key]
                    yield state.prompt.request, _build_response(adapter, state.prompt, state.text)


def score_checklists(
    adapter: LocalAdapter, groups: Iterable[PromptGroup]
) -> Iterator[tuple[Request, Answer]]:
    """Yield each request with its checklist and the probability of "yes" for each label.

    If the candidates have too little mass at any step, the response is generated, without probabilities.
    """
    for group in groups:
        states = {prompt.request.key: _ChecklistState(prompt) for prompt in group}
        unscored_prompts = []
        while states:
            for key, _, trie, logits in _score_candidates(adapter, states):
                state = states[key]
                prompt = state.prompt
                if not trie.has_sufficient_label_mass(logits):
                    del states[key]
                    unscored_prompts.append(prompt)
                    continue
                state.advance_to_next_yes(trie.compute_probabilities(logits))
                if not state.remaining_count:
                    del states[key]
                    text = format_checklist(prompt.request.labels, state.decisions)
                    yield prompt.request, _build_response(adapter, prompt, text, state.probabilities)
        for prompt, output in adapter.generate([unscored_prompts] if unscored_prompts else []):
            yield prompt.request, adapter.build_answer(prompt, output)


def _score_candidates(
    adapter: LocalAdapter, states: Mapping[str, _LabelListState | _ChecklistState]
) -> Iterator[tuple[str, TokenizedPrompt, LabelTrie, BranchLogits]]:
    """Yield each state's request key, its prompt with the candidates as labels, their trie and the logits.

    States with the same candidates are scored as one group.
    """
    prompts_by_candidates = defaultdict(list)
    for state in states.values():
        prompts_by_candidates[state.list_candidates()].append(state.prompt)
    groups = []
    for candidates, prompts in prompts_by_candidates.items():
        candidate_token_ids = adapter.chat_formatter.tokenize_labels(candidates)
        group = []
        for prompt in prompts:
            request = replace(prompt.request, labels=candidates)
            group.append(prompt._replace(request=request, label_token_ids=candidate_token_ids))
        groups.append(group)
    for step_prompt, logits in adapter.score(groups):
        yield step_prompt.request.key, step_prompt, adapter.get_label_trie(step_prompt), logits


def _build_response(
    adapter: LocalAdapter, prompt: TokenizedPrompt, text: str, probabilities: list[float] | None = None
) -> Answer:
    return Answer(text, "stop", TokenUsage(len(prompt.tokens)), probabilities, adapter.name)
