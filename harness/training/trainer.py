"""Training of a recipe into the runs directory. A model is trained once, whatever it is scored on."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path

from harness.core.config import RecipeSpec, TrainingConfig
from harness.core.errors import InputError
from harness.core.files import read_json, write_json
from harness.core.model_reference import resolve_model_reference
from harness.core.paths import resolve_path
from harness.core.recipes import RECIPES, Recipe, find_recipe_name
from harness.core.serialization import hash_json
from harness.core.system import (
    BASELINE_METHOD,
    MULTI_TASK_METHOD,
    SINGLE_TASK_METHOD,
    ModelId,
    System,
    TrainingIdentity,
)
from harness.data.perturbations import load_perturbation
from harness.data.romanization import get_romanizer_version
from harness.metrics.calibration import Calibration
from harness.storage.migrations import FORMAT1_MODEL_DIRECTORY
from harness.storage.run_store import (
    TRAINED_MODELS_DIRECTORY,
    RunStore,
    build_run_directory_name,
    lock_directories,
)
from harness.training.classifier import Classifier, ClassifierInputs, FitRequest, import_recipe_module
from harness.training.estimators.word_vectors import is_word_vector_file
from harness.training.fitted_model import FittedModel, LoadedModel, TaskClassifier
from harness.training.model_store import is_model_directory, load_model, write_model
from harness.training.training_data import TrainingData, augment_split, resolve_copy_counts

_LOG_FILENAME = "log.json"  # written last, so it marks a classifier as complete


def get_recipe_name(spec: RecipeSpec) -> str:
    """Return the key in RECIPES. A `spec.model` that is not a recipe's name is a pretrained encoder."""
    return find_recipe_name(spec.model) or ("frozen" if spec.freeze_encoder else "encoder")


def find_unused_settings(spec: RecipeSpec) -> list[str]:
    """Return the names of the settings that differ from their defaults and that the recipe does not use."""
    changed_settings = [
        field.name
        for field in fields(TrainingConfig)
        if getattr(spec.training_config, field.name) != field.default
    ]
    changed_settings += [name for name in ("augment", "embeddings") if getattr(spec, name)]
    supported_settings = RECIPES[get_recipe_name(spec)].supported_settings
    unused_settings = [name for name in changed_settings if name not in supported_settings]
    if spec.freeze_encoder and find_recipe_name(spec.model):
        unused_settings.append("frozen")
    return unused_settings


