"""Aligns annotators' votes and runs' predictions on one set of rows.

A loaded split drops the rows with tied votes, which inflates agreement, so the rows come from the
unfiltered data files where possible. A run's predictions are joined to them as one more annotator's votes.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from harness.core.array_types import IntArray
from harness.core.errors import InputError, quote_values
from harness.core.text_normalization import compute_deduplication_key
from harness.data.dataset import Dataset
from harness.data.split import Split
from harness.storage.predictions import MISSING_REASON, Predictions
from harness.tasks.gold import GoldLabels
from harness.tasks.votes import NO_VOTE, Votes

SOURCE_SPLIT_COLUMN = "split"  # the slice column that names a row's split, when several are concatenated
NO_PREDICTION = -2  # The run has no response for the row. An invalid response is NO_VOTE.


def get_counted_votes(split: Split, task: str) -> Votes | None:
    """Return the task's votes, or None if it has none or only fractions, which lack the number of voters."""
    votes = split.gold[task].votes if task in split.gold else None
    return votes if votes and not votes.are_fractions else None


def has_votes(split: Split) -> bool:
    return any(get_counted_votes(split, task) for task in split.gold)


def select_tasks_with_votes(split: Split, requested_tasks: Sequence[str]) -> list[str]:
    """Return the tasks that have vote counts. An empty `requested_tasks` stands for all tasks.

    Raise InputError if a requested task has no vote counts, or if no task has any.
    """
    tasks = split.benchmark.resolve_task_names(requested_tasks)
    tasks_with_votes = [task for task in tasks if get_counted_votes(split, task)]
    tasks_without_votes = [task for task in tasks if task not in tasks_with_votes]
    if tasks_without_votes and (requested_tasks or not tasks_with_votes):
        raise InputError(_describe_missing_votes(split, tasks_without_votes[0]))
    return tasks_with_votes


def _describe_missing_votes(split: Split, task_name: str) -> str:
    task = split.benchmark.tasks[task_name]
    subject = f"The task {task_name!r} of {split.benchmark.name}"
    if task.annotators:
        columns = quote_values(task.annotator_columns, 3)
        return (
            f"{subject} has no votes in these rows, which lack the columns {columns}. "
            "Give the --data and --split that have them."
        )
    if task.threshold is not None:
        return (
            f"{subject} has vote fractions or counts, but not the number of annotators. In the benchmark "
            "file, set `voters` to that number, or to the column that holds it."
        )
    return (
        f"{subject} has no annotators' votes. In the benchmark file, list their columns under `annotators`, "
        "or give a column of vote fractions or counts a `threshold` and `voters`."
    )


def select_unfiltered_split(dataset: Dataset, file_splits: Sequence[Split], name: str | None) -> Split | None:
    """Return the split `name` with its tied rows, or None if that split is carved from another.

    `file_splits` has one unfiltered split for each data file. A `name` of None or "all" selects every row.
    """
    if name in (None, "all"):
        return _concatenate_splits(file_splits)
    has_carved_splits = len(dataset.split_names) > len(file_splits)
    if name == "train" and has_carved_splits:
        return None
    return next((split for split in file_splits if split.name == name), None)


def _concatenate_splits(splits: Sequence[Split]) -> Split:
    """Return one split with the slice and context columns of any of `splits`. Its ids may repeat."""
    if len(splits) == 1:
        return replace(splits[0], name="all")
    benchmark = splits[0].benchmark
    slice_names = sorted({name for split in splits for name in split.slices})
    context_names = [name for name in benchmark.context if any(name in split.context for split in splits)]

    def join_column(parts: Sequence[list[str] | None]) -> list[str]:
        """Return the cells of all splits, with empty cells for a split that lacks the column."""
        return [cell for part, split in zip(parts, splits, strict=True) for cell in part or [""] * len(split)]

    slices = {SOURCE_SPLIT_COLUMN: join_column([[split.name] * len(split) for split in splits])}
    slices |= {name: join_column([split.slices.get(name) for split in splits]) for name in slice_names}
    return Split(
        benchmark,
        "all",
        ids=join_column([split.ids for split in splits]),
        texts=join_column([split.texts for split in splits]),
        gold={task: _concatenate_gold([split.gold[task] for split in splits]) for task in splits[0].gold},
        context={name: join_column([split.context.get(name) for split in splits]) for name in context_names},
        slices=slices,
        groups=join_column([split.groups for split in splits]) if benchmark.columns.group else None,
        original_texts=join_column([split.original_texts or split.texts for split in splits]),
    )


