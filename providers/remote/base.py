"""The base class of the API adapters: the HTTP client, error translation and parameter fallbacks."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from ssl import SSLError
from typing import Any

from harness.core.protocols import (
    Answer,
    BatchApi,
    JsonDict,
    ModelConfig,
    ParameterFallbackError,
    Request,
    RequestRejectedError,
    RetryableError,
    RetryPolicy,
)
from harness.core.serialization import to_json

from .address import ServerAddress
from .errors import classify_error
from .payloads import MALFORMED_RESPONSE_ERRORS
from .rate_limit_headers import parse_rate_limits


class RemoteAdapter:
    """A `RemoteProvider` that sends requests with a vendor's SDK.

    A subclass sets `parameters`, and implements `connect`, `build_body`, `parse_response` and
    `find_fallback_for_rejection`. A fallback is a new value for a parameter that the user did not set, or
    None to omit that parameter.
    """

    sdk_name: str
    completion_path: str  # relative to the endpoint
    client: Any
    batch_api: BatchApi | None = None
    reserves_max_tokens = False
    min_cached_tokens: int | None = None

    def __init__(self, name: str, settings: ModelConfig, provider: str) -> None:
        self.name = name
        self.settings = settings
        self.address = ServerAddress(provider, settings)
        self.api_key_env = self.address.api_key_env
        self.parameters: JsonDict = {}
        self.parameter_fallbacks: JsonDict = {}
        self.likely_unsupported_settings: Mapping[str, str] = {}
        self._provider = provider
        self._accepted_fallbacks: JsonDict | None = None  # those of the last successful request

    @property
    def identity(self) -> JsonDict:
        return {"provider": self._provider, "endpoint": self.address.endpoint, **self.parameters}

    @property
    def effective_parameters(self) -> JsonDict:
        return self.apply_fallbacks(self.parameters)

    @property
    def max_tokens(self) -> int | None:
        parameters = self.effective_parameters
        max_tokens: int | None = parameters.get("max_tokens") or parameters.get("max_completion_tokens")
        return max_tokens

    def build_body(self, request: Request) -> JsonDict:
        raise NotImplementedError

    def parse_response(self, body: JsonDict) -> Answer:
        """Return the `Answer` in `body`. A malformed body may raise any of MALFORMED_RESPONSE_ERRORS."""
        raise NotImplementedError

    def find_fallback_for_rejection(self, error_message: str) -> JsonDict | None:
        """Return fallbacks for the parameters that `error_message` rejects, or None if there are none."""
        raise NotImplementedError

    def find_fallback_for_response(self, body: JsonDict) -> JsonDict | None:
        """Return fallbacks if `body` shows that a default parameter prevented the model from answering."""
        return None

    def apply_fallbacks(self, body: JsonDict) -> JsonDict:
        if not self.parameter_fallbacks:
            return body
        return {name: value for name, value in (body | self.parameter_fallbacks).items() if value is not None}

    def open_client(self, sdk: Any, client_class: Any, policy: RetryPolicy) -> None:
        """Set `client` to an instance of `client_class`, the async client of the module `sdk`."""
        import httpx2

        # The connection pool is unlimited, since the rate limiter bounds the concurrency.
        limits = httpx2.Limits(max_connections=0, keepalive_expiry=15)
        self._sdk = sdk
        timeout = httpx2.Timeout(policy.request_timeout, connect=policy.socket_connect_timeout)
        self._http_client = sdk.DefaultAioHttpClient(limits=limits, timeout=timeout)
        self.client = client_class(
            api_key=self.address.api_key or "none",
            base_url=self.address.endpoint,
            default_headers=self.address.basic_auth_headers,
            default_query=self.address.query,
            max_retries=0,
            timeout=self._http_client.timeout,
            http_client=self._http_client,
        )
        is_third_party_server = self._provider != self.sdk_name or bool(self.settings.base_url)
        if is_third_party_server:
            self.remove_account_settings()
        self._request_template: Any = None

    def remove_account_settings(self) -> None:
        """Remove from the client what the SDK read from the environment for its vendor's own API."""
        # No constructor argument disables <SDK>_CUSTOM_HEADERS. If the SDK renames this attribute,
        # `clear` raises before any request is sent.
        self.client._custom_headers.clear()
        self.client._custom_headers.update(self.address.basic_auth_headers)

    async def close(self) -> None:
        await self.client.close()

    async def send_request(self, request: Request) -> tuple[Answer, Mapping[str, float]]:
        """Return the response to `request`, and the per-minute rate limits in its headers."""
        sent_fallbacks = self.parameter_fallbacks
        try:
            with self.translate_errors():
                response = await self._post_completion(to_json(self.build_body(request)))
        except RequestRejectedError as rejection:
            raise self._resolve_rejection(rejection, sent_fallbacks) from None
        outcome = self.classify_response(response.status_code, _read_body(response), sent_fallbacks)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome, parse_rate_limits(response.headers)

    def classify_response(self, status: int, body: Any, sent_fallbacks: JsonDict) -> Answer | Exception:
        """Return the `Answer` or the error that a response represents, updating `parameter_fallbacks`.

        `sent_fallbacks` is the value of `parameter_fallbacks` when the request was sent.
        """
        if status != 200 or not isinstance(body, dict) or body.get("error"):
            error = classify_error(status, body, {}, self.address)
            if isinstance(error, RequestRejectedError):
                return self._resolve_rejection(error, sent_fallbacks)
            return error
        try:
            answer = self.parse_response(body)
            new_fallbacks = self.find_fallback_for_response(body)
        except RequestRejectedError as rejection:
            return rejection
        except MALFORMED_RESPONSE_ERRORS:
            return RetryableError("the response body is malformed", status_code=status)
        reported_model = self.address.redact_secrets(str(answer.model)) if answer.model else None
        answer = answer._replace(model=reported_model)
        if new_fallbacks and not new_fallbacks.items() <= sent_fallbacks.items():
            self.parameter_fallbacks = self.parameter_fallbacks | new_fallbacks
            return ParameterFallbackError("the model reasons before it answers", answer)
        self._accepted_fallbacks = sent_fallbacks
        return answer

    def _resolve_rejection(self, rejection: RequestRejectedError, sent_fallbacks: JsonDict) -> Exception:
        """Return ParameterFallbackError if other parameters may succeed, and otherwise `rejection`."""
        if sent_fallbacks != self.parameter_fallbacks:  # a concurrent request has already changed them
            return ParameterFallbackError(str(rejection))
        # If the server has accepted these parameters before, the sample is the cause, whatever the message.
        if rejection.finish_reason != "rejected" or self._accepted_fallbacks == sent_fallbacks:
            return rejection
        if not (new_fallbacks := self.find_fallback_for_rejection(str(rejection))):
            return rejection
        self.parameter_fallbacks = sent_fallbacks | new_fallbacks
        return ParameterFallbackError(str(rejection))

    async def get(self, path: str, **options: JsonDict) -> Any:
        """Send a GET request with the SDK, and return the raw HTTP response."""
        import httpx2

        return await self.client.get(self.address.endpoint + path, options=options, cast_to=httpx2.Response)

    async def post(self, path: str, content: bytes) -> Any:
        """Send a POST request with the SDK, and return the raw HTTP response, without pydantic models."""
        import httpx2

        return await self.client.post(self.address.endpoint + path, content=content, cast_to=httpx2.Response)

    async def _post_completion(self, content: bytes) -> Any:
        """Like `post` to `completion_path`, but reuses the headers, which take most of the SDK's time."""
        import httpx2

        template = self._request_template = self._request_template or self._build_request_template()
        request = httpx2.Request(
            "POST", template.url, headers=template.headers, content=content, extensions=template.extensions
        )
        response = await self._http_client.send(request)
        return response.raise_for_status()

    def _build_request_template(self) -> Any:
        """Return an HTTP request with the SDK's URL and headers for a completion, and no body."""
        url = self.address.endpoint + self.completion_path
        request = self._http_client.build_request("POST", url, params=self.address.query or None)
        del request.headers["Content-Length"]
        for name, value in [*self.client.auth_headers.items(), *self.client.default_headers.items()]:
            if isinstance(value, str):  # any other value is the SDK's sentinel for an omitted header
                request.headers[name] = value
        return request

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert SDK and HTTP exceptions to RetryableError, RequestRejectedError or RunAbortedError."""
        import httpx2
        from aiohttp import ClientError

        try:
            yield
        except (self._sdk.APIStatusError, httpx2.HTTPStatusError) as error:
            body, headers = _read_body(error.response), error.response.headers
            raise classify_error(error.response.status_code, body, headers, self.address) from None
        except httpx2.ReadTimeout:
            reason = f"timed out after {self._http_client.timeout.read:g} s, which --timeout sets"
            raise RetryableError(f"no response from {self.address.endpoint}: {reason}") from None
        except (self._sdk.APIConnectionError, httpx2.RequestError, ClientError, SSLError) as error:
            reason = self.address.redact_secrets(str(error.__cause__ or error))
            raise RetryableError(f"no response from {self.address.endpoint}: {reason}") from None

    @contextmanager
    def translate_batch_errors(self) -> Iterator[None]:
        """Like `translate_errors`, but a missing resource is a rejection, and a malformed body is retried."""
        with self.translate_errors():
            try:
                yield
            except self._sdk.APIStatusError as error:
                if error.status_code not in (404, 405, 410, 501):
                    raise
                reason = f"HTTP {error.status_code}: {self.address.endpoint} has no such batch, file or API"
                raise RequestRejectedError(reason) from None
            except MALFORMED_RESPONSE_ERRORS:
                raise RetryableError("the batch API's response is malformed", status_code=200) from None


def _read_body(response: Any) -> Any:
    """Return the body of an HTTP response as parsed JSON, or as text if it is not JSON."""
    try:
        return response.json()
    except ValueError, RecursionError:
        return response.text
