"""The `Predictor` interface that the main loop uses, and its prompted and trained implementations.

A prompted model plans requests, and reads their responses from the cache once the session has sent them. A
trained model needs no requests and computes its outputs directly.
"""

import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np

from harness.core.array_types import BoolArray, FloatArray
from harness.core.benchmark import Benchmark
from harness.core.config import ModelSpec, Trial
from harness.core.console import warn_once
from harness.core.errors import InputError
from harness.core.files import write_atomically
from harness.core.protocols import Answer, Provider, Request
from harness.core.serialization import hash_json
from harness.core.system import (
    FEW_SHOT_METHOD,
    ZERO_SHOT_METHOD,
    ModelId,
    PromptIdentity,
    System,
    build_task_wordings,
)
from harness.data.split import Split
from harness.inference.model_registry import PromptedModel
from harness.inference.requests import RequestPlan, TaskRequestBuilder
from harness.inference.response_cache import ResponseCache
from harness.inference.stored_responses import StoredResponses
from harness.metrics.calibration import Calibration
from harness.prompting.prompt_builder import PromptBuilder, PromptBuilderFactory
from harness.storage.collector import PredictionCollector
from harness.storage.manifest import Provenance, get_library_versions
from harness.storage.predictions import TaskPredictions
from harness.storage.records import PredictorOutput, ResponseRecord
from harness.storage.run_writer import RunWriter
from harness.tasks import create_task_kind
from harness.training.fitted_model import FittedModel, LoadedModel

_TRAINING_LIBRARIES = ("numpy", "scikit-learn", "torch", "transformers")
_DEFAULT_CHUNK_SIZE = 20_000


class Predictor(Protocol):
    """A system that labels splits: a prompted model, a trained model or a cascade."""

    @property
    def system(self) -> System: ...

    @property
    def seed(self) -> int: ...

    @property
    def benchmark(self) -> Benchmark:
        """The benchmark that defines `tasks`."""

    @property
    def tasks(self) -> tuple[str, ...]: ...

    @property
    def gives_probabilities(self) -> bool: ...

    @property
    def chunk_size(self) -> int:
        """The number of rows to pass at a time from a file of any length."""

    @property
    def request_rounds(self) -> int:
        """The number of rounds of requests. Each round depends on the responses of the previous one."""

    @property
    def has_seen_texts(self) -> bool:
        """Whether any texts are recorded that the model was trained on."""

    def compute_seen_mask(self, split: Split) -> BoolArray:
        """Return whether the model is recorded as trained or tuned on each row's text."""

    def exclude_training_rows(self, split: Split) -> Split:
        """Return `split` without the rows whose texts the model was trained on."""

    def plan_requests(self, split: Split, *, all_rounds: bool = False) -> Sequence[RequestPlan]:
        """Return the plans of the next round, and with `all_rounds` also an estimate of the later rounds."""

    def get_responses(self, split: Split) -> PredictorOutput:
        """Return one record per sample and task, without sending any request."""

    def close(self) -> None:
        """Release the predictor's memory and checkpoints. Call this once its outputs are stored."""


@dataclass(frozen=True, eq=False)
class PredictionJob:
    """A predictor and the split that it labels."""

    predictor: Predictor
    split: Split
    run_writer: RunWriter | None = None  # stores the records; None in `predict` and `serve`


@dataclass(frozen=True, eq=False)
class JobResult:
    job: PredictionJob
    output: PredictorOutput  # its `records` iterator is exhausted
    predictions: dict[str, TaskPredictions]  # by task


def parse_records(
    job: PredictionJob, records: Iterable[ResponseRecord], calibration: Mapping[str, Calibration]
) -> dict[str, TaskPredictions]:
    """Return the predictions by task. A sample that is not in `records` is unanswered."""
    collector = PredictionCollector(job.predictor.system, job.split, job.predictor.tasks, calibration)
    return collector.parse_records(records)


def read_cached_result(job: PredictionJob) -> JobResult:
    """Return the result that needs no request: from cached responses, or from a trained model."""
    output = job.predictor.get_responses(job.split)
    predictions = parse_records(job, output.final_records, output.provenance.calibration)
    return JobResult(job, output, predictions)


