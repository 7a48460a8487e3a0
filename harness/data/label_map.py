"""The label map of `--map`, from the labels of a model or a prediction file to those of a benchmark."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from harness.core.benchmark import TaskDefinition, normalize_label
from harness.core.errors import InputError, quote_values

if TYPE_CHECKING:
    from harness.tasks.kind import TaskKind


@dataclass(frozen=True)
class LabelMap:
    pairs: tuple[tuple[str, str], ...] = ()  # (source, target)

    def __bool__(self) -> bool:
        return bool(self.pairs)

    def __call__(self, label: str) -> str:
        """Return the target of `label`, or `label` itself if it is not mapped."""
        return self._target_by_source.get(normalize_label(label), label)

    @cached_property
    def _target_by_source(self) -> dict[str, str]:
        return {normalize_label(source): target for source, target in self.pairs}

    def find_source_labels(self, task: TaskDefinition, label_index: int) -> list[str]:
        """Return the labels that map to `task.labels[label_index]`, including itself unless remapped."""
        candidates = [task.labels[label_index], *(source for source, _ in self.pairs)]
        distinct_names = {normalize_label(name): name for name in candidates}.values()
        return [name for name in distinct_names if task.find_label_index(self(name)) == label_index]

    def validate_targets(self, kinds: Sequence[TaskKind]) -> None:
        """Raise InputError unless each target is a label of one of `kinds`, or drops a label."""
        for _, target in self.pairs:
            if not any(
                kind.is_drop_target(target) or kind.find_label_index(target) is not None for kind in kinds
            ):
                labels = dict.fromkeys(label for kind in kinds for label in kind.labels)
                raise InputError(
                    f"--map has the target {target!r}, which is not a label. "
                    f"Choose from: {quote_values(labels)}."
                )

    def validate_sources(self, labels: Sequence[str], owner: str) -> None:
        """Raise InputError unless each source is one of `labels`, which belong to the model `owner`."""
        known_keys = set(map(normalize_label, labels))
        if unknown := [source for source, _ in self.pairs if normalize_label(source) not in known_keys]:
            raise InputError(
                f"--map has the source {quote_values(unknown)}, but {owner} has {quote_values(labels)}."
            )
