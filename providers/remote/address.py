"""The URL of a model's server, and the credentials that may be sent to it."""

import os
import re
from base64 import b64encode
from contextlib import suppress
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from harness.core.endpoints import ENDPOINTS
from harness.core.errors import InputError
from harness.core.protocols import ModelConfig
from harness.core.serialization import hash_json

_CHAT_PATH = "/chat/completions"
_MIN_SECRET_LENGTH = 6  # a shorter value is not redacted, since it would also match ordinary text
_MAX_MESSAGE_LENGTH = 400


class ServerAddress:
    """A server's URL and credentials. `endpoint` has neither the login nor the query of the base URL."""

    def __init__(self, provider: str, settings: ModelConfig) -> None:
        defaults = ENDPOINTS[provider]
        base_url = (
            settings.base_url
            or os.environ.get(f"{provider.upper()}_BASE_URL")
            or defaults.base_url
            or os.environ.get(defaults.base_url_env or "")
        )
        if not base_url:
            raise InputError(f"Set {defaults.base_url_env} to your resource's URL, or pass --base-url.")
        self._url = _parse_http_url(base_url)
        self._is_openai_compatible = defaults.adapter_module == "openai"
        host = self._url.netloc.rpartition("@")[2]
        self._path = self._url.path.rstrip("/") or defaults.default_path
        self.endpoint = f"{self._url.scheme}://{host}{self._path}"
        self.query = dict(parse_qsl(self._url.query))
        # A third-party server never receives the provider's key, only the one that --api-key-env names.
        is_third_party_server = bool(settings.base_url and defaults.base_url)
        self.api_key_env = settings.api_key_env or (None if is_third_party_server else defaults.api_key_env)

    @property
    def api_key(self) -> str:
        return os.environ.get(self.api_key_env or "", "").strip()

    @property
    def account_fingerprint(self) -> str:
        """A hash that distinguishes accounts, and is too short to reveal the API key."""
        return hash_json(["account", self.api_key, os.environ.get("OPENAI_PROJECT_ID")])[:6]

    @property
    def basic_auth_headers(self) -> dict[str, str]:
        """The Authorization header for a login in the base URL. An API key takes precedence."""
        if self.api_key or not self._url.password:
            return {}
        credentials = unquote(f"{self._url.username}:{self._url.password}")
        return {"Authorization": f"Basic {b64encode(credentials.encode()).decode()}"}

    def require_api_key(self, model_name: str) -> None:
        """Raise InputError if a key is needed, and its variable is empty or not printable ASCII."""
        if not self.api_key_env or re.fullmatch(r"[!-~]+", self.api_key):
            return
        variable = self.api_key_env
        if not re.fullmatch(r"[A-Z_][A-Z\d_]*", variable):  # it may be the key itself, so it is not printed
            variable = "the variable that --api-key-env names"
        raise InputError(f"{model_name} needs an API key. Set {variable} to the key, with no spaces.")

    @property
    def api_key_hint(self) -> str:
        if self.api_key_env:
            return f"Check the key in {self.api_key_env}"
        return "Pass the name of your key's environment variable as --api-key-env"

    @property
    def suggested_endpoint(self) -> str | None:
        """The corrected endpoint if its path ends with /chat/completions or lacks /v1, and otherwise None."""
        if self._path.endswith(_CHAT_PATH):
            return self.endpoint.removesuffix(_CHAT_PATH)
        return f"{self.endpoint}/v1" if self._is_openai_compatible and not self._path else None

    def redact_secrets(self, text: str) -> str:
        """Return a server's message without credentials, truncated to one line for display or storage."""
        password = self._url.password or ""
        basic_auth_token = self.basic_auth_headers.get("Authorization", "").removeprefix("Basic ")
        for secret in (self.api_key, basic_auth_token, password, unquote(password), *self.query.values()):
            if len(secret) >= _MIN_SECRET_LENGTH:
                text = text.replace(secret, "***")
        return " ".join(text.split())[:_MAX_MESSAGE_LENGTH]


def _parse_http_url(url: str) -> SplitResult:
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts
    # The URL is not quoted, since it may contain a password.
    raise InputError("The base URL is not a valid HTTP URL. Use the form http://localhost:8000/v1.")
