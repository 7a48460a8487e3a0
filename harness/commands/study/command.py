"""`harness study`: validates every step, creates the missing runs, and writes each table and figure."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import groupby
from pathlib import Path

from harness.commands.registry import execute_command
from harness.commands.run.cost_table import build_cost_estimate_table
from harness.commands.study.options import StudyOptions
from harness.commands.study.planned_runs import StudyRuns
from harness.commands.study.steps import Step, StepPhase, Study, attribute_errors_to_step
from harness.commands.study.study_file import read_study
from harness.commands.study.validation import StudyValidator, find_lowest_limit
from harness.core.console import log_info
from harness.core.errors import InputError
from harness.core.paths import strip_base_directory
from harness.core.protocols import JsonDict
from harness.options.fields import parse_list
from harness.rendering.results import Results
from harness.rendering.table import Table, TableRow, build_cost_cell, build_count_cell

_PENDING_DATA_NOTE = (
    "Only the steps that write the data are counted. The other steps can be counted once the data exists."
)


def execute_study(options: StudyOptions) -> Results:
    path = Path(options.file)
    if not path.is_file():
        raise InputError(
            f"There is no file {options.file}. Give `harness study` a study file, such as paper.toml."
        )
    runs_dir = Path(options.runs_dir).absolute() if options.runs_dir else None
    study = read_study(path, runs_dir)
    if options.max_cost is not None:
        study = replace(study, max_cost=options.max_cost)
    return _StudyExecutor(study, options).execute()


class _StudyExecutor:
    def __init__(self, study: Study, options: StudyOptions) -> None:
        self._study = study
        self._options = options
        self._runs = StudyRuns(study, is_rebuild=options.rebuild)
        self._steps = [
            step for step in study.ordered_steps if not (step.kind.writes_once and step.output_exists)
        ]
        self._results_by_step: dict[Step, Results] = {}
        self._spent = 0.0

    def execute(self) -> Results:
        """Execute the steps phase by phase, and stop after the first one that is incomplete."""
        if self._options.rebuild:
            self._prepare_rebuild()
        if self._options.dry_run:
            return self._estimate_costs()
        is_fully_validated = False
        for _, steps in groupby(self._steps, lambda step: step.phase):
            # Steps that need the previous phase's data or models are validated here, before more is spent.
            if not is_fully_validated:
                is_fully_validated = self._validate_remaining_steps().is_complete
            for step in steps:
                if problems := self._execute_step(step):
                    return self._build_results(problems)
        return self._build_results([])

    @property
    def _is_data_pending(self) -> bool:
        return any(step.phase is StepPhase.PREPARE and not step.output_exists for step in self._steps)

    def _prepare_rebuild(self) -> None:
        """Load the stored runs of each step, and keep only the steps that can work from those runs."""
        for step in self._steps:
            if step.creates_runs:
                with attribute_errors_to_step(step):
                    self._runs.load_step_runs(step)
        rebuild_steps = [self._convert_to_rebuild_step(step) for step in self._steps]
        self._steps = [step for step in rebuild_steps if step]

    def _convert_to_rebuild_step(self, step: Step) -> Step | None:
        """Return a version of `step` that only reads stored runs, or None if --rebuild skips it."""
        if step.creates_runs and "output" not in step.keywords:
            return None
        if not step.kind.accepts_runs_without_model:
            log_info(f"{step} is skipped, since it needs the data or a model.")
            return None
        if not step.has_model:
            return step
        keywords = {key: value for key, value in step.keywords.items() if key not in step.model_keys}
        sources = [*self._format_run_paths(step), *parse_list(keywords.get("sources"))]
        return replace(step, keywords=keywords | {"sources": sources})

    def _estimate_costs(self) -> Results:
        estimates = self._validate_remaining_steps().cost_estimates
        notes = [_PENDING_DATA_NOTE] if self._is_data_pending else []
        records = [asdict(estimate) for estimate in estimates]
        return Results(records, [build_cost_estimate_table(estimates, notes)])

    def _validate_remaining_steps(self) -> StudyValidator:
        """Return the validator, after it has checked each step that has not been executed."""
        validator = StudyValidator(self._runs, self._study.max_cost, dry_run=self._options.dry_run)
        is_data_pending = self._is_data_pending
        for step in self._steps:
            if step in self._results_by_step:
                continue
            if step.phase is StepPhase.PREPARE or not is_data_pending:
                validator.validate_step(step)
            else:  # Without the data, only the options can be validated.
                with attribute_errors_to_step(step):
                    step.build_options()
        return validator

    def _execute_step(self, step: Step) -> Sequence[str]:
        """Execute `step` within the remaining budget, and return the reasons why it is incomplete, if any."""
        log_info(f"{step} of {len(self._study.steps)}")
        max_cost = self._study.max_cost
        description = str(step)
        with attribute_errors_to_step(step):
            overrides = self._runs.resolve_references(step)
            if step.accepts_keyword("max_cost") and max_cost is not None:
                remaining_dollars = max(max_cost - self._spent, 0)
                overrides["max_cost"] = find_lowest_limit(step.keywords.get("max_cost"), remaining_dollars)
                if max_cost and self._spent:
                    description += f", with the remainder of the study's ${max_cost:g} budget"
            results = step.call_with_supported_options(partial(execute_command, step.command), **overrides)
        self._results_by_step[step] = results
        self._spent += results.spent
        if step.creates_runs:
            self._runs.register_step_runs(step, results.paths)
            if results.complete:
                self._runs.save_step_runs(step)
            else:  # --rebuild must not write tables from partial results, or from the step's earlier runs.
                self._runs.delete_run_list(step)
        return [f"{description}: {reason}" for reason in results.problems]

    def _build_results(self, problems: Sequence[str]) -> Results:
        """Return a record for each executed step, with the tables of the steps that have no output file."""
        records: list[JsonDict] = []
        tables: list[Table] = []
        for step in sorted(self._results_by_step, key=lambda step: step.number):
            results, output = self._results_by_step[step], step.keywords.get("output")
            if results.text and results.paths:
                output = strip_base_directory(results.paths[0], step.base_directory)
            records.append(
                {
                    "step": step.number,
                    "command": step.command,
                    "name": step.name,
                    "runs": self._format_run_paths(step),
                    "output": output and str(output),
                    "spent": results.spent,
                }
            )
            if not (output or step.creates_runs):
                text_rows: list[TableRow] = [[line] for line in results.text.splitlines()]
                tables += results.tables or [Table(str(step), [""], text_rows)]
        tables.append(_build_steps_table(records))
        paths = [run.path for run in self._runs.all_runs if run.path.exists()]
        return Results(records, tables, paths, problems, spent=self._spent)

    def _format_run_paths(self, step: Step) -> list[str]:
        """Return the paths of the step's runs, relative to the study's directory."""
        runs = self._runs.by_step.get(step, ())
        return [strip_base_directory(run.path, step.base_directory) for run in runs]


def _build_steps_table(records: Sequence[JsonDict]) -> Table:
    rows: list[TableRow] = [
        [
            build_count_cell(record["step"]),
            record["name"] or record["command"],
            build_count_cell(len(record["runs"])) if record["runs"] else "",
            build_cost_cell(record["spent"]) if record["spent"] else "",
            record["output"] or "",
        ]
        for record in records
    ]
    table = Table("Study", ["Step", "Name", "Runs", "Cost", "Output"], rows)
    return table.drop_empty_columns("Runs", "Cost", "Output")
