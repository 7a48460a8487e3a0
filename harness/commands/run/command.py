"""`run`, `train` and `ablate`, which expand their options into a grid of trials and make a run of each."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import accumulate
from pathlib import Path

from harness.commands.command_line import format_command_line
from harness.commands.leaderboard.learning_curves import build_learning_curve_tables, compute_learning_curves
from harness.commands.leaderboard.prompt_sensitivity import (
    build_prompt_sensitivity_tables,
    compute_prompt_sensitivities,
)
from harness.commands.robustness.analysis import analyze_robustness, select_runs_to_rank
from harness.commands.robustness.tables import build_perturbation_class_tables, build_robustness_tables
from harness.commands.run.ablation import (
    build_ablation_tables,
    build_context_level_record,
    compute_context_ablations,
)
from harness.commands.run.cost_table import build_cost_estimate_table
from harness.commands.run.options import AblateOptions, RunOptions
from harness.commands.score.records import (
    build_run_scores_record,
    build_run_slice_records,
    flatten_slice_records,
)
from harness.commands.score.tables import build_run_slice_tables, build_summary_tables
from harness.commands.sources import read_sources
from harness.core.config import SchedulerConfig, ScoringSpec
from harness.core.console import warn_once
from harness.core.errors import InputError
from harness.evaluation.evaluator import Evaluator
from harness.evaluation.metric_estimates import validate_metric_label
from harness.evaluation.planner import PlannedRun, Planner
from harness.evaluation.ranking import build_leaderboards
from harness.evaluation.run_scores import score_run
from harness.evaluation.scores import score_repeated_runs
from harness.evaluation.session import Session
from harness.inference.cost_estimate import estimate_costs
from harness.inference.request_queue import RequestQueue
from harness.options.fields import parse_list
from harness.options.groups import RepeatOptions, TrainOptions
from harness.options.sweep import (
    build_data_spec,
    build_run_query,
    build_sample_spec,
    build_scheduler_config,
    build_scoring_spec,
    build_sliced_run_query,
    expand_grid,
)
from harness.rendering.results import Results
from harness.rendering.table import Table
from harness.storage.filters import filter_predictions, slice_predictions, validate_slices
from harness.storage.loading import flatten_source_paths
from harness.storage.predictions import Predictions
from harness.storage.run_writer import RunWriter


@dataclass(frozen=True)
class _GridResult:
    """The outcome of evaluating every trial of a grid."""

    runs: Sequence[Predictions] = ()
    problems: Sequence[str] = ()
    # By run directory, the reason why each unsupported flag was not applied.
    not_applied: Mapping[Path, Mapping[str, str]] = field(default_factory=dict)
    notes: Sequence[str] = ()
    spent: float = 0.0


def execute_run(options: RunOptions) -> Results:
    with _open_session(options) as session:
        planner = _create_planner(options, session)
        if options.dry_run:
            return _execute_dry_run(options, planner, session)
        return _build_results(_evaluate_grid(options, planner, session), options)


def execute_train(options: TrainOptions) -> Results:
    with Session(Path(options.runs_dir), SchedulerConfig()) as session:
        planner = _create_planner(options, session)
        return _build_results(_evaluate_grid(options, planner, session), options)


def execute_ablate(options: AblateOptions) -> Results:
    query, scoring = build_run_query(options), build_scoring_spec(options)
    grid = _GridResult()
    runs = []
    if flatten_source_paths(options.sources) or not parse_list(options.model):
        runs = read_sources(options.sources, options)
    if parse_list(options.model):
        with _open_session(options) as session:
            planner = _create_planner(options, session)
            options = replace(options, context=_list_context_levels(options, planner))
            if options.dry_run:
                return _execute_dry_run(options, planner, session)
            grid = _evaluate_grid(options, planner, session)
        runs = [*filter_predictions(grid.runs, query), *runs]

    ablations = compute_context_ablations(runs, scoring)
    if not ablations and not grid.problems:
        raise InputError(
            "No system here has complete runs both with and without context, from one snapshot of its "
            "model. Give --model to run them."
        )
    for run in runs:
        if not run.is_complete:
            warn_once(f"Excluded an incomplete run: {run.path}")
    for column in query.slice_columns:
        ablations += compute_context_ablations(slice_predictions(runs, column), scoring)

    records = [build_context_level_record(level) for ablation in ablations for level in ablation.all_levels]
    tables = [replace(table, notes=[*table.notes, *grid.notes]) for table in build_ablation_tables(ablations)]
    paths = [run.path for run in runs]
    return Results(records, tables, paths, grid.problems, spent=grid.spent)


def preview_runs(options: RepeatOptions) -> tuple[list[RunWriter], list[RequestQueue]]:
    """Return the runs that `run`, `train` or `ablate` would write, and the requests that it would send.

    Nothing is written or sent.
    """
    with Session(Path(options.runs_dir), SchedulerConfig(), dry_run=True) as session:
        planner = _create_planner(options, session)
        if isinstance(options, AblateOptions):
            options = replace(options, context=_list_context_levels(options, planner))
        evaluator, _ = _create_evaluator(options, planner, session)
        return evaluator.runs, [] if isinstance(options, TrainOptions) else evaluator.build_queues()


def build_dry_run_results(queues: Iterable[RequestQueue], batch: bool, notes: Sequence[str] = ()) -> Results:
    """Return the estimated tokens and cost of `queues`, at batch API prices if `batch` is true."""
    estimates = estimate_costs(queues, batch)
    records = [asdict(estimate) for estimate in estimates]
    return Results(records, [build_cost_estimate_table(estimates, notes)])


def _open_session(options: RunOptions) -> Session:
    return Session(Path(options.runs_dir), build_scheduler_config(options), dry_run=options.dry_run)


def _create_planner(options: RepeatOptions, session: Session) -> Planner:
    return Planner(build_data_spec(options), build_sample_spec(options), session)


def _list_context_levels(options: AblateOptions, planner: Planner) -> list[str]:
    """Return "none" and the levels of `--context`, which by default add the benchmark's fields one by one."""
    benchmark = planner.dataset.benchmark
    levels = parse_list(options.context) or list(accumulate(benchmark.context, "{}+{}".format))
    if not set(levels) - {"none"}:
        raise InputError(
            f"There is no context to ablate in {benchmark.name}. Add [context] to its benchmark file, or "
            "give --context romanised."
        )
    return ["none", *levels]


