"""Token estimates and prices: what a response cost, and the maximum that a request can cost.

The token counts are heuristics, because each provider counts text and images differently. Only the `usage` of
a response is exact.
"""

import math
import re
from contextlib import suppress
from functools import lru_cache, partial

from harness.core.errors import InputError
from harness.core.protocols import Answer, ImageFile, PromptPrefix, RemoteProvider, Request, TokenUsage

TOKENS_PER_MESSAGE = 4
TYPICAL_REASONING_TOKENS = 300
_MAX_HIDDEN_PROMPT_TOKENS = 400  # what a provider may add to a prompt, such as the text of a JSON schema

_MIN_CALIBRATION_RESPONSES = 5
_CALIBRATION_SAFETY_FACTOR = 1.25  # multiplies the observed usage

_PIXELS_PER_TOKEN = 750
_TILE_SIZE_PIXELS = 512
# The tokens per image and per tile, for the models that count tiles. The first matching pattern applies.
_TILE_TOKENS_BY_MODEL_PATTERN = {
    r"gpt-4o-mini": (2833, 5667),
    r"gpt-4o|gpt-4\.1(?!-mini|-nano)|gpt-4-turbo": (85, 170),
}
_MAX_FLAT_IMAGE_TOKENS = 1200  # for the models that count the same tokens for an image of any size


class CostModel:
    """One model's prices in dollars, from genai-prices. A cost is None if the price is unknown."""

    def __init__(self, api: RemoteProvider, batch: bool) -> None:
        self._api = api
        self._price_context = {"processing": "batch"} if batch else None
        self.compute_cost = lru_cache(maxsize=100_000)(self._look_up_cost)

    def attach_cost(self, response: Answer) -> Answer:
        """Return `response` with the cost of its usage."""
        return response._replace(cost=self.compute_cost(response.usage) if response.usage else None)

    def compute_max_cost(self, request: Request) -> float | None:
        """Return an upper bound on the cost of `request`, or None if its output tokens have no limit.

        The bound assumes one token per byte of the prompt, and a response of `max_tokens`.
        """
        if self._api.max_tokens is None:
            return None
        input_tokens = _MAX_HIDDEN_PROMPT_TOKENS
        input_tokens += sum(
            len(message["content"].encode()) + TOKENS_PER_MESSAGE for message in request.messages
        )
        input_tokens += sum(compute_max_image_tokens(image, self._api.name) for image in request.images)
        input_tokens = input_tokens // 64 * 64 + 64  # Rounding up makes most price lookups LRU cache hits.
        output_tokens = self._api.max_tokens + request.answer_format.count_checklist_tokens()
        cache_write_tokens = input_tokens if request.prefix else 0
        return self.compute_cost(TokenUsage(input_tokens, output_tokens, cache_write=cache_write_tokens))

    def require_known_price(self) -> None:
        """Raise InputError unless the cost of every request can be bounded, as --max-cost requires."""
        if self.compute_cost(TokenUsage(1, 1)) is None:
            raise InputError(
                f"The price of {self._api.name} is unknown, so --max-cost cannot be enforced. "
                "Upgrade genai-prices, or limit the run with --limit instead."
            )
        if self._api.max_tokens is None:
            raise InputError(
                f"--max-cost needs a limit on the length of each response of {self._api.name}. "
                "Add --max-tokens."
            )

    def _look_up_cost(self, usage: TokenUsage) -> float | None:
        import genai_prices

        priced_usage = genai_prices.Usage(
            input_tokens=max(usage.input, usage.cache_read + usage.cache_write),
            output_tokens=usage.output,
            cache_read_tokens=usage.cache_read,
            cache_write_tokens=usage.cache_write,
        )
        calculate_price = partial(
            genai_prices.calc_price, priced_usage, self._api.name, price_context=self._price_context
        )
        with suppress(LookupError):
            return float(calculate_price(provider_api_url=self._api.identity["endpoint"]).total_price)
        with suppress(LookupError):
            if self._api.is_first_party:  # Behind a gateway, the vendor's list price applies.
                return float(calculate_price(provider_id=self._api.identity["provider"]).total_price)
        return None


