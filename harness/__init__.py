"""Evaluate LLMs and trained baselines as text classifiers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from harness import api
from harness.api import *  # noqa: F403 - one function per command
from harness.core.errors import HarnessError as HarnessError
from harness.core.errors import InputError as InputError
from harness.core.protocols import Answer as Answer
from harness.core.protocols import Provider as Provider
from harness.core.protocols import Request as Request
from harness.core.version import VERSION

__version__ = VERSION

_LAZY_CLASS_MODULES = {
    "FunctionModel": "harness.inference.custom_models",
    "Results": "harness.rendering.results",
}

if TYPE_CHECKING:
    from harness.inference.custom_models import FunctionModel as FunctionModel
    from harness.rendering.results import Results as Results
else:
    __all__ = ["Answer", "HarnessError", "InputError", "Provider", "Request", "__version__"]
    __all__ += [*_LAZY_CLASS_MODULES, *api.__all__]


def __getattr__(name: str) -> Any:
    """Import a class on first use, since its module would slow down `import harness`."""
    if name not in _LAZY_CLASS_MODULES:
        raise AttributeError(f"module 'harness' has no attribute {name!r}")
    return getattr(import_module(_LAZY_CLASS_MODULES[name]), name)
