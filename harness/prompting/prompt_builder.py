"""Builds each sample's chat messages, which are a pure function of the settings, the seed and the sample."""

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

from harness.core.config import ROMANISED, PromptSpec
from harness.core.errors import InputError
from harness.core.protocols import Message, PromptPrefix
from harness.core.serialization import hash_json
from harness.core.text_normalization import find_common_string_prefix
from harness.data.dataset import Dataset
from harness.data.split import Split
from harness.prompting.few_shot import FewShotSelector
from harness.prompting.label_names import build_renamed_kind, rename_task
from harness.prompting.template import PromptTemplate

# Between these bounds, the number of calibration samples equals --limit.
_MIN_CALIBRATION_SAMPLES = 100
_MAX_CALIBRATION_SAMPLES = 1000
_MESSAGE_OVERHEAD_BYTES = 400

# Sentinels reveal where a template renders each value. They are private-use code points, absent from text.
_TEXT_SENTINEL = "\U0010fff0"
_EXAMPLE_SENTINEL = "\U0010fff1"
_LABEL_SENTINEL = "\U0010fff3"
_FIRST_CONTEXT_CODE_POINT = 0x100000


class PromptBuilderFactory:
    """Creates the prompt builders of one command, which share their templates and few-shot example pool."""

    def __init__(
        self,
        dataset: Dataset,
        evaluation_split_name: str | None,
        limit: int | None,
        cache_budget: PromptCacheBudget,
    ) -> None:
        """The texts of the split `evaluation_split_name`, if the data has it, are never used as examples."""
        self.dataset = dataset
        self.load_template = cache(PromptTemplate)
        self._evaluation_split_name = evaluation_split_name
        self._limit = limit
        self._cache_budget = cache_budget

    @cached_property
    def example_pool(self) -> Split:
        """The training rows whose text is not in the evaluation split, regardless of the limit."""
        if self._evaluation_split_name in ("all", "train"):
            raise InputError(
                f"--split {self._evaluation_split_name} leaves no rows for few-shot examples. "
                "Use --shots 0, or another split."
            )
        return self._drop_evaluation_texts(self.dataset.load_split("train"))

    @cached_property
    def calibration_split(self) -> Split:
        """The validation rows whose text is not in the evaluation split."""
        if self._evaluation_split_name not in (None, "test"):
            raise InputError(
                "--calibrate is fitted on validation data, so it can only be scored on --split test."
            )
        validation_split, _ = self.dataset.validation_and_train_splits
        return self._drop_evaluation_texts(validation_split)

    def create_builder(
        self,
        spec: PromptSpec,
        split: Split,
        task: str,
        context_fields: Sequence[str],
        seed: int,
        pool: Split | None = None,
    ) -> PromptBuilder:
        """Return a builder for the rows of `split`. `pool`, if given, replaces `example_pool`."""
        selector = None
        if spec.shots:
            self.example_pool.require_context(context_fields)
            selector = FewShotSelector(
                self.example_pool if pool is None else pool,
                task,
                spec.shots,
                spec.per_label,
                spec.select,
                self._evaluation_split,
            )
        template = self.load_template(spec.template, split.kinds[task].include_overrides)
        return PromptBuilder(
            template, split, task, context_fields, selector, seed, self._cache_budget, scored=spec.scored
        )

    def create_calibration_builder(
        self, spec: PromptSpec, task: str, context_fields: Sequence[str], seed: int
    ) -> PromptBuilder:
        """Return a builder for validation samples, none of which is among its own few-shot examples."""
        requested_count = self._limit or _MAX_CALIBRATION_SAMPLES
        sample_count = min(_MAX_CALIBRATION_SAMPLES, max(_MIN_CALIBRATION_SAMPLES, requested_count))
        split = self.calibration_split.subsample(sample_count)
        split.require_context(context_fields)
        if spec.shots and spec.select == "nearest" and "validation" not in self.dataset.split_names:
            # These samples were held out from the pool, in which each would be its own nearest neighbour.
            pool = self.example_pool.drop_overlapping_texts(self.calibration_split)
            return self.create_builder(spec, split, task, context_fields, seed, pool)

        get_example_rows = self.create_builder(spec, split, task, context_fields, seed).get_example_rows
        usable_rows = [
            row
            for row, key in enumerate(split.deduplication_keys)
            if all(self.example_pool.deduplication_keys[example] != key for example in get_example_rows(row))
        ]
        if not usable_rows:
            raise InputError(
                "--calibrate has no validation samples that are not also examples. Add a validation split."
            )
        return self.create_builder(spec, split.take(usable_rows), task, context_fields, seed)

    @property
    def _evaluation_split(self) -> Split | None:
        name = self._evaluation_split_name
        return self.dataset.load_split(name) if name in self.dataset.split_names else None

    def _drop_evaluation_texts(self, split: Split) -> Split:
        evaluation_split = self._evaluation_split
        return split.drop_overlapping_texts(evaluation_split) if evaluation_split else split


