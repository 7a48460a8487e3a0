"""Renders one model's predictions for a comment as an HTML card, with all text escaped."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from jinja2 import Template

from harness.rendering.html_templates import load_html_template
from harness.storage.predictions import UNANSWERED_REASON, TaskPredictions
from harness.tasks.kind import TaskKind


@dataclass(frozen=True)
class CardHeader:
    """The properties of a model that are known before any request."""

    name: str
    task_kinds: Mapping[str, TaskKind]  # by task name
    unsupported_flags: Mapping[str, str]  # the reason that each flag is not applied
    is_prompted: bool  # a trained model has no raw response to show


@dataclass(frozen=True)
class _CardPrediction:
    task: str
    label: str | None  # None for an invalid response
    invalid_cause: str | None
    probabilities: list[tuple[str, float]]  # by label, in descending order
    response_text: str


def render_result_card(
    header: CardHeader, tasks: Mapping[str, TaskPredictions], error_message: str | None
) -> str:
    """Return the card for `tasks`, each of which has one row. A task without a response is omitted."""
    predictions = [
        _build_card_prediction(task, header.task_kinds[task], task_predictions)
        for task, task_predictions in tasks.items()
        if UNANSWERED_REASON not in task_predictions.reasons
    ]
    return _render_card(header, predictions, error_message, is_pending=False)


def render_empty_card(header: CardHeader, *, is_pending: bool = False) -> str:
    return _render_card(header, [], None, is_pending=is_pending)


def _render_card(
    header: CardHeader, predictions: Sequence[_CardPrediction], error_message: str | None, *, is_pending: bool
) -> str:
    return _load_card_template().render(
        header=header, predictions=predictions, error_message=error_message, is_pending=is_pending
    )


@cache
def _load_card_template() -> Template:
    return load_html_template("harness.commands.serve", "card.html.jinja")


def _build_card_prediction(task: str, kind: TaskKind, predictions: TaskPredictions) -> _CardPrediction:
    response_text = predictions.responses[0]
    if not kind.is_valid(predictions.labels)[0]:
        return _CardPrediction(task, None, predictions.reasons[0], [], response_text)
    probabilities = []
    if predictions.probabilities is not None and not math.isnan(predictions.probabilities[0, 0]):
        label_probabilities = zip(kind.labels, predictions.probabilities[0].tolist(), strict=True)
        probabilities = sorted(label_probabilities, key=lambda pair: -pair[1])
    return _CardPrediction(task, kind.format_label(predictions.labels[0]), None, probabilities, response_text)
