"""The JSON data behind the report's class and sample browsers.

It holds each run's confusion matrices, and its prompt and response for each sample. Runs repeat most
prompts and responses, so values are interned: each distinct one is stored once in `pool`, and is referred
to by its index. assets/samples.js decodes them.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import asdict
from functools import cache, lru_cache
from itertools import product

import numpy as np

from harness.commands.report.leaderboard_view import LeaderboardView
from harness.core.config import InvalidPolicy
from harness.core.protocols import JsonDict, Message
from harness.evaluation.run_scores import ClassificationReport
from harness.rendering.table import truncate_end, truncate_middle
from harness.storage.predictions import CascadeRouting, Predictions
from harness.storage.records import PromptsBySample, read_prompts

_MIN_SAMPLES, _MAX_SAMPLES = 200, 5000
_MAX_RESPONSES = 250_000  # per leaderboard, so one with many runs gets fewer samples
_MAX_TEXT_CHARACTERS = 2000
_MIN_RESPONSE_CHARACTERS = 80  # a response is never truncated to less
_MAX_TOTAL_RESPONSE_CHARACTERS = 3_000_000  # per leaderboard, so many long responses are truncated more
_SAMPLE_MESSAGE_CACHE_SIZE = 50_000


def build_sample_browser_data(view: LeaderboardView, invalid_policy: InvalidPolicy) -> JsonDict:
    """Return the data of one leaderboard. For a large split, it covers a fixed random sample."""
    split = view.leaderboard.split
    encoder = _SampleBrowserEncoder(view)
    results_by_run_name: dict[str, list[JsonDict]] = {}
    for run, name in view.run_names.items():
        prompts = encoder.read_run_prompts(run)
        for task, report in view.run_scores[run].classification_reports.items():
            result = {
                "task": task,
                **_encode_classification_report(run, task, report, invalid_policy),
                **encoder.encode_responses(run, task, prompts),
            }
            results_by_run_name.setdefault(name, []).append(result)
    return {
        "name": view.name,
        "size": len(split),
        "ids": [split.ids[row] for row in encoder.row_indices],
        "fields": encoder.encode_fields(),
        "tasks": [
            {"name": task, "gold": encoder.encode_gold_labels(task)} for task in view.leaderboard.tasks
        ],
        "runs": [{"name": name, "results": results} for name, results in results_by_run_name.items()],
        "best": _get_best_run_name(view),
        "pool": list(encoder.interned_values),
    }


def _get_best_run_name(view: LeaderboardView) -> str:
    best_entry = min(view.leaderboard.entries, key=lambda entry: entry.rank or math.inf)
    best_runs = best_entry.scores.run_group.members
    return next((name for run, name in view.run_names.items() if run in best_runs), "")


def _encode_classification_report(
    run: Predictions, task: str, report: ClassificationReport, invalid_policy: InvalidPolicy
) -> JsonDict:
    legend = report.legend
    summary = f"macro-F1 {100 * report.macro.f1:.1f}"
    if "micro_f1" in legend.extra_metrics:
        summary += f", micro-F1 {100 * report.micro.f1:.1f}"
    if "exact_match" in legend.extra_metrics:
        summary += f", exact match {100 * report.accuracy:.1f}"

    notes = [legend.confusion_note] if legend.confusion_note else []
    invalid_count = len(run.find_invalid_rows(task))
    if invalid_count and invalid_policy == "error":
        notes.append(
            f"Precision can be lower than the counts imply, because each invalid response ({invalid_count:,} "
            f"here) also counts as a wrong prediction {legend.false_positive_rule}. With --invalid miss, it "
            "would count only as a false negative."
        )

    classes = []
    for (label, scores), counts in zip(report.per_class.items(), report.confusion_matrix, strict=True):
        rounded_scores = {name: round(value, 6) for name, value in asdict(scores).items()}
        classes.append({"label": label, "counts": counts, **rounded_scores})
    return {"summary": summary, "notes": notes, "columns": report.confusion_columns, "classes": classes}


class _SampleBrowserEncoder:
    """Selects one leaderboard's samples for the page, and encodes their data as indices into one pool."""

    def __init__(self, view: LeaderboardView) -> None:
        self._split = split = view.leaderboard.split
        self.interned_values: dict[Hashable, int] = {}
        self._message_indices: dict[tuple[str, str], int] = {}
        # Most runs end a sample's prompt with the same message.
        self._encode_sample_message_cached = lru_cache(_SAMPLE_MESSAGE_CACHE_SIZE)(
            self._encode_sample_message
        )

        task_predictions = [predictions for run in view.run_names for predictions in run.tasks.values()]
        sample_count = _MAX_RESPONSES // max(1, len(task_predictions))
        sample_count = min(_MAX_SAMPLES, max(_MIN_SAMPLES, sample_count))
        shuffled_rows = np.random.RandomState(0).permutation(len(split))
        self.row_indices: list[int] = np.sort(shuffled_rows[:sample_count]).tolist()

        responses = {
            predictions.responses[row] for predictions in task_predictions for row in self.row_indices
        }
        long_response_count = sum(len(response) > _MIN_RESPONSE_CHARACTERS for response in responses)
        response_length = _MAX_TOTAL_RESPONSE_CHARACTERS // max(1, long_response_count)
        self._max_response_length = min(_MAX_TEXT_CHARACTERS, max(_MIN_RESPONSE_CHARACTERS, response_length))

        context = {name: values for run in view.run_names for name, values in run.split.context.items()}
        self._fields = [("text", split.original_texts or split.texts), *context.items()]

    def read_run_prompts(self, run: Predictions) -> PromptsBySample:
        """Return the prompts by the ids that the browser shows, which may differ from those of `run`."""
        shown_ids = {run.split.ids[row]: self._split.ids[row] for row in self.row_indices}
        prompts = read_prompts(run.path, product(run.tasks, shown_ids))
        return {(task, shown_ids[sample_id]): messages for (task, sample_id), messages in prompts.items()}

    def encode_fields(self) -> list[JsonDict]:
        """Return the samples' text, and then each context field."""
        fields = []
        for name, values in self._fields:
            cells = [
                self._intern(truncate_end(values[row], _MAX_TEXT_CHARACTERS)) for row in self.row_indices
            ]
            fields.append({"name": name, "cells": cells})
        return fields

    def encode_gold_labels(self, task: str) -> list[int | None]:
        """Return each sample's gold label, or None for an unlabelled sample."""
        kind, gold = self._split.kinds[task], self._split.gold[task].take(self.row_indices)
        return [
            self._intern(kind.format_label(label)) if is_labelled else None
            for label, is_labelled in zip(gold.labels.tolist(), gold.is_labelled.tolist(), strict=True)
        ]

    def encode_responses(self, run: Predictions, task: str, prompts: PromptsBySample) -> JsonDict:
        """Return each sample's outcome, prompt and cascade stage.

        An outcome holds the label (None if invalid), whether it is correct, the parsing rule or the cause
        of invalidity, and the raw response.
        """
        kind, predictions = self._split.kinds[task], run.tasks[task]
        is_valid = kind.is_valid(predictions.labels).tolist()
        is_correct = kind.is_correct(self._split.gold[task], predictions.labels).tolist()
        labels, reasons, responses = predictions.labels.tolist(), predictions.reasons, predictions.responses

        @cache  # most samples have the same outcome as many others
        def encode_outcome(label: str | None, is_correct: bool, reason: str | None, response: str) -> int:
            return self._intern(
                (label, is_correct, reason, truncate_middle(response, self._max_response_length))
            )

        outcomes = []
        for row in self.row_indices:
            label = kind.format_label(labels[row]) if is_valid[row] else None
            outcomes.append(encode_outcome(label, is_correct[row], reasons[row], responses[row]))
        routing = predictions.cascade_routing
        return {
            "outcomes": outcomes,
            "prompts": self._encode_prompts(prompts, task),
            "stages": self._encode_cascade_stages(routing) if routing else [],
        }

    def _intern(self, value: Hashable) -> int:
        """Return the index of `value` in the pool, adding it if it is new."""
        return self.interned_values.setdefault(value, len(self.interned_values))

    def _encode_cascade_stages(self, routing: CascadeRouting) -> list[int]:
        """Return for each sample a description of which model of the cascade gave its label."""
        stages = np.full(len(routing.is_escalated), self._intern("from the first model"))
        stages[routing.is_escalated] = self._intern("the second model gave no label")
        stages[routing.is_answered_by_second] = self._intern("from the second model")
        return list(stages[self.row_indices].tolist())

    def _encode_prompts(self, prompts: PromptsBySample, task: str) -> list[int | None]:
        """Return each sample's prompt or None, or an empty list if the run stores no prompts."""
        keys = {row: (task, self._split.ids[row]) for row in self.row_indices}
        if not any(key in prompts for key in keys.values()):
            return []
        return [
            self._encode_prompt(prompts[key], row) if key in prompts else None for row, key in keys.items()
        ]

    def _encode_prompt(self, messages: Sequence[Message], row: int) -> int:
        """Intern a prompt as a tuple of message indices. Only the last message contains the sample."""
        *earlier_messages, last_message = messages
        indices = [
            self._encode_message(message["role"], _escape_nulls(message["content"]))
            for message in earlier_messages
        ]
        indices.append(self._encode_sample_message_cached(last_message["role"], last_message["content"], row))
        return self._intern(tuple(indices))

    def _encode_sample_message(self, role: str, content: str, row: int) -> int:
        return self._encode_message(role, self._insert_field_placeholders(content, row))

    def _encode_message(self, role: str, content: str) -> int:
        """Intern a message as its role and its lines' indices, since different messages share most lines."""
        if (role, content) not in self._message_indices:
            line_indices = map(self._intern, content.split("\n"))
            self._message_indices[role, content] = self._intern((role, *line_indices))
        return self._message_indices[role, content]

    def _insert_field_placeholders(self, content: str, row: int) -> str:
        """Return `content` with the sample's field values replaced, so that it is equal for all samples.

        A placeholder is the field's index between two null characters.
        """
        parts = [_escape_nulls(content)]  # text at even indices, and field indices between
        for field_index, (_, values) in enumerate(self._fields):
            value = values[row]
            part_index = next((index for index in range(0, len(parts), 2) if value in parts[index]), None)
            if value and part_index is not None:
                before, _, after = parts[part_index].rpartition(value)
                parts[part_index : part_index + 1] = [before, str(field_index), after]
        return "\0".join(parts)


def _escape_nulls(text: str) -> str:
    return text.replace("\0", "\\x00")
