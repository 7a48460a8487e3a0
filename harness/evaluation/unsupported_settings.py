"""Finds and drops the settings that a model of a sweep does not support.

A setting is applied to the models that support it, and the output lists the runs that omit it. A setting that
no model supports is rejected.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from harness.core.benchmark import parse_context_level
from harness.core.capabilities import GENERATION_SETTINGS, TRAINED_MODEL, format_setting_flag
from harness.core.config import ModelSpec, PromptSpec, Trial
from harness.core.protocols import ModelConfig, UnsupportedSettingError
from harness.data.split import format_context_name
from harness.inference.model_registry import PromptedModel, get_capabilities, get_model_name, open_model
from harness.training.fitted_model import FittedModel

UnsupportedSettings = dict[str, UnsupportedSettingError]  # by setting name


def load_with_supported_settings(
    trial: Trial, supported_by_other_models: Collection[str] = ()
) -> tuple[PromptedModel, UnsupportedSettings]:
    """Return the trial's model, opened without its unsupported settings, and those settings.

    A setting that the model is only likely to reject is dropped if it is in `supported_by_other_models`.
    """
    assert isinstance(trial.model, ModelSpec)
    model_name = get_model_name(trial.model.source)
    unsupported = get_capabilities(trial.model).find_unsupported(model_name, trial.model, trial.prompt)
    while True:  # An adapter reports one unsupported setting at a time.
        if "decode" in unsupported and trial.prompt.calibrate:
            unsupported["calibrate"] = unsupported["decode"]
        try:
            model = open_model(drop_settings(trial.model, unsupported))
            for setting, reason in get_likely_unsupported_settings(model).items():
                if setting in supported_by_other_models:
                    raise UnsupportedSettingError(setting, reason, f"Remove {format_setting_flag(setting)}")
            return model, unsupported
        except UnsupportedSettingError as error:
            if error.setting in unsupported:
                raise
            unsupported[error.setting] = error


def get_likely_unsupported_settings(model: PromptedModel) -> Mapping[str, str]:
    """Return the user's settings that an API model is expected to reject, each with the reason."""
    return model.api.likely_unsupported_settings if model.api else {}


def find_unsupported_by_trained_model(model: FittedModel, trials: Sequence[Trial]) -> UnsupportedSettings:
    """Return the settings that cannot apply to a trained model. `trials` are all of the model's trials."""
    name = model.system.model.name
    trained_context = format_context_name(model.system.context)
    trained_dtypes = {
        component.training.tuning.dtype for component in model.system.components if component.training
    }
    unsupported: UnsupportedSettings = {}
    for trial in trials:
        assert isinstance(trial.model, ModelSpec)
        unsupported |= TRAINED_MODEL.find_unsupported(name, trial.model, trial.prompt)
        dtype = trial.model.settings.dtype
        if trained_dtypes and dtype != "auto" and trained_dtypes != {dtype}:
            reason = f"{name} keeps the --dtype that it was trained with"
            unsupported["dtype"] = UnsupportedSettingError("dtype", reason, "Remove --dtype")
        if (
            trial.context
            and parse_context_level(trial.context) != parse_context_level(trained_context)
            and model.system.is_trained_by_harness
        ):
            reason = f"{name} was trained with --context {trained_context}"
            unsupported["context"] = UnsupportedSettingError(
                "context", reason, "Train one model for each context"
            )

    seeds = {trial.seed for trial in trials}
    if seeds not in ({0}, {model.seed}):
        setting = "seeds" if len(seeds) > 1 else "seed"
        flag = format_setting_flag(setting)
        reason = f"{flag} cannot change {name}, which is already trained"
        unsupported[setting] = UnsupportedSettingError(setting, reason, f"Pass {flag} to `harness train`")
    return unsupported


def reject_unsupported_settings(unsupported_by_model: Sequence[UnsupportedSettings]) -> None:
    """Raise UnsupportedSettingError for the first setting that none of the models supports."""
    for setting, error in unsupported_by_model[0].items():
        if all(setting in unsupported for unsupported in unsupported_by_model):
            raise error


def drop_trial_settings(trial: Trial, settings: Collection[str]) -> Trial:
    """Return `trial` with the default value for each of `settings`."""
    assert isinstance(trial.model, ModelSpec)
    defaults = {name: value for name, value in vars(PromptSpec()).items() if name in settings}
    if "per_label" in settings:
        defaults["shots"] = 0
    if "decode" in settings:
        defaults |= {"calibrate": False, "scored": False}
    prompt = replace(trial.prompt, **defaults)
    return replace(trial, model=drop_settings(trial.model, settings), prompt=prompt)


def drop_settings(model: ModelSpec, settings: Collection[str]) -> ModelSpec:
    """Return `model` with the default value for each of `settings`."""
    defaults = {name: value for name, value in vars(ModelConfig()).items() if name in settings}
    return replace(
        model,
        settings=replace(model.settings, **defaults),
        replicas=1 if "replicas" in settings else model.replicas,
        snapshot=None if "snapshot" in settings else model.snapshot,
        label_map=() if "map" in settings else model.label_map,
        scheduler_options=tuple(name for name in model.scheduler_options if name not in settings),
    )


def build_first_stage_trial(trial: Trial) -> Trial:
    """Return the trial of a cascade's first model, which scores the labels and does not generate."""
    assert isinstance(trial.model, ModelSpec)
    settings = replace(
        trial.model.settings, decode="score", temperature=None, max_tokens=None, reasoning_effort=None
    )
    model = replace(trial.model, settings=settings, snapshot=None)
    return replace(trial, model=model, prompt=replace(trial.prompt, scored=True))


def build_second_stage_trial(trial: Trial, seed: int, first_is_prompted: bool) -> Trial:
    """Return the trial of a cascade's second model.

    Its requests equal those of a standalone run of that model, so the two share their cached responses.
    """
    assert trial.escalation
    second_trial = replace(trial, model=replace(trial.escalation.model, label_map=()), seed=seed)
    if first_is_prompted and trial.prompt.scored:  # --decode score then refers to the first model.
        return drop_trial_settings(second_trial, ["decode"])
    return second_trial


def reject_unsupported_cascade_settings(
    first_unsupported: UnsupportedSettings, second_unsupported: UnsupportedSettings
) -> None:
    """Raise UnsupportedSettingError for a setting that no stage supports, of those that it applies to."""
    for setting, error in first_unsupported.items():
        is_first_stage_setting = setting in ("calibrate", "map")
        if is_first_stage_setting or (setting in second_unsupported and setting != "seed"):
            raise error
    for setting in (*GENERATION_SETTINGS, "snapshot", "decode"):  # These apply only to the second stage.
        if setting in second_unsupported:
            raise second_unsupported[setting]
