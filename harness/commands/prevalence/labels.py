"""Parses the labels in a corpus's cells: a model's predictions, and an annotator's hand-typed labels.

A label's key is its form after `normalize_label`, and its name is the spelling that is displayed.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from harness.commands.prevalence.corpus import Corpus
from harness.core.array_types import BoolArray, FloatArray
from harness.core.benchmark import MAX_LABELS, normalize_label
from harness.core.errors import InputError, quote_values
from harness.core.formula_escaping import unescape_formula
from harness.data.schema_inference import infer_labels
from harness.tasks.joined_labels import find_joined_labels, split_joined_labels
from harness.tasks.shapes import SHAPES, SINGLE_LABEL_SHAPE, LabelShape, infer_shape

_WORD_SEPARATOR_PATTERN = re.compile(r"[ _]")
_KNOWN_LABEL_PSEUDO_COUNT = 1000  # In typo detection, this makes any other label rare by comparison.


@dataclass(frozen=True)
class LabelHints:
    """The values of --kind and --labels, which cannot always be inferred from a corpus."""

    kind: str | None = None
    declared_labels: tuple[str, ...] = ()  # These are never rejected as typos.

    def merge(self, other: LabelHints) -> LabelHints:
        """Return the labels of both, with the `kind` of `other` if it has one."""
        labels = tuple(dict.fromkeys([*self.declared_labels, *other.declared_labels]))
        return LabelHints(other.kind or self.kind, labels)


@dataclass(frozen=True, eq=False)
class ModelLabels:
    corpus: Corpus
    shape: LabelShape
    names: dict[str, str]  # by key
    label_sets: list[set[str] | None]  # the keys in each distinct prediction; None for a missing prediction
    probabilities: dict[str, FloatArray]  # by key
    empty_set_keys: set[str]  # the keys of the words that mean "none of the labels"

    @property
    def has_prediction(self) -> BoolArray:
        return np.array([keys is not None for keys in self.label_sets])[self.corpus.predictions.codes]

    def get_label_mask(self, key: str) -> BoolArray:
        """Return a mask of the rows for which the model predicted the label `key`."""
        return np.array([key in (keys or ()) for keys in self.label_sets])[self.corpus.predictions.codes]

    def get_label_probabilities(self, key: str) -> FloatArray:
        """Return each row's probability of the label `key`, or 0 or 1 if the row has only a prediction.

        A row without a prediction gets the mean of the other rows, which leaves the corpus mean unchanged.
        """
        values, has_prediction = self.get_label_mask(key).astype(float), self.has_prediction
        if (probabilities := self.probabilities.get(key)) is not None:
            values = np.where(np.isnan(probabilities), values, probabilities)
        return np.where(has_prediction, values, values[has_prediction].mean())


@dataclass(frozen=True, eq=False)
class HumanLabels:
    label_sets: list[set[str]]  # the keys in each annotated row
    new_labels: dict[str, str]  # by key, the names of the labels that are not among the model's


def parse_model_labels(
    corpus: Corpus, probability_columns: Mapping[str, str], kind: str | None
) -> ModelLabels:
    """Return the model's labels.

    `probability_columns` maps a label to its column name. If `kind` is None, it is inferred from the cells.
    """
    probabilities = {
        normalize_label(label): corpus.probability_columns[column]
        for label, column in probability_columns.items()
    }
    cells = _clean_prediction_cells(corpus, probabilities)
    if kind != SINGLE_LABEL_SHAPE.name:
        cells = _rewrite_joined_predictions(cells, probabilities)
    shape = SHAPES[kind] if kind in SHAPES else infer_shape(cells, probabilities)
    empty_set_keys = shape.find_empty_set_keys(cells, probabilities.keys())
    parsed_cells = [_parse_cell(cell, shape, empty_set_keys) for cell in cells]
    spellings = _collect_first_spellings(parsed_cells)
    names = {normalize_label(label): label for label in probability_columns}
    names |= {key: spellings[key] for key in sorted(spellings) if key not in names}
    if len(names) > MAX_LABELS:
        contents = f"{len(names):,} distinct labels, and the maximum is {MAX_LABELS}"
        raise _build_prediction_column_error(corpus, contents)
    label_sets = [set(labels) if cell else None for cell, labels in zip(cells, parsed_cells, strict=True)]
    return ModelLabels(corpus, shape, names, label_sets, probabilities, empty_set_keys)


def parse_human_labels(
    cells: Sequence[str], model_labels: ModelLabels, declared_labels: Sequence[str], source_name: str
) -> HumanLabels:
    """Return the labels in the non-empty `cells`, or raise InputError for one that looks like a typo.

    `declared_labels` are accepted even if the model never predicted them. Messages name `source_name`.
    """
    shape, empty_set_keys = model_labels.shape, model_labels.empty_set_keys
    known_labels = {normalize_label(label): label for label in declared_labels} | model_labels.names
    cells = [_rewrite_joined_annotation(_unescape_cell(cell), known_labels) for cell in cells]
    parsed_cells = [
        _match_ignoring_separators(_parse_cell(cell, shape, empty_set_keys), known_labels) for cell in cells
    ]
    spellings = _collect_first_spellings(parsed_cells)
    counts = Counter(key for labels in parsed_cells for key in labels)
    unknown_counts = Counter({spellings[key]: n for key, n in counts.items() if key not in known_labels})
    if unknown_counts and len(unknown_counts) == len(counts):
        raise InputError(
            f"{source_name} has the labels {quote_values(unknown_counts, 5)}, but the model's labels are "
            f"{quote_values(model_labels.names.values())}. Use the same names for both, or declare "
            "additional labels with --labels."
        )
    _reject_typos(unknown_counts, [*known_labels.values(), *empty_set_keys], source_name)
    if invalid_cell := shape.find_invalid_list(unknown_counts, {*known_labels, *counts}):
        raise InputError(
            f"{source_name} has {quote_values([invalid_cell])}, but the model gives each row one label. "
            "Choose one, or add --kind multi if a row may have several."
        )
    new_labels = {
        key: name for key, name in (spellings | known_labels).items() if key not in model_labels.names
    }
    return HumanLabels([set(labels) for labels in parsed_cells], dict(sorted(new_labels.items())))


def format_allowed_labels(model_labels: ModelLabels, declared_labels: Sequence[str]) -> str:
    """Return the text of an annotation sheet's `allowed_labels` column."""
    names = model_labels.names | {
        key: label for label in declared_labels if (key := normalize_label(label)) not in model_labels.names
    }
    choices = model_labels.shape.describe_choices(names.values())
    # Restricting the annotator to the predicted labels would hide any label that the model never predicted.
    are_all_labels_known = declared_labels or model_labels.probabilities
    return choices if are_all_labels_known else f"{choices}; add a label if these do not fit"


