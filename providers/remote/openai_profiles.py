"""The parameters that a model accepts on OpenAI's API or a compatible one, as inferred from its name."""

import re
from dataclasses import dataclass

from harness.core.capabilities import NO_PROBABILITIES_HINT
from harness.core.protocols import JsonDict, ModelConfig, UnsupportedSettingError

from .parameter_fallback import FALLBACK_TOP_LOGPROBS
from .payloads import get_default_max_tokens

_FIRST_PARTY_MODELS = re.compile(r"(ft:)?((chat)?gpt-\d|o\d($|-))")
_NON_REASONING_MODELS = re.compile(r"(ft:)?(chat)?gpt-[34]")
_MODELS_WITHOUT_PROMPT_CACHING = re.compile(r"(ft:)?gpt-(3|4($|-))")
# These are known to accept `reasoning_effort="none"`, and with it a temperature. Other reasoning models are
# sent "low", which all of them accept.
_OPTIONAL_REASONING_MODELS = re.compile(
    r"gpt-(5\.[1-6](-(mini|nano|sol|terra|luna))?|6-(luna|sol))(-\d{4}-\d\d-\d\d)?$"
)
_THIRD_PARTY_REASONING_MODELS = re.compile(r"(google/)?gemini-(2\.5|[3-9])(?!.*-lite)")  # reason by default
_MIN_VERSION_WITH_CACHE_WRITE_FEE = (5, 6)
_MIN_CACHED_TOKENS = 1024
_SCORING_MAX_TOKENS = 16
_MAX_TOP_LOGPROBS = 20


@dataclass(frozen=True)
class OpenAiModelProfile:
    name: str
    settings: ModelConfig

    @property
    def is_first_party(self) -> bool:
        return bool(_FIRST_PARTY_MODELS.match(self.name))

    @property
    def is_reasoning_model(self) -> bool:
        """Whether the model reasons with these settings."""
        if self._reasoning_effort is None:
            return bool(_THIRD_PARTY_REASONING_MODELS.match(self.name))
        return self._reasoning_effort != "none"

    @property
    def min_cached_tokens(self) -> int | None:
        """The minimum length of a cacheable prefix, or None if the model has no known prompt caching."""
        has_prompt_caching = self.is_first_party and not _MODELS_WITHOUT_PROMPT_CACHING.match(self.name)
        return _MIN_CACHED_TOKENS if has_prompt_caching else None

    @property
    def has_cache_write_fee(self) -> bool:
        version = re.match(r"gpt-(\d+)(?:\.(\d+))?", self.name)
        if version is None or not self._supports_reasoning:  # excludes gpt-35, Azure's name for GPT-3.5
            return False
        return (int(version[1]), int(version[2] or 0)) >= _MIN_VERSION_WITH_CACHE_WRITE_FEE

    def build_parameters(self) -> JsonDict:
        """Return the request parameters: the user's settings, and this model's defaults for the others."""
        temperature = self.settings.temperature
        if temperature is None and self._supports_sampling_parameters:
            temperature = 0.0
        parameters: JsonDict = {
            "temperature": temperature,
            "max_completion_tokens" if self.is_first_party else "max_tokens": self._max_tokens,
            "reasoning_effort": self._reasoning_effort,
        }
        if self._is_scoring:
            if not self._supports_sampling_parameters:
                reason = f"{self.name} returns no log-probabilities while it reasons"
                raise UnsupportedSettingError("decode", reason, NO_PROBABILITIES_HINT)
            parameters |= {"logprobs": True, "top_logprobs": _MAX_TOP_LOGPROBS}
        return {name: value for name, value in parameters.items() if value is not None}

    def get_known_fallbacks(self) -> JsonDict:
        """Return the fallbacks that the server is known to require. A batch can take a day to report them."""
        if self._is_scoring and self._supports_reasoning:
            return {"top_logprobs": FALLBACK_TOP_LOGPROBS}
        return {}

    def find_likely_unsupported_settings(self) -> dict[str, str]:
        """Return the reason, by setting, for each of the user's settings that the model probably rejects."""
        reasons = {}
        if self.settings.temperature is not None and not self._supports_sampling_parameters:
            reasons["temperature"] = f"{self.name} does not accept a temperature while it reasons"
        effort = self.settings.reasoning_effort
        cannot_disable_reasoning = self.is_first_party and not _OPTIONAL_REASONING_MODELS.match(self.name)
        cannot_reason = _NON_REASONING_MODELS.match(self.name)
        if (effort == "none" and cannot_disable_reasoning) or (effort and cannot_reason):
            reasons["reasoning_effort"] = f"{self.name} does not support --reasoning-effort {effort}"
        return reasons

    @property
    def _is_scoring(self) -> bool:
        return self.settings.decode == "score"

    @property
    def _supports_reasoning(self) -> bool:
        return self.is_first_party and not _NON_REASONING_MODELS.match(self.name)

    @property
    def _has_fixed_sampling(self) -> bool:
        return "-chat-latest" in self.name

    @property
    def _supports_sampling_parameters(self) -> bool:
        """Whether the model accepts `temperature` and `logprobs` with these settings."""
        return not (self.is_first_party and (self.is_reasoning_model or self._has_fixed_sampling))

    @property
    def _reasoning_effort(self) -> str | None:
        effort = self.settings.reasoning_effort
        if effort is not None or not self._supports_reasoning or self._has_fixed_sampling:
            return effort
        # Scoring requires "none", so a fine-tuned model is then treated like its base model. Otherwise it is
        # sent "low", which all reasoning models accept.
        base_name = self.name.removeprefix("ft:").partition(":")[0] if self._is_scoring else self.name
        return "none" if _OPTIONAL_REASONING_MODELS.match(base_name) else "low"

    @property
    def _max_tokens(self) -> int | None:
        if self.settings.max_tokens is not None:
            return self.settings.max_tokens
        if self._is_scoring:
            return _SCORING_MAX_TOKENS
        # A third-party model may reason at length or have a short context, so its server's default applies.
        if not self.is_first_party:
            return None
        return get_default_max_tokens("low" if self._has_fixed_sampling else self._reasoning_effort)
