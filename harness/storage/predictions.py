"""`Predictions`, the scorer's input for prompted models, trained models and external prediction files."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from harness.core.array_types import BoolArray, FloatArray, IntArray
from harness.core.paths import strip_base_directory
from harness.core.system import System
from harness.data.split import Split
from harness.storage.manifest import Provenance

UNANSWERED_REASON = "unanswered"  # a run has no response for the sample yet
MISSING_REASON = "missing"  # an external prediction file has no prediction for the sample


@dataclass(frozen=True, eq=False)
class CascadeRouting:
    """How a cascade routed each row of the split."""

    is_escalated: BoolArray  # the row was sent to the second model
    is_answered_by_second: BoolArray  # the second model gave a valid label
    first_stage_certainty: FloatArray

    def take(self, rows: list[int]) -> CascadeRouting:
        return CascadeRouting(
            self.is_escalated[rows], self.is_answered_by_second[rows], self.first_stage_certainty[rows]
        )


@dataclass(frozen=True, eq=False)
class TaskPredictions:
    """The predictions for one task, with one entry per row of the split."""

    labels: IntArray  # in the shape of the task's kind, whose `is_valid` identifies invalid predictions
    # The parsing rule, the cause of an invalid response, UNANSWERED_REASON or MISSING_REASON.
    # It is None for a row that is not part of the task.
    reasons: Sequence[str | None]
    responses: Sequence[str]
    probabilities: FloatArray | None = None  # shape (rows, labels); NaN for a sample that has none
    cost: float | None = None  # in US dollars; None if unknown
    request_keys_hash: str | None = None  # None unless a model was prompted
    cascade_routing: CascadeRouting | None = None

    def take(self, rows: list[int]) -> TaskPredictions:
        """Return the predictions for `rows`, with the cost prorated by their number."""
        return TaskPredictions(
            self.labels[rows],
            [self.reasons[row] for row in rows],
            [self.responses[row] for row in rows],
            None if self.probabilities is None else self.probabilities[rows],
            None if self.cost is None else self.cost * len(rows) / len(self.labels),
            self.request_keys_hash,
            self.cascade_routing and self.cascade_routing.take(rows),
        )


@dataclass(frozen=True, eq=False)
class Predictions:
    """One system's predictions on one split, from a run or an external prediction file."""

    path: Path
    system: System
    split: Split
    tasks: Mapping[str, TaskPredictions]
    is_complete: bool
    seed: int | None = None  # None for an external file whose seed may not distinguish repeated runs
    provenance: Provenance = field(default_factory=Provenance)
    written_at: str | None = None  # a run's ISO 8601 timestamp; None for an external file
    unscorable_reason: str | None = None  # why there is no score even if every sample has a response
    display_names: Mapping[str, str] = field(default_factory=dict)  # the names that tables give to models
    base_directory: Path = Path()  # the directory of the study that reads the predictions

    @property
    def display_path(self) -> Path:
        """The path for tables and records, which does not depend on where a study's directory is."""
        return Path(strip_base_directory(self.path, self.base_directory))

    def can_score(self, task: str) -> bool:
        return self.unscorable_reason is None and UNANSWERED_REASON not in self.tasks[task].reasons

    def find_invalid_rows(self, task: str) -> list[int]:
        """Return the rows with a gold label and no valid prediction, including failed and missing ones."""
        is_valid = self.split.kinds[task].is_valid(self.tasks[task].labels)
        return (self.split.gold[task].is_labelled & ~is_valid).nonzero()[0].tolist()

    def take(self, split: Split, rows: list[int]) -> Predictions:
        """Return the predictions for `rows`.

        `split` holds those rows of `self.split`. The caller passes it so that several runs can share it.
        """
        return replace(self, split=split, tasks={name: task.take(rows) for name, task in self.tasks.items()})


def sum_costs(costs: Iterable[float | None]) -> float | None:
    """Return the total, or None if `costs` is empty or any cost is unknown."""
    all_costs = list(costs)
    if not all_costs or None in all_costs:
        return None
    return sum(cost or 0.0 for cost in all_costs)
