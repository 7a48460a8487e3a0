"""`harness score`: scores runs and prediction files, and optionally writes the metrics in TiALD's format."""

from collections.abc import Sequence

from harness.commands.overwrite_policy import OverwritePolicy
from harness.commands.score.options import ScoreOptions
from harness.commands.score.records import (
    build_run_scores_record,
    build_run_slice_records,
    build_tiald_metrics_record,
    flatten_slice_records,
)
from harness.commands.score.tables import build_run_detail_tables, build_summary_tables
from harness.commands.sources import describe_incomplete_runs, read_sources
from harness.core.errors import InputError
from harness.core.files import read_json, write_json
from harness.evaluation.run_scores import RunScores, score_run
from harness.evaluation.scores import score_repeated_runs
from harness.options.fields import parse_list
from harness.options.sweep import build_scoring_spec
from harness.rendering.results import Results
from harness.storage.external.json_files import get_external_config
from harness.storage.loading import flatten_source_paths
from harness.storage.tiald_format import PREDICTIONS_FILENAME


def execute_score(options: ScoreOptions) -> Results:
    runs = read_sources([options.sources, options.prediction_file], options)
    scoring = build_scoring_spec(options)
    scored_runs = [score_run(run, scoring, parse_list(options.by), options.errors) for run in runs]
    _write_tiald_metrics(scored_runs, options)
    tables = build_summary_tables(scored_runs, score_repeated_runs(runs, scoring))
    tables += build_run_detail_tables(scored_runs, scoring)
    slice_records = [
        record for run in scored_runs for record in flatten_slice_records(build_run_slice_records(run))
    ]
    return Results(
        [build_run_scores_record(run, scoring) for run in scored_runs],
        () if options.quiet else tables,
        [run.path for run in runs],
        describe_incomplete_runs(runs),
        slice_records=slice_records,
    )


def _write_tiald_metrics(runs: Sequence[RunScores], options: ScoreOptions) -> None:
    """Write each run's metrics to its --output_file, and with --append_metrics to its prediction file."""
    output_paths = flatten_source_paths(options.output_file)
    if not (output_paths or options.append_metrics):
        return
    run_paths = [run.predictions.path for run in runs]
    input_paths = [path / PREDICTIONS_FILENAME if path.is_dir() else path for path in run_paths]
    if output_paths and len(set(output_paths)) != len(input_paths):
        raise InputError(
            f"There are {len(input_paths)} files to score and {len(set(output_paths))} output files. "
            "Give -o one output file for each."
        )
    contents = [read_json(path) if path.suffix.lower() == ".json" else None for path in input_paths]
    if options.append_metrics and not all(isinstance(content, dict) for content in contents):
        raise InputError(
            "--append_metrics needs files in TiALD's JSON format. Write the metrics with -o instead."
        )
    for index, (run, content) in enumerate(zip(runs, contents, strict=True)):
        if isinstance(content, dict):
            config = get_external_config(content)
        else:
            config = {"model_name": run.predictions.system.name}
        metrics = build_tiald_metrics_record(run, config)
        if output_paths:
            with OverwritePolicy(options).write_file(output_paths[index]) as temporary_path:
                write_json(temporary_path, metrics)
        if options.append_metrics and content:
            # The flag requests an in-place update, so the overwrite policy does not apply.
            write_json(input_paths[index], content | metrics)