class Example(NamedTuple):
    """A few-shot example, as a template sees it."""

    text: str
    context: Mapping[str, str]
    label: str


class _PromptHead(NamedTuple):
    messages: list[Message]  # the messages before the sample's user message
    inline_examples: list[Example]  # the examples that the template renders itself


class PromptBuilder:
    """Renders the messages for each row of `split`, for one task.

    Few-shot examples become user and assistant turns, unless the template renders `examples` itself.
    """

    def __init__(
        self,
        template: PromptTemplate,
        split: Split,
        task: str,
        context_fields: Sequence[str],
        selector: FewShotSelector | None,
        seed: int,
        cache_budget: PromptCacheBudget,
        *,
        scored: bool = False,
    ) -> None:
        """`selector` is None for zero-shot prompts. `scored` is true if label probabilities will be read."""
        self.template = template
        self.split = split
        self.task = task

        # Templates present context as background, which a romanisation is not. So it is appended to the
        # text, unless the template refers to that field itself.
        template_uses_romanised = any(ROMANISED in source for source in template.sources.values())
        self._appends_romanised_text = (
            ROMANISED in context_fields
            and split.benchmark.is_derived_field(ROMANISED)
            and not template_uses_romanised
        )
        self.context_fields = [
            name for name in context_fields if not (self._appends_romanised_text and name == ROMANISED)
        ]
        self._context_sentinels = {
            name: chr(_FIRST_CONTEXT_CODE_POINT + index) for index, name in enumerate(self.context_fields)
        }

        self.few_shot_selector = selector
        self.get_example_rows = selector.build_lookup(split, seed) if selector else lambda _: ()
        self._has_shared_examples = selector is None or selector.has_shared_examples

        label_names = template.get_label_names(split.benchmark, task)
        definition = rename_task(split, task, label_names)
        self.kind = build_renamed_kind(split, task, label_names)
        self.labels = self.kind.labels
        self.none_label = self.kind.answer_format.none
        self._format_label = self.kind.format_label_for_scoring if scored else self.kind.format_label
        self._task_variables = {
            "about": split.benchmark.about,
            "task": task,
            "question": definition.question,
            "labels": list(definition.labels),
            "descriptions": definition.descriptions,
            "aliases": definition.aliases,
            "no_label": definition.none,
            **self.kind.get_template_variables(scored=scored),
        }

        # These are keyed by example rows. Cached methods would put the builder in a reference cycle.
        self._head_cache: dict[tuple[int, ...], _PromptHead] = {}
        self._prefix_cache: dict[tuple[int, ...], PromptPrefix] = {}
        self._prompt_cache = RenderedPromptCache(cache_budget)
        self._turn_cache = RenderedPromptCache(cache_budget)
        self._probe_template()

    def build_messages(self, row: int) -> list[Message]:
        """Return the messages for a row of `split`, from the cache if they are in it."""
        if cached_messages := self._prompt_cache.by_row.get(row):
            return cached_messages
        text, context = self.get_text_and_context(self.split, row)
        messages = self.render_messages(text, context, self.get_example_rows(row))
        has_unshared_head = self._has_inline_examples and not self._has_shared_examples
        self._prompt_cache.add_messages(row, messages, messages if has_unshared_head else messages[-1:])
        return messages

    def clear_cache(self) -> None:
        """Drop the rendered prompts, and return their bytes to `cache_budget`."""
        self._prompt_cache.clear()
        self._turn_cache.clear()

    def get_text_and_context(self, split: Split, row: int) -> tuple[str, Mapping[str, str]]:
        """Return the template variables `text` and `context` for a sample or an example."""
        text = split.texts[row]
        if self._appends_romanised_text:
            romanised_text = split.get_context_column(ROMANISED)[row]
            if romanised_text != text:
                text = f"{text}\n[In Latin letters: {romanised_text}]"
        return text, split.get_row_context(row, self.context_fields)

    def render_messages(
        self, text: str, context: Mapping[str, str], example_rows: tuple[int, ...]
    ) -> list[Message]:
        """Return the messages for any `text` and `context`, with the pool's `example_rows` as examples."""
        head = self._head_cache.get(example_rows) or self._render_head(example_rows)
        if self._has_shared_examples:
            self._head_cache[example_rows] = head
        variables = self._build_variables(text, context, head.inline_examples)
        return [*head.messages, {"role": "user", "content": self.template.render_user_message(variables)}]

    def get_prefix(self, row: int) -> PromptPrefix:
        """Return the prefix that this row's prompt shares with all prompts, or with those of its block."""
        shared_rows = self.get_example_rows(row) if self._has_shared_examples else ()
        if shared_rows not in self._prefix_cache:
            example_rows = shared_rows if self._has_shared_examples else self.get_example_rows(0)
            self._prefix_cache[shared_rows] = self._find_shared_prefix(example_rows, shared_rows)
        return self._prefix_cache[shared_rows]

    def is_label_list_in_prompt(self) -> bool:
        """Return whether a change to the labels, or to their order, is sure to change every prompt."""
        sentinels = [f"{_LABEL_SENTINEL}{index}{_LABEL_SENTINEL}" for index in range(len(self.labels))]
        variables = self._build_sentinel_variables(()) | {"labels": sentinels}
        try:
            system_message = self.template.render_system_message(variables)
            user_message = self.template.render_user_message(variables)
        except InputError:  # The template looks up the labels by name.
            return False
        rendered = re.findall(rf"{_LABEL_SENTINEL}\d+{_LABEL_SENTINEL}", system_message + user_message)
        return list(dict.fromkeys(rendered)) == sentinels

    def _find_shared_prefix(
        self, example_rows: tuple[int, ...], other_example_rows: tuple[int, ...]
    ) -> PromptPrefix:
        """Return the common prefix, in whole lines, of two prompts that differ in every per-sample value."""
        first = self.render_messages(_TEXT_SENTINEL, self._context_sentinels, example_rows)
        second = self.render_messages("", dict.fromkeys(self.context_fields, ""), other_example_rows)
        last_index = len(second) - 1
        message_count = next(
            (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), last_index
        )
        common = find_common_string_prefix(first[message_count]["content"], second[message_count]["content"])
        common_lines = common[: common.rfind("\n") + 1]
        prefix_text = "".join(message["content"] for message in first[:message_count]) + common_lines
        return PromptPrefix(message_count, len(common_lines), prefix_text, hash_json(prefix_text)[:32])

    def _build_variables(
        self, text: str, context: Mapping[str, str], examples: Sequence[Example]
    ) -> dict[str, Any]:
        return {**self._task_variables, "text": text, "context": context, "examples": examples}

    def _build_sentinel_variables(self, examples: Sequence[Example]) -> dict[str, Any]:
        return self._build_variables(_TEXT_SENTINEL, self._context_sentinels, examples)

    def _build_example(self, pool_row: int) -> Example:
        assert self.few_shot_selector is not None
        pool = self.few_shot_selector.pool
        label = self._format_label(pool.gold[self.task].labels[pool_row])
        return Example(*self.get_text_and_context(pool, pool_row), label)

    def _render_example_turns(self, pool_row: int) -> list[Message]:
        if cached_turns := self._turn_cache.by_row.get(pool_row):
            return cached_turns
        text, context, label = self._build_example(pool_row)
        user_message = self.template.render_user_message(self._build_variables(text, context, ()))
        turns: list[Message] = [
            {"role": "user", "content": user_message},
            {"role": "assistant", "content": label},
        ]
        self._turn_cache.add_messages(pool_row, turns, turns)
        return turns

    def _render_head(self, example_rows: tuple[int, ...]) -> _PromptHead:
        system_message = self._system_message
        inline_examples = []
        turns = []
        if example_rows and self._has_inline_examples:
            inline_examples = [self._build_example(row) for row in example_rows]
            variables = self._build_sentinel_variables(inline_examples)
            system_message = self.template.render_system_message(variables)
        else:
            turns = [turn for row in example_rows for turn in self._render_example_turns(row)]
        messages: list[Message] = [{"role": "system", "content": system_message}] if system_message else []
        return _PromptHead(messages + turns, inline_examples)

    def _probe_template(self) -> None:
        """Render the template with sentinels, and set `_has_inline_examples` and `_system_message`.

        Raises InputError if the template would silently omit the text or a requested context field.
        """
        example = Example(_EXAMPLE_SENTINEL, dict.fromkeys(self.context_fields, ""), self.labels[0])
        variables = self._build_sentinel_variables([example])
        system_message = self.template.render_system_message(variables)
        user_message = self.template.render_user_message(variables)
        self._has_inline_examples = _EXAMPLE_SENTINEL in system_message + user_message
        self._system_message = self.template.render_system_message(variables | {"examples": ()})

        path = self.template.path
        sample_sentinels = (_TEXT_SENTINEL, *self._context_sentinels.values())
        if any(sentinel in system_message for sentinel in sample_sentinels):
            raise InputError(
                f"The template {path} shows the sample in system(), which all samples share. "
                "Move it out of the macro."
            )
        if _TEXT_SENTINEL not in user_message:
            raise InputError(f"The template {path} never shows the sample. Put {{{{ text }}}} in it.")
        for name, sentinel in self._context_sentinels.items():
            if sentinel not in user_message:
                raise InputError(
                    f"The template {path} omits a field that --context names. Add {{{{ context.{name} }}}}."
                )


