"""Validates a study's steps and estimates their cost, before any of them is executed.

A step that creates runs is planned. A step that reads runs is then checked against the planned runs.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from harness.commands.caption.options import CaptionOptions
from harness.commands.compare.options import CompareOptions
from harness.commands.output_file import (
    are_runs_complete,
    check_outputs,
    get_output_paths,
    resolve_output_path,
)
from harness.commands.overwrite_policy import OverwritePolicy
from harness.commands.predict.command import preview_predict_requests
from harness.commands.predict.options import PredictOptions
from harness.commands.registry import execute_command
from harness.commands.run.command import preview_runs
from harness.commands.run.options import AblateOptions, EnsembleOptions
from harness.commands.study.planned_runs import SOURCE_KEYWORDS, StudyRun, StudyRuns
from harness.commands.study.steps import Step, StepPhase, attribute_errors_to_step
from harness.core.config import RunQuery
from harness.core.errors import InputError, quote_values
from harness.core.paths import resolve_path, strip_base_directory
from harness.core.system import EnsembleMember, System, build_ensemble_system
from harness.data.split import Split
from harness.evaluation.metric_estimates import validate_metric_label
from harness.inference.cost_estimate import (
    CostEstimate,
    estimate_costs,
    scale_cost_estimate,
    sum_cost_estimates,
)
from harness.inference.request_queue import RequestQueue
from harness.options.fields import Options, Sources, parse_list
from harness.options.groups import InferenceOptions, ReadOptions, RepeatOptions, TrainOptions
from harness.options.sweep import (
    build_base_run_query,
    build_data_spec,
    build_escalation_specs,
    build_run_query,
    build_scheduler_config,
    build_scoring_spec,
)
from harness.storage.filters import validate_slices
from harness.storage.loading import flatten_source_paths, resolve_benchmark_name
from harness.storage.manifest import is_run_directory, read_manifest
from harness.storage.run_store import RunStore
from harness.storage.run_writer import RunWriter


class StudyValidator:
    """Validates steps in execution order, and adds their planned runs to `runs`."""

    def __init__(self, runs: StudyRuns, max_cost: float | None, *, dry_run: bool) -> None:
        self.is_complete = True  # False if a step needs data or a model that does not exist yet.
        self._runs = runs
        self._max_cost = max_cost
        self._dry_run = dry_run  # A dry run needs no API key and no write permission.
        self._planned_request_keys: set[str] = set()  # Later steps will find these responses in the cache.
        self._has_pending_requests = False
        self._step_by_output_path: dict[Path, Step] = {}
        self._estimates_by_model: dict[str, list[CostEstimate]] = defaultdict(list)

    @property
    def cost_estimates(self) -> list[CostEstimate]:
        """One estimate for each model, summed over the validated steps."""
        return [sum_cost_estimates(model, parts) for model, parts in self._estimates_by_model.items()]

    def validate_step(self, step: Step) -> None:
        """Raise an error if `step` would fail. Its dependencies must have been validated first."""
        with attribute_errors_to_step(step):
            overrides = self._runs.resolve_references(step)
            if self._dry_run and step.command in ("predict", "caption"):  # Their previews check the output.
                overrides["dry_run"] = True
            step.call_with_supported_options(partial(self._validate_options, step), **overrides)
        if step.phase is StepPhase.PREPARE:
            self.is_complete = False

    def _validate_options(self, step: Step, options: Options) -> None:
        if isinstance(options, TrainOptions):
            planned_runs, _ = preview_runs(options)
            self._runs.by_step[step] = [StudyRun.from_planned_run(run) for run in planned_runs]
        elif isinstance(options, EnsembleOptions):
            self._runs.by_step[step] = _plan_ensemble_runs(step, options, self._runs)
        elif isinstance(options, CaptionOptions):
            self._plan_caption_step(options)
        elif step.model_keys:
            self._plan_model_step(step, options)
        elif isinstance(options, ReadOptions):
            _validate_analysis_step(step, options, self._runs)
        elif step.kind.accepts_data_without_runs:
            _execute_without_side_effects(step, options)
        self._validate_outputs(step, options)

    def _plan_model_step(self, step: Step, options: Any) -> None:
        options = replace(options, max_cost=find_lowest_limit(options.max_cost, self._max_cost))
        models = (*parse_list(options.model), *parse_list(options.escalate))
        if not any(_is_untrained(model, options.base_directory) for model in models):
            planned_runs = self._preview_requests(options, fraction=1)
            if step.creates_runs:
                self._runs.by_step[step] = planned_runs
            return
        self.is_complete = False
        for partial_options, fraction in self._iter_plannable_options(options):
            self._preview_requests(partial_options, fraction)

    def _plan_caption_step(self, options: CaptionOptions) -> None:
        from harness.commands.caption.command import preview_caption_requests

        if not self._is_pending_output(options.data):
            options = replace(options, max_cost=find_lowest_limit(options.max_cost, self._max_cost))
            self._add_cost_estimates(preview_caption_requests(options), options, fraction=1)

    def _is_pending_output(self, data: object) -> bool:
        """Return whether `data` is a file that does not exist yet, and that an earlier step will write."""
        path = Path(str(data))
        return path.resolve() in self._step_by_output_path and not path.exists()

    def _iter_plannable_options(self, options: Any) -> Iterator[tuple[Any, float]]:
        """Yield the options of each part of a step that can be planned before its models are trained.

        Each comes with an upper bound on the fraction of its requests that will be sent.
        """
        base_directory = options.base_directory
        first_models, second_models = parse_list(options.model), parse_list(options.escalate)
        if not second_models:
            if available := [model for model in first_models if not _is_untrained(model, base_directory)]:
                yield replace(options, model=available), 1
            return
        fraction = max(spec.fraction for spec in build_escalation_specs(options) if spec)
        available = [model for model in second_models if not _is_untrained(model, base_directory)]
        if not available:
            return
        second_stage = replace(options, model=available, escalate=None, share=None, map=())
        if isinstance(second_stage, RepeatOptions):
            second_stage = replace(second_stage, seeds=1)
        seed_by_path = {run.path: run.seed for run in self._runs.all_runs}
        seeds = [
            seed_by_path.get(resolve_path(model, base_directory), options.seed) for model in first_models
        ]
        for seed, model_count in Counter(seeds).items():
            # Each first model may escalate different samples.
            yield replace(second_stage, seed=seed), min(model_count * fraction, 1)

    def _preview_requests(self, options: Any, fraction: float) -> list[StudyRun]:
        """Add the cost of `fraction` of the requests for `options`, and return the runs that they create."""
        if isinstance(options, PredictOptions):
            if not self._is_pending_output(options.data):
                self._add_cost_estimates(preview_predict_requests(options), options, fraction)
            return []
        planned_runs, queues = preview_runs(options)
        self._add_cost_estimates(queues, options, fraction)
        return [StudyRun.from_planned_run(run) for run in planned_runs]

    def _add_cost_estimates(
        self, queues: Iterable[RequestQueue], options: InferenceOptions, fraction: float
    ) -> None:
        """Add the cost of `fraction` of the pending requests, except those that an earlier step sends."""
        for queue in queues:
            for key in self._planned_request_keys.intersection(queue.pending):
                del queue.pending[key]
                queue.cached_count += 1
            self._has_pending_requests |= bool(queue.pending)
            if fraction == 1:
                self._planned_request_keys.update(queue.pending)
            if queue.pending and not self._dry_run:
                from harness.inference.dispatcher import connect_providers

                connect_providers([queue], build_scheduler_config(options))
            for estimate in estimate_costs([queue], options.batch):
                self._estimates_by_model[estimate.model].append(scale_cost_estimate(estimate, fraction))

    def _validate_outputs(self, step: Step, options: Options) -> None:
        check_outputs(options, dry_run=self._dry_run)
        paths_by_option = get_output_paths(options)
        if isinstance(options, PredictOptions) and (output_path := resolve_output_path(options, "labelled")):
            paths_by_option["output"] = [output_path]  # `predict` also has a default output path.
        for option, paths in paths_by_option.items():
            for path in paths:
                first_step = self._step_by_output_path.setdefault(path.resolve(), step)
                if first_step is not step:
                    display_path = strip_base_directory(path, step.base_directory)
                    raise InputError(
                        f"{first_step} also writes {display_path}. Give each step a different `{option}`."
                    )
        # The previews of `predict` and `caption` check their outputs. A study that only reads stored runs is
        # free, and may reproduce its files exactly, so those are checked when they are written.
        if not isinstance(options, PredictOptions | CaptionOptions) and self._has_pending_work():
            for path in chain.from_iterable(paths_by_option.values()):
                OverwritePolicy(options).check_replaceable(path)

    def _has_pending_work(self) -> bool:
        """Return whether any step validated so far would send requests or train a model."""
        paths = (run.path for step, runs in self._runs.by_step.items() if step.has_model for run in runs)
        return self._has_pending_requests or not are_runs_complete(paths)


def find_lowest_limit(*limits: float | None) -> float | None:
    """Return the minimum of `limits`, in which None means no limit."""
    return min((limit for limit in limits if limit is not None), default=None)


def _is_untrained(model: object, base_directory: Path) -> bool:
    """Return whether `model` refers to a step's model whose weights do not exist yet."""
    if not isinstance(model, Path):  # Only a reference to a step is resolved to a Path.
        return False
    run_directory = resolve_path(model, base_directory)
    if not is_run_directory(run_directory):
        return True
    model_directory = read_manifest(run_directory).provenance.model_directory
    return not (model_directory and model_directory.exists())


