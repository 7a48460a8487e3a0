"""Label shapes: the operations that need no benchmark, only whether a sample has one label or any number.

Every task kind has a shape. `sample` and `estimate` have no benchmark, so they use a shape directly.
A "key" is a label name after `normalize_label`.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Protocol

import numpy as np

from harness.core.array_types import BoolArray, FloatArray, IntArray
from harness.core.benchmark import NONE_LABEL, normalize_label
from harness.metrics.prediction_powered import WeightedProportionSum, normalize_prevalences
from harness.metrics.probabilities import sigmoid, softmax
from harness.tasks.gold import parse_list_cell

_SUM_TOLERANCE = 0.02  # the rounding error allowed in the sum of a row's probabilities


class LabelShape(Protocol):
    @property
    def name(self) -> str:
        """The value of `--kind`, which is also the name of the built-in kind of this shape."""

    # Arrays

    def encode_indicators(self, labels: IntArray, label_count: int) -> BoolArray:
        """Return a (samples, labels) mask of the labels that each sample has."""

    def compute_probabilities(self, logits: FloatArray) -> FloatArray:
        """Return the (samples, labels) probabilities for `logits` of the same shape."""

    def merge_probabilities(self, probabilities: FloatArray, columns: Sequence[Sequence[int]]) -> FloatArray:
        """Return one column of probabilities for each group of column indices in `columns`."""

    # Prevalence

    def are_complementary(self, label_count: int) -> bool:
        """Return whether there are two labels, of which each sample has exactly one."""

    def constrain_prevalence(self, estimate: WeightedProportionSum) -> WeightedProportionSum:
        """Return the per-label `estimate`, adjusted to any constraint on its sum."""

    # Cells of a corpus

    def split_cell(self, cell: str) -> list[str]:
        """Return the label names in `cell`."""

    def find_empty_set_keys(self, cells: Iterable[str], known_keys: Collection[str]) -> set[str]:
        """Return the keys that mean "no label" in `cells`. `known_keys` are certain to be labels."""

    def find_invalid_list(self, cells: Iterable[str], known_keys: set[str]) -> str | None:
        """Return the first of `cells` that lists more labels than this shape allows."""

    def describe_choices(self, labels: Iterable[str]) -> str:
        """Return a description of the values that an annotator may write in a cell."""


class SingleLabelShape:
    name = "single"

    def encode_indicators(self, labels: IntArray, label_count: int) -> BoolArray:
        indicators: BoolArray = labels[:, np.newaxis] == np.arange(label_count)
        return indicators

    def compute_probabilities(self, logits: FloatArray) -> FloatArray:
        return softmax(logits)

    def merge_probabilities(self, probabilities: FloatArray, columns: Sequence[Sequence[int]]) -> FloatArray:
        """Return each group's sum, since its labels are mutually exclusive."""
        return np.stack([probabilities[:, list(group)].sum(axis=1) for group in columns], axis=1)

    def are_complementary(self, label_count: int) -> bool:
        return label_count == 2

    def constrain_prevalence(self, estimate: WeightedProportionSum) -> WeightedProportionSum:
        return normalize_prevalences(estimate)

    def split_cell(self, cell: str) -> list[str]:
        return [cell]

    def find_empty_set_keys(self, cells: Iterable[str], known_keys: Collection[str]) -> set[str]:
        return set()

    def find_invalid_list(self, cells: Iterable[str], known_keys: set[str]) -> str | None:
        return next((cell for cell in cells if _is_label_list(cell, known_keys)), None)

    def describe_choices(self, labels: Iterable[str]) -> str:
        return f"one of: {' | '.join(labels)}"


class MultiLabelShape:
    name = "multi"

    def encode_indicators(self, labels: IntArray, label_count: int) -> BoolArray:
        indicators: BoolArray = labels == 1
        return indicators

    def compute_probabilities(self, logits: FloatArray) -> FloatArray:
        return sigmoid(logits)

    def merge_probabilities(self, probabilities: FloatArray, columns: Sequence[Sequence[int]]) -> FloatArray:
        """Return each group's maximum, since its labels can apply together."""
        return np.stack([probabilities[:, list(group)].max(axis=1, initial=0) for group in columns], axis=1)

    def are_complementary(self, label_count: int) -> bool:
        return False

    def constrain_prevalence(self, estimate: WeightedProportionSum) -> WeightedProportionSum:
        return estimate

    def split_cell(self, cell: str) -> list[str]:
        return parse_list_cell(cell)

    def find_empty_set_keys(self, cells: Iterable[str], known_keys: Collection[str]) -> set[str]:
        """Return "none", and the task's custom word for it if exactly one key is not among `known_keys`."""
        other_keys = {key for cell in cells for key in _parse_list_keys(cell)}.difference(known_keys)
        return {NONE_LABEL, *other_keys} if known_keys and len(other_keys) == 1 else {NONE_LABEL}

    def find_invalid_list(self, cells: Iterable[str], known_keys: set[str]) -> str | None:
        return None

    def describe_choices(self, labels: Iterable[str]) -> str:
        return f"any of: {', '.join(labels)} (with commas), or {NONE_LABEL}"


SINGLE_LABEL_SHAPE: LabelShape = SingleLabelShape()
MULTI_LABEL_SHAPE: LabelShape = MultiLabelShape()
DEFAULT_SHAPE = SINGLE_LABEL_SHAPE  # assumed unless a corpus's cells indicate another shape
SHAPES = {shape.name: shape for shape in (SINGLE_LABEL_SHAPE, MULTI_LABEL_SHAPE)}


def infer_shape(cells: Sequence[str], probabilities: Mapping[str, FloatArray]) -> LabelShape:
    """Return the shape of a model's predicted `cells`. `probabilities` holds a column per label key."""
    cell_keys = {normalize_label(cell) for cell in cells if cell}
    if len(probabilities) > 1:
        if cell_keys <= probabilities.keys():
            row_sums = np.sum(list(probabilities.values()), axis=0)
            return MULTI_LABEL_SHAPE if (np.abs(row_sums - 1) > _SUM_TOLERANCE).any() else SINGLE_LABEL_SHAPE
        if NONE_LABEL in cell_keys - probabilities.keys():
            return MULTI_LABEL_SHAPE
    known_keys = cell_keys | probabilities.keys()
    has_lists = any(cell.startswith(("['", '["')) or _is_label_list(cell, known_keys) for cell in cells)
    return MULTI_LABEL_SHAPE if has_lists else DEFAULT_SHAPE


def _is_label_list(cell: str, known_keys: set[str]) -> bool:
    """Return whether `cell` has several items, one of them known: "Hate, targeted" may be one label."""
    keys = _parse_list_keys(cell)
    return len(keys) > 1 and not keys.isdisjoint(known_keys)


def _parse_list_keys(cell: str) -> set[str]:
    return {normalize_label(item) for item in parse_list_cell(cell)} - {""}
