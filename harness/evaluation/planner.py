"""Turns a sweep's trials into predictors. The options are validated here, before any request is sent."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path

from harness.core.benchmark import Benchmark
from harness.core.capabilities import format_setting_flag
from harness.core.config import (
    DataSpec,
    ModelSpec,
    PerturbationSpec,
    RecipeSpec,
    RowFilter,
    SampleSpec,
    Trial,
)
from harness.core.console import warn_once
from harness.core.errors import InputError
from harness.core.model_reference import ModelReference, resolve_model_reference
from harness.core.paths import resolve_path
from harness.core.recipes import find_recipe_name
from harness.data.dataset import Dataset, open_dataset
from harness.data.label_map import LabelMap
from harness.evaluation.cascade import CascadePredictor
from harness.evaluation.predictors import FittedPredictor, Predictor, PromptedPredictor
from harness.evaluation.session import Session
from harness.evaluation.unsupported_settings import (
    UnsupportedSettings,
    build_first_stage_trial,
    build_second_stage_trial,
    drop_trial_settings,
    find_unsupported_by_trained_model,
    get_likely_unsupported_settings,
    load_with_supported_settings,
    reject_unsupported_cascade_settings,
    reject_unsupported_settings,
)
from harness.inference.model_registry import (
    PromptedModel,
    require_isolated_api_keys,
    resolve_model_name,
    resolve_second_model_server,
)
from harness.prompting.prompt_builder import PromptBuilderFactory
from harness.tasks import create_task_kind
from harness.training.fitted_model import FittedModel, wrap_pretrained_classifier
from harness.training.model_store import (
    has_unchecked_overlap,
    is_run_or_saved_model,
    read_model,
    recover_seen_texts,
    resolve_model_directory,
)
from harness.training.trainer import Trainer, find_unused_settings, get_recipe_name
from harness.training.training_data import TrainingData


@dataclass(frozen=True)
class PlannedRun:
    predictor: Predictor
    perturbation: PerturbationSpec | None
    not_applied: Mapping[str, str]  # the reason for each flag that is not applied to this run


@dataclass(frozen=True)
class _ResolvedModel:
    """An existing model with its trials. Exactly one of the last three fields is set."""

    trials: Sequence[Trial]
    unsupported: UnsupportedSettings
    saved_directory: Path | None = None  # of a model that `harness train` or `harness ensemble` saved
    pretrained_classifier: ModelReference | None = None
    prompted_model: PromptedModel | None = None

    @property
    def label_map(self) -> LabelMap:
        spec = self.trials[0].model
        assert isinstance(spec, ModelSpec)
        return LabelMap(spec.label_map)


class Planner:
    """Creates the predictors of one command.

    `checkpoint_directory` is given when the predictors label new rows, as in `predict` and `serve`. A trained
    model then needs no labelled data, and checkpoints its outputs every `chunk_size` rows.
    """

    def __init__(
        self,
        data: DataSpec,
        samples: SampleSpec,
        session: Session,
        checkpoint_directory: Path | None = None,
        chunk_size: int | None = None,
    ) -> None:
        self._data_spec = data
        self._sample_spec = samples
        self._session = session
        self._chunk_size = chunk_size
        self._checkpoint_directory = checkpoint_directory
        self._benchmark_override: Benchmark | None = None  # replaces a trained model's benchmark
        self._get_training_data = functools.cache(self._load_training_data)

    @cached_property
    def dataset(self) -> Dataset:
        return open_dataset(self._data_spec)

    def plan(self, trials: Sequence[Trial]) -> list[PlannedRun]:
        """Return the runs of `trials`, in which the trials of one model must be adjacent."""
        trial_groups = [list(group) for _, group in groupby(trials, lambda trial: trial.model)]
        if isinstance(trials[0].model, RecipeSpec):
            return [run for group in trial_groups for run in self._plan_training(group)]

        if trials[0].escalation:
            trials = [_resolve_second_stage_server(trial) for trial in trials]
            require_isolated_api_keys(spec for trial in trials for spec in _list_unsaved_models(trial))
            return [self._plan_cascade(trial) for trial in trials]

        require_isolated_api_keys(spec for group in trial_groups for spec in _list_unsaved_models(group[0]))
        models = [self._resolve_model(group) for group in trial_groups]
        reject_unsupported_settings([model.unsupported for model in models])
        models = [_drop_likely_unsupported_settings(model, models) for model in models]
        return [run for model in models for run in self._plan_existing_model(model)]

    @cached_property
    def _tasks(self) -> tuple[str, ...]:
        return self.dataset.benchmark.resolve_task_names(self._sample_spec.tasks)

    @property
    def _split_name(self) -> str:
        return self._sample_spec.split or "test"

    @property
    def _labels_new_rows(self) -> bool:
        return self._checkpoint_directory is not None

    @cached_property
    def _prompt_factory(self) -> PromptBuilderFactory:
        return PromptBuilderFactory(
            self.dataset, self._split_name, self._sample_spec.limit, self._session.prompt_cache_budget
        )

    def _plan_training(self, trials: Sequence[Trial]) -> list[PlannedRun]:
        """Return the runs of one recipe. Each model is trained when its predictions are first needed."""
        spec, dataset = trials[0].model, self.dataset
        assert isinstance(spec, RecipeSpec)
        not_applied = {
            format_setting_flag(name): f"{get_recipe_name(spec)} has no such setting"
            for name in find_unused_settings(spec)
        }
        data = self._get_training_data(spec.row_filters)
        if spec.train_size and spec.train_size >= len(data.train):
            warn_once(
                f"There are {len(data.train):,} training rows, so --train-size {spec.train_size} uses all of "
                "them."
            )
        planned_runs = []
        for trial in trials:
            context = dataset.benchmark.resolve_context_fields(trial.context)
            model = Trainer(spec, context, trial.seed, self._tasks, data, self._session.run_store).model
            predictor = FittedPredictor(model, dataset.benchmark, self._tasks, dataset.text_column)
            planned_runs.append(PlannedRun(predictor, trial.perturbation, not_applied))
        return planned_runs

    def _load_training_data(self, row_filters: tuple[RowFilter, ...]) -> TrainingData:
        data = TrainingData.from_dataset(self.dataset, row_filters)
        if data.excluded_duplicate_count:
            warn_once(
                f"Excluded {data.excluded_duplicate_count:,} training rows whose text is also in the "
                "validation or test split."
            )
        if row_filters:
            warn_once(
                f"--train-where keeps {len(data.train):,} training and "
                f"{len(data.validation):,} validation rows."
            )
        return data

    def _plan_cascade(self, trial: Trial) -> PlannedRun:
        assert trial.escalation
        first_model = self._resolve_model([build_first_stage_trial(trial)])
        is_first_prompted = first_model.prompted_model is not None
        if is_first_prompted and "decode" in first_model.unsupported:
            raise InputError(
                f"{first_model.unsupported['decode'].reason}, and a cascade's first model must give "
                "probabilities. Set --model to a trained run, or to a model that supports --decode score."
            )
        if self._labels_new_rows:
            self._select_cascade_benchmark(first_model, trial)
        first_predictor = self._plan_existing_model(first_model)[0].predictor

        second_trial = build_second_stage_trial(trial, first_predictor.seed, is_first_prompted)
        second_model = self._resolve_model([second_trial])
        reject_unsupported_cascade_settings(first_model.unsupported, second_model.unsupported)
        second_predictor = self._plan_existing_model(second_model)[0].predictor

        cascade = CascadePredictor(first_predictor, second_predictor, trial.escalation.fraction)
        not_applied = {}
        if "seed" in first_model.unsupported:
            not_applied["--seed"] = "a cascade uses the seed of its trained model"
        return PlannedRun(cascade, trial.perturbation, not_applied)

    def _select_cascade_benchmark(self, first_model: _ResolvedModel, trial: Trial) -> None:
        """Make both stages label new rows for one benchmark: the given one, or else the first model's."""
        if not (first_model.prompted_model or self._data_spec.is_given):
            if trial.prompt.shots:
                raise InputError(
                    "--shots needs few-shot examples. Pass their data with --labelled or --benchmark."
                )
            first_predictor = self._plan_existing_model(first_model)[0].predictor
            self.dataset = Dataset(first_predictor.benchmark, None)
        self._benchmark_override = self.dataset.benchmark

    def _resolve_model(self, trials: Sequence[Trial]) -> _ResolvedModel:
        """Return the model of `trials` as a saved model, a pretrained classifier or a prompted model."""
        spec = trials[0].model
        assert isinstance(spec, ModelSpec)
        base_directory = spec.settings.base_directory
        if _is_saved_model(spec):
            directory = resolve_model_directory(resolve_path(str(spec.source), base_directory))
            unsupported = find_unsupported_by_trained_model(read_model(directory), trials)
            return _ResolvedModel(trials, unsupported, saved_directory=directory)

        if isinstance(spec.source, str | Path):
            provider, name = resolve_model_name(spec.source, spec.settings.base_url, base_directory)
            is_recipe_name = provider is None and find_recipe_name(name)
            if is_recipe_name and not resolve_path(name, base_directory).is_dir():
                raise InputError(f"{name} must be trained first. Run `harness train --model {name}`.")
            if provider in (None, "transformers"):
                reference = resolve_model_reference(name, base_directory)
                if reference.is_classifier:
                    classifier = wrap_pretrained_classifier(reference, (), spec.settings.dtype)
                    unsupported = find_unsupported_by_trained_model(classifier, trials)
                    return _ResolvedModel(trials, unsupported, pretrained_classifier=reference)

        prompted_model, unsupported = load_with_supported_settings(trials[0])
        return _ResolvedModel(trials, unsupported, prompted_model=prompted_model)

    def _plan_existing_model(self, model: _ResolvedModel) -> list[PlannedRun]:
        """Return one run per trial, or one per perturbation for a saved model, which nothing else varies."""
        not_applied = {
            format_setting_flag(setting): error.reason for setting, error in model.unsupported.items()
        }
        if "--calibrate" in not_applied:
            not_applied.pop("--decode", None)  # --calibrate implies --decode score.
        if model.saved_directory:
            predictor = self._load_saved_predictor(model.saved_directory, model.label_map)
            perturbations = dict.fromkeys(trial.perturbation for trial in model.trials)
            return [PlannedRun(predictor, perturbation, not_applied) for perturbation in perturbations]
        create_predictor = (
            self._create_prompted_predictor if model.prompted_model else self._create_pretrained_predictor
        )
        return [
            PlannedRun(create_predictor(model, trial), trial.perturbation, not_applied)
            for trial in model.trials
        ]

    def _create_prompted_predictor(self, model: _ResolvedModel, trial: Trial) -> Predictor:
        assert model.prompted_model
        context = self.dataset.benchmark.resolve_context_fields(trial.context)
        trial = drop_trial_settings(trial, model.unsupported)
        self._prompt_factory.load_template(trial.prompt.template)  # An invalid template raises here.
        return PromptedPredictor(
            model.prompted_model, trial, context, self._tasks, self._prompt_factory, self._session.cache
        )

    def _create_pretrained_predictor(self, model: _ResolvedModel, trial: Trial) -> Predictor:
        assert model.pretrained_classifier and isinstance(trial.model, ModelSpec)
        context: tuple[str, ...] = ()
        if not self._labels_new_rows:
            context = self.dataset.benchmark.resolve_context_fields(trial.context)
        dtype = "auto" if "dtype" in model.unsupported else trial.model.settings.dtype
        classifier = wrap_pretrained_classifier(model.pretrained_classifier, context, dtype)
        classifier = classifier.with_label_map(model.label_map)
        if self._labels_new_rows:
            return self._create_predictor_for_new_rows(classifier)
        return self._create_predictor_for_evaluation(classifier)

    def _load_saved_predictor(self, directory: Path, label_map: LabelMap) -> FittedPredictor:
        model = read_model(directory).with_label_map(label_map)
        if self._labels_new_rows:
            if self._data_spec.is_given and has_unchecked_overlap(model, None):
                model = recover_seen_texts(model, self.dataset)
            is_overlap_unchecked = has_unchecked_overlap(model, None)
            return self._create_predictor_for_new_rows(model, is_overlap_unchecked=is_overlap_unchecked)
        model = recover_seen_texts(model, self.dataset)
        split = self.dataset.load_split(self._split_name)
        is_overlap_unchecked = has_unchecked_overlap(model, split)
        return self._create_predictor_for_evaluation(model, is_overlap_unchecked=is_overlap_unchecked)

    def _create_predictor_for_evaluation(
        self, model: FittedModel, *, is_overlap_unchecked: bool = False
    ) -> FittedPredictor:
        benchmark, text_column = self.dataset.benchmark, self.dataset.text_column
        model.label_map.validate_targets([create_task_kind(benchmark, task) for task in self._tasks])
        return FittedPredictor(
            model, benchmark, self._tasks, text_column, is_overlap_unchecked=is_overlap_unchecked
        )

    def _create_predictor_for_new_rows(
        self, model: FittedModel, *, is_overlap_unchecked: bool = False
    ) -> FittedPredictor:
        assert self._checkpoint_directory
        benchmark = self._benchmark_override or model.mapped_benchmark
        tasks = benchmark.resolve_task_names(self._sample_spec.tasks)
        directory_name = f"{self._checkpoint_directory.name}-{model.system.key[:12]}-{model.seed}"
        return FittedPredictor(
            model,
            benchmark,
            tasks,
            text_column=None,
            is_overlap_unchecked=is_overlap_unchecked,
            checkpoint_directory=self._checkpoint_directory.with_name(directory_name),
            chunk_size=self._chunk_size,
        )


