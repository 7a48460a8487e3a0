"""The command line: help, lazy imports, error messages and progress output."""

import os
import pty
import re
import shlex
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import pytest

import harness
from harness.cli import main, parse_arguments
from harness.commands.registry import COMMANDS
from harness.options.fields import Section
from tests.helpers import create_toy_benchmark, make_comment_rows, write_csv

HEAVY_MODULES = {"torch", "transformers", "sklearn", "datasets", "pandas", "matplotlib", "anthropic"}


def list_imported_modules(command_line):
    """Return the modules that a fresh process has imported after it executes `command_line`."""
    program = (
        "import contextlib, sys\n"
        "from harness.cli import main\n"
        f"with contextlib.suppress(SystemExit): assert main({command_line.split()}) == 0\n"
        "print(*sys.modules)"
    )
    process = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True)
    return set(process.stdout.split())


def get_help(capsys, *arguments):
    with pytest.raises(SystemExit) as exit_info:
        main([*arguments, "--help"])
    assert exit_info.value.code == 0
    return capsys.readouterr().out


def test_help_imports_no_heavy_library():
    assert not list_imported_modules("run --help") & (HEAVY_MODULES | {"openai", "numpy", "rich"})


def test_api_run_imports_only_required_libraries(server):
    command_line = "run --model gpt-4o --benchmark demo --shots 2"
    assert not list_imported_modules(command_line) & HEAVY_MODULES
    # The second run is cached, so it does not need the SDK either.
    assert not list_imported_modules(command_line) & (HEAVY_MODULES | {"openai"})


def test_tfidf_training_does_not_import_torch():
    assert "torch" not in list_imported_modules("train --model tfidf --benchmark demo")


def test_help_lists_every_command_under_its_group(capsys):
    help_text = get_help(capsys)
    assert re.search(r"Evaluate models:\n(  .*\n)*  run ", help_text)
    assert len(re.findall(r"^  [a-z]+  ", help_text, re.MULTILINE)) == len(COMMANDS)


def test_run_help_lists_every_flag_under_heading(capsys):
    flags_by_heading = {
        heading: re.findall(r"^  (-[\w-]+)", body, re.MULTILINE)
        for heading, body in re.findall(r"^(\S.*):\n((?:  .*\n)+)", get_help(capsys, "run"), re.MULTILINE)
    }
    assert flags_by_heading["options"] == ["-h"]
    assert flags_by_heading[Section.CASCADE] == ["--escalate", "--share"]
    assert flags_by_heading[Section.OUTPUT][-1] == "--format"
    assert Section.TRAINING not in flags_by_heading


@pytest.mark.parametrize("name", COMMANDS)
def test_help_ends_with_valid_examples(capsys, name):
    command = COMMANDS[name]
    _, heading, examples = get_help(capsys, command.cli_name).partition("\nexamples:\n")
    assert heading and examples.strip()
    for example in examples.replace("\\\n", "").splitlines():
        program, *arguments = shlex.split(example)
        parsed_name, keywords = parse_arguments(arguments)
        assert (program, parsed_name) == ("harness", name)
        del keywords["format"]
        command.options_class(**keywords)  # This validates the values.


@pytest.mark.parametrize("command_line", ["prompt", "init data.csv", "report", "serve --model gpt-4o"])
def test_command_without_tables_rejects_table_format(cli, command_line):
    assert "invalid choice: 'latex'" in cli.error(f"{command_line} --format latex")


def test_serve_help_omits_options_without_flags(capsys):
    help_text = get_help(capsys, "serve")
    assert "--port" in help_text
    assert "--batch" not in help_text and "--background" not in help_text


def test_mistyped_command_gets_suggestion(cli):
    assert "maybe you meant 'leaderboard'" in cli.error("leaderbord --top 3")


def test_option_before_command_is_rejected(cli):
    assert "command first" in cli.error("--published leaderboard")


