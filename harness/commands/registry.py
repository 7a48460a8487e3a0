"""The command registry. `harness.api` fills it, and a command's module is imported only to execute it."""

from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

from harness.options.fields import Options

if TYPE_CHECKING:
    from harness.rendering.results import Results


class Command(NamedTuple):
    """One entry of the registry."""

    cli_name: str  # on the command line and in a study file
    group: str  # its heading in `harness --help`
    module: str  # relative to `harness.commands`; it defines `execute_<name>(options)`
    options_class: type[Options]
    summary: str  # the description in `--help`, and the API function's docstring


COMMANDS: dict[str, Command] = {}  # by the name of the API function


def execute_command(name: str, options: Options) -> Results:
    """Execute the command `name`, write the output files that `options` specify, and return its results."""
    from harness.commands.output_file import execute_with_outputs  # It imports NumPy.

    module = import_module(f"harness.commands.{COMMANDS[name].module}")
    results = execute_with_outputs(getattr(module, f"execute_{name}"), options)
    return replace(results, name=results.name or name)
