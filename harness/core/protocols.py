"""The interface between the core and a provider adapter: requests, responses, errors and protocols."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, TypedDict, runtime_checkable

from harness.core.answer_formats import AnswerFormat, MultiLabelFormat, SingleLabelFormat
from harness.core.errors import InputError

FinishReason = Literal["stop", "truncated", "refusal", "filtered", "too_long", "rejected", "failed"]
# The finish reasons that come from the server rather than from the model.
SERVER_FINISH_REASONS = ("filtered", "too_long", "rejected", "failed")
JsonDict = dict[str, Any]
_MIN_PROBES_PER_OUTAGE = 10


class Message(TypedDict):
    role: str
    content: str


class PromptPrefix(NamedTuple):
    """A prefix shared by several requests: `message_count` messages, then `character_count` characters."""

    message_count: int
    character_count: int
    text: str
    digest: str


class ImageFile(NamedTuple):
    """A JPEG file. It is read only when it is sent, so that queued requests use little memory."""

    path: Path
    width: int
    height: int


@dataclass(frozen=True, slots=True)
class Request:
    """One prompt for a model, with the labels that it may choose from."""

    key: str  # the cache key: a hash of everything that can change the response
    messages: Sequence[Message]
    labels: tuple[str, ...]  # empty if the response is free text
    seed: int
    prefix: PromptPrefix | None = None  # for an API, set only if the server should cache it
    none: str | None = None  # in a multi-label task, the response that no label applies
    images: Sequence[ImageFile] = ()  # shown before the text of the last message
    text: str = ""  # the sample's text without the template, context or examples; not part of `key`

    @property
    def is_multi(self) -> bool:
        """Whether any number of the labels may apply. For custom providers: adapters use `answer_format`."""
        return self.none is not None

    @property
    def answer_format(self) -> AnswerFormat:
        if self.none is None:
            return SingleLabelFormat(self.labels)
        return MultiLabelFormat(self.labels, self.none)


class TokenUsage(NamedTuple):
    """The token counts of one request and its response."""

    input: int = 0  # including cached tokens
    output: int = 0  # including reasoning tokens
    cache_read: int = 0
    cache_write: int = 0
    reasoning: int = 0


class TokenLogprobs(NamedTuple):
    """One token of a response. The bytes of an incomplete UTF-8 character are escaped as surrogates."""

    text: str
    top_logprobs: Sequence[tuple[str, float]]  # for this token and the top alternatives at its position


class Answer(NamedTuple):
    """A model's raw response. The response cache stores the fields by position, so their order is fixed."""

    text: str
    finish: FinishReason = "stop"
    usage: TokenUsage | None = None
    probabilities: Sequence[float] | None = None  # per label of the request; independent if multi-label
    model: str | None = None  # as the provider reports it
    cost: float | None = None  # in US dollars
    # An API's log-probabilities for decode="score", from which the core computes `probabilities`.
    tokens: Sequence[TokenLogprobs] | None = None

    @property
    def is_rejected(self) -> bool:
        """Whether the prompt never reached the model, in which case `text` is the server's reason."""
        return self.usage is None and self.finish in SERVER_FINISH_REASONS


@dataclass(frozen=True)
class ModelConfig:
    """The user's decoding and connection settings. An adapter replaces each None with the model's default."""

    decode: str = "generate"
    temperature: float | None = None
    max_tokens: int | None = None
    reasoning_effort: str | None = None
    base_url: str | None = None
    api_key_env: str | None = None
    dtype: str = "auto"
    engine_args: Mapping[str, Any] = field(default_factory=dict)
    base_directory: Path = Path()  # of a model name that is a relative path


@dataclass(frozen=True)
class RetryPolicy:
    """The retry counts and timeouts of requests to an API. Durations are in seconds."""

    max_retries: int = 11  # of one request, after its first attempt
    request_timeout: float = 600.0  # of one attempt, while the server sends nothing
    socket_connect_timeout: float = 20.0  # of one attempt to open a connection
    outage_timeout: float = 60.0  # until the run is aborted, while every request fails
    connect_timeout: float = 8.0  # replaces `outage_timeout` until the server has responded once
    probe_interval: float = 1.0  # between probes during an outage, and before a rejected request is resent
    initial_backoff: float = 0.25
    max_backoff: float = 4.0
    max_retry_after: float = 300.0  # a longer Retry-After header aborts the run
    initial_poll_interval: float = 0.25  # of a submitted batch
    max_poll_interval: float = 30.0
    max_batch_reads: int = 3  # until a missing batch or an incomplete results file is accepted as such

    @classmethod
    def from_limits(cls, max_retries: int, request_timeout: float, outage_timeout: float) -> RetryPolicy:
        """Return a policy with these limits, whose other durations are shortened to fit within them."""
        return cls(
            max_retries=max_retries,
            request_timeout=request_timeout,
            socket_connect_timeout=min(cls.socket_connect_timeout, request_timeout),
            outage_timeout=outage_timeout,
            connect_timeout=min(cls.connect_timeout, outage_timeout),
            probe_interval=min(cls.probe_interval, outage_timeout / _MIN_PROBES_PER_OUTAGE),
        )