class CalibratedCostModel(CostModel):
    """Batch prices, with a maximum cost per request that is calibrated on the observed usage.

    Reserving the worst case for every request would take many rounds of batches, each lasting up to a day.
    """

    def __init__(self, api: RemoteProvider) -> None:
        super().__init__(api, batch=True)
        self._estimated_tokens_by_key: dict[str, float] = {}  # input tokens of the submitted requests
        self._response_count = 0
        self._total_estimated_tokens = 0.0
        self._total_input_tokens = 0
        self._total_output_tokens = 0

    @property
    def is_calibrated(self) -> bool:
        return self._response_count >= _MIN_CALIBRATION_RESPONSES

    def register_request(self, request: Request) -> None:
        """Store the request's estimated input tokens, which `record_usage` compares with the actual ones."""
        self._estimated_tokens_by_key[request.key] = estimate_input_tokens(request, self._api.name)

    def record_usage(self, key: str, response: Answer) -> None:
        if response.usage and key in self._estimated_tokens_by_key:
            self._response_count += 1
            self._total_estimated_tokens += self._estimated_tokens_by_key.pop(key)
            self._total_input_tokens += response.usage.input
            self._total_output_tokens += response.usage.output

    def compute_max_cost(self, request: Request) -> float | None:
        """Return the cost at the observed usage plus a safety margin, without a prompt caching discount."""
        worst_case_cost = super().compute_max_cost(request)
        if worst_case_cost is None or not self.is_calibrated:
            return worst_case_cost
        padded_estimate = _CALIBRATION_SAFETY_FACTOR * estimate_input_tokens(request, self._api.name)
        input_tokens = padded_estimate * self._total_input_tokens / self._total_estimated_tokens
        # The margin on the output tokens is wider while their mean comes from few responses.
        output_factor = _CALIBRATION_SAFETY_FACTOR + 3 / math.sqrt(self._response_count)
        output_tokens = output_factor * self._total_output_tokens / self._response_count
        if self._api.is_reasoning_model:
            output_tokens = max(output_tokens, TYPICAL_REASONING_TOKENS)
        calibrated_cost = self.compute_cost(TokenUsage(math.ceil(input_tokens), math.ceil(output_tokens)))
        return min(worst_case_cost, calibrated_cost or worst_case_cost)


def estimate_text_tokens(text: str) -> float:
    """Return one token per four ASCII characters, plus one per UTF-8 continuation byte.

    A Ge'ez character has three bytes, so it counts as two tokens.
    """
    return len(text.encode("ascii", "ignore")) / 4 + len(text.encode()) - len(text)


def estimate_input_tokens(request: Request, model_name: str) -> float:
    text = "".join([message["content"] for message in request.messages])
    image_tokens = sum(estimate_image_tokens(image, model_name) for image in request.images)
    return estimate_text_tokens(text) + TOKENS_PER_MESSAGE * len(request.messages) + image_tokens


def estimate_prefix_tokens(prefix: PromptPrefix) -> int:
    return round(estimate_text_tokens(prefix.text)) + TOKENS_PER_MESSAGE * prefix.message_count


def estimate_image_tokens(image: ImageFile, model_name: str) -> int:
    """Return the image's tokens from its tiles if the model counts tiles, and otherwise from its area."""
    return _count_tile_tokens(image, model_name) or math.ceil(image.width * image.height / _PIXELS_PER_TOKEN)


def compute_max_image_tokens(image: ImageFile, model_name: str) -> int:
    """Return an upper bound that covers both a flat count per image and twice the usual count per pixel."""
    if tile_tokens := _count_tile_tokens(image, model_name):
        return tile_tokens
    return _MAX_FLAT_IMAGE_TOKENS + 2 * estimate_image_tokens(image, model_name)


def _count_tile_tokens(image: ImageFile, model_name: str) -> int | None:
    """Return the image's tokens, or None if the model does not count tiles."""
    for pattern, (tokens_per_image, tokens_per_tile) in _TILE_TOKENS_BY_MODEL_PATTERN.items():
        if re.search(pattern, model_name):
            column_count = math.ceil(image.width / _TILE_SIZE_PIXELS)
            row_count = math.ceil(image.height / _TILE_SIZE_PIXELS)
            return tokens_per_image + tokens_per_tile * column_count * row_count
    return None
