"""Schema inference for data with no benchmark file: its labels, annotator columns and per-label columns.

A "key" is a cell after `normalize_label`.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from difflib import get_close_matches

from harness.core.benchmark import INVALID_LABEL, MAX_LABELS, NONE_LABEL, normalize_label
from harness.core.console import warn_once
from harness.core.data_table import EmptyDataError, parse_list_literal
from harness.core.errors import InputError, quote_values
from harness.core.text_normalization import find_common_string_prefix
from harness.data.sources import DataSource
from harness.tasks.gold import (
    BOOLEAN_CELL_CHOICES,
    find_one_hot_index,
    is_indicator_vector,
    parse_list_cell,
    parse_number_cell,
)
from harness.tasks.joined_labels import find_joined_labels
from harness.tasks.votes import NO_CHOICE

# "none" is not a placeholder, since it is often the name of a class.
_PLACEHOLDER_PATTERN = re.compile(r"#?n/?a|n\.a\.|<na>|null|nan|\?+|-+|#[a-z]+[!?]")
_FRACTION_PATTERN = re.compile(r"-?\d*[.,]\d+(e-?\d+)?|\d+([.,]\d+)? ?%")
_INTEGER_PATTERN = re.compile(r"-?\d+")
_OBJECT_KEY_PATTERN = re.compile(r"""[{\s]*["'][^"']*["']\s*:""")
_SURROUNDING_PUNCTUATION = " .,;:!'\"“”‘’።"
_MAX_TYPO_OCCURRENCES = 2
_MIN_LABEL_TO_TYPO_RATIO = 10
_MIN_TYPO_SIMILARITY = 0.75

_MAX_DISTINCT_VALUES = 30
_MAX_VOTE_COUNT = 10
UNSCORED_CELL = "-1"  # marks an unscored row in a per-label column
_LABEL_COLUMN_NAMES = ("label", "labels", "class", "category", "gold")
_NUMBERED_NAME_PATTERN = re.compile(r"(.+?)[ _.-]?\d+")
_ANNOTATOR_NAME_PATTERN = re.compile(
    r"annotat|rater|coder|judge|worker|labell?er|first|second|third", re.IGNORECASE
)
_TASK_NAME_PATTERN = re.compile(r"task|level|question|layer|^q\d", re.IGNORECASE)
_METADATA_NAME_PATTERN = re.compile(r"(^|[ _-])(id|index|fold|split|count)$", re.IGNORECASE)


# The labels in one column


@dataclass(frozen=True)
class InferredLabels:
    labels: list[str]
    typos: dict[str, str] = field(default_factory=dict)  # maps a possible typo to the similar label
    placeholders: list[str] = field(default_factory=list)  # cells that look like missing values
    are_fractions: bool = False
    list_cell_example: str | None = None  # a cell that lists several labels, if there is one
    are_votes: bool = False  # whether `list_cell_example` repeats a label
    one_hot_example: str | None = None  # a cell such as "[0, 1]", if every cell is a one-hot vector

    @property
    def problem(self) -> str | None:
        """The cells that must not become classes implicitly, as a phrase to follow "The column holds"."""
        if self.are_fractions:
            return f"fractions or scores such as {quote_values(self.labels[1:], 3)}, not classes"
        if self.list_cell_example:
            return f"lists of several labels, such as {quote_values([self.list_cell_example])}"
        if self.one_hot_example:
            return f"one-hot vectors such as {quote_values([self.one_hot_example])}, which name no class"
        if self.placeholders:
            return f"{quote_values(self.placeholders)}, which looks like a missing value"
        for typo, label in self.typos.items():
            if _is_single_typing_error(typo, label):
                return f"{quote_values([typo])}, which looks like a typo for {quote_values([label])}"
        return None


def infer_column_labels(source: DataSource, text_column: str, label_column: str) -> InferredLabels:
    """Return the labels in `label_column`, over all splits. Raises InputError if they cannot form a task."""
    cell_counts: Counter[str] = Counter()
    empty_errors = []
    for open_table in source.values():
        try:
            table = open_table([text_column, label_column])
        except EmptyDataError as error:
            empty_errors.append(error)
            continue
        table.get_column_index(text_column)  # This raises InputError if the column is missing.
        for cell, count in Counter(table.read_columns([label_column])[label_column]).items():
            is_list = len(parse_list_cell(cell)) > 1
            decoded_cell = cell if is_list else table.decode_label_cell(label_column, cell)
            lines = decoded_cell.strip().splitlines()  # A line break can separate labels.
            cell_counts["\n".join(" ".join(line.split()) for line in lines)] += count
    if len(empty_errors) == len(source):
        raise empty_errors[0]

    inferred = infer_labels(cell_counts)
    if inferred.are_votes:
        example = quote_values([inferred.list_cell_example])
        raise InputError(
            f"The column {label_column!r} holds lists of votes, such as {example}. Give each annotator a "
            "column, and run `harness init`."
        )
    _reject_unusable_collections(inferred, cell_counts, label_column)
    if not (inferred.are_fractions or 2 <= len(inferred.labels) <= MAX_LABELS):
        raise InputError(
            f"The column {label_column!r} of {table.name} holds {len(inferred.labels):,} distinct labels; a "
            f"task needs 2 to {MAX_LABELS}. Fill it in, or name another column with --label-column."
        )
    for typo, label in inferred.typos.items():
        if not _is_single_typing_error(typo, label):
            warn_once(
                f"The rare label {quote_values([typo])} in {label_column!r} resembles "
                f"{quote_values([label])}, and is kept as a separate label. If it is a typo, correct it."
            )
    return inferred


def _reject_unusable_collections(inferred: InferredLabels, cells: Collection[str], column: str) -> None:
    """Raise InputError if `cells` are objects or lists from which no labels can be inferred."""
    if any(map(_OBJECT_KEY_PATTERN.match, inferred.labels)):
        cell = next((cell for cell in cells if "{" in cell), next(iter(cells)))
        contents = f"objects such as {quote_values([cell])}"
    elif inferred.list_cell_example is None:
        return
    elif inferred.are_fractions:
        contents = f"lists of scores such as {quote_values([inferred.list_cell_example])}"
    else:
        label_keys = _normalize_items(inferred.labels)
        if not all(label_keys <= _normalize_items(parse_list_cell(cell)) for cell in cells):
            return
        contents = f"the same labels in every row, as in {quote_values([inferred.list_cell_example])}"
    raise InputError(
        f"The column {column!r} holds {contents}. Write each row's label or list of labels in it, or name "
        "another column with --label-column."
    )


def infer_labels(cell_counts: Counter[str]) -> InferredLabels:
    """Return the labels of a column whose cells, which may list several labels, `cell_counts` counts."""
    single_line_counts: Counter[str] = Counter()
    for cell, count in cell_counts.items():
        single_line_counts[cell.replace("\n", " ")] += count
    scalar_labels = _infer_scalar_labels(single_line_counts)
    items_by_cell = {cell: parse_list_cell(cell) for cell in cell_counts}
    if vector_labels := _infer_vector_labels(items_by_cell, scalar_labels.placeholders):
        return vector_labels

    parts_by_item = find_joined_labels({item for items in items_by_cell.values() for item in items})
    for cell, items in items_by_cell.items():
        items_by_cell[cell] = [part for item in items for part in parts_by_item.get(item, [item])]
    standalone_keys = {normalize_label(items[0]) for items in items_by_cell.values() if len(items) == 1}
    # "Positive, mild" is one label, unless one of its parts is also a cell by itself.
    list_cells = [
        cell
        for cell, items in items_by_cell.items()
        if len(items) > 1 and (_is_list_literal(cell) or standalone_keys & _normalize_items(items))
    ]
    if not list_cells:
        return scalar_labels
    # "0,5" is a fraction with a decimal comma, not a list.
    if scalar_labels.are_fractions and all(
        (parse_number_cell(label) or 0) <= 1 for label in scalar_labels.labels
    ):
        return scalar_labels

    item_counts: Counter[str] = Counter()
    for cell, count in cell_counts.items():
        item_counts.update(
            {item: count for item in items_by_cell[cell] if normalize_label(item) != NONE_LABEL}
        )
    vote_cell = next((cell for cell in list_cells if _has_duplicate_items(items_by_cell[cell])), None)
    return replace(
        _infer_scalar_labels(item_counts),
        list_cell_example=vote_cell or list_cells[0],
        are_votes=bool(vote_cell),
    )


def _infer_vector_labels(
    items_by_cell: Mapping[str, list[str]], placeholders: list[str]
) -> InferredLabels | None:
    """Return numbered labels if the cells are one-hot or multi-hot vectors, or else None."""
    placeholder_keys = _normalize_items(placeholders)
    vectors = {
        cell: items
        for cell, items in items_by_cell.items()
        if items and normalize_label(cell) not in placeholder_keys
    }
    example = next(iter(vectors), "")
    length = len(vectors.get(example, []))
    if length < 2 or not all(is_indicator_vector(items, length) for items in vectors.values()):
        return None
    inferred = InferredLabels([f"label {index + 1}" for index in range(length)], placeholders=placeholders)
    if all(find_one_hot_index(items, length) is not None for items in vectors.values()):
        # Without brackets, cells such as "0,1" and "1,0" already are the names of distinct classes.
        return replace(inferred, one_hot_example=example) if _is_list_literal(example) else None
    # A pair such as [1, 1] may equally be two annotators' votes.
    return replace(inferred, list_cell_example=example) if length > 2 else None


def _is_list_literal(cell: str) -> bool:
    return cell.startswith("[") or parse_list_literal(cell) is not None


def _normalize_items(items: Iterable[str]) -> set[str]:
    return set(map(normalize_label, items))


def _has_duplicate_items(items: list[str]) -> bool:
    return len(_normalize_items(items)) < len(items)


def _infer_scalar_labels(cell_counts: Counter[str]) -> InferredLabels:
    """Return the labels of cells that hold one value each. A label takes its most frequent spelling."""
    spelling_by_key: dict[str, str] = {}
    key_counts: Counter[str] = Counter()
    for cell, count in cell_counts.most_common():
        if key := normalize_label(cell):
            needs_normalizing = cell == INVALID_LABEL or cell.endswith(".0")
            spelling_by_key.setdefault(key, key if needs_normalizing else cell)
            key_counts[key] += count

    placeholders = [key for key in spelling_by_key if _PLACEHOLDER_PATTERN.fullmatch(key)]
    # Beside "+", a "-" is a label. Placeholders are labels too if fewer than two labels would remain.
    if "+" in spelling_by_key or len(spelling_by_key) - len(placeholders) < 2:
        placeholders = []
    keys = [key for key in spelling_by_key if key not in placeholders]
    fraction_keys = {key for key in keys if _FRACTION_PATTERN.fullmatch(key)}
    are_fractions = (
        len(keys) > 2
        and bool(fraction_keys)
        and all(map(_INTEGER_PATTERN.fullmatch, set(keys) - fraction_keys))
    )
    typos = {} if are_fractions or len(keys) > MAX_LABELS else _find_label_typos(keys, key_counts)
    return InferredLabels(
        labels=[spelling_by_key[key] for key in sorted(keys)],
        typos={spelling_by_key[typo]: spelling_by_key[label] for typo, label in typos.items()},
        placeholders=[spelling_by_key[key] for key in placeholders],
        are_fractions=are_fractions,
    )


def _find_label_typos(keys: list[str], key_counts: Counter[str]) -> dict[str, str]:
    """Return the intended key for each of `keys` that looks like a typo. `keys` is most frequent first."""
    label_by_stripped_key: dict[str, str] = {}
    typos = {}
    for key in keys:
        stripped_key = key.strip(_SURROUNDING_PUNCTUATION) or key
        label = label_by_stripped_key.get(stripped_key)
        label = label or _find_intended_label(key, label_by_stripped_key.values(), key_counts)
        if label:
            typos[key] = label
        else:
            label_by_stripped_key[stripped_key] = key
    return typos if len(label_by_stripped_key) > 1 else {}


def _find_intended_label(key: str, labels: Iterable[str], key_counts: Counter[str]) -> str | None:
    """Return a far more frequent label with nearly the same spelling as `key`, or None.

    A key with a digit is never a typo, since numbered labels are similar by design.
    """
    if key_counts[key] > _MAX_TYPO_OCCURRENCES or any(map(str.isdigit, key)):
        return None
    min_count = _MIN_LABEL_TO_TYPO_RATIO * key_counts[key]
    candidates = [
        label for label in labels if key_counts[label] >= min_count and abs(len(label) - len(key)) <= 1
    ]
    matches = get_close_matches(key, candidates, n=1, cutoff=_MIN_TYPO_SIMILARITY)
    return matches[0] if matches else None


def _is_single_typing_error(typo: str, label: str) -> bool:
    """Return whether the Damerau-Levenshtein distance is at most 1, ignoring surrounding punctuation.

    Different words can be as similar as "ageism" and "ableism", but are rarely this close.
    """
    first, second = (normalize_label(name).strip(_SURROUNDING_PUNCTUATION) for name in (typo, label))
    prefix_length = len(find_common_string_prefix(first, second))
    first, second = first[prefix_length:], second[prefix_length:]
    is_transposition = first[:2] == second[:2][::-1] and first[2:] == second[2:]
    return is_transposition or first[1:] in (second, second[1:]) or first == second[1:]


# The roles of a table's columns


@dataclass(frozen=True)
class InferredColumns:
    value_counts: Mapping[str, Counter[str]]  # by column, for those with few distinct values or fractions
    annotator_groups: Mapping[str, list[str]]  # lists of annotator columns, by what they have in common
    per_label_columns: list[str]  # columns of Booleans, fractions or small vote counts

    def count_cell_values(self, columns: Sequence[str]) -> Counter[str]:
        return sum((self.value_counts[column] for column in columns), Counter())

    def collect_normalized_labels(self, columns: Sequence[str]) -> set[str]:
        return _collect_keys(self.count_cell_values(columns))


def find_label_column(source: DataSource, text_column: str) -> str | None:
    """Return the first conventional name for a label column that the data has, or None."""
    for open_table in source.values():
        with suppress(EmptyDataError):
            table = open_table([text_column, *_LABEL_COLUMN_NAMES])
            table.get_column_index(text_column)  # This raises InputError if the column is missing.
            return table.find_first_column(*_LABEL_COLUMN_NAMES)
    return None


def infer_columns(source: DataSource, known_columns: Collection[str]) -> InferredColumns:
    """Return the columns that look like annotators' votes or per-label columns, except `known_columns`."""
    value_counts = {
        column: cell_counts
        for column, cell_counts in _count_cells_by_column(source, known_columns).items()
        if 0 < len(_collect_keys(cell_counts)) <= _MAX_DISTINCT_VALUES or _are_fractions(cell_counts)
    }
    annotator_groups = _find_annotator_groups(value_counts)
    annotator_columns = {column for columns in annotator_groups.values() for column in columns}
    per_label_columns = _find_per_label_columns(
        {column: counts for column, counts in value_counts.items() if column not in annotator_columns}
    )
    return InferredColumns(value_counts, annotator_groups, per_label_columns)


def _count_cells_by_column(source: DataSource, known_columns: Collection[str]) -> dict[str, Counter[str]]:
    """Return the cell counts, over all splits, of each uniquely named column of unknown meaning."""
    cell_counts: dict[str, Counter[str]] = defaultdict(Counter)
    for open_table in source.values():
        with suppress(EmptyDataError):
            table = open_table(known_columns)
            known_indices = {table.find_column_index(column) for column in known_columns}
            columns = [
                column
                for index, column in enumerate(table.header)
                if column
                and index not in known_indices
                and table.header.count(column) == 1
                and not _METADATA_NAME_PATTERN.search(column)
            ]
            for column, cells in table.read_columns(columns).items():
                cell_counts[column].update(cells)
    return cell_counts


def _find_annotator_groups(value_counts: Mapping[str, Counter[str]]) -> dict[str, list[str]]:
    """Return the groups of two or more columns that look like votes on one question and share a value."""
    groups = defaultdict(list)
    for column, cell_counts in value_counts.items():
        if _TASK_NAME_PATTERN.search(column):
            continue
        if numbered_name := _NUMBERED_NAME_PATTERN.fullmatch(column):
            groups[numbered_name[1]].append(column)
        elif _ANNOTATOR_NAME_PATTERN.search(column):
            groups["label"].append(column)
        elif not _is_per_label_candidate(cell_counts):
            # Columns that are named after their annotators are grouped by their set of values.
            groups[" or ".join(sorted(_collect_keys(cell_counts)))].append(column)
    return {
        group_name: columns
        for group_name, columns in groups.items()
        if len(columns) > 1 and set.intersection(*(_collect_keys(value_counts[column]) for column in columns))
    }


def _find_per_label_columns(value_counts: Mapping[str, Counter[str]]) -> list[str]:
    """Return the largest group of two or more columns that could be the labels of one multi-label task.

    Such columns use the same notation and, if they write "no" explicitly, have equally many blank cells.
    """
    columns_by_notation = defaultdict(list)
    for column, cell_counts in value_counts.items():
        if _is_per_label_candidate(cell_counts):
            keys = _collect_keys(cell_counts)
            is_discrete = all(
                key in BOOLEAN_CELL_CHOICES or key == UNSCORED_CELL or key.isdecimal() for key in keys
            )
            has_explicit_no = any(BOOLEAN_CELL_CHOICES.get(key) == NO_CHOICE for key in keys)
            blank_count = cell_counts[""] if has_explicit_no else None
            columns_by_notation[is_discrete, blank_count].append(column)
    columns = max(columns_by_notation.values(), key=len, default=[])
    return columns if len(columns) > 1 else []


def _is_per_label_candidate(cell_counts: Counter[str]) -> bool:
    keys = _collect_keys(cell_counts) - {UNSCORED_CELL}
    are_vote_counts = "0" in keys and all(key.isdecimal() and int(key) <= _MAX_VOTE_COUNT for key in keys)
    return keys <= BOOLEAN_CELL_CHOICES.keys() or are_vote_counts or _are_fractions(cell_counts)


def _are_fractions(cell_counts: Counter[str]) -> bool:
    values = (parse_number_cell(cell) for cell in cell_counts if cell.strip())
    return any(cell_counts) and all(value is not None and 0 <= value <= 1 for value in values)


def _collect_keys(cell_counts: Counter[str]) -> set[str]:
    return _normalize_items(cell_counts) - {""}
