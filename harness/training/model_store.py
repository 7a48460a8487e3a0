"""A trained model's directory: model.json, the hashes of its texts, and a subdirectory per classifier."""

import glob
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from itertools import chain
from pathlib import Path

from harness.core.benchmark import Benchmark
from harness.core.errors import HarnessError, InputError, require_known_format, summarize_error
from harness.core.files import format_relative_path, read_json, write_json
from harness.core.protocols import JsonDict
from harness.core.system import ENSEMBLE_METHOD, System, deserialize_system, serialize_without_defaults
from harness.data.dataset import Dataset
from harness.data.label_map import LabelMap
from harness.data.split import Split
from harness.metrics.calibration import Calibration
from harness.storage.manifest import is_run_directory, read_manifest, serialize_benchmark
from harness.storage.migrations import FORMAT1_MODEL_DIRECTORY
from harness.storage.run_store import TRAINED_MODELS_DIRECTORY
from harness.training.classifier import import_recipe_module
from harness.training.fitted_model import EnsembleModel, FittedModel, LoadedModel, TaskClassifier
from harness.training.seen_texts import SeenTexts
from harness.training.training_data import TrainingData

MODEL_FORMAT_VERSION = 2
MODEL_FILENAME = "model.json"


def is_model_directory(directory: Path) -> bool:
    return (directory / MODEL_FILENAME).is_file()


def is_run_or_saved_model(path: Path) -> bool:
    """Return whether `path` is a run or a model that harness saved.

    Third-party weights may also have a model.json, and are recognized by their config.json.
    """
    return is_run_directory(path) or (is_model_directory(path) and not (path / "config.json").exists())


def resolve_model_directory(path: Path) -> Path:
    """Return the model directory of the run at `path`, or `path` itself if it is not a run."""
    if not is_run_directory(path):
        return path
    directory = read_manifest(path).provenance.model_directory
    if directory is None or (directory.is_dir() and not is_model_directory(directory)):
        raise InputError(
            f"{path} holds no trained model. Give the directory of a finished `harness train`, or of an "
            "ensemble of trained models only."
        )
    if not directory.is_dir():
        raise InputError(
            f"The model of {path} is no longer in {directory}. Give --model that directory's new path, "
            "or train it again."
        )
    return directory


def write_model(model: FittedModel, loaded: LoadedModel, directory: Path) -> None:
    """Write the seen texts and model.json. Call it last, since model.json marks a model as complete."""
    assert model.system.training and model.seen_texts
    model.seen_texts.save(directory)
    stored = _serialize_model(
        model.system.training.recipe, model.system, model.seed, model.benchmark, model.tasks
    )
    stored |= {
        "parts": len(loaded.classifiers),
        "calibration": {task: asdict(calibration) for task, calibration in loaded.calibration.items()},
        "training": loaded.log,
    }
    write_json(directory / MODEL_FILENAME, stored)


def write_ensemble_model(
    directory: Path,
    system: System,
    seed: int,
    benchmark: Benchmark,
    tasks: Sequence[str],
    member_directories: Sequence[Path],
) -> None:
    """Write a model.json that refers to `member_directories`, which are in the order of `system.members`."""
    paths = [format_relative_path(member.resolve(), directory.resolve()) for member in member_directories]
    stored = _serialize_model(ENSEMBLE_METHOD, system, seed, benchmark, tasks) | {"members": paths}
    write_json(directory / MODEL_FILENAME, stored)


def _serialize_model(
    kind: str, system: System, seed: int, benchmark: Benchmark, tasks: Sequence[str]
) -> JsonDict:
    return {
        "format": MODEL_FORMAT_VERSION,
        "kind": kind,
        "system": serialize_without_defaults(system),
        "seed": seed,
        "tasks": tasks,
        "benchmark": serialize_benchmark(benchmark),
    }