def _execute_without_side_effects(step: Step, options: Any) -> None:
    """Validate a free step by executing it without its runs and its output files."""
    if step.accepts_keyword("sources") and not build_data_spec(options).is_given:
        return  # The data comes from the runs, which may not exist yet.
    empty_values = {"sources": (), "output": None, "export": None}
    overrides = {key: value for key, value in empty_values.items() if step.accepts_keyword(key)}
    execute_command(step.command, replace(options, **overrides))


def _validate_analysis_step(step: Step, options: ReadOptions, study_runs: StudyRuns) -> None:
    """Raise InputError if a step that reads runs would fail on the planned runs."""
    query, metric = build_run_query(options), build_scoring_spec(options).metric
    for keyword in filter(step.accepts_keyword, SOURCE_KEYWORDS):
        planned_runs = _find_planned_runs(getattr(options, keyword), step, study_runs)
        if not planned_runs:
            continue
        runs = _filter_runs(planned_runs, query)
        splits = list(dict.fromkeys(run.split for run in runs if run.split))
        validate_metric_label(metric, splits)
        for split in splits:
            validate_slices(split, query)
        if isinstance(options, AblateOptions) and len({run.system.context for run in runs}) < 2:
            raise InputError(
                "All of its runs have the same context, so there is nothing to compare. Give this step a "
                "`model` to run with the other contexts."
            )
        if isinstance(options, CompareOptions):
            _validate_comparison_side(runs, options, is_side_a=keyword == "a")