@dataclass(frozen=True, eq=False)
class Trainer:
    """Trains the model of one recipe, context and seed, or loads it if it is already stored."""

    spec: RecipeSpec
    context: tuple[str, ...]
    seed: int
    tasks: tuple[str, ...]
    data: TrainingData
    run_store: RunStore

    @cached_property
    def model(self) -> FittedModel:
        """The model, which is trained on its first `load`. Its inputs are validated here, before that."""
        for split in (self.data.train, self.data.validation):
            split.require_context(self.context)
        self._subsampled_data.require_enough_rows(self.tasks)
        return FittedModel(
            self._build_system(),
            self.seed,
            self.data.train.benchmark,
            self.tasks,
            load=self._load_or_train,
            seen_texts=self.data.seen_texts,
        )

    @property
    def _train_size(self) -> int | None:
        """The value of --train-size, or None if it selects every row."""
        size = self.spec.train_size
        return size if size and size < len(self.data.train) else None

    @cached_property
    def _subsampled_data(self) -> TrainingData:
        return self.data.subsample(self._train_size, self.seed, self.tasks) if self._train_size else self.data

    @property
    def _recipe(self) -> Recipe:
        return RECIPES[get_recipe_name(self.spec)]

    @cached_property
    def _effective_spec(self) -> RecipeSpec:
        """`spec`, with defaults in place of the settings that the recipe does not support."""
        spec, supported = self.spec, self._recipe.supported_settings
        settings = {name: value for name, value in vars(spec.training_config).items() if name in supported}
        augment = spec.augment if "augment" in supported else ()
        embeddings = spec.embeddings if "embeddings" in supported else None
        return RecipeSpec(
            spec.model, TrainingConfig(**settings), augment, embeddings, base_directory=spec.base_directory
        )

    @cached_property
    def _copies_by_label(self) -> dict[str, int]:
        if not self._effective_spec.augment:
            return {}
        return resolve_copy_counts(self.data.train, self.tasks, self.spec.copies_by_label)

    def _build_system(self) -> System:
        spec, recipe_name = self._effective_spec, get_recipe_name(self.spec)
        import_recipe_module(recipe_name)  # raises InputError if an extra is missing
        training = TrainingIdentity(
            recipe=recipe_name,
            trained_on=self.data.name,
            tuning=spec.training_config,
            augment="+".join(load_perturbation(name).name for name in spec.augment) or None,
            embeddings=_identify_embeddings(spec.embeddings, spec.base_directory)
            if spec.embeddings
            else None,
            train_size=self._train_size,
            copies=self._copies_by_label,
            where=tuple(sorted(set(self.data.train.slice_conditions))),
        )
        model_id, method = ModelId(recipe_name), BASELINE_METHOD
        if self._recipe.is_pretrained:
            revision = resolve_model_reference(spec.model, spec.base_directory).revision
            model_id = ModelId(spec.model, {"revision": revision})
            if self._recipe.is_neural:
                method = MULTI_TASK_METHOD if spec.training_config.multi_task else SINGLE_TASK_METHOD
        is_romanised = any(map(self.data.train.benchmark.is_derived_field, self.context))
        return System(
            model_id,
            method,
            self.context,
            self.data.text_column,
            training=training,
            romaniser=get_romanizer_version() if is_romanised else None,
        )

    def _load_or_train(self) -> LoadedModel:
        name = build_run_directory_name(self.model.benchmark.name, self.model.system, self.seed, self.tasks)
        directory = self.run_store.path / TRAINED_MODELS_DIRECTORY / name
        format1_directory = self._find_format1_model_directory()
        if format1_directory and is_model_directory(format1_directory) and not is_model_directory(directory):
            return load_model(format1_directory, self.tasks)
        with lock_directories([directory]):
            if is_model_directory(directory):
                return load_model(directory, self.tasks)
            if format1_directory and not directory.exists():
                shutil.copytree(format1_directory, directory)  # to resume from its checkpoint
            loaded_model = self._train(directory)
            write_model(self.model, loaded_model, directory)
            return loaded_model

    def _find_format1_model_directory(self) -> Path | None:
        """Return the model directory inside a matching format-1 run, preferring a complete model."""
        run_key = self.model.system.key, self.seed, self.tasks
        directories = [
            manifest.path / FORMAT1_MODEL_DIRECTORY
            for manifest in self.run_store.manifests
            if (manifest.system.key, manifest.seed, manifest.tasks) == run_key
        ]
        return max(filter(Path.is_dir, directories), key=is_model_directory, default=None)

    def _train(self, model_directory: Path) -> LoadedModel:
        """Return one classifier for all tasks, or one per task for a neural recipe without `multi_task`."""
        config = self._effective_spec.training_config
        task_groups: list[Sequence[str]] = [self.tasks]
        if self._recipe.is_neural and not config.multi_task:
            task_groups = [[task] for task in self.tasks]
        classifiers, log = [], {}
        calibration: dict[str, Calibration] = {}
        for index, tasks in enumerate(task_groups):
            directory = model_directory / str(index)
            classifier = self._load_or_fit_classifier(tasks, directory)
            classifiers.append(TaskClassifier(tasks, classifier))
            log["+".join(tasks)] = read_json(directory / _LOG_FILENAME)
            if config.offsets == "fitted" and "offsets" in self._recipe.supported_settings:
                calibration |= self._fit_calibration(classifier, tasks)
        return LoadedModel(classifiers, calibration, log, model_directory)

    def _fit_calibration(self, classifier: Classifier, tasks: Sequence[str]) -> dict[str, Calibration]:
        """Return each task's decision offsets, fitted on the validation split."""
        validation = self._subsampled_data.validation
        kinds = [validation.kinds[task] for task in tasks]
        outputs = classifier.predict_proba(ClassifierInputs.from_split(validation, self.context), kinds)
        return {
            task: kind.fit_calibration(validation.gold[task], probabilities)
            for task, kind, probabilities in zip(tasks, kinds, outputs, strict=True)
        }

    def _load_or_fit_classifier(self, tasks: Sequence[str], directory: Path) -> Classifier:
        spec, data = self._effective_spec, self._subsampled_data
        recipe_module = import_recipe_module(get_recipe_name(self.spec))
        if (directory / _LOG_FILENAME).exists():
            return recipe_module.load(directory)
        train = data.train
        row_counts = {"train": len(data.train), "validation": len(data.validation)}
        if spec.augment:
            perturbations = [load_perturbation(name) for name in spec.augment]
            train = augment_split(train, tasks, perturbations, self._copies_by_label, self.seed)
            row_counts["with_copies"] = len(train)
        request = FitRequest(
            model=spec.model,
            tasks=tasks,
            train=train,
            validation=data.validation,
            context_fields=self.context,
            config=spec.training_config,
            seed=self.seed,
            output_directory=directory,
            embeddings=spec.embeddings,
            base_directory=spec.base_directory,
            checkpoint_interval=self.spec.checkpoint_interval,
            log={"rows": row_counts},
        )
        classifier = recipe_module.fit(request)
        write_json(directory / _LOG_FILENAME, request.log)
        return classifier


def _identify_embeddings(embeddings: str, base_directory: Path) -> str:
    """Return the name of the encoder or word-vector file, with a hash that changes when it does."""
    path = resolve_path(embeddings, base_directory)
    if not is_word_vector_file(path):
        encoder = resolve_model_reference(embeddings, base_directory)
        return f"{Path(encoder.stored_name).name}-{encoder.revision[:8]}"
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path given to --embeddings.")
    return f"{path.name}-{hash_json([path.stat().st_size, path.stat().st_mtime_ns])[:8]}"
