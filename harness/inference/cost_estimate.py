"""The estimate that `--dry-run` shows: the requests that remain to be sent, and their tokens and cost."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from harness.core.answer_formats import LABEL_TOKENS
from harness.core.protocols import PromptPrefix, RemoteProvider, TokenUsage
from harness.inference.pricing import (
    TYPICAL_REASONING_TOKENS,
    CostModel,
    estimate_input_tokens,
    estimate_prefix_tokens,
)
from harness.inference.request_queue import RequestQueue
from harness.storage.predictions import sum_costs

# A prefix counts as cached only if it exceeds the provider's minimum length by this factor, because its
# tokens are estimated and a prefix just below the minimum gets no discount.
_MIN_CACHED_PREFIX_FACTOR = 1.25


@dataclass(frozen=True)
class CostEstimate:
    """One model's estimate. The field names are JSON keys."""

    model: str
    requests: int  # one per sample and task, including the cached ones
    cached: int
    to_send: int  # distinct requests that are neither cached nor in an open batch
    input_tokens: int
    output_tokens: int
    cost: float | None  # dollars; None if the price is unknown
    in_open_batches: int  # distinct requests that an earlier command has submitted


def estimate_costs(queues: Iterable[RequestQueue], batch: bool) -> list[CostEstimate]:
    """Return one estimate per model name. With `batch`, batch prices apply to the models that have them."""
    estimates_by_model = defaultdict(list)
    for queue in queues:
        estimates_by_model[queue.model.name].append(_estimate_queue(queue, batch))
    return [sum_cost_estimates(name, estimates) for name, estimates in estimates_by_model.items()]


def sum_cost_estimates(name: str, estimates: Sequence[CostEstimate]) -> CostEstimate:
    return CostEstimate(
        model=name,
        requests=sum(estimate.requests for estimate in estimates),
        cached=sum(estimate.cached for estimate in estimates),
        to_send=sum(estimate.to_send for estimate in estimates),
        input_tokens=sum(estimate.input_tokens for estimate in estimates),
        output_tokens=sum(estimate.output_tokens for estimate in estimates),
        cost=sum_costs(estimate.cost for estimate in estimates),
        in_open_batches=sum(estimate.in_open_batches for estimate in estimates),
    )


def scale_cost_estimate(estimate: CostEstimate, fraction: float) -> CostEstimate:
    """Return the estimate for `fraction` of the requests, when it is not yet known which will be sent."""
    return CostEstimate(
        model=estimate.model,
        requests=round(fraction * estimate.requests),
        cached=round(fraction * estimate.cached),
        to_send=round(fraction * estimate.to_send),
        input_tokens=round(fraction * estimate.input_tokens),
        output_tokens=round(fraction * estimate.output_tokens),
        cost=None if estimate.cost is None else fraction * estimate.cost,
        in_open_batches=round(fraction * estimate.in_open_batches),
    )


def _estimate_queue(queue: RequestQueue, batch: bool) -> CostEstimate:
    unsent_keys = [key for key in queue.pending if key not in queue.submitted_keys]
    api, request_count = queue.model.api, len(unsent_keys)
    input_tokens_by_prefix: dict[PromptPrefix | None, list[float]] = defaultdict(list)
    for request in map(queue.build_request, unsent_keys):
        input_tokens_by_prefix[request.prefix].append(estimate_input_tokens(request, queue.model.name))

    label_tokens = sum(queue.pending[key][0].expected_output_tokens for key in unsent_keys)
    mean_output_tokens = round(label_tokens / max(request_count, 1))
    if api and api.is_reasoning_model:
        mean_output_tokens += TYPICAL_REASONING_TOKENS - LABEL_TOKENS

    cost: float | None = 0.0
    if api and request_count:
        uses_batch_api = batch and api.batch_api is not None
        cost = _estimate_api_cost(api, input_tokens_by_prefix, mean_output_tokens, uses_batch_api)
    return CostEstimate(
        model=queue.model.name,
        requests=queue.total_count,
        cached=queue.cached_count,
        to_send=request_count,
        input_tokens=round(sum(map(sum, input_tokens_by_prefix.values()))),
        output_tokens=mean_output_tokens * request_count,
        cost=cost,
        in_open_batches=len(queue.pending) - request_count,
    )


def _estimate_api_cost(
    api: RemoteProvider,
    input_tokens_by_prefix: Mapping[PromptPrefix | None, list[float]],
    mean_output_tokens: int,
    batch: bool,
) -> float | None:
    """Return the dollars, or None if the price is unknown. Each list has one token count per request."""
    min_cached_tokens = None if batch else api.min_cached_tokens  # A batch guarantees no prompt cache hits.
    request_counts: Counter[TokenUsage] = Counter()
    for prefix, token_counts in input_tokens_by_prefix.items():
        # The mean request is priced, since the total could fall in the higher price tier of long prompts.
        mean_usage = TokenUsage(round(fmean(token_counts)), mean_output_tokens)
        prefix_tokens = estimate_prefix_tokens(prefix) if prefix and len(token_counts) > 1 else 0
        if min_cached_tokens and prefix_tokens >= _MIN_CACHED_PREFIX_FACTOR * min_cached_tokens:
            request_counts[mean_usage._replace(cache_write=prefix_tokens)] += 1
            request_counts[mean_usage._replace(cache_read=prefix_tokens)] += len(token_counts) - 1
        else:
            request_counts[mean_usage] += len(token_counts)

    cost_model = CostModel(api, batch)
    costs = []
    for usage, request_count in request_counts.items():
        request_cost = cost_model.compute_cost(usage)
        costs.append(None if request_cost is None else request_cost * request_count)
    return sum_costs(costs)
