"""The format of a model's response: one label, or any number of labels.

A task kind and a `Request` each have one, so that adapters need not import the task kinds.
"""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any, Protocol

LABEL_TOKENS = 6  # estimated output tokens per label
_PROBABILITY_TOLERANCE = 0.01  # rounding error of 16-bit floats


class AnswerFormat(Protocol):
    """The responses that are valid for a task."""

    @property
    def none(self) -> str | None:
        """The response that no label applies, or None if exactly one label always does."""

    @property
    def vocabulary(self) -> tuple[str, ...]:
        """The labels, followed by `none` if there is one."""

    @property
    def choices(self) -> tuple[str, ...]:
        """Every valid response. Empty if they are too many to enumerate."""

    def build_json_schema(self) -> dict[str, Any]:
        """Return the JSON Schema of a response under constrained decoding."""

    def list_longest_answers(self, decode: str) -> tuple[str, ...]:
        """Return candidates for the longest valid response, for which the token limit must allow."""

    def estimate_tokens(self, decode: str) -> int:
        """Return the number of output tokens of a typical response, excluding reasoning."""

    def count_checklist_tokens(self) -> int:
        """Return an upper bound on the tokens of a checklist, or 0 if this format has no checklist."""

    def normalize_probabilities(self, probabilities: Iterable[float]) -> list[float] | None:
        """Return one probability per label, or None if `probabilities` carry no information.

        Raises ValueError if their number or their range is wrong.
        """


@dataclass(frozen=True, slots=True)
class SingleLabelFormat:
    """The response is one of `labels`, or free text if there are none."""

    labels: tuple[str, ...]

    @property
    def none(self) -> None:
        return None

    @property
    def vocabulary(self) -> tuple[str, ...]:
        return self.labels

    @property
    def choices(self) -> tuple[str, ...]:
        return self.labels

    def build_json_schema(self) -> dict[str, Any]:
        return _build_object_schema("label", {"type": "string", "enum": list(self.labels)})

    def list_longest_answers(self, decode: str) -> tuple[str, ...]:
        return self.labels

    def estimate_tokens(self, decode: str) -> int:
        return LABEL_TOKENS

    def count_checklist_tokens(self) -> int:
        return 0

    def normalize_probabilities(self, probabilities: Iterable[float]) -> list[float] | None:
        weights = _validate_probabilities(probabilities, len(self.labels), max_value=sys.float_info.max)
        total = sum(weights)
        if abs(total - 1) <= _PROBABILITY_TOLERANCE:
            return weights
        return [weight / total for weight in weights] if total else None


@dataclass(frozen=True, slots=True)
class MultiLabelFormat:
    """The response is a comma-separated list of `labels`, or `none`. For decode="score", a checklist."""

    labels: tuple[str, ...]
    none: str

    @property
    def vocabulary(self) -> tuple[str, ...]:
        return (*self.labels, self.none)

    @property
    def choices(self) -> tuple[str, ...]:
        return ()

    def build_json_schema(self) -> dict[str, Any]:
        label_schema = {"type": "string", "enum": list(self.labels)}
        return _build_object_schema("labels", {"type": "array", "items": label_schema})

    def list_longest_answers(self, decode: str) -> tuple[str, ...]:
        if decode == "score":
            return (format_checklist(self.labels, repeat(True)),)
        return (", ".join(self.labels),)

    def estimate_tokens(self, decode: str) -> int:
        return LABEL_TOKENS * (1 + len(self.labels)) if decode == "score" else LABEL_TOKENS

    def count_checklist_tokens(self) -> int:
        return len(format_checklist(self.labels, repeat(True)).encode())

    def normalize_probabilities(self, probabilities: Iterable[float]) -> list[float] | None:
        return _validate_probabilities(probabilities, len(self.labels), max_value=1 + _PROBABILITY_TOLERANCE)


def format_checklist(labels: Sequence[str], applies: Iterable[object]) -> str:
    """Return a "LABEL: yes" or "LABEL: no" line per label, so that each probability has its own token."""
    return "\n".join(
        f"{label}: {'yes' if is_positive else 'no'}"
        for label, is_positive in zip(labels, applies, strict=False)
    )


def _build_object_schema(field_name: str, field_schema: dict[str, Any]) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": {field_name: field_schema},
        "required": [field_name],
        "additionalProperties": False,
    }


def _validate_probabilities(
    probabilities: Iterable[float], label_count: int, max_value: float
) -> list[float]:
    values = [float(probability) for probability in probabilities]
    if len(values) != label_count or not all(0 <= value <= max_value for value in values):
        raise ValueError(f"`probabilities` must be {label_count} numbers from 0 to 1, one for each label")
    return values
