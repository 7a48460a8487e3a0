"""A full disk gives one message and loses nothing, and a dry run needs no write permission."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

from harness.rendering.writers import TABLE_WRITERS
from tests.commands.study.study_files import LEADERBOARD_STEP, RUN_STEP, write_paper_study
from tests.helpers import create_toy_benchmark, make_comment_rows, start_cli_process, write_csv


def run_with_file_size_limit(command, max_bytes):
    """Return the stderr of `command`, which must fail with one message on a file above `max_bytes`."""
    process = start_cli_process(
        command, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes))
    )
    _, stderr = process.communicate()
    assert (process.returncode, stderr.count("Error: "), "Traceback" in stderr) == (1, 1, False), stderr
    return stderr


@pytest.mark.parametrize("extension", TABLE_WRITERS)
def test_full_disk_keeps_the_previous_output(cli, extension):
    [record] = cli.json(f"train --model majority --data {create_toy_benchmark()}")
    write_csv("corpus.csv", make_comment_rows(1000, 500))
    output_path = Path(f"output/labelled{extension}")
    command = f"predict --model {record['path']} --data corpus.csv --output {output_path}"
    cli(command, "--limit", 5)
    previous_content = output_path.read_bytes()

    assert "disk is full" in run_with_file_size_limit(command, 12_000)
    assert list(Path("output").iterdir()) == [output_path]
    assert output_path.read_bytes() == previous_content


@pytest.mark.parametrize("max_bytes", [100, 4000])
def test_full_disk_is_reported_for_a_workbook_of_scores(cli, max_bytes):
    cli(f"train --model majority --data {create_toy_benchmark()}")
    assert "disk is full" in run_with_file_size_limit("leaderboard --output scores.xlsx", max_bytes)
    assert not Path("scores.xlsx").exists()


def run_in_read_only_directory(command):
    """Return the completed process of `command`, with no write permission in the working directory."""
    # File permissions apply to root only without CAP_DAC_OVERRIDE.
    prefix = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    subprocess.run(["chmod", "-R", "a-w", "."], check=True)
    try:
        arguments = [*prefix, sys.executable, "-m", "harness", *command.split()]
        return subprocess.run(arguments, capture_output=True, text=True, check=False)
    finally:
        subprocess.run(["chmod", "-R", "u+w", "."], check=True)


@pytest.mark.parametrize(
    "command",
    [
        "run --model gpt-4o --data toy",
        "predict --model gpt-4o --labelled toy --data toy/test.csv",
    ],
    ids=["run", "predict"],
)
def test_dry_run_reads_the_cache_in_a_read_only_directory(cli, server, command):
    create_toy_benchmark()
    cli(command, "--limit", 10)
    process = run_in_read_only_directory(f"{command} --dry-run --format csv")
    assert process.returncode == 0, process.stderr
    assert "gpt-4o,30,10,20," in process.stdout


def test_study_dry_run_warns_about_a_read_only_directory(cli, server):
    command = write_paper_study(RUN_STEP, LEADERBOARD_STEP)
    cli(command)
    process = run_in_read_only_directory(f"{command} --dry-run --format csv")
    assert process.returncode == 0, process.stderr
    assert "gpt-4o,20,20,0," in process.stdout
    assert "not a writable directory" in process.stderr


def test_study_in_a_read_only_directory_sends_no_request(server):
    process = run_in_read_only_directory(write_paper_study(RUN_STEP, LEADERBOARD_STEP))
    assert (process.returncode, server.calls) == (2, [])
