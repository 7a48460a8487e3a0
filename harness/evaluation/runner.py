"""The main loop that `run`, `train`, `ablate`, `predict` and `serve` share.

A job is a predictor and the split that it labels. `run_jobs` takes a list of jobs through six steps:

1. Plan which samples and tasks each model must answer.
2. Build the requests: render each prompt and hash it into a request key.
3. Look up the keys in the response cache.
4. Send the requests that are not cached. Each response is cached as it arrives.
5. Read the responses from the cache, and store them as the run's records.
6. Parse the records into predictions.

Step 5 reads only the cache, so a first run, a resumed run and a fully cached run all take the same path.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from harness.evaluation.predictors import JobResult, PredictionJob, parse_records
from harness.evaluation.session import Session
from harness.inference.cache_recovery import recover_responses_from_runs
from harness.inference.request_queue import RequestQueue, build_request_queues
from harness.inference.requests import RequestPlan, RunRequests
from harness.storage.records import PredictorOutput, ResponseRecord


def run_jobs(jobs: Sequence[PredictionJob], session: Session) -> Iterator[JobResult]:
    """Yield the result of each job, with the jobs of trained models last.

    Steps 1 to 4 run once per round, for all jobs together, so that API models run concurrently and identical
    requests are sent once. A prompted model has one round and a trained model has none. A cascade has the
    rounds of both its models, because the first model's responses select the samples for the second.

    If a model stops early, the reason is appended to `session.problems` and no later round starts. Every job
    still yields a result, in which the samples without a cached response are unanswered.
    """
    round_count = max((job.predictor.request_rounds for job in jobs), default=0)
    if round_count > 1:
        validate_all_rounds(jobs, session)

    for round_index in range(round_count):
        if session.problems:
            break
        plans = plan_round(jobs, round_index)
        requests = build_requests(plans)
        with session.lock_requests(partial(look_up_cache, requests, session)) as uncached_requests:
            session.send_requests(uncached_requests, on_start=partial(create_run_directories, jobs))

    # Prompted models come first, so that a failure in training cannot leave a billed run unwritten.
    prompted_jobs = [job for job in jobs if job.predictor.request_rounds > 0]
    trained_jobs = [job for job in jobs if job.predictor.request_rounds == 0]
    for job in prompted_jobs + trained_jobs:
        output = read_responses(job, session)
        with store_records(job, output) as records:
            predictions = parse_records(job, records, output.provenance.calibration)
        yield JobResult(job, output, predictions)


def run_job(job: PredictionJob, session: Session) -> JobResult:
    """Return the result of `run_jobs` for a single job."""
    [result] = run_jobs([job], session)
    return result


def plan_round(jobs: Sequence[PredictionJob], round_index: int) -> list[RequestPlan]:
    """Return which samples and tasks each model must answer in round `round_index`."""
    plans: list[RequestPlan] = []
    for job in jobs:
        if round_index < job.predictor.request_rounds:
            plans += job.predictor.plan_requests(job.split)
    return plans


def build_requests(plans: Iterable[RequestPlan]) -> list[RunRequests]:
    """Render every prompt of `plans`, and return the request keys with the samples that they answer."""
    return [plan.build_requests() for plan in plans]


def look_up_cache(
    requests: Sequence[RunRequests], session: Session, finished_plans: Sequence[RequestPlan] = ()
) -> list[RequestQueue]:
    """Return one queue per model, with the `requests` that neither the cache nor a stored run answers.

    The samples of `finished_plans` only add to each queue's `total_count` and `cached_count`.
    """
    recover_responses_from_runs(requests, session.run_store, session.cache)
    return build_request_queues(requests, session.cache, finished_plans)


def create_run_directories(jobs: Sequence[PredictionJob]) -> None:
    """Create each prompted job's run directory, so that an interrupted run is listed as incomplete."""
    for job in jobs:
        if job.run_writer and job.predictor.request_rounds > 0:
            job.run_writer.initialize_directory()


def read_responses(job: PredictionJob, session: Session) -> PredictorOutput:
    """Return a prompted model's cached responses, or compute and return a trained model's outputs.

    If the responses are unusable and `session.problems` is empty, the reason is appended to it.
    """
    output = job.predictor.get_responses(job.split)
    if output.problem and not session.problems:
        session.problems.append(output.problem)
    return output


def store_records(
    job: PredictionJob, output: PredictorOutput
) -> AbstractContextManager[Iterable[ResponseRecord]]:
    """Return a context with the records to parse. They are streamed to `job.run_writer`, if it is set."""
    if job.run_writer is None:
        return nullcontext(output.final_records)
    return job.run_writer.store_records(output)


def preview_requests(
    jobs: Sequence[PredictionJob], session: Session, finished_jobs: Sequence[PredictionJob] = ()
) -> list[RequestQueue]:
    """Return one queue per model, with what `run_jobs` would send in all rounds. No request is sent.

    `finished_jobs` have complete runs, so their requests are counted as cached without being built.
    """
    # A cascade's second round depends on the responses of its first, which may exist only in stored runs.
    cascade_jobs = [job for job in jobs if job.predictor.request_rounds > 1]
    cascade_requests = build_requests(_plan_all_rounds(cascade_jobs))
    recover_responses_from_runs(cascade_requests, session.run_store, session.cache)

    requests = build_requests(_plan_all_rounds(jobs))
    return look_up_cache(requests, session, _plan_all_rounds(finished_jobs))


def validate_all_rounds(jobs: Sequence[PredictionJob], session: Session) -> None:
    """Raise InputError if any round lacks an API key or a price, or if its prompt template fails.

    No request is sent, so an error in a later round is reported before the first round is billed.
    """
    from harness.inference.dispatcher import connect_providers

    connect_providers(preview_requests(jobs, session), session.scheduler_config)


def _plan_all_rounds(jobs: Sequence[PredictionJob]) -> list[RequestPlan]:
    plans: list[RequestPlan] = []
    for job in jobs:
        plans += job.predictor.plan_requests(job.split, all_rounds=True)
    return plans
