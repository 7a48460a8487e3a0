"""Validating a command's output paths, and writing its results to `--output` and `--figures`."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from harness.commands.audit.options import AuditOptions
from harness.commands.caption.options import CaptionOptions
from harness.commands.overwrite_policy import OUTPUT_OPTIONS, OverwritePolicy, has_content
from harness.commands.predict.options import PredictOptions
from harness.commands.report.options import ReportOptions
from harness.commands.score.options import ScoreOptions
from harness.core.console import log_info
from harness.core.data_table import RowCells
from harness.core.errors import InputError, format_flag
from harness.data.file_patterns import get_representative_path
from harness.data.readers import TABLE_READERS
from harness.options.fields import Options, parse_list
from harness.options.groups import OutputOptions, RepeatOptions
from harness.rendering.results import Results, require_results_format
from harness.rendering.table import Table, truncate_end
from harness.rendering.writers import TABLE_WRITERS, require_table_format
from harness.storage.loading import flatten_source_paths
from harness.storage.manifest import is_run_directory, read_manifest

if TYPE_CHECKING:
    from harness.rendering.charts import Chart

_NON_HTML_SUFFIXES = (*TABLE_READERS, ".tex", ".md", ".pdf")
_MAX_PREVIEW_ROWS = 20


def execute_with_outputs(execute: Callable[[Any], Results], options: Options) -> Results:
    """Return `execute(options)`, after writing its tables to `--output` if that is given.

    The output paths are validated first, since `execute` may send billed requests.
    """
    options = _alias_audit_output(options)
    check_outputs(options)
    if (path := _get_tables_path(options)) is None:
        return execute(options)
    if getattr(options, "dry_run", False) and has_content(path):
        log_info(f"This is a dry run, so {path} is not overwritten.")
        return execute(options)
    policy = OverwritePolicy(options)
    # A command that only reads runs costs nothing and may reproduce the file, so it is checked when writing.
    if not policy.is_replaceable(path) and _has_pending_runs(options):
        policy.check_replaceable(path)
    if isinstance(options, ScoreOptions) and options.quiet:
        # --quiet suppresses the tables on stdout, but not in the file.
        results = execute(replace(options, quiet=False))
        return replace(_write_results(results, path, policy), tables=())
    return _write_results(execute(options), path, policy)


def _has_pending_runs(options: Options) -> bool:
    """Return whether the command would send requests or train, as opposed to reading stored runs."""
    if not (isinstance(options, RepeatOptions) and parse_list(getattr(options, "model", None))):
        return False
    from harness.commands.run.command import preview_runs  # It imports the predictors.

    planned_runs, _ = preview_runs(options)
    return not are_runs_complete(run.path for run in planned_runs)


def are_runs_complete(run_directories: Iterable[Path]) -> bool:
    return all(
        is_run_directory(directory) and read_manifest(directory).is_complete for directory in run_directories
    )


def get_output_paths(options: Options) -> dict[str, list[Path]]:
    """Return the paths that each of OUTPUT_OPTIONS specifies, by option name."""
    output = getattr(options, "output", None)
    if not isinstance(output, str | Path | None):
        raise InputError(f"--output is {output!r}. Give the path of a file.")
    return {name: flatten_source_paths(getattr(options, name, None) or ()) for name in OUTPUT_OPTIONS}


def check_outputs(options: Options, *, dry_run: bool = False) -> None:
    """Raise InputError if an output path is an input, is unwritable, is repeated or has a wrong extension."""
    options = _alias_audit_output(options)
    paths_by_option = get_output_paths(options)
    option_by_path: dict[Path, str] = {}
    for name, paths in paths_by_option.items():
        for path in paths:
            OverwritePolicy(options).check_path(path, dry_run=dry_run)
            if option_by_path.setdefault(path.resolve(), name) != name:
                raise InputError(
                    f"{path} is specified for two outputs. Give {format_flag(name)} another file."
                )
    if tables_path := _get_tables_path(options):
        require_results_format(tables_path)
    for path in paths_by_option["export"]:
        require_table_format(path)
    if isinstance(options, ReportOptions) and Path(options.output).suffix.lower() in _NON_HTML_SUFFIXES:
        raise InputError(f"--output is {options.output}, but the report is a web page. End it with .html.")
    figures_directory = getattr(options, "figures", None)
    if figures_directory and Path(figures_directory).is_file():
        raise InputError(f"{figures_directory} is a file. Give --figures a directory.")


def _alias_audit_output(options: Options) -> Options:
    """Return `options` with `audit --output` moved to `--export`, if its extension is that of a data file."""
    if not isinstance(options, AuditOptions) or options.export:
        return options
    if any(path.suffix.lower() in TABLE_WRITERS for path in get_output_paths(options)["output"]):
        return replace(options, export=options.output, output=None)
    return options


def _get_tables_path(options: Options) -> Path | None:
    if isinstance(options, OutputOptions) and options.writes_tables:
        return Path(str(options.output))
    return None


def _write_results(results: Results, path: Path, policy: OverwritePolicy) -> Results:
    """Write the tables to `path`, and return `results` named after that file."""
    if not results.tables:
        log_info(f"The results have no table, so {path} is not written.")
        return results
    results = replace(results, name=path.stem)
    with TemporaryDirectory() as staging_directory:
        staged_path = Path(staging_directory, path.name)  # The name determines the format and the title.
        results.write(staged_path)
        policy.copy_files({path: staged_path})
    log_info(f"Wrote {path}.")
    return results


def write_figures(charts: Mapping[str, Chart], output_directory: Path, policy: OverwritePolicy) -> list[Path]:
    """Write each chart as PDF and PNG, named by its key, and return the paths."""
    from harness.rendering.plotting import save_figures  # It imports matplotlib.

    with TemporaryDirectory() as staging_directory:
        staged_paths = save_figures(charts, Path(staging_directory))
        sources = {output_directory / staged_path.name: staged_path for staged_path in staged_paths}
        policy.copy_files(sources)
    return list(sources)


def resolve_output_path(options: PredictOptions | CaptionOptions, stem_suffix: str) -> Path | None:
    """Return the validated output path, or None if there is neither an --output nor an input file.

    The default is the input's path with `-{stem_suffix}` before the extension.
    """
    if options.output:
        output = Path(options.output)
    elif isinstance(options.data, str | Path):
        input_path = get_representative_path(options.data)
        extension = input_path.suffix if input_path.suffix.lower() in TABLE_WRITERS else ".csv"
        output = input_path.with_name(f"{input_path.stem}-{stem_suffix}{extension}")
    else:
        return None
    OverwritePolicy(options).check_path(output)
    require_table_format(output)
    return output


def build_row_results(title: str, header: list[str], rows: list[RowCells]) -> Results:
    """Return all `rows` as records and the first ones as a table, for when there is no output file."""
    preview_rows = [
        [truncate_end("" if cell is None else str(cell)) for cell in row] for row in rows[:_MAX_PREVIEW_ROWS]
    ]
    table = Table(f"{title} ({len(preview_rows)} of {len(rows):,})", header, preview_rows)
    records = [dict(zip(header, row, strict=True)) for row in rows]
    return Results(records, [table])
