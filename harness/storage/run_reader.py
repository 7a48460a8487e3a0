"""Reading of a run directory. It stores raw responses, so the labels are parsed on every read."""

from collections.abc import Mapping
from pathlib import Path

from harness.core.endpoints import ENDPOINTS
from harness.data.split import Split
from harness.prompting.label_names import build_renamed_kind
from harness.storage.collector import PredictionCollector
from harness.storage.manifest import Manifest, SplitIdentity, translate_corrupt_run_errors
from harness.storage.predictions import UNANSWERED_REASON, Predictions, TaskPredictions
from harness.storage.records import PREFIXES_FILENAME, RECORDS_FILENAME, iter_stored_records, read_samples
from harness.tasks.kind import TaskKind


class RunReader:
    """Reads runs, and shares one `Split` object among those that have the same samples."""

    def __init__(self) -> None:
        self._splits: list[tuple[SplitIdentity, Split]] = []

    def read_predictions(self, manifest: Manifest) -> Predictions:
        cached_split = self._find_cached_split(manifest)
        predictions = read_run(manifest, cached_split)
        if cached_split is None:
            self._splits.append((manifest.split_identity, predictions.split))
        return predictions

    def load_split(self, manifest: Manifest) -> Split:
        """Return the samples of the run."""
        return self._find_cached_split(manifest) or self.read_predictions(manifest).split

    def _find_cached_split(self, manifest: Manifest) -> Split | None:
        for identity, split in self._splits:
            if identity == manifest.split_identity:
                return split
        return None


def read_run(manifest: Manifest, known_split: Split | None = None) -> Predictions:
    """Return the run's predictions. `known_split`, if given, is used instead of reading samples.jsonl."""
    run_directory = manifest.path
    with translate_corrupt_run_errors(run_directory):
        split = known_split or read_samples(run_directory, manifest.split_identity)
        row_by_id = {sample_id: row for row, sample_id in enumerate(split.ids)}
        collector = PredictionCollector(
            manifest.system, split, manifest.tasks, manifest.provenance.calibration
        )
        remote_kinds = _build_remote_stage_kinds(manifest, split)
        prefix_count = 0
        if manifest.is_complete or (run_directory / RECORDS_FILENAME).exists():
            for sample_id, task, response, is_first_stage, prefix_index, request_key in iter_stored_records(
                run_directory
            ):
                row = row_by_id[sample_id]
                if response and (kind := remote_kinds.get((task, is_first_stage))):
                    response = kind.attach_probabilities(response, split.texts[row])
                collector.add_response(task, row, response, request_key, is_first_stage)
                if prefix_index >= prefix_count:
                    prefix_count = prefix_index + 1
        if _count_complete_lines(run_directory / PREFIXES_FILENAME) < prefix_count:
            raise ValueError(f"{PREFIXES_FILENAME} is truncated")
        tasks = collector.build_predictions()
        # Only the count reveals a lost second-stage record, since the first stage's label would be used.
        if count_escalated_samples(tasks) < (manifest.escalated_count or 0):
            raise ValueError(f"{RECORDS_FILENAME} is truncated")
        return build_run_predictions(manifest, split, tasks)


def count_escalated_samples(tasks: Mapping[str, TaskPredictions]) -> int:
    return sum(
        int(task.cascade_routing.is_escalated.sum()) for task in tasks.values() if task.cascade_routing
    )


def _build_remote_stage_kinds(manifest: Manifest, split: Split) -> dict[tuple[str, bool], TaskKind]:
    """Return the task kinds of the stages that use a remote API, by task and `is_first_stage`.

    The label probabilities of those stages are recomputed from the stored log-probabilities.
    """
    kinds = {}
    for stage in manifest.system.stages:
        if stage.model.parameters.get("provider") in ENDPOINTS:
            is_first_stage = stage is not manifest.system
            for task in manifest.tasks:
                kinds[task, is_first_stage] = build_renamed_kind(split, task, stage.get_label_names(task))
    return kinds


def build_run_predictions(
    manifest: Manifest, split: Split, tasks: Mapping[str, TaskPredictions]
) -> Predictions:
    return Predictions(
        manifest.path,
        manifest.system,
        split,
        tasks,
        is_complete=manifest.is_complete and has_all_responses(tasks) and not manifest.unscorable_reason,
        seed=manifest.seed,
        provenance=manifest.provenance,
        written_at=manifest.written_at,
        unscorable_reason=manifest.unscorable_reason,
    )


def has_all_responses(tasks: Mapping[str, TaskPredictions]) -> bool:
    return not any(UNANSWERED_REASON in task.reasons for task in tasks.values())


def _count_complete_lines(file: Path) -> int:
    if not file.is_file():
        return 0
    with file.open("rb") as lines:
        return sum(line.endswith(b"\n") for line in lines)
