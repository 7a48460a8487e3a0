"""`--decode score` for single-label tasks: label probabilities at the position where the label is stated.

For most prompts that position is the first token of the response. For the others, a response is generated.
If it states a label after markup or a closed reasoning block, the probabilities are computed at that
position. Otherwise the response has text but no probabilities.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from harness.core.protocols import Answer, Request, TokenUsage

from .chat_template import ChatFormatter
from .label_trie import LabelTokenIds
from .prompt import GenerationOutput, PromptGroup, TokenizedPrompt
from .reasoning import strip_reasoning

if TYPE_CHECKING:
    from .base import LocalAdapter

# In prompts. It is large enough to saturate an engine, and it bounds the memory of the prompts that are
# waiting for generation.
_SCORING_BATCH_SIZE = 2048
_MARKUP_PATTERN = re.compile(r"[\W_]*")


class _StatedLabel(NamedTuple):
    position: int  # of the label's first token in the response
    label_token_ids: LabelTokenIds  # of all labels, with this label's letter case and leading space


def score_labels(adapter: LocalAdapter, groups: Iterable[PromptGroup]) -> Iterator[tuple[Request, Answer]]:
    """Yield each request with its response, which has label probabilities if it states a label."""
    for batch in _batch_groups(groups):
        unscored_prompts = []
        for prompt, probabilities in _compute_label_probabilities(adapter, batch):
            if probabilities is None:
                unscored_prompts.append(prompt)
                continue
            top_label = prompt.request.labels[probabilities.index(max(probabilities))]
            usage = TokenUsage(len(prompt.tokens))
            yield prompt.request, Answer(top_label, "stop", usage, probabilities, adapter.name)
        yield from _generate_and_score(adapter, unscored_prompts)


def _generate_and_score(
    adapter: LocalAdapter, prompts: list[TokenizedPrompt]
) -> Iterator[tuple[Request, Answer]]:
    """Generate a response to each prompt, and score the labels at the position where it states one."""
    response_by_key: dict[str, Answer] = {}
    extended_prompts = []  # each followed by its response up to the label
    for prompt, output in adapter.generate(_group_by_labels(prompts)):
        response = adapter.build_answer(prompt, output)
        stated_label = _find_stated_label(adapter.chat_formatter, output, prompt.request.labels)
        if stated_label is None:
            yield prompt.request, response
            continue
        tokens = prompt.tokens + output.tokens[: stated_label.position]
        if len(tokens) + max(map(len, stated_label.label_token_ids)) > adapter.context_length:
            yield prompt.request, response
            continue
        response_by_key[prompt.request.key] = response
        extended_prompts.append(prompt._replace(tokens=tokens, label_token_ids=stated_label.label_token_ids))
    for prompt, probabilities in _compute_label_probabilities(adapter, _group_by_labels(extended_prompts)):
        response = response_by_key[prompt.request.key]
        if probabilities is not None:
            response = response._replace(finish="stop", probabilities=probabilities)
        yield prompt.request, response


def _compute_label_probabilities(
    adapter: LocalAdapter, groups: list[PromptGroup]
) -> Iterator[tuple[TokenizedPrompt, list[float] | None]]:
    """Yield each prompt with its label probabilities, or with None if the labels have too little mass."""
    for prompt, logits in adapter.score(groups):
        trie = adapter.get_label_trie(prompt)
        yield prompt, trie.compute_probabilities(logits) if trie.has_sufficient_label_mass(logits) else None


def _find_stated_label(
    formatter: ChatFormatter, output: GenerationOutput, labels: tuple[str, ...]
) -> _StatedLabel | None:
    """Return the label that is the whole first line after any reasoning, or None if there is none.

    Markup around it is ignored, as in `**Abusive**` or `abusive.`
    """
    tokens = output.tokens
    if output.has_stop_token:
        tokens = tokens[:-1]
    for start, token in enumerate(tokens):
        for variant in formatter.tokenize_label_variants(labels):
            for label_tokens in variant:
                stop = start + len(label_tokens) - 1  # the last of `label_tokens` is the end-of-turn token
                if label_tokens[0] != token or tuple(tokens[start:stop]) != label_tokens[:-1]:
                    continue
                if not _is_start_of_answer(formatter, tokens[:start]):
                    continue
                if _is_end_of_line(formatter, tokens[stop:], output.has_stop_token):
                    return _StatedLabel(start, variant)
    return None


def _is_start_of_answer(formatter: ChatFormatter, preceding_tokens: Sequence[int]) -> bool:
    """Return whether `preceding_tokens` contain only closed reasoning and markup."""
    text = strip_reasoning(formatter.decode(preceding_tokens))
    return text is not None and bool(_MARKUP_PATTERN.fullmatch(text))


def _is_end_of_line(formatter: ChatFormatter, following_tokens: Sequence[int], has_stop_token: bool) -> bool:
    """Return whether the line is complete, and continues only with markup other than a question mark."""
    text = formatter.tokenizer.decode(following_tokens, skip_special_tokens=True)
    line, newline, _ = text.partition("\n")
    return bool(newline or has_stop_token) and "?" not in line and bool(_MARKUP_PATTERN.fullmatch(line))


def _batch_groups(groups: Iterable[PromptGroup]) -> Iterator[list[PromptGroup]]:
    """Yield lists of groups, all but the last with at least `_SCORING_BATCH_SIZE` prompts."""
    batch: list[PromptGroup] = []
    for group in groups:
        batch.append(group)
        if sum(map(len, batch)) >= _SCORING_BATCH_SIZE:
            yield batch
            batch = []
    if batch:
        yield batch


def _group_by_labels(prompts: Iterable[TokenizedPrompt]) -> list[PromptGroup]:
    groups = defaultdict(list)
    for prompt in prompts:
        groups[prompt.request.labels, prompt.label_token_ids].append(prompt)
    return list(groups.values())
