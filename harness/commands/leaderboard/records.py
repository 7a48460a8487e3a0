"""The JSON records of leaderboard entries and of published results."""

from collections.abc import Sequence

from harness.commands.leaderboard.benchmark_suite import BenchmarkSuite
from harness.commands.leaderboard.prompt_sensitivity import PromptSensitivity
from harness.commands.leaderboard.published import PUBLISHED_CITATIONS, PublishedResult
from harness.commands.score.records import add_slice_records, build_run_group_record, flatten_slice_records
from harness.core.protocols import JsonDict
from harness.core.system import ZERO_SHOT_METHOD
from harness.evaluation.ranking import Leaderboard, LeaderboardEntry
from harness.evaluation.scores import RunGroupScores
from harness.rendering.system_names import format_short_system_names, shorten_template_names


def build_leaderboard_records(
    leaderboard: Leaderboard, sensitivities: Sequence[PromptSensitivity], suite: BenchmarkSuite | None
) -> list[JsonDict]:
    """Return a record for each entry, in order, with its slices, prompt sensitivity and suite mean."""
    records = []
    names = format_short_system_names(leaderboard.run_groups)
    for entry, name in zip(leaderboard.entries, names, strict=True):
        record = _build_entry_record(entry, name)
        add_slice_records(record, _build_slice_records(entry, name))
        for sensitivity in sensitivities:
            if entry in sensitivity.values:
                _get_task_record(record, sensitivity.task).update(
                    _build_sensitivity_fields(entry, sensitivity)
                )
        if suite:
            record |= _build_suite_fields(entry, suite)
        records.append(record)
    return records


def build_leaderboard_slice_records(leaderboard: Leaderboard) -> list[JsonDict]:
    """Return a top-level record for each slice of each entry, for the flat output formats."""
    records = []
    names = format_short_system_names(leaderboard.run_groups)
    for entry, name in zip(leaderboard.entries, names, strict=True):
        records += flatten_slice_records(_build_slice_records(entry, name))
    return records


def build_unranked_record(scores: RunGroupScores) -> JsonDict:
    """Return the record of an incomplete run, whose overall score and rank are null."""
    return build_run_group_record(scores) | {"score": None, "score_ci": None, "rank": None}


def build_published_record(result: PublishedResult) -> JsonDict:
    unknown_fields = dict.fromkeys(["ci", "accuracy", "weighted_f1", "invalid_rate", "n"])
    return {
        "path": None,
        "model": result.model,
        "method": result.method,
        "shots": 0 if result.method == ZERO_SHOT_METHOD else None,
        "context": result.context,
        "benchmark": result.benchmark,
        "complete": True,
        "score": result.macro_f1.get(None),
        "tasks": {
            task: {"metric": "macro_f1", "value": macro_f1, "macro_f1": macro_f1, **unknown_fields}
            for task, macro_f1 in result.macro_f1.items()
            if task
        },
        "rank": None,
        "published": PUBLISHED_CITATIONS[result.benchmark],
        "corrected": result.corrected_columns,
    }


def _build_entry_record(entry: LeaderboardEntry, name: str) -> JsonDict:
    record = build_run_group_record(entry.scores)
    for task, rank_result in entry.rank_results.items():
        _get_task_record(record, task).update(
            tied_with_best=rank_result.is_tied_with_best, p_against_best=rank_result.adjusted_p_value
        )
    return record | {
        "name": name,
        "rank": entry.rank,
        "repeats": max((scores.repeat_count for scores in entry.scores.tasks.values()), default=0),
        "cost_per_1000": entry.cost_per_1000,
        "data": entry.scores.run_group.split.fingerprint,
    }


def _build_slice_records(entry: LeaderboardEntry, name: str) -> dict[str, dict[str, JsonDict]]:
    """Return the record of each of the entry's slices, by column and value."""
    return {
        column: {value: _build_entry_record(slice_entry, name) for value, slice_entry in slices.items()}
        for column, slices in entry.slices.items()
    }


def _get_task_record(record: JsonDict, task: str | None) -> JsonDict:
    """Return the nested record of `task`, or for None `record` itself, which holds the overall fields."""
    task_record: JsonDict = record if task is None else record["tasks"][task]
    return task_record


def _build_sensitivity_fields(entry: LeaderboardEntry, sensitivity: PromptSensitivity) -> JsonDict:
    template_names = shorten_template_names(sensitivity.systems)
    values = sensitivity.values[entry]
    fields: JsonDict = {
        "by_prompt": {template_names[template]: value for template, value in values.items()},
        "prompt_range": [min(values.values()), max(values.values())],
        "rank_by_prompt": None,
        "ranking_changes": None,
        "ranking_changes_significantly": None,
    }
    if sensitivity.ranks:
        ranks, reversals = sensitivity.ranks[entry], sensitivity.reversals
        fields["rank_by_prompt"] = {template_names[template]: rank for template, rank in ranks.items()}
        fields["ranking_changes"] = bool(reversals)
        fields["ranking_changes_significantly"] = any(reversal.is_significant for reversal in reversals)
    return fields


def _build_suite_fields(entry: LeaderboardEntry, suite: BenchmarkSuite) -> JsonDict:
    suite_entry = next(
        (candidate for candidate in suite.entries if entry in candidate.entries.values()), None
    )
    mean_score = suite_entry.mean_score if suite_entry else None
    rank_result = suite_entry.rank_result if suite_entry else None
    return {
        "mean": mean_score.value if mean_score else None,
        "mean_ci": list(mean_score.confidence_interval) if mean_score else None,
        "mean_rank": rank_result.rank if rank_result else None,
        "mean_tied_with_best": rank_result.is_tied_with_best if rank_result else None,
    }