def build_records_from_probabilities(
    split: Split, task: str, probabilities: FloatArray, cost_per_sample: float | None = None
) -> Iterator[ResponseRecord]:
    """Yield one record per row of `task`, for a system that generates no text.

    `probabilities` has shape (rows, labels). A row that contains NaN gets an empty, and so invalid, response.
    """
    kind = split.kinds[task]
    row_probabilities = probabilities.tolist()
    is_missing = np.isnan(probabilities).any(axis=1).tolist()
    labels = kind.decide(np.nan_to_num(probabilities)).tolist()
    for row in split.get_task_rows(task):
        if is_missing[row]:
            response = Answer("", cost=cost_per_sample)
        else:
            text = kind.format_label(labels[row])
            response = Answer(text, probabilities=row_probabilities[row], cost=cost_per_sample)
        yield ResponseRecord(task, row, response)


class PromptedPredictor:
    """A model that is prompted. Its responses are read from the cache, which the session fills."""

    chunk_size = 100_000
    request_rounds = 1
    has_seen_texts = False

    def __init__(
        self,
        model: PromptedModel,
        trial: Trial,
        context: tuple[str, ...],
        tasks: tuple[str, ...],
        prompt_factory: PromptBuilderFactory,
        cache: ResponseCache,
    ) -> None:
        assert isinstance(trial.model, ModelSpec)
        self.seed = trial.seed
        self.tasks = tasks
        self.benchmark = prompt_factory.dataset.benchmark
        self._model = model
        self._decode = trial.model.settings.decode
        self._snapshot = trial.model.snapshot
        self._should_pin_snapshot = True
        self._prompt_spec = trial.prompt
        self._context = context
        self._prompt_factory = prompt_factory
        self._cache = cache
        self._cached_plan: tuple[Split, RequestPlan] | None = None
        self._calibration_builders: list[TaskRequestBuilder] = []
        self.gives_probabilities = self._decode == "score"

    @cached_property
    def system(self) -> System:
        return System(
            ModelId(self._model.name, self._model.identity, self._snapshot),
            FEW_SHOT_METHOD if self._prompt_spec.shots else ZERO_SHOT_METHOD,
            self._context,
            self._prompt_factory.dataset.text_column,
            prompt=self._build_prompt_identity(),
        )

    def compute_seen_mask(self, split: Split) -> BoolArray:
        return np.zeros(len(split), dtype=bool)

    def exclude_training_rows(self, split: Split) -> Split:
        return split  # The pool of few-shot examples already excludes the texts of the scored split.

    def plan_requests(self, split: Split, *, all_rounds: bool = False) -> list[RequestPlan]:
        """Return one plan, which is reused for as long as `split` is the same object."""
        if self._cached_plan is None or self._cached_plan[0] is not split:
            self._clear_prompt_caches()
            self._cached_plan = split, self._create_plan(split)
        return [self._cached_plan[1]]

    def get_responses(self, split: Split) -> PredictorOutput:
        [plan] = self.plan_requests(split)
        requests = plan.build_requests()
        snapshot, missing_keys, _ = requests.look_up_coverage(self._cache)
        if self._should_pin_snapshot:  # Later chunks of the same file must use the same snapshot.
            self._snapshot = snapshot or self._snapshot

        all_responses = [
            StoredResponses(builder, targets_by_key, self._cache, snapshot)
            for builder, targets_by_key in requests.targets_by_builder.items()
        ]
        calibration_count = len(self._calibration_builders)
        calibration_responses = all_responses[:calibration_count]
        split_responses = all_responses[calibration_count:]
        truncation_problems = [responses.invalidate_if_all_truncated() for responses in all_responses]
        problem = next(filter(None, truncation_problems), None)

        is_calibration_pending = any(
            not missing_keys.isdisjoint(requests.targets_by_builder[builder])
            for builder in self._calibration_builders
        )
        calibration = {} if is_calibration_pending else _fit_calibration(calibration_responses)
        if not is_calibration_pending and len(calibration) < calibration_count:
            is_calibration_pending = True
            problem = problem or "No response to a validation sample has probabilities to calibrate."

        return PredictorOutput(
            chain(*split_responses),
            self._build_provenance(plan, calibration),
            snapshot,
            calibration_records=chain(*calibration_responses),
            is_calibration_pending=is_calibration_pending,
            problem=f"{self._model.name}: {problem}" if problem else None,
        )

    def preload(self) -> None:
        """Prepare for independent texts that arrive one at a time, as in `serve`.

        A local model stays loaded until `close`, and each text may be answered by another snapshot.
        """
        self._should_pin_snapshot = False
        if isinstance(self._model.provider, LoadableEngine):
            self._model = replace(self._model, provider=PreloadedEngine(self._model.provider))

    def close(self) -> None:
        self._clear_prompt_caches()
        self._cached_plan = None
        if isinstance(self._model.provider, PreloadedEngine):
            self._model.provider.unload()

    def _build_prompt_identity(self) -> PromptIdentity:
        spec, factory = self._prompt_spec, self._prompt_factory
        template = factory.load_template(spec.template)
        wordings = build_task_wordings(self.benchmark, self.tasks)
        for task, wording in wordings.items():
            wording = replace(wording, label_names=template.get_label_names(self.benchmark, task))
            if include_overrides := create_task_kind(self.benchmark, task).include_overrides:
                task_template = factory.load_template(spec.template, include_overrides)
                wording = replace(wording, template=task_template.name)
            wordings[task] = wording

        identity = PromptIdentity(template.name, self.benchmark.about, wordings, self._decode)
        if spec.shots:
            identity = replace(
                identity,
                shots=spec.shots,
                per_label=spec.per_label,
                select=spec.select,
                examples=factory.example_pool.content_hash,
            )
        if spec.calibrate:
            identity = replace(identity, calibrated=factory.calibration_split.content_hash)
        return identity

    def _create_plan(self, split: Split) -> RequestPlan:
        """Return a plan whose builders are those of the calibration samples, then one per task."""
        split.require_context(self._context)
        spec, factory = self._prompt_spec, self._prompt_factory
        task_builders = [
            self._create_request_builder(factory.create_builder(spec, split, task, self._context, self.seed))
            for task in self.tasks
            if split.get_task_rows(task)
        ]
        if spec.calibrate and not self._calibration_builders:
            self._calibration_builders = [
                self._create_request_builder(
                    factory.create_calibration_builder(spec, task, self._context, self.seed)
                )
                for task in self.tasks
            ]
        return RequestPlan(self._model, self.seed, self._calibration_builders + task_builders, self._snapshot)

    def _create_request_builder(self, prompt_builder: PromptBuilder) -> TaskRequestBuilder:
        return TaskRequestBuilder(self._model, prompt_builder, self.seed, self._decode)

    def _build_provenance(self, plan: RequestPlan, calibration: dict[str, Calibration]) -> Provenance:
        api = self._model.api
        self._model.load_parameter_fallbacks(self._cache)
        template_sources: dict[str, str] = {}
        for builder in plan.builders:
            template_sources |= builder.prompt_builder.template.sources
        return Provenance(
            get_library_versions("jinja2", *self._model.libraries),
            api.api_key_env if api else None,
            calibration,
            effective_parameters=api.effective_parameters if api else None,
            template_source=template_sources,
        )

    def _clear_prompt_caches(self) -> None:
        """Release the memory of the cached plan's rendered prompts to the session's budget."""
        if self._cached_plan:
            _, plan = self._cached_plan
            for builder in plan.builders:
                builder.prompt_builder.clear_cache()


