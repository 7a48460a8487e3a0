"""`harness ensemble`, which averages the probabilities of finished runs into a new run."""

from pathlib import Path

from harness.commands.command_line import format_command_line
from harness.commands.run.options import EnsembleOptions
from harness.commands.score.records import build_run_scores_record
from harness.commands.score.tables import build_summary_tables
from harness.evaluation.ensemble import group_ensemble_members, write_ensemble_run
from harness.evaluation.metric_estimates import validate_metric_label
from harness.evaluation.run_groups import deduplicate_runs
from harness.evaluation.run_scores import score_run
from harness.evaluation.scores import score_repeated_runs
from harness.options.sweep import build_base_run_query, build_scoring_spec
from harness.rendering.results import Results
from harness.storage.filters import filter_predictions
from harness.storage.loading import load_predictions
from harness.storage.run_store import RunStore


def execute_ensemble(options: EnsembleOptions) -> Results:
    scoring, query = build_scoring_spec(options), build_base_run_query(options)
    runs = deduplicate_runs(load_predictions(options.sources, query))
    validate_metric_label(scoring.metric, [run.split for run in runs])
    run_store = RunStore(Path(options.runs_dir))
    command_line = format_command_line(options)
    ensembles = [
        write_ensemble_run(members, run_store, command_line) for members in group_ensemble_members(runs)
    ]

    run_scores = [score_run(run, scoring, ()) for run in filter_predictions(ensembles, query)]
    repeat_scores = score_repeated_runs([scores.predictions for scores in run_scores], scoring)
    tables = build_summary_tables(run_scores, repeat_scores)
    records = [build_run_scores_record(scores, scoring) for scores in run_scores]
    return Results(records, tables, [run.path for run in ensembles])
