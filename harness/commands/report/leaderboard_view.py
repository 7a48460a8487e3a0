"""A leaderboard with the analyses that the report shows, and unique names for its systems and runs."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from harness.commands.agreement.analysis import AgreementAnalysis
from harness.commands.audit.analysis import TaskAudit
from harness.commands.leaderboard.learning_curves import LearningCurve
from harness.commands.run.ablation import ContextAblation
from harness.evaluation.ranking import Leaderboard, LeaderboardEntry
from harness.evaluation.run_groups import RunGroup
from harness.evaluation.run_scores import RunScores
from harness.rendering.score_cells import format_metric_title, get_primary_metric
from harness.rendering.system_names import format_full_system_names, shorten_template_names
from harness.storage.predictions import Predictions


@dataclass(frozen=True, eq=False)
class LeaderboardView:
    name: str
    leaderboard: Leaderboard
    run_scores: Mapping[Predictions, RunScores]  # for each run that `list_scored_runs` returns
    ablations: Sequence[ContextAblation]
    learning_curves: Sequence[LearningCurve]
    audits: Sequence[TaskAudit]
    agreement: AgreementAnalysis | None
    top_n: int | None  # the maximum row count of the charts that have a row for each system

    @cached_property
    def system_names(self) -> dict[LeaderboardEntry, str]:
        names = deduplicate_names(format_full_system_names(self.leaderboard.run_groups))
        return dict(zip(self.leaderboard.entries, names, strict=True))

    @cached_property
    def run_names(self) -> dict[Predictions, str]:
        """Each scored run's name. Two runs share one only if they are of one system and share no task."""
        return {
            run: f"{system_name}, {suffix}" if suffix else system_name
            for entry, system_name in self.system_names.items()
            for run, suffix in _format_run_suffixes(entry.scores.run_group).items()
        }

    @cached_property
    def metric_title(self) -> str:
        return format_metric_title(get_primary_metric(entry.scores for entry in self.leaderboard.entries))

    @property
    def named_audits(self) -> list[tuple[str, TaskAudit]]:
        """Each audit, after the name of its run."""
        return [(self.run_names[audit.predictions], audit) for audit in self.audits]


def list_scored_runs(run_group: RunGroup) -> list[Predictions]:
    """Return the runs that the scores of `run_group` are averaged over, in any task."""
    runs = (run for task in run_group.repeats for run in list_task_runs(run_group, task))
    return list(dict.fromkeys(runs))


def list_task_runs(run_group: RunGroup, task: str) -> list[Predictions]:
    return [run for template_runs in run_group.repeats.get(task, {}).values() for run in template_runs]


def format_leaderboard_names(leaderboards: Sequence[Leaderboard]) -> list[str]:
    """Return each split's name. A duplicate gets the data fingerprint that its score signature shows."""
    name_counts = Counter(str(leaderboard.split) for leaderboard in leaderboards)
    names = []
    for leaderboard in leaderboards:
        name = str(leaderboard.split)
        names.append(f"{name}, data {leaderboard.split.fingerprint[:6]}" if name_counts[name] > 1 else name)
    return names


def deduplicate_names(names: Sequence[str], numbered_format: str = "{} ({})") -> list[str]:
    """Return `names` with each duplicate numbered from 2. `numbered_format` takes the name and the number."""
    unique_names: dict[str, None] = {}  # an ordered set
    for name in names:
        candidate, suffix = name, 1
        while candidate in unique_names:
            suffix += 1
            candidate = numbered_format.format(name, suffix)
        unique_names[candidate] = None
    return list(unique_names)


def _format_run_suffixes(run_group: RunGroup) -> dict[Predictions, str]:
    """Return for each scored run the shortest kind of description that is unique within each task."""
    runs = list_scored_runs(run_group)
    for format_suffix in _iter_suffix_formatters(run_group):
        suffix_counts = Counter((format_suffix(run), task) for run in runs for task in run.tasks)
        if all(count == 1 for count in suffix_counts.values()):
            return {run: format_suffix(run) for run in runs}
    return {run: f"run {run_number}" for run_number, run in enumerate(runs, 1)}


def _iter_suffix_formatters(run_group: RunGroup) -> Iterator[Callable[[Predictions], str]]:
    """Yield functions that describe a run, from the shortest description to the most specific."""
    template_names = shorten_template_names(run.system for run in run_group.members)

    def format_template(run: Predictions) -> str:
        return f"prompt {template_names[run.system.prompt.template]}" if run.system.prompt else ""

    yield lambda run: ""
    yield format_template
    if all(run.seed is not None for run in run_group.members):
        yield lambda run: f"seed {run.seed}"
        yield lambda run: f"{format_template(run)}, seed {run.seed}"
    yield lambda run: run.path.name
    yield lambda run: "/".join(run.display_path.parts[-2:])
