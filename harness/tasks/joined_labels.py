"""Lists of labels that are joined by a separator that can also be part of a label's name.

"spam#insult" is a list, whereas "C#" and often "hate/offensive" are single labels. Only the other labels can
tell them apart, so these separators are not among those of `parse_list_cell`.
"""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from harness.core.benchmark import normalize_label


@dataclass(frozen=True)
class _Separator:
    """A separator, with the evidence that `find_joined_labels` requires for it.

    Attributes:
        pattern: Matches the separator between two labels.
        is_common_in_names: Whether ordinary label names contain it, so that one such name proves nothing.
    """

    pattern: re.Pattern[str]
    is_common_in_names: bool = False

    def split_item(self, item: str) -> list[str]:
        return [part.strip() for part in self.pattern.split(item)]


# In a run of "#" or "+", only the last one separates, so "C##Java" and "C+++Java" keep their first labels.
_SEPARATORS = (
    _Separator(re.compile(r"#(?=[^#])")),  # as doccano exports lists
    _Separator(re.compile(r"[，、；؛፤]")),
    _Separator(re.compile(r"\+(?=[^+])"), is_common_in_names=True),
    _Separator(re.compile(r"/"), is_common_in_names=True),
    _Separator(re.compile(r"&| and "), is_common_in_names=True),
    _Separator(re.compile(r"\s+"), is_common_in_names=True),  # as in fastText and Kaggle files
)


def split_joined_labels(items: Sequence[str], is_label: Callable[[str], bool]) -> list[str]:
    """Return `items`, with each one that is not a label split if a separator divides it into labels."""

    def split_item(item: str) -> list[str]:
        if is_label(item):
            return [item]
        candidates = (separator.split_item(item) for separator in _SEPARATORS)
        return next((parts for parts in candidates if all(map(is_label, parts))), [item])

    return [part for item in items for part in split_item(item)]


def find_joined_labels(items: Collection[str]) -> dict[str, list[str]]:
    """Return the parts of each of `items` that is a list. `items` are the distinct values of a column.

    A column uses at most one separator, and at least one part of each list also occurs alone.
    """
    item_keys = set(map(normalize_label, items))
    for separator in _SEPARATORS:
        parts_by_item = {}
        for item in items:
            parts = separator.split_item(item)
            if len(parts) > 1 and all(parts) and not item_keys.isdisjoint(map(normalize_label, parts)):
                parts_by_item[item] = parts
        key_lists = {tuple(map(normalize_label, parts)) for parts in parts_by_item.values()}
        if _is_list_separator(separator, key_lists, item_keys):
            return parts_by_item
    return {}


def _is_list_separator(separator: _Separator, key_lists: set[tuple[str, ...]], item_keys: set[str]) -> bool:
    """Return whether `key_lists`, the distinct results of splitting at `separator`, are lists of labels."""
    if len(set(map(frozenset, key_lists))) < len(key_lists):  # The same labels occur in two orders.
        return True
    complete_list_count = sum(item_keys.issuperset(keys) for keys in key_lists)
    if separator.is_common_in_names:
        return complete_list_count > 1
    # A part of one letter is no evidence, since "C#m" is a single label even if "C" is a label too.
    return complete_list_count > 0 or any(min(map(len, keys)) > 1 for keys in key_lists)