def _plan_ensemble_runs(step: Step, options: EnsembleOptions, study_runs: StudyRuns) -> list[StudyRun]:
    """Return the runs that an `ensemble` step will create, or a placeholder if its members are unknown.

    If a member is a prompted model, the actual path will differ: it depends on the model snapshot that the
    server reports.
    """
    planned_runs = _find_planned_runs(options.sources, step, study_runs)
    if not planned_runs:
        placeholder_path = Path(options.runs_dir, f"ensemble-of-step-{step.number}")
        return [StudyRun(placeholder_path, build_ensemble_system(()), seed=0, tasks=(), split=None)]
    query = build_base_run_query(options)
    requested_tasks = {task.casefold() for task in query.samples.tasks}
    member_groups: dict[object, list[StudyRun]] = defaultdict(list)
    for run in _filter_runs(planned_runs, query):
        if not (run.system.can_join_ensemble and run.split):
            continue
        _require_probabilities(run.system, "Name other runs in `sources`")
        split = run.split if run.split.limit else run.split.subsample(options.limit)
        tasks = tuple(task for task in run.tasks if not requested_tasks or task.casefold() in requested_tasks)
        if tasks:
            member_groups[split.fingerprint, *sorted(tasks)].append(run._replace(split=split, tasks=tasks))
    if min(map(len, member_groups.values()), default=0) < 2:
        raise InputError(
            "An ensemble needs at least two runs on the same samples and tasks. Name them in `sources`, or "
            "add `seeds`."
        )
    store = RunStore(Path(options.runs_dir))
    return [_plan_ensemble_run(members, store) for members in member_groups.values()]


