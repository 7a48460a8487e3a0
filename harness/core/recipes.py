"""The registry of training recipes: the kinds of model that `harness train` supports."""

from dataclasses import dataclass, fields
from importlib import import_module
from typing import Any

from harness.core.config import TrainingConfig
from harness.core.errors import InputError, require_extra


@dataclass(frozen=True)
class Recipe:
    """One kind of trainable model. Its module is imported only when it is used."""

    module_name: str  # defines `fit(request)` and `load(directory)`, which both return a classifier
    supported_settings: tuple[str, ...] = ()  # fields of `TrainingConfig`, "augment" or "embeddings"
    is_neural: bool = False
    is_pretrained: bool = False  # whether it starts from the weights that --model names


_LINEAR_SETTINGS = ("class_weights", "offsets", "augment")
_NEURAL_SETTINGS = (*(field.name for field in fields(TrainingConfig)), "augment")

RECIPES = {
    "majority": Recipe("harness.training.estimators.majority"),
    "tfidf": Recipe("harness.training.estimators.tfidf", _LINEAR_SETTINGS),
    "tfidf-nb": Recipe("harness.training.estimators.tfidf_nb", _LINEAR_SETTINGS),
    "bilstm": Recipe("harness.training.estimators.bilstm", (*_NEURAL_SETTINGS, "embeddings"), is_neural=True),
    "bilstm-transformer": Recipe(
        "harness.training.estimators.bilstm_transformer", (*_NEURAL_SETTINGS, "embeddings"), is_neural=True
    ),
    "encoder": Recipe(
        "harness.training.estimators.encoder", _NEURAL_SETTINGS, is_neural=True, is_pretrained=True
    ),
    "frozen": Recipe(
        "harness.training.estimators.linear_probe",
        (*_LINEAR_SETTINGS, "max_length", "dtype"),
        is_pretrained=True,
    ),
}


def find_recipe_name(model: str) -> str | None:
    """Return the recipe that `model` names, or None if it names pretrained weights."""
    name = model.lower()
    return name if name in RECIPES and not RECIPES[name].is_pretrained else None


def import_recipe_implementation(name: str) -> Any:
    """Return the module of the recipe `name`. Raise InputError if it is unknown or needs a missing extra."""
    if name not in RECIPES:
        raise InputError(f"This version has no recipe {name!r}. Upgrade harness.")
    if RECIPES[name].is_neural or RECIPES[name].is_pretrained:
        require_extra("local", "A neural model", "torch", "transformers")
    return import_module(RECIPES[name].module_name)
