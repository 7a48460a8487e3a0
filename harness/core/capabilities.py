"""The capabilities of each kind of model: the settings that it supports, as data.

A limit that depends on one model's name, weights or hardware is checked by its adapter.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from harness.core.config import SCHEDULER_OPTIONS, ModelSpec, PromptSpec
from harness.core.errors import InputError, format_flag
from harness.core.protocols import ModelConfig, UnsupportedSettingError

NO_PROBABILITIES_HINT = "Use --decode constrained or generate"
GENERATION_SETTINGS = ("temperature", "max_tokens", "reasoning_effort")

_PROMPT_SETTINGS = frozenset({"template", "shots", "per_label", "select", "calibrate"})
_API_SETTINGS = _PROMPT_SETTINGS | {"base_url", "api_key_env", "snapshot", *SCHEDULER_OPTIONS}
_LOCAL_SETTINGS = _PROMPT_SETTINGS | {"decode", "replicas", *GENERATION_SETTINGS}
_FLOAT_DTYPES = ("bfloat16", "float16", "float32")
_COMMON_HINTS = {"map": "It is for trained models: remove it, or give the benchmark's labels aliases"}
_FLAGS = {"engine_args": "--engine-arg", "template": "--prompt", "per_label": "--shots-per-label"}


@dataclass(frozen=True)
class Capabilities:
    """What one kind of model supports. Every kind supports the default value of every setting."""

    description: str  # completes "MODEL is ..."
    settings: frozenset[str]  # supported with any value
    choices: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # supported with these values only
    hints: Mapping[str, str] = field(default_factory=dict)  # what to do instead, by unsupported setting
    # Unsupported settings that a sweep must not drop for this model, because that would cost the user money.
    never_dropped: frozenset[str] = frozenset()

    def find_unsupported(
        self, model_name: str, model: ModelSpec, prompt: PromptSpec | None = None
    ) -> dict[str, UnsupportedSettingError]:
        """Return an error for each setting of `model` and `prompt` that is not supported, by setting.

        Raises InputError for a setting in `never_dropped`.
        """
        errors = {}
        for setting, value in _get_requested_settings(model, prompt or PromptSpec()).items():
            if setting in self.settings or value in self.choices.get(setting, ()):
                continue
            option = format_setting_flag(setting)
            if setting in self.choices:
                option += f" {value}"
            reason = f"{model_name} is {self.description}, which does not support {option}"
            hint = self.hints.get(setting) or _COMMON_HINTS.get(setting, f"Remove {option}")
            if setting in self.never_dropped:
                raise InputError(f"{reason}. {hint}.")
            errors[setting] = UnsupportedSettingError(setting, reason, hint)
        return errors

    def require_support(self, model_name: str, model: ModelSpec) -> None:
        """Raise UnsupportedSettingError for the first setting of `model` that is not supported."""
        for error in self.find_unsupported(model_name, model).values():
            raise error


def format_setting_flag(setting: str) -> str:
    """Return the command-line flag of a setting, such as `--engine-arg` for `engine_args`."""
    return _FLAGS.get(setting, format_flag(setting))


def _get_requested_settings(model: ModelSpec, prompt: PromptSpec) -> dict[str, object]:
    """Return the value of each setting that differs from its default."""
    values = vars(model.settings) | vars(prompt)
    defaults = vars(ModelConfig()) | vars(PromptSpec())
    requested = {setting: value for setting, value in values.items() if value != defaults[setting]}
    requested.pop("scored", None)  # derived from `decode`
    requested.pop("base_directory", None)  # set by a study, and not by the user
    if prompt.per_label:
        del requested["shots"]  # both come from --shots-per-label
    if model.replicas > 1:
        requested["replicas"] = model.replicas
    if model.snapshot:
        requested["snapshot"] = model.snapshot
    if model.label_map:
        requested["map"] = model.label_map
    return requested | dict.fromkeys(model.scheduler_options, True)


OPENAI_API = Capabilities("an API model", _API_SETTINGS | {"decode", *GENERATION_SETTINGS})
COMPATIBLE_API = Capabilities(
    "a model on an OpenAI-compatible API",
    OPENAI_API.settings - {"batch", "abandon_batches"},
    hints={"batch": "Run it without --batch"},
    never_dropped=frozenset({"batch"}),
)
ANTHROPIC_API = Capabilities(
    "a model on Anthropic's API",
    _API_SETTINGS | {"max_tokens", "reasoning_effort"},
    choices={"decode": ("constrained",)},
    hints={"decode": f"It returns no log-probabilities. {NO_PROBABILITIES_HINT}"},
)
TRANSFORMERS = Capabilities(
    "a local model on transformers",
    _LOCAL_SETTINGS | {"dtype"},
    hints={"engine_args": "Write vllm: before the model's name, or remove --engine-arg"},
)
VLLM = Capabilities(
    "a local model on vLLM",
    _LOCAL_SETTINGS | {"engine_args"},
    choices={"dtype": _FLOAT_DTYPES},
    hints={"dtype": "Remove it, and quantize with --engine-arg quantization=fp8"},
)
# Applies until a machine has chosen the engine, whose adapter then checks its own capabilities.
ANY_LOCAL_ENGINE = Capabilities("a local model", TRANSFORMERS.settings | VLLM.settings)
LOCAL_VISION_MODEL = Capabilities(
    "a local vision-language model",
    frozenset({"temperature", "max_tokens"}),
    choices={"dtype": _FLOAT_DTYPES, "reasoning_effort": ("none",)},
)
CUSTOM_PROVIDER = Capabilities(
    "a custom provider", _PROMPT_SETTINGS | {"decode", "snapshot", "accept_failed"}
)
FUNCTION = Capabilities(
    "a function",
    _PROMPT_SETTINGS,
    choices={"decode": ("generate",)},
    hints={"decode": "Use decode='generate', or write a harness.Provider"},
)
# A trained run or a third-party classifier. It always returns a label with probabilities, whatever `decode`.
TRAINED_MODEL = Capabilities(
    "a trained model", frozenset({"decode", "map"}), choices={"dtype": _FLOAT_DTYPES}
)
