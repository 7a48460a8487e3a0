"""Every command, from the shell and from Python, on small and large inputs. features.py has the others."""

import contextlib
import io
import os
import random
import shutil
import time
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice
from multiprocessing import Pipe, Process
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from string import ascii_lowercase
from timeit import timeit

import harness as api
from harness.core.benchmark import TaskDefinition
from harness.core.protocols import Answer
from harness.parsing import SingleLabelParser
from harness.rendering.writers import write_table
from perf.measure import run_benchmarks, time_harness, time_with_empty_cache
from tests.helpers import (
    create_toy_benchmark,
    make_comment_rows,
    make_toy_labels,
    read_csv,
    start_cli_process,
    write_csv,
    write_prediction_file,
)
from tests.loopback import LoopbackServer

COMMANDS = [
    ("run", {"model": "gpt-4o", "data": "toy", "shots": 5, "select": "fixed"}),
    ("ablate", {"model": "gpt-4o", "data": "toy", "shots": 5, "select": "fixed", "context": "title"}),
    ("train", {"model": "tfidf", "data": "toy"}),
    *((name, {}) for name in ("score", "audit", "leaderboard", "report")),
    ("compare", {"a": "a.json", "b": "b.json", "data": "toy"}),
    ("predict", {"model": "TRAINED", "data": "toy/train.csv", "output": "labelled.csv"}),
    ("prompt", {"data": "toy", "shots": 5, "select": "fixed"}),
    ("describe", {"data": "toy"}),
    ("init", {"file": "toy/test.csv", "output": "runs/new.toml"}),
]


def time_shell_command(name: str, options: dict[str, object]) -> None:
    argv = [name.replace("describe", "data")]
    for key, value in options.items():
        if isinstance(value, list):
            argv += map(str, value)
        elif key in ("a", "b", "file"):
            argv.append(str(value))
        else:
            argv.append(f"--{key.replace('_', '-')} {value}".removesuffix(" True"))
    time_harness(" ".join(argv))


def time_python_call(name: str, options: dict[str, object]) -> None:
    with contextlib.redirect_stderr(io.StringIO()):
        getattr(api, name)(**options).render()


def _serve(connection: Connection) -> None:
    with LoopbackServer(keep_calls=False) as server:
        connection.send(server.environment)
        connection.recv()


@contextlib.contextmanager
def start_server_process() -> Iterator[None]:
    """Run the loopback server in a child process, so that it does not compete for the GIL."""
    parent_connection, child_connection = Pipe()
    Process(target=_serve, args=[child_connection], daemon=True).start()
    os.environ |= parent_connection.recv()
    yield
    parent_connection.send("stop")


