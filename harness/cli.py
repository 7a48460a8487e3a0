"""The command-line interface: flags are generated from the options classes, and results go to stdout."""

import argparse
import atexit
import errno
import gc
import io
import os
import sys
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import Field
from typing import TYPE_CHECKING, Any, NoReturn

from harness import api
from harness.commands.registry import COMMANDS, Command
from harness.core.console import log_info, reset_warnings
from harness.core.errors import RESUME_HINT, HarnessError, InputError, format_flag, translate_memory_errors
from harness.core.version import VERSION
from harness.inference.file_limit import raise_file_limit
from harness.options.fields import Section, get_option_fields

if TYPE_CHECKING:
    from harness.rendering.results import Results

_HELP_WIDTH = 79
_BASIC_FORMATS = ("table", "json")
_TABLE_FORMATS = ("markdown", "latex", "csv", "html")
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_STDERR_DESCRIPTOR = 2


class _ArgumentParser(argparse.ArgumentParser):
    """A parser that raises InputError instead of exiting."""

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


@reset_warnings()
def main(argv: Sequence[str] | None = None) -> int:
    """Execute a command line, and return the exit status: 1 for a failure, and 2 for bad input.

    If `argv` is None, the arguments come from `sys.argv`, and the process is tuned for a single command.
    """
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    if argv is None:
        _configure_process()
    try:
        name, keywords = parse_arguments(sys.argv[1:] if argv is None else argv)
        output_format = keywords.pop("format")
        with redirect_stdout(sys.stderr):  # Whatever libraries print must not mix with the results.
            results = getattr(api, name)(**keywords)
        _print_results(results, output_format)
    except HarnessError as error:
        log_info(f"Error: {error}")
        return error.exit_status
    except KeyboardInterrupt:
        log_info(f"Interrupted. {RESUME_HINT}")
        return 1
    except BrokenPipeError:
        _redirect_to_null_device(sys.stdout.fileno())
        return 1
    except OSError as error:
        is_disk_full = error.errno in _DISK_FULL_ERRNOS
        hint = "The disk is full: free some space" if is_disk_full else "Check the path and its permissions"
        log_info(f"Error: {error}. {hint}. {RESUME_HINT}")
        return 1 if is_disk_full else 2
    finally:
        if argv is None:
            gc.freeze()  # The process is about to exit, so a final garbage collection would waste time.
    for reason in results.problems:
        log_info(f"Error: {reason}")
    return 0 if results.complete else 1


def parse_arguments(arguments: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """Return the command's name in the registry, and the keywords that were given, plus `format`."""
    name_by_cli_name = {command.cli_name: name for name, command in COMMANDS.items()}
    if arguments and (name := name_by_cli_name.get(arguments[0])):
        parser = _build_command_parser(COMMANDS[name])
        return name, vars(parser.parse_intermixed_args(arguments[1:]))
    # This exits for `--help` and `--version`, and raises InputError for an unknown command.
    _build_root_parser().parse_known_args(arguments or ["--help"])
    raise InputError("Put the command first, before its options. See `harness --help`.")


def _build_root_parser() -> _ArgumentParser:
    parser = _ArgumentParser(
        prog="harness",
        usage="harness COMMAND [options]",
        description=f"Evaluate LLMs and trained baselines as text classifiers.\n\n{_format_command_list()}",
        epilog="`harness COMMAND --help` lists a command's options, with examples.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
        suggest_on_error=True,
    )
    parser.add_argument("--version", action="version", version=f"harness {VERSION}")
    cli_names = [command.cli_name for command in COMMANDS.values()]
    parser.add_argument("command", metavar="COMMAND", choices=cli_names, help=argparse.SUPPRESS)
    return parser


def _format_command_list() -> str:
    """Return the commands and their summaries in two columns, under the headings of their groups."""
    name_width = max(len(command.cli_name) for command in COMMANDS.values())
    entries_by_group = defaultdict(list)
    for command in COMMANDS.values():
        name_column = f"  {command.cli_name:{name_width}}  "
        indent = " " * len(name_column)
        entry = textwrap.fill(
            command.summary, _HELP_WIDTH, initial_indent=name_column, subsequent_indent=indent
        )
        entries_by_group[command.group].append(entry)
    return "\n\n".join("\n".join([f"{group}:", *entries]) for group, entries in entries_by_group.items())


def _build_command_parser(command: Command) -> _ArgumentParser:
    options_class = command.options_class
    parser = _ArgumentParser(
        prog=f"harness {command.cli_name}",
        usage="%(prog)s [options]",
        description=textwrap.fill(command.summary, _HELP_WIDTH),
        epilog="\n  ".join(["examples:", *options_class.examples]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    groups = {section: parser.add_argument_group(section) for section in Section}  # Empty ones are not shown.
    for option in sorted(get_option_fields(options_class), key=lambda option: option.kw_only is True):
        if option.name not in options_class.options_without_flags:
            _add_option(groups.get(option.metadata["section"], parser), option)
    formats = _BASIC_FORMATS + _TABLE_FORMATS if options_class.has_table_formats else _BASIC_FORMATS
    groups[Section.OUTPUT].add_argument(
        "--format", choices=formats, default="table", help="the format of stdout (default: table)"
    )
    return parser


def _add_option(container: argparse._ActionsContainer, option: Field[Any]) -> None:
    keywords = dict(option.metadata["argument"])
    has_printable_default = option.default and isinstance(option.default, str | int | float)
    if has_printable_default and "default" not in keywords["help"]:
        default = f"{option.default:g}" if isinstance(option.default, float) else option.default
        keywords["help"] += f" (default: {default})"
    if keywords.get("required"):
        keywords["help"] += " (required)"
    if keywords.pop("positional", False):
        container.add_argument(option.name, **keywords)
    else:
        flags = [format_flag(option.name), *keywords.pop("aliases", ())]
        container.add_argument(*flags, default=argparse.SUPPRESS, **keywords)


def _print_results(results: Results, output_format: str) -> None:
    from harness.rendering.terminal import (
        can_use_ansi_styles,
        get_terminal_width,  # It would slow `--help`.
    )

    with translate_memory_errors():
        if text := results.render(output_format, styled=can_use_ansi_styles(), width=get_terminal_width()):
            print(text, flush=True)


def _configure_process() -> None:
    """Apply the process-wide settings that the Python API must not change."""
    # A command keeps millions of objects alive, which the default thresholds would scan repeatedly.
    gc.set_threshold(200_000, 20, 100)
    raise_file_limit()
    # At exit, Triton (loaded by torch) reports every object that `gc.freeze` kept alive as a leak. This
    # handler is registered before those of the libraries, so it runs after them and hides only that report.
    atexit.register(_redirect_to_null_device, _STDERR_DESCRIPTOR)


def _redirect_to_null_device(descriptor: int) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
