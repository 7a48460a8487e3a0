"""A split in memory: one list per column, in row order."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from harness.core.array_types import IntArray
from harness.core.benchmark import Benchmark
from harness.core.errors import InputError
from harness.core.serialization import hash_json
from harness.core.text_normalization import compute_deduplication_key
from harness.data.romanization import get_romanizer_version, romanize_text
from harness.data.sampling import (
    find_singleton_label_rows,
    select_subsample_rows,
    split_by_group,
    split_stratified,
)
from harness.tasks import create_task_kind
from harness.tasks.gold import GoldLabels
from harness.tasks.kind import TaskKind

FEW_SHOT_BLOCK_COUNT = 32
TEXT_KEY_SOURCE = "text"
_HASH_CHUNK_SIZE = 10_000


@dataclass(frozen=True, eq=False)
class Split:
    benchmark: Benchmark
    name: str
    ids: list[str]
    texts: list[str]
    gold: Mapping[str, GoldLabels]  # by task; empty for unlabelled data to predict
    context: Mapping[str, list[str]] = field(default_factory=dict)
    slices: Mapping[str, list[str]] = field(default_factory=dict)
    groups: list[str] | None = None
    # The benchmark's text column, if `texts` is another column or a perturbed copy.
    original_texts: list[str] | None = None
    limit: int | None = None
    excluded_row_count: int = 0  # rows dropped because the evaluated model saw them in training
    slice_conditions: tuple[str, ...] = ()  # the filters that produced this slice, as `column=value`
    inherited_forced_ids: frozenset[str] = frozenset()  # in a slice, its parent's `forced_sample_ids`
    # The texts, by id, of the source table's rows that were dropped for having no gold label.
    unlabelled_texts: Mapping[str, str] = field(default_factory=dict)
    requested_rows: Mapping[str, list[int]] | None = None  # by task, the only rows to predict
    # Set if `ids` come from an `id` column that the benchmark does not declare. The fingerprint hashes these
    # in their place, so that such a column does not affect which runs are comparable.
    row_numbers: list[str] | None = None
    id_column_problem: str | None = None  # why the table's undeclared `id` column is not used
    # What `sample_keys` holds: TEXT_KEY_SOURCE, or "id-" and a hash of an undeclared `id` column. None stands
    # for a declared id column, or for the row numbers in a run that does not record a key source.
    key_source: str | None = None

    def __len__(self) -> int:
        return len(self.ids)

    def __str__(self) -> str:
        limit = f", limit {self.limit}" if self.limit else ""
        description = f"{self.benchmark.name}, {self.name} split{limit}"
        if self.excluded_row_count:
            description += f", excluding {self.excluded_row_count:,} rows seen in training"
        if self.slice_conditions:
            description += f", where {' and '.join(self.slice_conditions)}"
        return description

    @cached_property
    def kinds(self) -> dict[str, TaskKind]:
        return {task: create_task_kind(self.benchmark, task) for task in self.benchmark.tasks}

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the samples and their gold labels. Scores are comparable only if it is equal."""
        gold = [
            (name, self.benchmark.tasks[name].labels, self.gold[name].to_stored())
            for name in sorted(self.gold)
        ]
        columns = (self.fingerprint_ids, self.original_texts or self.texts, self.groups or [])
        return hash_json([*map(_hash_column, columns), gold])[:16]

    @cached_property
    def content_hash(self) -> str:
        """A hash of everything in the split."""
        text_hashes = self.original_texts and _hash_column(self.texts)
        slice_hashes = {name: _hash_column(cells) for name, cells in self.slices.items()}
        votes = [gold.votes.to_stored() for gold in self.gold.values() if gold.votes]
        return hash_json([self.fingerprint, text_hashes, [self._context_hashes, slice_hashes], *votes])[:16]

    def hash_inputs(self, fields: Iterable[str], *, include_texts: bool) -> str:
        """Return a hash of the context `fields`, and of the texts if `include_texts` is true."""
        hashes = [self._context_hashes[name] for name in fields if name in self.context]
        return hash_json([*hashes, _hash_column(self.texts)] if include_texts else hashes)

    @cached_property
    def _context_hashes(self) -> dict[str, list[str]]:
        return {name: _hash_column(cells) for name, cells in self.context.items()}

    @cached_property
    def deduplication_keys(self) -> list[str]:
        return list(map(compute_deduplication_key, self.texts))

    @cached_property
    def group_indices(self) -> IntArray | None:
        """Each sample's group index, or None without two groups. An empty group cell is a group of one."""
        index_by_group: dict[str | int, int] = {}
        indices = [
            index_by_group.setdefault(group or row, len(index_by_group))
            for row, group in enumerate(self.groups or ())
        ]
        return np.array(indices) if len(index_by_group) > 1 else None

    @property
    def has_id_column(self) -> bool:
        """Whether `ids` come from the data. Otherwise, they are row numbers."""
        return bool(self.benchmark.columns.id or self.row_numbers)

    @property
    def fingerprint_ids(self) -> list[str]:
        """The ids that `fingerprint` hashes: those of a declared id column, or else the row numbers."""
        return self.row_numbers or self.ids

    @property
    def sample_keys(self) -> list[str]:
        """The value that seeds each sample's random draws: its id if the data has ids, or else its text."""
        return (self.original_texts or self.texts) if self.key_source == TEXT_KEY_SOURCE else self.ids

    @cached_property
    def block_indices(self) -> IntArray:
        """Each sample's block index. `--select rotate` draws one set of few-shot examples per block.

        It depends only on the sample's group, or else its key: never on a seed, a limit or other rows.
        """
        groups = self.groups or [""] * len(self)
        keys = [group or key for group, key in zip(groups, self.sample_keys, strict=True)]
        block_by_key = {key: int(hash_json(key)[:8], 16) % FEW_SHOT_BLOCK_COUNT for key in set(keys)}
        return np.array([block_by_key[key] for key in keys], dtype=np.intp)

    @cached_property
    def forced_sample_ids(self) -> frozenset[str]:
        """The ids that are their label's only sample, which `subsample` may have kept just to cover it."""
        if self.slice_conditions or not self.limit:
            return self.inherited_forced_ids
        rows = [
            row for task in self.gold for row in find_singleton_label_rows(self.compute_strata(task)).tolist()
        ]
        return frozenset(self.ids[row] for row in rows)

    def get_task_rows(self, task: str) -> list[int]:
        """Return the rows to predict for `task`: those with a gold label or, in unlabelled data, a text."""
        if self.requested_rows is not None:
            return self.requested_rows.get(task, [])
        if self.gold:
            return self.gold[task].labelled_rows
        return [row for row, text in enumerate(self.texts) if text.strip()]

    def compute_strata(self, task: str) -> IntArray:
        return self.kinds[task].compute_strata(self.gold[task])

    def get_row_context(self, row: int, fields: Iterable[str]) -> dict[str, str]:
        return {name: self.get_context_column(name)[row] for name in fields}

    def get_context_column(self, name: str) -> list[str]:
        return self._romanised_texts if self.benchmark.is_derived_field(name) else self.context[name]

    @cached_property
    def _romanised_texts(self) -> list[str]:
        """Derived from `texts`, so that the context of a perturbed split does not leak the clean text."""
        return list(map(romanize_text, self.texts))

    def take(self, rows: Sequence[int]) -> Split:
        """Return a split with only `rows`, in that order."""

        def take_cells(column: list[str]) -> list[str]:
            return [column[row] for row in rows]

        return replace(
            self,
            ids=take_cells(self.ids),
            row_numbers=self.row_numbers and take_cells(self.row_numbers),
            texts=take_cells(self.texts),
            gold={task: gold.take(rows) for task, gold in self.gold.items()},
            context={name: take_cells(column) for name, column in self.context.items()},
            slices={name: take_cells(column) for name, column in self.slices.items()},
            groups=self.groups and take_cells(self.groups),
            original_texts=self.original_texts and take_cells(self.original_texts),
        )

    def subsample(self, limit: int | None) -> Split:
        """Return a deterministic subsample of at most `limit` rows, which covers every label if it can."""
        if limit is None or limit >= len(self):
            return self
        rows = select_subsample_rows([self.compute_strata(task) for task in self.gold], limit)
        return replace(self.take(rows.tolist()), limit=limit)

    def take_slice(self, rows: Sequence[int], condition: str) -> Split:
        """Return `rows` as a slice, which `condition` describes as `column=value`."""
        return replace(
            self.take(rows),
            slice_conditions=(*self.slice_conditions, condition),
            inherited_forced_ids=self.forced_sample_ids,
        )

    def drop_overlapping_texts(self, *other_splits: Split) -> Split:
        """Return this split without the rows whose text is in `other_splits`, to prevent data leakage."""
        excluded_keys = {key for split in other_splits for key in split.deduplication_keys}
        return self.take([row for row, key in enumerate(self.deduplication_keys) if key not in excluded_keys])

    def split_holdout(self, name: str, fraction: float, seed: int) -> tuple[Split, Split]:
        """Return the remaining rows, and a held-out split called `name` with `fraction` of the rows.

        The split is stratified on the first task, and no group is in both parts.
        """
        strata = self.compute_strata(next(iter(self.gold)))
        group_names = [group for group in self.groups or () if group]
        if len(set(group_names)) == len(group_names):
            remaining_rows, holdout_rows = split_stratified(strata, fraction, seed)
        else:
            groups = self._compute_sorted_group_indices(name)
            remaining_rows, holdout_rows = split_by_group(strata, groups, fraction, seed)
        return self.take(remaining_rows.tolist()), replace(self.take(holdout_rows.tolist()), name=name)

    def _compute_sorted_group_indices(self, holdout_name: str) -> IntArray:
        """Return group indices in name order, so that reordering the file moves no group to another split."""
        pairs = zip(self.groups or (), self.texts, strict=True)
        keys = [(group, "") if group else ("", text) for group, text in pairs]
        index_by_key = {key: index for index, key in enumerate(sorted(set(keys)))}
        if len(index_by_key) < 2:
            raise InputError(
                f"{self.benchmark.name} has too few groups in {self.benchmark.columns.group!r} for a "
                f"{holdout_name} split, since a group stays in one split. Add groups, give each split a "
                "separate file, or remove `group` from the benchmark file."
            )
        return np.array([index_by_key[key] for key in keys])

    def reset_row_numbers(self) -> Split:
        """Return a copy whose rows are numbered from 0. Ids from an undeclared `id` column are kept."""
        row_numbers = list(map(str, range(len(self))))
        return replace(self, row_numbers=row_numbers) if self.row_numbers else replace(self, ids=row_numbers)

    def use_row_numbers_as_ids(self, key_source: str | None = None) -> Split:
        """Return the split as a run has it that was stored without the undeclared `id` column."""
        ids = self.fingerprint_ids
        return replace(self, ids=ids, row_numbers=None, id_column_problem=None, key_source=key_source)

    def require_context(self, fields: Iterable[str]) -> None:
        """Raise InputError unless each of the context `fields` is available."""
        for name in fields:
            if self.benchmark.is_derived_field(name):
                get_romanizer_version()  # This raises InputError if uroman is not installed.
            elif name not in self.context:
                raise InputError(
                    f"The {self.name} split has no column {self.benchmark.context[name]!r}. "
                    f"Add it, or remove {name} from --context."
                )


def format_context_name(fields: Iterable[str]) -> str:
    return "+".join(fields) or "none"


def parse_context_name(name: str) -> tuple[str, ...]:
    return () if name == "none" else tuple(name.split("+"))


def _hash_column(cells: list[str]) -> list[str]:
    """Return one hash per chunk of `cells`, so that a long column is never serialized whole."""
    starts = range(0, len(cells), _HASH_CHUNK_SIZE)
    return [hash_json(cells[start : start + _HASH_CHUNK_SIZE]) for start in starts]