def _is_saved_model(spec: ModelSpec) -> bool:
    if not isinstance(spec.source, str | Path):
        return False
    return is_run_or_saved_model(resolve_path(spec.source, spec.settings.base_directory))


def _list_unsaved_models(trial: Trial) -> list[ModelSpec]:
    """Return the trial's models that are not saved on disk, which are those that may use a server."""
    assert isinstance(trial.model, ModelSpec)
    specs = [trial.model, trial.escalation.model] if trial.escalation else [trial.model]
    return [spec for spec in specs if not _is_saved_model(spec)]


def _resolve_second_stage_server(trial: Trial) -> Trial:
    """Return `trial` with the --base-url and --api-key-env that apply to its --escalate model."""
    assert trial.escalation
    match _list_unsaved_models(trial):
        case [first_spec, second_spec]:
            second_spec = resolve_second_model_server(first_spec, second_spec, "--escalate")
            return replace(trial, escalation=replace(trial.escalation, model=second_spec))
    return trial


def _drop_likely_unsupported_settings(
    model: _ResolvedModel, all_models: Sequence[_ResolvedModel]
) -> _ResolvedModel:
    """Return `model` without the settings that it is likely to reject and that another model supports.

    If no other model supports such a setting, it is sent anyway, since the user may know that it works.
    """
    if model.prompted_model is None:
        return model
    likely_unsupported = get_likely_unsupported_settings(model.prompted_model).keys()
    supported_by_other_models: set[str] = set()
    for other_model in all_models:
        if other_model.prompted_model:
            rejected = {
                *other_model.unsupported,
                *get_likely_unsupported_settings(other_model.prompted_model),
            }
            supported_by_other_models |= likely_unsupported - rejected
    if not supported_by_other_models:
        return model
    prompted_model, unsupported = load_with_supported_settings(model.trials[0], supported_by_other_models)
    return replace(model, prompted_model=prompted_model, unsupported=unsupported)