def measure_all_commands(_: Namespace) -> None:
    """Print the seconds per command. `ablate` adds a configuration, so later commands read three runs.

    The test split repeats 9,999 texts, so each configuration sends that many requests.
    """
    seconds: dict[str, list[float]] = {name: [] for name, _ in COMMANDS}
    with start_server_process():
        for row_count in (100, 100_000):
            create_toy_benchmark(row_count, row_count, row_count // 10)
            repeated = islice(cycle(make_comment_rows(9_999)), row_count)  # the labels have a period of 3
            write_csv("toy/test.csv", [row | {"id": f"s{index}"} for index, row in enumerate(repeated)])
            write_prediction_file("a.json", make_toy_labels(row_count, range(row_count // 10)))
            write_prediction_file(
                "b.json", make_toy_labels(row_count, range(row_count // 20, row_count // 5))
            )
            for call in (time_shell_command, time_python_call):
                shutil.rmtree("runs", ignore_errors=True)
                Path("labelled.csv").unlink(missing_ok=True)
                for name, options in COMMANDS:
                    trained = {"model": next(Path("runs").glob("*tfidf*"))} if name == "predict" else {}
                    started = time.perf_counter()
                    call(name, options | trained)
                    seconds[name].append(time.perf_counter() - started)
    print("command | 100 rows, shell | Python | 100,000 rows, shell | Python")
    for name, times in seconds.items():
        print(name, *(f"{elapsed:.2f}" for elapsed in times), sep=" | ")


def measure_requests(_: Namespace) -> None:
    with start_server_process():
        data = create_toy_benchmark(100_000, directory="distinct")
        print(
            "run, 100,000 requests: "
            f"{time_with_empty_cache(f'run --model gpt-4o --data {data} --shots 5 --select fixed')}"
        )


def measure_serve(_: Namespace) -> None:
    """Print the seconds until `serve` is ready, with a trained model."""
    time_harness("train --model tfidf --benchmark demo --runs-dir served")
    [trained] = Path("served").glob("demo*")
    started = time.perf_counter()
    with start_cli_process(f"serve --model {trained} --port 0 --no-browser") as process:
        next(command_line for command_line in process.stderr if command_line.startswith("Serving"))
        print(f"serve, shell: {time.perf_counter() - started:.2f} s")
        process.terminate()
    started = time.perf_counter()
    with api.serve(trained, port=0, background=True):
        print(f"serve, Python: {time.perf_counter() - started:.2f} s")


def measure_many_labels(arguments: Namespace) -> None:
    """Time TF-IDF training on 4,000 real tweets, each with two synthetic words that indicate its label."""
    tweets, rng = read_csv(arguments.data / "davidson" / "train.csv")[:5600], random.Random(0)
    for label_count in (3, 200):
        words = [["".join(rng.choices(ascii_lowercase, k=6)) for _ in range(6)] for _ in range(label_count)]
        rows = []
        for index, tweet in enumerate(tweets):
            cues = words[index % label_count] if rng.random() < 0.8 else rng.choice(words)
            text = " ".join([tweet["text"], *rng.choices(cues, k=2)])
            rows.append({"text": text, "label": f"topic {index % label_count}"})
        for name, split_rows in {
            "train": rows[:4000],
            "validation": rows[4000:4600],
            "test": rows[4600:],
        }.items():
            write_csv(f"topics/{name}.csv", split_rows)
        print(f"tfidf, {label_count} labels: {time_with_empty_cache('train --model tfidf --data topics')}")


def measure_many_runs(_: Namespace) -> None:
    """Time reading 300 runs of 900 samples and two tasks: four configurations under 75 model names."""

    def classify_randomly(messages: list[dict[str, str]]) -> str:
        labels = ["rude", "kind"] if "rude" in messages[0]["content"] else ["short", "long"]
        return random.Random(str(messages)).choice([*labels * 25, "No idea."])

    data = create_toy_benchmark(900, two_tasks=True, directory="two")
    grid = {"shots": "0,2", "context": "none,title", "select": "fixed"}
    time_python_call("run", {"model": classify_randomly, "data": data, "runs_dir": "four", **grid})
    for manifest in Path("four").glob("*/run.json"):
        for index in range(75):
            copy = shutil.copytree(manifest.parent, Path("many", f"{index}-{manifest.parent.name}"))
            (copy / "run.json").write_text(
                manifest.read_text().replace("classify_randomly", f"model-{index}")
            )
    for command in ("leaderboard", "report"):
        print(f"{command}, 300 runs: {time_harness(f'{command} many')}")


def measure_targets(arguments: Namespace) -> None:
    tiald, davidson = arguments.data / "tiald", arguments.data / "davidson"
    for name, command_line in {
        "--help": "--help",
        "leaderboard of TiALD's 79 files": f"leaderboard {tiald}/predictions --data {tiald}/stand-in",
        "nearest examples for Davidson's test split": f"prompt --data {davidson} --shots 5 --select nearest",
    }.items():
        print(f"{name}: {median(time_harness(command_line).seconds for _ in range(3)):.2f} s")


def measure_million(arguments: Namespace) -> None:
    """Time a million rows. Each joins the halves of two real tweets, so that nearly all are distinct."""
    tweets, rng = read_csv(arguments.data / "davidson" / "train.csv"), random.Random(0)
    pairs = ((rng.choice(tweets), rng.choice(tweets)) for _ in range(1_000_000))
    rows = (
        [a["text"][: len(a["text"]) // 2] + b["text"][len(b["text"]) // 2 :], a["label"]] for a, b in pairs
    )
    write_table(Path("million/test.csv"), ["text", "label"], rows)
    shutil.copyfile(arguments.data / "davidson" / "benchmark.toml", "million/benchmark.toml")
    time_harness(f"train --model tfidf --data {arguments.data}/davidson --runs-dir trained")
    [trained] = Path("trained").glob("davidson*")
    print(
        f"predict: {time_harness(f'predict --model {trained} --data million/test.csv --output million.csv')}"
    )
    print(f"score, with intervals: {time_harness('score million.csv --data million')}")


def measure_long_responses(_: Namespace) -> None:
    """Print the parser's time ratio for ten times the text: 10 if it is linear, and 100 if quadratic."""
    parser = SingleLabelParser("tone", TaskDefinition(column="tone", labels=("Abusive", "Not Abusive")))
    parser.parse_response(Answer("Builds the word lists."))
    for unit in ("\u0301\u0316", "\uff9e\u0316", " ", "\n", "*", '{"a":', "<think></think>", "[", "text:"):
        short, long = (
            timeit(partial(parser.parse_response, Answer("x" + unit * (size // len(unit)) + "x")), number=1)
            for size in (10_000, 100_000)
        )
        print(f"100,000 characters of {unit!a}: {long:.3f} s, {long / short:.0f} times 10,000")


if __name__ == "__main__":
    # A process's peak memory is at least its parent's, so the parts that report it come first.
    run_benchmarks(
        measure_targets,
        measure_many_labels,
        measure_many_runs,
        measure_million,
        measure_requests,
        measure_all_commands,
        measure_serve,
        measure_long_responses,
    )
