"""Few-shot example selection: which training rows each sample's prompt shows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from random import Random

import numpy as np

from harness.core.array_types import IntArray
from harness.core.errors import InputError
from harness.core.serialization import create_rng
from harness.data.ngrams import TfidfWeighting, count_character_ngrams
from harness.data.split import FEW_SHOT_BLOCK_COUNT, Split

# Takes a row of the split to predict, and returns the rows of the pool that are its examples.
ExampleLookup = Callable[[int], tuple[int, ...]]

_MAX_SIMILARITIES_PER_BATCH = 4_000_000
# An n-gram is ignored if the number of pool texts that have it exceeds both of these limits.
_MAX_DOCUMENT_FRACTION = 0.03
_MAX_DOCUMENT_COUNT = 200


@dataclass(frozen=True, eq=False)
class FewShotSelector:
    """Selects examples from `pool` by `strategy`.

    - "fixed" draws one set for all samples.
    - "rotate" draws one set per block of samples.
    - "random" draws one set per sample.
    - "nearest" takes each sample's nearest neighbours.
    """

    pool: Split  # the training split, without the texts of `evaluation_split`
    task: str
    shot_count: int
    per_label: bool  # whether `shot_count` applies to each label, not to the total
    strategy: str
    evaluation_split: Split | None  # the whole split that runs are scored on, if the data has one

    @property
    def has_shared_examples(self) -> bool:
        """Whether many samples get the same set, which is then part of their prompts' shared prefix."""
        return self.strategy in ("rotate", "fixed")

    @cached_property
    def rows_by_label(self) -> list[list[int]]:
        """The pool's rows by stratum, which may be empty: a multi-label row is under its rarest label."""
        self._validate_pool_size()
        stratum_count = len(self.pool.kinds[self.task].stratum_names)
        strata = self.pool.compute_strata(self.task)
        return [np.flatnonzero(strata == index).tolist() for index in range(stratum_count)]

    def build_lookup(self, split: Split, seed: int) -> ExampleLookup:
        """Return the function that gives the examples of each row of `split`."""
        if self.strategy == "nearest":
            return self._build_nearest_lookup(split)
        if self.strategy == "rotate":
            examples_by_block = [
                self._draw_examples(create_rng("rotate", seed, self.task, block))
                for block in range(FEW_SHOT_BLOCK_COUNT)
            ]
            blocks = self._get_row_values(split, lambda source: source.block_indices.tolist())
            return lambda row: examples_by_block[blocks[row]]
        # For "random" too, this draw reports a pool that is too small before any prompt is built.
        fixed_examples = self._draw_examples(create_rng("fixed", seed, self.task))
        if self.strategy == "fixed":
            return lambda _: fixed_examples
        sample_keys = self._get_row_values(split, lambda source: source.sample_keys)
        return lambda row: self._draw_examples(create_rng("random", seed, self.task, sample_keys[row]))

    def _build_nearest_lookup(self, split: Split) -> ExampleLookup:
        candidate_groups = [rows for rows in self.rows_by_label if rows]
        if not self.per_label:
            candidate_groups = [sorted(row for rows in candidate_groups for row in rows)]

        @cache
        def get_neighbors() -> IntArray:
            return find_nearest_neighbors(self.pool.texts, split.texts, candidate_groups, self.shot_count)

        return lambda row: tuple(get_neighbors()[row].tolist())

    def _validate_pool_size(self) -> None:
        kind, gold = self.pool.kinds[self.task], self.pool.gold[self.task]
        row_counts = {self.task: len(gold.labelled_rows)}
        if self.per_label:
            row_counts = dict(zip(kind.labels, kind.count_label_support(gold).tolist(), strict=True))
        for name, row_count in row_counts.items():
            if row_count < self.shot_count:
                raise InputError(
                    f"{self.shot_count} examples of {name!r} are needed, but the training split has "
                    f"{row_count} whose text is not also being scored. Lower --shots, or add training rows."
                )

    def _get_row_values[T](self, split: Split, get_values: Callable[[Split], list[T]]) -> list[T]:
        """Return `get_values(split)`, which has the value that determines each row's examples.

        An unlabelled row whose text is in `evaluation_split` gets that sample's value, since its response may
        already be cached.
        """
        values = get_values(split)
        if split.gold or not self.evaluation_split:
            return values
        value_by_text = dict(zip(self.evaluation_split.texts, get_values(self.evaluation_split), strict=True))
        return [value_by_text.get(text, value) for text, value in zip(split.texts, values, strict=True)]

    def _draw_examples(self, rng: Random) -> tuple[int, ...]:
        """Return a random, label-balanced set of pool rows in random order."""
        row_counts = [len(rows) for rows in self.rows_by_label]
        if self.per_label:
            quotas = [min(self.shot_count, row_count) for row_count in row_counts]
        else:
            quotas = _allocate_label_quotas(self.shot_count, row_counts, rng)
        example_rows = []
        for rows, quota in zip(self.rows_by_label, quotas, strict=True):
            example_rows += rng.sample(rows, quota)
        rng.shuffle(example_rows)
        return tuple(example_rows)


