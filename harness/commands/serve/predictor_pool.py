"""Runs the served models on one comment at a time, with each model's failures isolated from the others.

The page's requests reach the models through a queue, so that all models run on one thread. In the CLI that
is the main thread, where Ctrl-C waits for the requests in flight, as it does in `harness run`.
"""

import threading
import uuid
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue

from harness.commands.serve.cards import CardHeader, render_result_card
from harness.core.data_table import DataTable
from harness.core.errors import format_error_message, translate_memory_errors
from harness.data.dataset import read_split
from harness.data.split import Split
from harness.evaluation.predictors import JobResult, PredictionJob, Predictor, PromptedPredictor
from harness.evaluation.runner import run_jobs, validate_all_rounds
from harness.evaluation.session import Session
from harness.inference.dispatcher import RunInterruptedError
from harness.storage.predictions import TaskPredictions
from harness.storage.run_reader import has_all_responses

_POLL_INTERVAL_SECONDS = 0.2


@dataclass(frozen=True)
class Comment:
    text: str
    context: Mapping[str, str] = field(default_factory=dict)  # by field name, such as "title"


@dataclass(frozen=True)
class PredictionOutcome:
    tasks: Mapping[str, TaskPredictions] = field(default_factory=dict)  # each has one row
    error_message: str | None = None


class PredictorPool:
    """The served predictors. It is not thread-safe."""

    def __init__(self, predictors: Sequence[Predictor], session: Session) -> None:
        self.predictors = predictors
        self._session = session
        self._failing_predictors: set[Predictor] = set()  # those whose last prediction failed

    @property
    def context_fields(self) -> list[str]:
        """The context fields that some model reads, except those that are derived from the text."""
        field_names = [
            name
            for predictor in self.predictors
            for name in predictor.system.context
            if name in predictor.benchmark.context
        ]
        return list(dict.fromkeys(field_names))

    def preload(self) -> None:
        """Validate API keys, prices and templates, and then load the models. No request is sent."""
        uncached_comment = Comment(uuid.uuid4().hex)
        jobs = [_build_job(predictor, uncached_comment) for predictor in self.predictors]
        validate_all_rounds(jobs, self._session)
        for predictor in self.predictors:
            if isinstance(predictor, PromptedPredictor):
                predictor.preload()
            else:
                predictor.get_responses(build_comment_split(predictor, uncached_comment))

    def iter_outcomes(self, comment: Comment) -> Iterator[tuple[Predictor, PredictionOutcome]]:
        """Yield each predictor with its outcome for `comment`, as soon as its group has finished.

        Ctrl-C raises KeyboardInterrupt after the responses to the requests in flight are cached.
        """
        for group in self._group_predictors():
            for predictor, outcome in zip(group, self._run_group(group, comment), strict=True):
                if outcome.error_message:
                    self._failing_predictors.add(predictor)
                else:
                    self._failing_predictors.discard(predictor)
                yield predictor, outcome

    def close(self) -> None:
        for predictor in self.predictors:
            predictor.close()

    def _group_predictors(self) -> list[list[Predictor]]:
        """Return the groups of predictors that run concurrently, the fastest first.

        The API models form one group. A failing predictor runs alone and last, so its retries delay no other.
        """
        healthy = [predictor for predictor in self.predictors if predictor not in self._failing_predictors]
        remote_group = [predictor for predictor in healthy if predictor.system.is_paid]
        trained_groups = [[predictor] for predictor in healthy if not predictor.request_rounds]
        local_groups = [
            [predictor] for predictor in healthy if predictor.request_rounds and predictor not in remote_group
        ]
        failing_groups = [[predictor] for predictor in self.predictors if predictor not in healthy]
        return [group for group in (*trained_groups, remote_group, *local_groups, *failing_groups) if group]

    def _run_group(self, group: Sequence[Predictor], comment: Comment) -> list[PredictionOutcome]:
        problems = self._session.problems
        problems.clear()  # a session with recorded problems sends no more requests
        try:
            jobs = [_build_job(predictor, comment) for predictor in group]
            with translate_memory_errors():
                result_by_job = {result.job: result for result in run_jobs(jobs, self._session)}
                if str(RunInterruptedError()) in problems:
                    raise KeyboardInterrupt
                return [_build_outcome(result_by_job[job], problems) for job in jobs]
        except Exception as error:  # a custom model can raise any exception
            if len(group) == 1:
                return [PredictionOutcome(error_message=format_error_message(error))]
        # Running each predictor alone identifies the one that raised. Earlier responses are cached.
        return [outcome for predictor in group for outcome in self._run_group([predictor], comment)]


