"""Multi-label tasks, votes, cascades, ensembles, studies and prevalence, from the shell and from Python."""

import os
import shutil
import time
from argparse import Namespace
from pathlib import Path
from statistics import median

from perf.commands import time_python_call, time_shell_command
from perf.measure import run_benchmarks, time_harness
from tests.helpers import ABUSE_KEYWORDS, make_multilabel_rows, read_csv, write_csv

BENCHMARK = """name = "multi"
data = { train = "train.csv", validation = "validation.csv", test = "test.csv" }
[tasks.abuse]
kind = "multi"
columns = ["insult", "threat", "hate speech"]
threshold = 2
voters = 3
"""
STUDY = """benchmark = "multi.toml"
[[steps]]
command = "train"
model = ["majority", "tfidf"]
[[steps]]
command = "leaderboard"
output = "main.tex"
"""
# An upper-case option value is replaced by the run directory of that model.
COMMANDS = {
    "train --model majority,tfidf": ("train", {"model": "majority,tfidf", "benchmark": "multi.toml"}),
    "score --errors 10": ("score", {"errors": 10}),
    "agreement": ("agreement", {"benchmark": "multi.toml"}),
    "compare --cascade": ("compare", {"a": "TFIDF", "b": "MAJORITY", "cascade": True}),
    "study, with its runs made": ("study", {"file": "paper.toml"}),
    "runs": ("runs", {}),
    "report": ("report", {}),
    "run --escalate": ("run", {"model": "TFIDF", "escalate": "MAJORITY", "benchmark": "multi.toml"}),
    "ensemble": ("ensemble", {"sources": ["TFIDF", "MAJORITY"]}),
    "predict": ("predict", {"model": "TFIDF", "data": "test.csv", "output": "labelled.csv"}),
    "sample": ("sample", {"data": "labelled.csv", "size": 50, "output": "sheet.csv"}),
    "estimate": ("estimate", {"data": "labelled.csv", "checked": "sheet.csv"}),
}


def _write_data(row_count: int) -> None:
    rows = make_multilabel_rows(row_count + 2500)
    for index, row in enumerate(rows):
        row.update({label: 2 * row[label] + (index % 5 == 0) for label in ABUSE_KEYWORDS})
    for name, split_rows in {
        "train": rows[:2000],
        "validation": rows[2000:2500],
        "test": rows[2500:],
    }.items():
        write_csv(f"{name}.csv", split_rows)
    Path("multi.toml").write_text(BENCHMARK)
    Path("paper.toml").write_text(STUDY)


def _resolve_run_names(value: object) -> object:
    if isinstance(value, list):
        return [*map(_resolve_run_names, value)]
    is_run_name = isinstance(value, str) and value.isupper()
    return next(Path("runs").glob(f"multi-{str(value).lower()}-seed*")) if is_run_name else value


def measure_all_commands(_: Namespace) -> None:
    """Print the seconds per command, on a multi-label task with 2,000 training rows and two runs."""
    seconds: dict[str, list[float]] = {name: [] for name in COMMANDS}
    for row_count in (100, 100_000):
        for call in (time_shell_command, time_python_call):
            Path("work").mkdir()
            os.chdir("work")
            _write_data(row_count)
            for name, (command, options) in COMMANDS.items():
                if command == "estimate":
                    write_csv("sheet.csv", [row | {"your_label": "insult"} for row in read_csv("sheet.csv")])
                started = time.perf_counter()
                call(command, {key: _resolve_run_names(value) for key, value in options.items()})
                seconds[name].append(time.perf_counter() - started)
            os.chdir("..")
            shutil.rmtree("work")
    print("command | 100 rows, shell | Python | 100,000 rows, shell | Python")
    for name, times in seconds.items():
        print(name, *(f"{elapsed:.2f}" for elapsed in times), sep=" | ")


def measure_figures(arguments: Namespace) -> None:
    tiald = arguments.data / "tiald"
    arguments_text = f"{tiald}/predictions --data {tiald}/stand-in"
    for name, command in {
        "leaderboard": f"leaderboard {arguments_text}",
        "report": f"report {arguments_text}",
        "report with figures": f"report {arguments_text} --figures figures",
    }.items():
        print(f"TiALD's {name}: {median(time_harness(command).seconds for _ in range(3)):.2f} s")


if __name__ == "__main__":
    run_benchmarks(measure_all_commands, measure_figures)
