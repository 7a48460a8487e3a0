"""`harness serve`: loads the models, and serves the page until it is stopped."""

import threading
import webbrowser
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from contextvars import copy_context
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from harness.commands.serve.cards import CardHeader
from harness.commands.serve.options import DEFAULT_PORT, ServeOptions
from harness.commands.serve.predictor_pool import (
    Comment,
    PredictionWorker,
    PredictorPool,
    build_comment_split,
)
from harness.core.config import ModelSpec, Trial
from harness.core.console import log_info
from harness.core.endpoints import ENDPOINTS
from harness.core.errors import require_extra
from harness.evaluation.planner import PlannedRun, Planner
from harness.evaluation.predictors import PredictionJob, parse_records
from harness.evaluation.session import Session
from harness.evaluation.unsupported_settings import load_with_supported_settings
from harness.inference.model_registry import resolve_model_name
from harness.options.sweep import build_data_spec, build_sample_spec, build_scheduler_config, expand_grid
from harness.rendering.results import Results
from harness.rendering.system_names import format_run_names
from harness.storage.predictions import Predictions


@dataclass(frozen=True, repr=False, kw_only=True)
class ServerResults(Results):
    """A server that runs in the background, until `close` is called or its `with` block ends."""

    url: str
    close: Callable[[], None]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def execute_serve(options: ServeOptions) -> Results:
    require_extra("serve", "`harness serve`", "gradio")
    from harness.commands.serve.server import open_listening_socket, run_web_server

    with ExitStack() as stack:
        listening_socket = stack.enter_context(open_listening_socket(options.port, DEFAULT_PORT))
        session = stack.enter_context(Session(Path(options.runs_dir), build_scheduler_config(options)))
        planned_runs = _plan_runs(options, session)
        pool = PredictorPool([planned_run.predictor for planned_run in planned_runs], session)
        stack.callback(pool.close)
        pool.preload()

        # Gradio is slow to import, so invalid options are reported first.
        from harness.commands.serve.page import build_gradio_app

        card_headers = _build_card_headers(planned_runs)
        worker = PredictionWorker(pool, card_headers, session)
        app = build_gradio_app(card_headers, pool.context_fields, worker)
        url = stack.enter_context(run_web_server(app, listening_socket))
        if options.background:
            return _start_background_worker(worker, url, stack.pop_all())

        log_info(f"Serving at {url} until Ctrl-C.")
        with suppress(KeyboardInterrupt):
            if not options.no_browser:
                # With some browsers, `webbrowser.open` blocks until the browser exits.
                threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
            worker.run()
    text = f"Stopped. {worker.format_spending()}".strip()
    return Results([{"url": url}], text=text, spent=session.spent)


def _plan_runs(options: ServeOptions, session: Session) -> list[PlannedRun]:
    """Return a planned run for each trial, with `--decode auto` resolved to "score" or "generate"."""
    data_spec, sample_spec = build_data_spec(options), build_sample_spec(options)
    planner = Planner(data_spec, sample_spec, session, session.run_store.path / ".serve")
    if options.decode != "auto":
        return planner.plan(expand_grid(options))
    scoring_trials = expand_grid(replace(options, decode="score"))
    generation_trials = expand_grid(replace(options, decode="generate"))
    trials = [
        scoring_trial if _can_score_labels(scoring_trial) else generation_trial
        for scoring_trial, generation_trial in zip(scoring_trials, generation_trials, strict=True)
    ]
    return planner.plan(trials)


def _can_score_labels(trial: Trial) -> bool:
    """Return whether the trial's model is known to support `--decode score`.

    An OpenAI-compatible server or a custom model may return no log-probabilities, and scoring does not
    support a temperature.
    """
    model_spec = trial.model
    assert isinstance(model_spec, ModelSpec)
    if model_spec.settings.temperature or not isinstance(model_spec.source, str | Path):
        return False
    provider, _ = resolve_model_name(model_spec.source, model_spec.settings.base_url)
    if provider not in ENDPOINTS:
        return True
    model, unsupported_settings = load_with_supported_settings(trial)
    return bool(model.api and model.api.is_first_party) and "decode" not in unsupported_settings


def _build_card_headers(planned_runs: Sequence[PlannedRun]) -> list[CardHeader]:
    """Return headers with a leaderboard's system names. Duplicates are numbered in the order of `--model`."""
    placeholder_runs = []
    for model_number, planned_run in enumerate(planned_runs, 1):
        predictor = planned_run.predictor
        split = build_comment_split(predictor, Comment(""))
        tasks = parse_records(PredictionJob(predictor, split), records=(), calibration={})
        path = Path(str(model_number))  # `format_run_names` appends the path to a duplicate name
        placeholder_runs.append(Predictions(path, predictor.system, split, tasks, is_complete=False))
    names = format_run_names(placeholder_runs)
    return [
        CardHeader(name, run.split.kinds, planned_run.not_applied, is_prompted=run.system.prompt is not None)
        for name, run, planned_run in zip(names, placeholder_runs, planned_runs, strict=True)
    ]


def _start_background_worker(worker: PredictionWorker, url: str, stack: ExitStack) -> ServerResults:
    """Run `worker` on a thread, and return results whose `close` stops it and then unwinds `stack`."""
    thread = threading.Thread(target=worker.run, daemon=True, context=copy_context())
    thread.start()
    stack.callback(thread.join)
    stack.callback(worker.close)
    return ServerResults([{"url": url}], text=f"Serving at {url} until close().", url=url, close=stack.close)