@dataclass
class PromptCacheBudget:
    """The memory that all the prompt caches of one command share."""

    remaining_bytes: int = 100_000_000


class RenderedPromptCache:
    """Messages by row of a split, for as many rows as fit in `budget`.

    A run needs each prompt three times: to hash, to send and to store it. Nothing is evicted, because the
    rows are read in sequential passes, in which an LRU cache would never hit.
    """

    def __init__(self, budget: PromptCacheBudget) -> None:
        self.by_row: dict[int, list[Message]] = {}
        self._budget = budget
        self._used_bytes = 0

    def add_messages(self, row: int, messages: list[Message], unshared_messages: Sequence[Message]) -> None:
        """Cache `messages` if they fit. Only `unshared_messages`, which nothing else references, count."""
        size_bytes = sum(
            sys.getsizeof(message["content"]) + _MESSAGE_OVERHEAD_BYTES for message in unshared_messages
        )
        if size_bytes <= self._budget.remaining_bytes:
            self.by_row[row] = messages
            self._used_bytes += size_bytes
            self._budget.remaining_bytes -= size_bytes

    def clear(self) -> None:
        """Drop all messages, and return their bytes to the budget."""
        self.by_row.clear()
        self._budget.remaining_bytes += self._used_bytes
        self._used_bytes = 0
