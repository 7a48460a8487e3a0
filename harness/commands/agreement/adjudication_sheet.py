"""The rows of `agreement --export`: the disputed samples, with their votes, for adjudication."""

from collections.abc import Iterator, Sequence

import numpy as np

from harness.commands.agreement.analysis import (
    AnnotationSet,
)
from harness.commands.agreement.annotations import SOURCE_SPLIT_COLUMN
from harness.data.split import Split
from harness.rendering.writers import deduplicate_column_names
from harness.tasks.votes import AnnotationQuestion

ExportColumn = tuple[str, list[str]]  # a column's name and its cells


def build_disputed_rows(annotation_set: AnnotationSet) -> tuple[list[str], list[Sequence[str]]]:
    """Return the adjudication sheet's header, and its rows: those on which any task's votes differ."""
    tasks, gold = annotation_set.tasks, annotation_set.split.gold
    disputed_masks = [votes.is_disputed for task in tasks if (votes := gold[task].votes)]
    split = annotation_set.split.take(np.flatnonzero(np.any(disputed_masks, axis=0)).tolist())
    columns: list[ExportColumn] = [("id", split.ids), ("text", split.texts), *split.context.items()]
    if SOURCE_SPLIT_COLUMN in split.slices:
        columns.insert(0, (SOURCE_SPLIT_COLUMN, split.slices[SOURCE_SPLIT_COLUMN]))
    for task in tasks:
        prefix = f"{task}_" if len(tasks) > 1 else ""
        columns += [(prefix + name, cells) for name, cells in _iter_task_columns(split, task)]
    # An annotator's column may have the name of another column, such as "gold".
    header = deduplicate_column_names(name for name, _ in columns)
    return header, [*zip(*(cells for _, cells in columns), strict=True)]


def _iter_task_columns(split: Split, task: str) -> Iterator[ExportColumn]:
    kind, gold = split.kinds[task], split.gold[task]
    assert gold.votes
    yield from kind.format_annotations(gold.votes)
    questions = kind.annotation_questions
    yield "votes", [_format_vote_counts(questions, counts) for counts in gold.votes.counts.tolist()]
    labels = zip(gold.labels.tolist(), gold.is_labelled, strict=True)
    yield "gold", [kind.format_label(label) if is_labelled else "" for label, is_labelled in labels]
    yield "decision", [""] * len(split)


def _format_vote_counts(questions: Sequence[AnnotationQuestion], counts: Sequence[Sequence[float]]) -> str:
    """Return the vote counts of one row's disputed questions, such as "insult: 2 yes, 1 no"."""
    parts = []
    for question, choice_counts in zip(questions, counts, strict=True):
        choices = zip(question.choices, choice_counts, strict=True)
        formatted_counts = [f"{count:g} {choice}" for choice, count in choices if count]
        if len(formatted_counts) > 1:
            prefix = f"{question.label}: " if question.label else ""
            parts.append(prefix + ", ".join(formatted_counts))
    return "; ".join(parts)
