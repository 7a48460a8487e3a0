"""A CLI runner, file helpers, and generators of synthetic benchmarks and predictions."""

import csv
import json
import random
import shlex
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from harness.cli import main
from harness.core.benchmark import Benchmark
from harness.data.split import Split
from harness.tasks.gold import GoldLabels

PROJECT_ROOT = Path(__file__).parents[1]
SHARED_DATA_DIRECTORY = PROJECT_ROOT.parent / "shared" / "data"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The port of the server in the stored fixtures. It is fixed, since an endpoint is part of a model's identity.
FIXTURE_SERVER_PORT = 18311
TONE_KEYWORDS = {"rude": ["idiot", "fool", "clown", "ዓሻ"], "kind": ["thanks", "lovely", "great", "ጽቡቕ"]}
FILLER_WORDS = [
    "the",
    "video",
    "is",
    "about",
    "a",
    "market",
    "and",
    "you",
    "people",
    "today",
    "ሰላም",
    "obrigado",
]


@dataclass
class CliResult:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class CliRunner:
    """Runs a command line in this process, and asserts its exit `status`.

    `command_line` is split as by a shell, and `extra_arguments` are appended without splitting.
    """

    def __init__(self, capsys):
        self.capsys = capsys

    def __call__(self, command_line, *extra_arguments, status=0):
        self.capsys.readouterr()
        exit_status = main([*shlex.split(command_line), *map(str, extra_arguments)])
        result = CliResult(exit_status, *self.capsys.readouterr())
        assert result.status == status, result.err
        return result

    def json(self, command_line, *extra_arguments, status=0):
        """Return the parsed output of the command with `--format json`."""
        return self(command_line, *extra_arguments, "--format", "json", status=status).json

    def error(self, command_line, *extra_arguments, status=2):
        """Return the error message of a failing command, and assert that there is exactly one."""
        stderr = self(command_line, *extra_arguments, status=status).err
        [message] = [line for line in stderr.splitlines() if line.startswith("Error: ")]
        return message


def start_cli_process(command_line, **popen_keywords):
    command = [sys.executable, "-m", "harness", *shlex.split(command_line)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **popen_keywords
    )


def wait_until(condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"The condition is still false after {timeout_seconds} seconds."
        time.sleep(0.005)


def write_csv(path, rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with Path(path).open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return Path(path)


def read_csv(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def write_jsonl(path, rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path(path)


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def make_comment_rows(count, start=0):
    """Return rows with distinct texts, each with a keyword for `label`, one for `size`, and its index."""
    rows = []
    for index in range(start, start + count):
        rng = random.Random(index)
        tone = "rude" if index % 3 == 0 else "kind"
        size = rng.choice(["short", "long"])
        words = [*rng.choices(FILLER_WORDS, k=4), rng.choice(TONE_KEYWORDS[tone]), size]
        rng.shuffle(words)
        rows.append(
            {
                "id": f"s{index}",
                "text": f"{' '.join(words)} n{index}",
                "label": tone,
                "size": size,
                "title": f"On being {tone}",
                "description": "Two people talk.",
                "script": ["latin", "geez"][index % 2],
            }
        )
    return rows


def parse_sample_index(text):
    return int(text.rpartition(" n")[2])


def respond_with_gold_label(call):
    if call.is_probe:
        return "Hello."
    return "rude" if parse_sample_index(call.sample) % 3 == 0 else "kind"


def create_toy_benchmark(test=30, train=40, validation=20, two_tasks=False, directory="toy"):
    """Write a benchmark directory with these split sizes, and return its path for `--data`.

    Its task is `tone`, and with `two_tasks` also `size`. A split of size 0 is omitted.
    """
    splits = {"test": (test, 0), "train": (train, 100_000), "validation": (validation, 200_000)}
    data_lines = ""
    for name, (row_count, first_index) in splits.items():
        if row_count:
            write_csv(f"{directory}/{name}.csv", make_comment_rows(row_count, first_index))
            data_lines += f'{name} = "{name}.csv"\n'
    content = (
        f'name = "toy"\n[data]\n{data_lines}[columns]\ntext = "text"\nid = "id"\nslices = ["script"]\n'
        '[context]\ntitle = "title"\ndescription = "description"\n'
        '[tasks.tone]\ncolumn = "label"\nlabels = ["rude", "kind"]\n'
    )
    if two_tasks:
        content += '[tasks.size]\ncolumn = "size"\nlabels = ["short", "long"]\n'
    Path(directory, "benchmark.toml").write_text(content)
    return Path(directory)


def write_prediction_file(path, labels, task="tone", **config):
    """Write `labels` in TiALD's format, as predictions for the toy benchmark's test split."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    content = {
        "config": {"model_name": Path(path).stem, **config},
        f"{task}_predictions": {f"s{index}": label for index, label in enumerate(labels)},
    }
    Path(path).write_text(json.dumps(content))
    return Path(path)


def make_toy_labels(count, error_indices=()):
    """Return the toy benchmark's gold `tone` labels, flipped at the given indices."""
    return ["rude" if (index % 3 == 0) != (index in error_indices) else "kind" for index in range(count)]


def make_split(gold, class_count, groups=None):
    """Return a test split with one task, "t", whose gold label indices are `gold`."""
    labels = [f"c{index}" for index in range(class_count)]
    benchmark = Benchmark(name="b", tasks={"t": {"column": "t", "labels": labels}})
    ids = [str(index) for index in range(len(gold))]
    group_names = None if groups is None else [f"g{group}" for group in groups]
    return Split(benchmark, "test", ids, ids, {"t": GoldLabels.from_stored(gold)}, groups=group_names)


def count_cached_responses(runs_directory="runs"):
    with closing(sqlite3.connect(f"{runs_directory}/cache.sqlite")) as connection:
        return connection.execute("SELECT count(*) FROM answers").fetchone()[0]


ABUSE_KEYWORDS = {"insult": "idiot", "threat": "burn", "hate speech": "vermin"}


def find_abuse_labels(text):
    return [label for label, word in ABUSE_KEYWORDS.items() if word in text]


def make_multilabel_rows(count):
    """Return rows with a 0/1 column per label, whose texts contain the keyword of each label that applies."""
    rows = []
    for index in range(count):
        rng = random.Random(index)
        periods = zip((2, 3, 7), ABUSE_KEYWORDS.values(), strict=True)
        words = [
            *rng.choices(FILLER_WORDS, k=3),
            *(keyword for period, keyword in periods if index % period == 0),
        ]
        text = f"{' '.join(rng.sample(words, len(words)))} n{index}"
        labels = find_abuse_labels(text)
        rows.append({"text": text, **{label: int(label in labels) for label in ABUSE_KEYWORDS}})
    return rows


def create_multilabel_benchmark(count=100, rows=None, task=None):
    """Write a multi-label benchmark with one data file, and return its path for `--benchmark`.

    `rows` replaces the generated rows, and `task` replaces the TOML lines that define the labels.
    """
    write_csv("multi.csv", rows or make_multilabel_rows(count))
    Path("multi.toml").write_text(
        'name = "multi"\n[data]\ntrain = "multi.csv"\ncarve = { test = 0.3, validation = 0.2 }\n'
        '[tasks.abuse]\nkind = "multi"\n' + (task or f"columns = {json.dumps([*ABUSE_KEYWORDS])}")
    )
    return "multi.toml"