def _fit_calibration(responses_by_task: Sequence[StoredResponses]) -> dict[str, Calibration]:
    """Return the calibration of each task that has at least one response with probabilities."""
    calibration = {}
    for responses in responses_by_task:
        prompt_builder = responses.builder.prompt_builder
        task, split = prompt_builder.task, prompt_builder.split
        probabilities_by_row = {
            record.row: record.response.probabilities
            for record in responses
            if record.response and record.response.probabilities
        }
        if probabilities_by_row:
            gold = split.gold[task].take(list(probabilities_by_row))
            probabilities = np.array(list(probabilities_by_row.values()))
            calibration[task] = split.kinds[task].fit_calibration(gold, probabilities)
    return calibration


@runtime_checkable
class LoadableEngine(Provider, Protocol):
    """A local engine, which by default unloads its model after `answer` to free memory for the next."""

    def answer_without_unloading(self, requests: Iterable[Request]) -> Iterator[tuple[Request, Answer]]: ...

    def unload(self) -> None: ...


class PreloadedEngine:
    """A provider that keeps a local engine's model in memory between calls."""

    def __init__(self, engine: LoadableEngine) -> None:
        self.name = engine.name
        self.identity = engine.identity
        self._engine = engine
        list(self.answer([]))  # This loads the model, so that one that does not fit in memory fails early.

    def answer(self, requests: Iterable[Request]) -> Iterator[tuple[Request, Answer]]:
        return self._engine.answer_without_unloading(requests)

    def unload(self) -> None:
        self._engine.unload()


