"""Converting a command's options back to a command line, which a run's manifest records."""

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from harness.commands.registry import COMMANDS
from harness.core.errors import format_flag
from harness.core.paths import strip_base_directory
from harness.options.fields import Options, get_option_fields
from harness.options.paths import PATH_OPTIONS

_URL_CREDENTIALS_OR_QUERY = re.compile(r"(?<=//).*@|\?.*")
_SECRET_ARGUMENT = re.compile(r"([\w-]*(?:token|key|password|secret))=.*", re.IGNORECASE)
_VARIABLE_NAME = re.compile(r"[A-Z_][A-Z\d_]*")


def format_command_line(options: Options) -> str:
    """Return the command line that reproduces `options`, with defaults omitted and credentials redacted.

    The paths of a study's step are relative to the study's directory.
    """
    arguments = ["harness"]
    arguments += [command.cli_name for command in COMMANDS.values() if command.options_class is type(options)]
    for option in sorted(get_option_fields(options), key=lambda option: option.name != "model"):
        value = getattr(options, option.name)
        if type(value) is type(option.default) and value == option.default:
            continue
        flag = format_flag(option.name)
        items = _format_items(option.name, value)
        if option.name in (*PATH_OPTIONS, "sources"):
            items = [strip_base_directory(item, options.base_directory) for item in items]
        argparse_keywords = option.metadata["argument"]
        if value is True:
            arguments.append(flag)
        elif argparse_keywords.get("positional"):
            arguments += items
        elif argparse_keywords.get("action") == "append":
            for item in items:
                arguments += [flag, item]
        elif items:
            arguments += [flag, ",".join(items)]
    return shlex.join(arguments)


def _format_items(option_name: str, value: object) -> list[str]:
    """Return each item of an option's value as text, with credentials redacted."""
    if isinstance(value, Mapping) and option_name != "data":
        value = [f"{key}={item}" for key, item in value.items()]
    items = value if isinstance(value, Sequence) and not isinstance(value, str) else [value]
    return [_redact_credentials(option_name, _format_item(item)) for item in items]


def _format_item(item: object) -> str:
    """Return `item` as text, or its type's name if only Python can pass it, as with a DataFrame."""
    return str(item) if isinstance(item, str | Path | int | float) else f"<{type(item).__name__}>"


def _redact_credentials(option_name: str, text: str) -> str:
    if option_name == "base_url":
        return _URL_CREDENTIALS_OR_QUERY.sub("", text)
    if option_name == "engine_arg":
        return _SECRET_ARGUMENT.sub(r"\1=***", text)
    if option_name == "api_key_env" and not _VARIABLE_NAME.fullmatch(text):
        return "***"  # The user may have passed the key itself.
    return text