def read_model(directory: Path) -> FittedModel:
    """Return the description of the model in `directory`, without loading its weights."""
    with _translate_load_errors(directory):
        stored = _read_model_file(directory)
        if stored["format"] == 1:  # the model is inside a run, whose manifest describes it
            manifest = read_manifest(directory.parent)
            load = partial(load_model, directory, manifest.tasks)
            benchmark = manifest.split_identity.benchmark
            return FittedModel(
                manifest.system, manifest.seed, benchmark, manifest.tasks, load, directory=directory
            )
        system, tasks = deserialize_system(stored["system"]), tuple(stored["tasks"])
        seed, benchmark = stored["seed"], Benchmark.model_validate(stored["benchmark"])
        if stored["kind"] != ENSEMBLE_METHOD:
            load = partial(load_model, directory, tasks)
            seen_texts = SeenTexts.load(directory)
            return FittedModel(system, seed, benchmark, tasks, load, seen_texts, directory=directory)
        members = tuple(
            _read_ensemble_member(directory, path).with_label_map(
                LabelMap(tuple(member.system.label_map.items()))
            )
            for path, member in zip(stored["members"], system.members, strict=True)
        )
        return EnsembleModel(
            system,
            seed,
            benchmark,
            tasks,
            load=lambda: LoadedModel([], directory=directory, members=[member.load() for member in members]),
            members=members,
        )


def _read_ensemble_member(ensemble_directory: Path, path: str) -> FittedModel:
    directory = (ensemble_directory / path).resolve()
    for candidate in chain([directory], _iter_moved_directories(directory, ensemble_directory)):
        if is_model_directory(candidate):
            return read_model(candidate)
    raise InputError(
        f"The ensemble {ensemble_directory} needs the model {directory}. Put it there, or train it again."
    )


def _iter_moved_directories(model_directory: Path, ensemble_directory: Path) -> Iterator[Path]:
    """Yield the directories to which `remove_run` may have moved a format-1 model from inside its run."""
    run_directory = model_directory.parent
    pattern = f"{glob.escape(run_directory.name)}-????/{FORMAT1_MODEL_DIRECTORY}"
    for parent in (run_directory.parent / TRAINED_MODELS_DIRECTORY, ensemble_directory.resolve().parent):
        yield from sorted(parent.glob(pattern))


def load_model(directory: Path, tasks: Sequence[str]) -> LoadedModel:
    """Return the model in `directory` with its weights. `tasks` are those that it was trained for."""
    with _translate_load_errors(directory):
        stored = _read_model_file(directory)
        task_groups = [tasks] if stored["parts"] == 1 else [[task] for task in tasks]
        load = import_recipe_module(stored["kind"]).load
        classifiers = [
            TaskClassifier(group, load(directory / str(index))) for index, group in enumerate(task_groups)
        ]
        calibration = {task: Calibration(**parameters) for task, parameters in stored["calibration"].items()}
        return LoadedModel(classifiers, calibration, stored["training"], directory)


def recover_seen_texts(model: FittedModel, dataset: Dataset) -> FittedModel:
    """Return `model` with `seen_texts`, which format 1 did not store, if `dataset` has the same rows."""
    if isinstance(model, EnsembleModel):
        return replace(model, members=tuple(recover_seen_texts(member, dataset) for member in model.members))
    training = model.system.training
    if training and model.seen_texts is None:
        with suppress(InputError):  # `dataset` may have no training split.
            data = TrainingData.from_dataset(dataset)
            if training.trained_on.endswith(f"-{data.hash}"):
                return replace(model, seen_texts=data.seen_texts)
    return model


def has_unchecked_overlap(model: FittedModel, full_split: Split | None) -> bool:
    """Return whether a saved model, or any member of it, may have unrecorded training texts in `full_split`.

    `full_split` is None for new rows. The split of a format-1 model's own run was excluded from its training.
    """
    if isinstance(model, EnsembleModel):
        return any(has_unchecked_overlap(member, full_split) for member in model.members)
    if model.seen_texts is not None:
        return False
    if full_split is None or model.directory is None or not is_run_directory(model.directory.parent):
        return True
    identity = read_manifest(model.directory.parent).split_identity
    return full_split.subsample(identity.limit).fingerprint != identity.fingerprint


def _read_model_file(directory: Path) -> JsonDict:
    stored: JsonDict = read_json(directory / MODEL_FILENAME)
    require_known_format(directory, "model", stored["format"], MODEL_FORMAT_VERSION)
    return stored


@contextmanager
def _translate_load_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except HarnessError:
        raise
    except Exception as error:  # each library that reads weights has its own exception types
        raise InputError(
            f"The model in {directory} does not load ({summarize_error(error)}). Remove the directory and "
            "train again."
        ) from None