@pytest.mark.parametrize(
    ("rows", "expected_message"),
    [
        ([{"id": "1", "comment": "a", "label": "rude"}], "no column 'text'"),
        (
            [*make_comment_rows(5), {**make_comment_rows(1, 9)[0], "label": "curt"}],
            "row 6: unknown label 'curt'",
        ),
        (make_comment_rows(5) + make_comment_rows(1), "duplicate id: 's0'"),
        ([dict.fromkeys(make_comment_rows(1)[0], "")], "test split is empty"),
        ([{**row, "text": ""} for row in make_comment_rows(5)], "text column"),
        ([{"id": "1", "text": "a", "label": "rude"}], "no column 'title'"),
    ],
)
def test_invalid_data_is_rejected_before_any_request(cli, server, rows, expected_message):
    write_csv(create_toy_benchmark() / "test.csv", rows)
    assert expected_message in cli.error("run --model gpt-4o --data toy --context none,title")
    assert not server.calls


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("--model gpt-4o,claude-haiku-5-5", "Set ANTHROPIC_API_KEY"),
        ("--model claude-haiku-5-5 --temperature 0", "does not support --temperature"),
        ("--model tfidf", "harness train"),
        ("--model gpt-4o,toy", "no config.json"),
        ("--model gpt-4o --shots five", "Give integers"),
        ("--model gpt-4o --shots 500", "Lower --shots"),
        ("--model gpt-4o --shots 1 --shots-per-label 1", "not both"),
        ("--model gpt-4o --limit 0", "from 1 up"),
        ("--model gpt-4o --task mood", "'tone'"),
        ("--model gpt-4o --context thumbnail", "'title'"),
        ("--model gpt-4o --split train --shots 1", "no rows for few-shot examples"),
        ("--model gpt-4o --base-url localhost:8000", "not a valid HTTP URL"),
        ("--model gpt-4o --benchmark absent", "davidson"),
        ("--model gpt-4o --runs-dir toy/test.csv", "Check the path"),
        ("--model gpt-4o --frobnicate", "--help"),
        ("", "--model"),
    ],
)
def test_invalid_option_is_rejected_before_any_request(cli, server, monkeypatch, options, expected_message):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    assert expected_message in cli.error(f"run --data {create_toy_benchmark()} {options}")
    assert not server.calls
    assert not list(Path().glob("runs/toy*"))


def test_benchmark_file_error_names_invalid_key(cli):
    Path("b.toml").write_text('name = "b"\n[tasks.t]\ncolumn = "c"\nlables = ["a", "b"]\n')
    assert "tasks.t.lables" in cli.error("data --benchmark b.toml")


def test_grid_outputs_one_json_record_per_run(cli, server):
    records = cli.json(
        "run --model gpt-4o,claude-haiku-5-5 --benchmark demo --limit 5 --shots 0,2 --context "
        "none,title --seeds 2"
    )
    assert len({record["path"] for record in records}) == 16
    assert {"path", "model", "shots", "context", "complete", "score", "tasks"} <= records[0].keys()
    task_record = records[0]["tasks"]["topic"]
    assert {"macro_f1", "ci", "accuracy", "weighted_f1", "invalid_rate", "n"} <= task_record.keys()


def test_progress_is_plain_text_without_terminal(cli, server):
    server.respond = lambda call: "Hm"
    # The first progress line is printed after 5 seconds, and the second request is sent after 7.5.
    result = cli(f"run --model gpt-4o --data {create_toy_benchmark(2)} --rpm 8")
    for expected_text in ("1/2", "left", "100.0% invalid", "at the rate limit"):
        assert expected_text in result.err
    assert "\x1b" not in result.err
    assert "runs/toy-gpt-4o" in result.out


def test_progress_is_bar_on_terminal(server):
    server.latency = 0.05
    controller_fd, terminal_fd = pty.openpty()
    arguments = f"-m harness run --model gpt-4o --data {create_toy_benchmark()} --concurrency 2".split()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(
        [sys.executable, *arguments], stdout=terminal_fd, stderr=terminal_fd, env=environment
    ):
        os.close(terminal_fd)
        output = b""
        with suppress(OSError):  # Reading raises EIO once the process has exited.
            while chunk := os.read(controller_fd, 4096):
                output += chunk
    assert "━" in output.decode()
    assert b"0.0% invalid" in output


def test_each_invocation_shows_warning_once(cli):
    harness.describe(benchmark="demo")
    for _ in range(2):
        assert cli("data --benchmark demo").err.count("Split demo into") == 1


@pytest.mark.skipif(not find_spec("triton"), reason="needs a build of torch that includes Triton")
def test_triton_reports_no_leaks_at_exit():
    program = "import triton; from harness.cli import main; main()"
    process = subprocess.run(
        [sys.executable, "-c", program, "--version"], capture_output=True, text=True, check=True
    )
    assert process.stdout.startswith("harness")
    assert not process.stderr