class FittedPredictor:
    """A trained model, which computes its probabilities without requests.

    With `checkpoint_directory`, the outputs of every `chunk_size` rows are saved there until `close`, so that
    an interrupted command resumes. `is_overlap_unchecked` means that the training texts are unknown.
    """

    gives_probabilities = True
    request_rounds = 0

    def __init__(
        self,
        model: FittedModel,
        benchmark: Benchmark,
        tasks: tuple[str, ...],
        text_column: str | None,
        *,
        is_overlap_unchecked: bool = False,
        checkpoint_directory: Path | None = None,
        chunk_size: int | None = None,
    ) -> None:
        self.system = replace(model.system, text_column=text_column)
        self.seed = model.seed
        self.benchmark = benchmark
        self.tasks = tuple(model.match_heads(benchmark, tasks))
        self.chunk_size = chunk_size or _DEFAULT_CHUNK_SIZE
        self.has_seen_texts = model.has_seen_texts
        self._model = model
        self._is_overlap_unchecked = is_overlap_unchecked
        self._checkpoint_directory = checkpoint_directory
        self._loaded_model: LoadedModel | None = None
        # A cascade reads its first model's outputs twice: to select the samples, and to store the records.
        self._cached_probabilities: tuple[Split, dict[str, FloatArray]] | None = None

    def compute_seen_mask(self, split: Split) -> BoolArray:
        # A user who scores the validation split knows that the model was tuned on it.
        return self._model.compute_seen_mask(split, with_validation=split.name != "validation")

    def exclude_training_rows(self, split: Split) -> Split:
        name, is_seen = self.system.model.name, self.compute_seen_mask(split)
        if not is_seen.any():
            return split
        unseen_split = split.take(np.flatnonzero(~is_seen).tolist())
        if not all(unseen_split.get_task_rows(task) for task in self.tasks):
            raise InputError(
                f"{split} has only rows that {name} was trained on, so its score would be biased. "
                "Score the model on other rows, such as its own test split."
            )
        seen_count = int(is_seen.sum())
        warn_once(
            f"Excluded {seen_count:,} of the {len(split):,} rows of {split}, because {name} was trained or "
            "tuned on their texts. The run is ranked separately. To rank the model with other systems, "
            "train it on this data."
        )
        return replace(unseen_split, excluded_row_count=seen_count)

    def plan_requests(self, split: Split, *, all_rounds: bool = False) -> Sequence[RequestPlan]:
        return ()

    def get_responses(self, split: Split) -> PredictorOutput:
        if self._loaded_model is None:
            self._loaded_model = self._model.load()
        provenance = Provenance(
            get_library_versions(*_TRAINING_LIBRARIES),
            model_directory=self._loaded_model.directory,
            training_log=self._loaded_model.log,
            is_overlap_unchecked=self._is_overlap_unchecked,
        )
        if self._cached_probabilities is None or self._cached_probabilities[0] is not split:
            self._cached_probabilities = split, self._predict_split(self._loaded_model, split)
        _, probabilities_by_task = self._cached_probabilities
        records_by_task = [
            build_records_from_probabilities(split, task, probabilities)
            for task, probabilities in probabilities_by_task.items()
        ]
        return PredictorOutput(chain(*records_by_task), provenance)

    def close(self) -> None:
        self._loaded_model = self._cached_probabilities = None
        if self._checkpoint_directory:
            shutil.rmtree(self._checkpoint_directory, ignore_errors=True)

    def _predict_split(self, loaded_model: LoadedModel, split: Split) -> dict[str, FloatArray]:
        """Return each task's probabilities, with shape (rows, labels)."""
        if self._checkpoint_directory is None or len(split) <= self.chunk_size:
            return self._predict_chunk(loaded_model, split)
        rows = range(len(split))
        chunk_outputs = [
            self._predict_chunk(loaded_model, split.take(rows[start : start + self.chunk_size]))
            for start in rows[:: self.chunk_size]
        ]
        return {task: np.concatenate([output[task] for output in chunk_outputs]) for task in self.tasks}

    def _predict_chunk(self, loaded_model: LoadedModel, chunk: Split) -> dict[str, FloatArray]:
        """Return each task's probabilities. A chunk of the full `chunk_size` is checkpointed."""
        if self._checkpoint_directory is None or len(chunk) < self.chunk_size:
            return self._model.predict_proba(loaded_model, chunk, self.tasks)
        chunk_hash = hash_json([chunk.texts, chunk.context, self.tasks])[:32]
        checkpoint_path = self._checkpoint_directory / f"{chunk_hash}.npz"
        if not checkpoint_path.exists():
            probabilities_by_task = self._model.predict_proba(loaded_model, chunk, self.tasks)
            with write_atomically(checkpoint_path) as temporary_path:
                np.savez(temporary_path, *probabilities_by_task.values())
        with np.load(checkpoint_path) as checkpoint:
            return dict(zip(self.tasks, checkpoint.values(), strict=True))