def _concatenate_gold(parts: Sequence[GoldLabels]) -> GoldLabels:
    labels = np.concatenate([part.labels for part in parts])
    is_labelled = np.concatenate([part.is_labelled for part in parts])
    return GoldLabels(labels, is_labelled, _concatenate_votes(parts))


def _concatenate_votes(parts: Sequence[GoldLabels]) -> Votes | None:
    """Return the votes of all `parts`. Often only one has votes, and the others' rows get zero counts."""
    counted_votes = {part: part.votes for part in parts if part.votes and not part.votes.are_fractions}
    if not counted_votes:
        return next((part.votes for part in parts if part.votes), None)
    template = next(iter(counted_votes.values()))
    counts, by_annotator = [], []
    for part in parts:
        votes = counted_votes.get(part) or _create_empty_votes(len(part), template)
        counts.append(votes.counts)
        if votes.by_annotator is not None:
            by_annotator.append(votes.by_annotator)
    return Votes(np.concatenate(counts), by_annotator=np.concatenate(by_annotator) if by_annotator else None)


def _create_empty_votes(row_count: int, template: Votes) -> Votes:
    counts = np.zeros((row_count, *template.counts.shape[1:]))
    if template.by_annotator is None:
        return Votes(counts)
    return Votes(counts, by_annotator=np.full((row_count, *template.by_annotator.shape[1:]), NO_VOTE))


@dataclass(frozen=True, eq=False)
class CandidateAnnotator:
    """A run that is tested as a replacement for an annotator."""

    run: Predictions
    choices: Mapping[str, IntArray]  # by task: (rows, questions) of choice indices, NO_VOTE or NO_PREDICTION
    unscorable_tasks: frozenset[str]  # the tasks that the run has not completed
    unmatched_count: int  # the run's samples that match no annotated row

    def take(self, rows: Sequence[int]) -> CandidateAnnotator:
        return replace(self, choices={task: choices[rows] for task, choices in self.choices.items()})


def build_candidate_annotator(run: Predictions, annotated: Split, tasks: Sequence[str]) -> CandidateAnnotator:
    """Return the predictions of `run` as votes, in the row order and the label order of `annotated`."""
    run_tasks = {task: run_task for task in tasks if (run_task := _find_run_task(run, annotated, task))}
    if not run_tasks:
        raise InputError(
            f"{run.path} has predictions for {quote_values(run.tasks)}, but the votes are for "
            f"{quote_values(tasks)}. Omit it, or give the task the same name in the benchmark file."
        )
    row_by_sample = _match_samples_to_rows(run.split, annotated)
    if not row_by_sample:
        raise InputError(
            f"No sample of {run.path} ({run.split}) has the id and text of a row in {annotated}. "
            "Give the --benchmark, --data and --split that the run used."
        )
    choices = {}
    for task, run_task in run_tasks.items():
        reasons, is_labelled = run.tasks[run_task].reasons, run.split.gold[run_task].is_labelled
        samples = [
            index for index in row_by_sample if is_labelled[index] and reasons[index] != MISSING_REASON
        ]
        run_choices = _convert_to_choices(run, run_task, annotated, task)
        choices[task] = np.full((len(annotated), run_choices.shape[1]), NO_PREDICTION)
        choices[task][[row_by_sample[index] for index in samples]] = run_choices[samples]
    unscorable_tasks = frozenset(task for task, run_task in run_tasks.items() if not run.can_score(run_task))
    return CandidateAnnotator(run, choices, unscorable_tasks, len(run.split) - len(row_by_sample))