def _create_evaluator(
    options: RepeatOptions, planner: Planner, session: Session
) -> tuple[Evaluator, list[str]]:
    """Return the evaluator of the grid, and notes on the settings that some model does not support.

    The notes are also shown immediately, before any request is billed.
    """
    if isinstance(options, TrainOptions) and options.split in ("train", "all"):
        raise InputError(
            f"--split {options.split} would score a model on its own training rows. Use test or validation."
        )
    trials = expand_grid(options)
    split = planner.dataset.load_split(options.split or "test").subsample(options.limit)
    validate_metric_label(build_scoring_spec(options).metric, [split])
    validate_slices(split, build_sliced_run_query(options))
    planned_runs = planner.plan(trials)
    notes = _describe_unapplied_settings(planned_runs)
    for note in notes:
        warn_once(note)
    return Evaluator(planned_runs, split, session, format_command_line(options)), notes


def _describe_unapplied_settings(planned_runs: Sequence[PlannedRun]) -> list[str]:
    notes = [
        f"{flag} was not applied to {planned_run.predictor.system.name}: {reason}."
        for planned_run in planned_runs
        for flag, reason in planned_run.not_applied.items()
    ]
    return list(dict.fromkeys(notes))


def _execute_dry_run(options: RunOptions, planner: Planner, session: Session) -> Results:
    evaluator, notes = _create_evaluator(options, planner, session)
    return build_dry_run_results(evaluator.build_queues(), options.batch, notes)


def _evaluate_grid(options: RepeatOptions, planner: Planner, session: Session) -> _GridResult:
    evaluator, notes = _create_evaluator(options, planner, session)
    runs = evaluator.run()
    return _GridResult(runs, session.problems, evaluator.not_applied, notes, session.spent)


def _build_results(grid: _GridResult, options: RepeatOptions) -> Results:
    """Return the scores of the grid's runs, with tables for the settings that the grid varies."""
    scoring = build_scoring_spec(options)
    if options.split == "validation" and any(run.system.is_trained_by_harness for run in grid.runs):
        warn_once("A trained model is tuned on its validation split, so its score there is optimistic.")
    query = build_sliced_run_query(options)
    runs = filter_predictions(grid.runs, query)
    run_scores = [score_run(run, scoring, query.slice_columns) for run in runs]
    robustness_by_system = analyze_robustness(runs, scoring)
    perturbation_results = [
        result for robustness in robustness_by_system for result in robustness.perturbation_results
    ]

    perturbation_result_by_run = {
        run: result for result in perturbation_results for run in result.comparison.group_b.members
    }
    records = []
    slice_records = []
    for scores in run_scores:
        run = scores.predictions
        record = build_run_scores_record(scores, scoring, perturbation_result_by_run.get(run))
        records.append(record | {"not_applied": list(grid.not_applied[run.path])})
        slice_records += flatten_slice_records(build_run_slice_records(scores))

    tables = build_summary_tables(run_scores, score_repeated_runs(runs, scoring), grid.notes)
    tables += _build_sweep_tables(runs, scoring)
    tables += build_robustness_tables(robustness_by_system)
    # With several perturbations per system, there would be too many per-class tables to read.
    if len(perturbation_results) == len(robustness_by_system):
        tables += build_perturbation_class_tables([result.comparison for result in perturbation_results])
    if query.slice_columns:
        tables += build_run_slice_tables(run_scores)
    return Results(
        records,
        tables,
        [run.path for run in runs],
        grid.problems,
        slice_records=slice_records,
        spent=grid.spent,
    )


def _build_sweep_tables(runs: Sequence[Predictions], scoring: ScoringSpec) -> list[Table]:
    """Return the prompt sensitivity and learning curve tables, if `runs` vary the template or train size."""
    tables: list[Table] = []
    if len({run.system.prompt.template for run in runs if run.system.prompt}) > 1:
        for leaderboard in build_leaderboards(select_runs_to_rank(runs), scoring, pool_prompts=True):
            sensitivities = compute_prompt_sensitivities(leaderboard, scoring)
            tables += build_prompt_sensitivity_tables(leaderboard, sensitivities)
    if any(run.system.training and run.system.training.train_size for run in runs):
        for leaderboard in build_leaderboards(select_runs_to_rank(runs), scoring):
            tables += build_learning_curve_tables(leaderboard, compute_learning_curves(leaderboard))
    return tables