def _clean_prediction_cells(corpus: Corpus, known_keys: Iterable[str]) -> list[str]:
    """Return each distinct prediction, with "" for a placeholder such as "n/a" not among `known_keys`."""
    cells = [_unescape_cell(cell) for cell in corpus.predictions.categories]
    inferred = infer_labels(Counter(cells))
    if inferred.are_fractions:
        raise _build_prediction_column_error(corpus, str(inferred.problem))
    placeholder_keys = {normalize_label(cell) for cell in inferred.placeholders}.difference(known_keys)
    cells = ["" if normalize_label(cell) in placeholder_keys else cell for cell in cells]
    if not any(cells):
        raise _build_prediction_column_error(corpus, "no label")
    return cells


def _rewrite_joined_predictions(cells: list[str], known_keys: Collection[str]) -> list[str]:
    """Return `cells` with commas in lists such as "spam#insult". `known_keys` are certain to be labels."""
    parts_by_cell = find_joined_labels({*cells, *known_keys})
    return [
        cell if normalize_label(cell) in known_keys else ", ".join(parts_by_cell.get(cell, [cell]))
        for cell in cells
    ]


def _rewrite_joined_annotation(cell: str, known_keys: Collection[str]) -> str:
    """Return `cell` with commas if it joins several of `known_keys` with another separator."""
    return ", ".join(split_joined_labels([cell], lambda item: normalize_label(item) in known_keys))


def _build_prediction_column_error(corpus: Corpus, contents: str) -> InputError:
    return InputError(
        f"{corpus.name}: {corpus.prediction_column!r} holds {contents}. "
        "Name the column of the model's labels with --prediction-column."
    )


def _unescape_cell(cell: str) -> str:
    """Return `cell` without surrounding whitespace or the apostrophe that escapes a spreadsheet formula."""
    return unescape_formula(cell.strip())


def _parse_cell(cell: str, shape: LabelShape, empty_set_keys: Collection[str]) -> dict[str, str]:
    """Return the names of the labels in `cell`, by key."""
    names = {normalize_label(name): name for name in shape.split_cell(cell)}
    return {key: name for key, name in names.items() if key and key not in empty_set_keys}


def _collect_first_spellings(parsed_cells: Sequence[dict[str, str]]) -> dict[str, str]:
    """Return, by key, each label's name in the first cell that has it."""
    return {key: name for labels in reversed(parsed_cells) for key, name in labels.items()}


def _match_ignoring_separators(labels: dict[str, str], known_keys: Collection[str]) -> dict[str, str]:
    """Return `labels` with known keys where possible: NotAbusive and not_abusive match "Not Abusive"."""

    def resolve_key(key: str) -> str:
        if key in known_keys:
            return key
        letters = _WORD_SEPARATOR_PATTERN.sub("", key)
        return next((known for known in known_keys if _WORD_SEPARATOR_PATTERN.sub("", known) == letters), key)

    return {resolve_key(key): name for key, name in labels.items()}


def _reject_typos(unknown_counts: Counter[str], known_labels: Sequence[str], source_name: str) -> None:
    if len(unknown_counts) > MAX_LABELS:
        raise InputError(
            f"{source_name} has more than {MAX_LABELS} distinct labels. Name the column of the annotator's "
            "labels with --checked-column."
        )
    # The dummy label "\0" is needed because `infer_labels` reports nothing for fewer than two labels.
    known_counts = Counter(dict.fromkeys([*known_labels, "\0"], _KNOWN_LABEL_PSEUDO_COUNT))
    # The first pass counts each label once, to find a typo of a known label however often a spreadsheet
    # repeats it. The second pass uses the real counts, to find typos among the new labels.
    for counts in (Counter(dict.fromkeys(unknown_counts, 1)), unknown_counts):
        inferred = infer_labels(known_counts + counts)
        problems = dict.fromkeys(inferred.placeholders, "a missing value")
        problems |= {typo: f"a typo for {quote_values([label])}" for typo, label in inferred.typos.items()}
        if cell := next((cell for cell in unknown_counts if cell in problems), None):
            raise InputError(
                f"{source_name} has {quote_values([cell])}, which looks like {problems[cell]}. Correct it, "
                "or declare it with --labels if it is a separate label."
            )