def _find_run_task(run: Predictions, annotated: Split, task: str) -> str | None:
    """Return the run's name for `task`, or None if the run lacks it.

    If each benchmark has a single task, the names may differ, as for a run without a benchmark file.
    """
    if len(run.split.benchmark.tasks) == len(annotated.benchmark.tasks) == 1:
        return next(iter(run.tasks))
    return task if task in run.tasks else None


def _convert_to_choices(run: Predictions, run_task: str, annotated: Split, task: str) -> IntArray:
    """Return the run's (samples, questions) choices, remapped to the label order of `annotated`."""
    run_kind, kind = run.split.kinds[run_task], annotated.kinds[task]
    indices = [index for label in run_kind.labels if (index := kind.find_label_index(label)) is not None]
    is_one_to_one = len(indices) == len(set(indices)) == len(run_kind.labels) == len(kind.labels)
    if run_kind.shape is not kind.shape or not is_one_to_one:
        raise InputError(
            f"{run.path} has the labels {quote_values(run_kind.labels)} for {run_task!r}, but the annotators "
            f"chose from {quote_values(kind.labels)}. Give a benchmark file with the run's task kind and "
            "labels."
        )
    return kind.remap_choices(run_kind.to_vote_choices(run.tasks[run_task].labels), indices)


def _match_samples_to_rows(samples: Split, annotated: Split) -> dict[int, int]:
    """Return a one-to-one mapping from indices of `samples` to the matching row indices of `annotated`."""
    if samples.ids == annotated.ids and samples.texts == annotated.texts:
        return {row: row for row in range(len(annotated))}
    source_splits = annotated.slices.get(SOURCE_SPLIT_COLUMN) or [""] * len(annotated)
    # Rows from the run's split take precedence over rows with the same key in other splits.
    unmatched_rows = sorted(range(len(annotated)), key=lambda row: source_splits[row] != samples.name)
    row_by_sample: dict[int, int] = {}
    for sample_keys, row_keys in _iter_join_keys(samples, annotated):
        rows_by_key: dict[Hashable, deque[int]] = defaultdict(deque)
        for row in unmatched_rows:
            rows_by_key[row_keys[row]].append(row)
        for sample, key in enumerate(sample_keys):
            if sample not in row_by_sample and rows_by_key.get(key):
                row_by_sample[sample] = rows_by_key[key].popleft()
        if len(row_by_sample) == len(samples):
            break
        matched_rows = set(row_by_sample.values())
        unmatched_rows = [row for row in unmatched_rows if row not in matched_rows]
    return row_by_sample


def _iter_join_keys(
    samples: Split, annotated: Split
) -> Iterator[tuple[Sequence[Hashable], Sequence[Hashable]]]:
    """Yield (sample keys, row keys) for each way to join the two splits, the most specific first."""
    sample_texts = [compute_deduplication_key(text) for text in samples.original_texts or samples.texts]
    row_texts = [compute_deduplication_key(text) for text in annotated.original_texts or annotated.texts]
    yield [*zip(samples.ids, sample_texts, strict=True)], [*zip(annotated.ids, row_texts, strict=True)]
    if samples.benchmark.columns.id and annotated.benchmark.columns.id:
        return
    # Without an id column, ids are row numbers, and a carved split is numbered separately. The join then
    # uses the text. Duplicate texts are distinguished by their votes if the run stores them, and are
    # otherwise paired in order.
    for task in annotated.gold:
        sample_votes, row_votes = get_counted_votes(samples, task), get_counted_votes(annotated, task)
        if sample_votes and row_votes:
            yield _build_vote_keys(sample_texts, sample_votes), _build_vote_keys(row_texts, row_votes)
    yield sample_texts, row_texts


def _build_vote_keys(texts: Sequence[str], votes: Votes) -> list[tuple[str, bytes]]:
    rows = votes.counts if votes.by_annotator is None else votes.by_annotator
    return [(text, row.tobytes()) for text, row in zip(texts, rows, strict=True)]
