"""Process timing, and the command line that the benchmark scripts share."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

PROJECT_ROOT = Path(__file__).resolve().parents[1]


class Timing(NamedTuple):
    seconds: float
    megabytes: float  # peak resident memory
    output: str
    cpu_seconds: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.megabytes:,.0f} MB"


def time_process(*command: object, env: Mapping[str, str] | None = None) -> Timing:
    with tempfile.TemporaryFile("w+") as output:
        started = time.perf_counter()
        process = subprocess.Popen(
            [*map(str, command)], stdout=output, stderr=output, env={**os.environ, **(env or {})}
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        output.seek(0)
        if status:
            raise SystemExit(f"{command} failed:\n{output.read()[-3000:]}")
        return Timing(seconds, usage.ru_maxrss / 1024, output.read(), usage.ru_utime + usage.ru_stime)


def time_harness(
    command_line: str, env: Mapping[str, str] | None = None, python: object = sys.executable
) -> Timing:
    return time_process(python, "-m", "harness", *command_line.split(), env=env)


def time_with_empty_cache(
    command_line: str, env: Mapping[str, str] | None = None, python: object = sys.executable
) -> Timing:
    """Return the timing of a harness command in a new, empty runs directory."""
    with tempfile.TemporaryDirectory() as runs_directory:
        return time_harness(f"{command_line} --runs-dir {runs_directory}", env, python)


def time_and_read_labels(command_line: str) -> tuple[Timing, dict[str, str]]:
    """Return the timing of an uncached run of one task, and its predicted label by sample id."""
    with tempfile.TemporaryDirectory() as runs_directory:
        timing = time_harness(f"{command_line} --runs-dir {runs_directory}")
        [predictions] = Path(runs_directory).glob("*/predictions.json")
        tables = json.loads(predictions.read_text(encoding="utf-8"))
    [labels] = [table for name, table in tables.items() if name.endswith("_predictions")]
    return timing, labels


def format_label_differences(labels: Mapping[str, str], other_labels: Mapping[str, str]) -> str:
    count = sum(label != other_labels[sample] for sample, label in labels.items())
    return f"{count} of {len(labels):,} labels differ"


def run_benchmarks(
    *parts: Callable[[argparse.Namespace], None], parser: argparse.ArgumentParser | None = None
) -> None:
    """Run the parts that the command line names, in a temporary directory.

    A part named `x` is the function `measure_x`. `parser` declares any flags of the calling script.
    """
    parts_by_name = {part.__name__.removeprefix("measure_"): part for part in parts}
    parser = parser or argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts_by_name)} (default: all)")
    for name, packages in {"peers": "lm-eval and Inspect", "vllm": "vLLM, lm-eval and harness"}.items():
        parser.add_argument(
            f"--{name}",
            type=lambda path: Path(path).absolute() / "bin",
            help=f"an environment with {packages}",
        )
    parser.add_argument(
        "--data",
        type=lambda path: Path(path).resolve(),
        default=PROJECT_ROOT.parent / "shared/data",
        help="the directory of the benchmark data",
    )
    parser.add_argument("--runs", type=lambda path: Path(path).resolve(), help="a directory of runs to read")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as working_directory:
        os.chdir(working_directory)
        for name in arguments.parts or parts_by_name:
            print(f"\n## {name}")
            parts_by_name[name](arguments)