def _allocate_label_quotas(shot_count: int, row_counts: Sequence[int], rng: Random) -> list[int]:
    """Return the number of examples per label, allocated round-robin and limited by its `row_counts`."""
    quotas = [0] * len(row_counts)
    label_order = rng.sample(range(len(row_counts)), len(row_counts))
    remaining_count = shot_count
    while remaining_count:
        for label in label_order:
            if remaining_count and quotas[label] < row_counts[label]:
                quotas[label] += 1
                remaining_count -= 1
    return quotas


def find_nearest_neighbors(
    pool_texts: Sequence[str],
    query_texts: Sequence[str],
    candidate_groups: Sequence[Sequence[int]],
    neighbor_count: int,
) -> IntArray:
    """Return, per query text, the `neighbor_count` most similar pool rows of each of `candidate_groups`.

    Similarity is the cosine of TF-IDF vectors of character n-grams. Each row of the result is in order of
    increasing similarity.
    """
    pool_counts = count_character_ngrams(pool_texts)
    weighting = TfidfWeighting.fit(pool_counts)
    # Frequent n-grams say little about similarity, and would dominate the running time.
    document_counts = np.bincount(pool_counts.indices, minlength=1)[weighting.features]
    is_rare = document_counts <= max(_MAX_DOCUMENT_COUNT, _MAX_DOCUMENT_FRACTION * len(pool_texts))
    weighting = TfidfWeighting(weighting.features[is_rare], weighting.idf[is_rare])
    pool_vectors = weighting.transform(pool_counts).T.tocsr()
    query_vectors = weighting.transform(count_character_ngrams(query_texts)).sorted_indices()

    batch_size = max(1, _MAX_SIMILARITIES_PER_BATCH // len(pool_texts))
    batches = []
    for start in range(0, len(query_texts), batch_size):
        similarities = (query_vectors[start : start + batch_size] @ pool_vectors).toarray()
        neighbors_by_group = [
            np.asarray(rows)[_select_top_k(similarities.take(rows, axis=1), neighbor_count)]
            for rows in candidate_groups
        ]
        neighbors = np.hstack(neighbors_by_group)
        order = np.take_along_axis(similarities, neighbors, axis=1).argsort(axis=1, kind="stable")
        batches.append(np.take_along_axis(neighbors, order, axis=1))
    return np.vstack(batches)


def _select_top_k(values: np.ndarray, k: int) -> IntArray:
    """Return the column indices of the `k` largest of each row of `values`, which it overwrites.

    A tie goes to the lowest index, so the result is the same on every machine.
    """
    columns = []
    for _ in range(min(k, values.shape[1])):
        columns.append(values.argmax(axis=1))
        values[np.arange(len(values)), columns[-1]] = -1
    return np.stack(columns, axis=1)