class PredictionWorker:
    """Queues comments from any thread, and labels them on the thread that calls `run`."""

    def __init__(self, pool: PredictorPool, card_headers: Sequence[CardHeader], session: Session) -> None:
        self._pool = pool
        self._card_headers = dict(zip(pool.predictors, card_headers, strict=True))
        self._session = session
        self._queue: SimpleQueue[tuple[Comment, dict[Predictor, Future[str]]]] = SimpleQueue()
        self._closed = threading.Event()

    def submit(self, text: str, context: Mapping[str, str]) -> list[Future[str]]:
        """Queue a comment, and return a future of each model's card as HTML."""
        futures: dict[Predictor, Future[str]] = {predictor: Future() for predictor in self._card_headers}
        for future in futures.values():
            future.set_running_or_notify_cancel()  # closing the page cannot cancel a running future
        self._queue.put((Comment(text, context), futures))
        return list(futures.values())

    def format_spending(self) -> str:
        """Return a sentence on the cost so far, or "" if there is neither a cost nor a `max_cost`."""
        spent_dollars, max_cost = self._session.spent, self._session.scheduler_config.max_cost
        if max_cost is not None:
            return f"${spent_dollars:.4f} of --max-cost ${max_cost:g} is spent."
        return f"${spent_dollars:.4f} is spent." if spent_dollars else ""

    def run(self) -> None:
        """Label the queued comments until `close` is called or Ctrl-C is pressed."""
        while not self._closed.is_set():
            with suppress(Empty):
                comment, futures = self._queue.get(timeout=_POLL_INTERVAL_SECONDS)
                self._label_comment(comment, futures)

    def close(self) -> None:
        self._closed.set()

    def _label_comment(self, comment: Comment, futures: Mapping[Predictor, Future[str]]) -> None:
        for predictor, outcome in self._pool.iter_outcomes(comment):
            card = render_result_card(self._card_headers[predictor], outcome.tasks, outcome.error_message)
            futures[predictor].set_result(card)
            if self._closed.is_set():
                return


def build_comment_split(predictor: Predictor, comment: Comment) -> Split:
    """Return the split that `harness predict` would read from a file whose only row is `comment`."""
    benchmark = predictor.benchmark
    cells = {column: comment.context.get(name, "") for name, column in benchmark.context.items()}
    cells[benchmark.columns.text] = comment.text
    rows = [list(cells.values())]
    table = DataTable("The comment", list(cells), lambda: iter(rows))
    return read_split(table, benchmark, "input", unlabelled_rows=rows)


def _build_job(predictor: Predictor, comment: Comment) -> PredictionJob:
    return PredictionJob(predictor, build_comment_split(predictor, comment))


def _build_outcome(result: JobResult, problems: Sequence[str]) -> PredictionOutcome:
    """Return the predictions and, if any task has no response, those `problems` that name this model."""
    if has_all_responses(result.predictions):
        return PredictionOutcome(result.predictions)
    prefix = f"{result.job.predictor.system.model.name}: "
    unique_problems = dict.fromkeys([*problems, result.output.problem or ""])
    messages = [problem.removeprefix(prefix) for problem in unique_problems if problem.startswith(prefix)]
    return PredictionOutcome(result.predictions, " ".join(messages) or "No response was received.")