def _plan_ensemble_run(members: Sequence[StudyRun], store: RunStore) -> StudyRun:
    system = build_ensemble_system(EnsembleMember(member.system, member.seed) for member in members)
    seed = min(member.seed for member in members)
    split, tasks = members[0].split, members[0].tasks
    assert split
    return StudyRun.from_planned_run(RunWriter(store, system, seed, split, tasks, ""))


def _find_planned_runs(sources: Sources, step: Step, study_runs: StudyRuns) -> list[StudyRun]:
    """Return the runs of `sources`, or none if they include a file or a run that cannot be planned yet."""
    runs_by_path = {run.path: run for run in study_runs.all_runs if run.split}
    paths = flatten_source_paths(sources)
    if study_runs.has_dependencies_of(step) and all(path in runs_by_path for path in paths):
        return [runs_by_path[path] for path in dict.fromkeys(paths)]
    return []


def _filter_runs(runs: Sequence[StudyRun], query: RunQuery) -> list[StudyRun]:
    """Return the runs whose split matches `query`, or raise InputError if there is none."""
    benchmark_name, samples = resolve_benchmark_name(query.data), query.samples
    requested_tasks = {task.casefold() for task in samples.tasks}

    def is_match(split: Split) -> bool:
        tasks = {task.casefold() for task in split.benchmark.tasks}
        return (
            benchmark_name in (None, split.benchmark.name)
            and samples.split in (None, split.name)
            and (not samples.limit or split.limit in (None, samples.limit))
            and (not requested_tasks or not requested_tasks.isdisjoint(tasks))
        )

    if matching_runs := [run for run in runs if run.split and is_match(run.split)]:
        return matching_runs
    split_names = quote_values(dict.fromkeys(str(run.split) for run in runs), 3)
    raise InputError(
        f"None of its runs matches; they are on {split_names}. "
        "Correct its `benchmark`, `data`, `task`, `split` or `limit`."
    )


def _validate_comparison_side(runs: Sequence[StudyRun], options: CompareOptions, *, is_side_a: bool) -> None:
    run_by_group = {(run.system.key, options.limit or str(run.split)): run for run in runs}
    if len(run_by_group) > 1 and not options.pool_prompts:
        names = quote_values((run.path.name for run in run_by_group.values()), 2)
        raise InputError(
            f"One side of the comparison has several systems, such as {names}. "
            "Put the intended system in a separate step, and refer to it by its `name`."
        )
    if options.cascade and is_side_a:
        _require_probabilities(runs[0].system, "Make `a` a trained model")


def _require_probabilities(system: System, hint: str) -> None:
    if system.escalation or (system.prompt and system.prompt.decode != "score"):
        raise InputError(f'{system.name} gives no probabilities. {hint}, or add decode = "score".')
