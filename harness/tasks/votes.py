"""The annotators' votes on each row.

A vote is a choice on one question. A single-label task has one question, whose choices are its labels. A
multi-label task has one yes/no question per label.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from harness.core.array_types import BoolArray, FloatArray, IntArray
from harness.core.protocols import JsonDict

NO_VOTE = -1
YES_CHOICE, NO_CHOICE = 0, 1  # a threshold counts the votes for the first choice


@dataclass(frozen=True)
class AnnotationQuestion:
    label: str | None  # the label that a yes/no question is about; None in a single-label task
    choices: tuple[str, ...]
    annotator_columns: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Votes:
    counts: FloatArray  # shape (rows, questions, choices); all 0 where a question has no votes
    are_fractions: bool = False  # the number of voters is unknown, so a question's counts sum to 1
    by_annotator: IntArray | None = None  # shape (rows, questions, annotators); a choice index or NO_VOTE

    @staticmethod
    def from_annotations(by_annotator: IntArray, choice_count: int) -> Votes:
        counts = np.stack([(by_annotator == choice).sum(axis=2) for choice in range(choice_count)], axis=2)
        return Votes(counts.astype(np.float64), by_annotator=by_annotator)

    @property
    def fractions(self) -> FloatArray:
        """`counts` divided by each question's total, or NaN where a question has no votes."""
        totals = self.counts.sum(axis=2, keepdims=True)
        fractions: FloatArray = self.counts / np.where(totals > 0, totals, np.nan)
        return fractions

    @property
    def is_disputed(self) -> BoolArray:
        """A mask of the rows whose votes differ on any question."""
        is_disputed: BoolArray = (np.count_nonzero(self.counts, axis=2) > 1).any(axis=1)
        return is_disputed

    @property
    def is_unanimous(self) -> BoolArray:
        """A mask of the rows whose votes all agree. A row with one vote is neither unanimous nor disputed."""
        has_enough_votes = self.counts.sum(axis=2) > (0 if self.are_fractions else 1)
        is_unanimous: BoolArray = has_enough_votes.all(axis=1) & ~self.is_disputed
        return is_unanimous

    def aggregate_choices(self, threshold: float | None) -> IntArray:
        """Return the winning choices, of shape (rows, questions), with NO_VOTE for a tie or no votes.

        If `threshold` is None, the plurality wins. Otherwise YES_CHOICE wins if its votes reach `threshold`,
        which is a fraction if it is below 1 and a count if not.
        """
        if threshold is None:
            has_most_votes = self.counts == self.counts.max(axis=2, keepdims=True)
            return np.where(has_most_votes.sum(axis=2) == 1, has_most_votes.argmax(axis=2), NO_VOTE)
        yes_votes = (self.fractions if threshold < 1 else self.counts)[:, :, YES_CHOICE]
        choices = np.where(yes_votes >= threshold, YES_CHOICE, NO_CHOICE)
        return np.where(self.counts.any(axis=2), choices, NO_VOTE)

    def take(self, rows: Sequence[int] | BoolArray) -> Votes:
        by_annotator = None if self.by_annotator is None else self.by_annotator[rows]
        return Votes(self.counts[rows], self.are_fractions, by_annotator)

    def to_stored(self) -> list[JsonDict]:
        """Return one JSON object per row. Fractions are stored under the key "shares"."""
        key = "shares" if self.are_fractions else "counts"
        counts = self.counts if self.are_fractions else self.counts.astype(np.intp)
        records = [{key: row_counts} for row_counts in counts.tolist()]
        if self.by_annotator is not None:
            for record, row_choices in zip(records, self.by_annotator.tolist(), strict=True):
                record["by_annotator"] = row_choices
        return records

    @staticmethod
    def from_stored(records: Sequence[JsonDict]) -> Votes:
        are_fractions = "shares" in records[0]
        key = "shares" if are_fractions else "counts"
        counts = np.array([record[key] for record in records], dtype=np.float64)
        if "by_annotator" not in records[0]:
            return Votes(counts, are_fractions)
        by_annotator = np.array([record["by_annotator"] for record in records], dtype=np.intp)
        return Votes(counts, are_fractions, by_annotator)


def format_choice_columns(
    questions: Sequence[AnnotationQuestion], votes: Votes
) -> list[tuple[str, list[str]]]:
    """Return the name and the cells of a column for each question and annotator."""
    if votes.by_annotator is None:
        return []
    columns = []
    for question_index, question in enumerate(questions):
        choice_names = dict(enumerate(question.choices)) | {NO_VOTE: ""}
        for annotator_index, annotator in enumerate(question.annotator_columns):
            choices = votes.by_annotator[:, question_index, annotator_index].tolist()
            columns.append((annotator, [choice_names[choice] for choice in choices]))
    return columns