class UnsupportedSettingError(InputError):
    """A model does not support a setting. If another model in the grid does, this one runs without it."""

    def __init__(self, setting: str, reason: str, hint: str) -> None:
        super().__init__(f"{reason}. {hint}.")
        self.setting = setting  # as the capability table names it
        self.reason = reason


class IdentifiableModel(Protocol):
    """A model whose `name` and `identity` are part of its cache keys."""

    @property
    def name(self) -> str: ...

    @property
    def identity(self) -> JsonDict:
        """Everything besides the name and the prompt that can change a response, but no credential."""


@runtime_checkable
class Provider(IdentifiableModel, Protocol):
    """A model that runs in this process. If `identity["greedy"]` is true, seeds share their responses."""

    def answer(self, requests: Iterable[Request]) -> Iterator[tuple[Request, Answer]]:
        """Yield each request with its response as soon as it is ready, in any order."""


class RetryableError(Exception):
    """A transient failure. `retry_after` is the delay in seconds that the server requests."""

    def __init__(
        self,
        reason: str,
        *,
        status_code: int | None = None,
        retry_after: float = 0,
        rate_limits: Mapping[str, float] | None = None,
        is_overloaded: bool = False,
    ) -> None:
        super().__init__(reason)
        self.status_code = status_code
        self.retry_after = retry_after
        self.rate_limits = rate_limits or {}
        self.is_overloaded = is_overloaded  # whether lower concurrency may succeed


class RequestRejectedError(Exception):
    """The provider rejects this request, so a retry is useless. `finish_reason` classifies the `reason`."""

    def __init__(
        self,
        reason: str,
        finish_reason: FinishReason = "rejected",
        *,
        hint: str | None = None,
        billed_response: Answer | None = None,
    ) -> None:
        super().__init__(reason)
        self.finish_reason = finish_reason
        self.hint = hint  # the fix to suggest if every request is rejected
        self.billed_response = billed_response  # a response that was billed despite the rejection


class ParameterFallbackError(Exception):
    """The adapter changed a parameter that the user did not set, and the request must be sent again."""

    def __init__(self, reason: str, billed_response: Answer | None = None) -> None:
        super().__init__(reason)
        self.billed_response = billed_response


class BatchStatus(NamedTuple):
    """The state of a submitted batch."""

    has_ended: bool
    succeeded_count: int  # of requests
    failure_reason: str = ""  # set if the whole batch failed to start
    exceeds_queue_limit: bool = False  # whether it failed because the account's queue is full


class RemoteProvider(IdentifiableModel, Protocol):
    """An adapter for a remote API. It only translates: the core rate-limits, retries and caches.

    Its calls raise RetryableError, RequestRejectedError, ParameterFallbackError or RunAbortedError.
    """

    sdk_name: str
    is_reasoning_model: bool
    is_first_party: bool  # whether the model is the provider's own, rather than one on a compatible server
    reserves_max_tokens: bool  # whether the token rate limit counts `max_tokens` instead of actual usage
    min_cached_tokens: int | None  # the shortest prefix that is billed as cached; None if unknown
    api_key_env: str | None
    # The user's settings that the model is expected to reject, each with the reason.
    likely_unsupported_settings: Mapping[str, str]
    # The changes to the parameters in `identity` that the server required. None omits a parameter.
    parameter_fallbacks: JsonDict
    batch_api: BatchApi | None

    @property
    def effective_parameters(self) -> JsonDict:
        """The parameters that are sent, with `parameter_fallbacks` applied."""

    @property
    def max_tokens(self) -> int | None: ...

    def connect(self, policy: RetryPolicy) -> None:
        """Check the API key and create the client with `policy`'s timeouts, without sending a request."""

    async def close(self) -> None: ...

    async def send_request(self, request: Request) -> tuple[Answer, Mapping[str, float]]:
        """Return the response, and the per-minute rate limits that the server reports.

        The limits' keys are "requests", "tokens", "input-tokens" and "output-tokens".
        """


class BatchApi(Protocol):
    """A provider's batch API. A call for a missing batch or file raises RequestRejectedError."""

    batch_limits: tuple[int, int]  # the maximum number of requests and of bytes in one batch

    @property
    def account_fingerprint(self) -> str:
        """An identifier of the credentials, which changes only when they do."""

    def encode_batch_request(self, request: Request) -> bytes: ...

    async def submit_batch(self, lines: Sequence[bytes]) -> str:
        """Submit the encoded requests as one batch, and return its id."""

    async def list_recent_batches(self, since: float, request_count: int) -> list[str]:
        """Return the ids of the batches of `size` requests since `since` that could be this model's."""

    async def fetch_batch_status(self, batch_id: str) -> BatchStatus: ...

    async def fetch_batch_results(self, batch_id: str, keys: Container[str]) -> dict[str, Answer | Exception]:
        """Return the response or exception of each request in `keys` whose result is readable."""
