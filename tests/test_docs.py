"""The examples and links in the docs. Tiny models and synthetic datasets replace those on the Hub."""

import json
import re
import shlex
import shutil
from itertools import cycle, islice
from pathlib import Path

import pandas
import pytest

from harness.cli import parse_arguments
from harness.core import model_reference
from harness.core.benchmark import BUILT_IN_BENCHMARK_DIRECTORY, read_benchmark
from harness.core.model_reference import resolve_model_reference
from harness.data import sources
from tests.clips import write_clip
from tests.helpers import PROJECT_ROOT, make_comment_rows, write_csv
from tests.tiny_vision import create_vision_model

PAGES = [PROJECT_ROOT / "README.md", *sorted((PROJECT_ROOT / "docs").glob("*.md"))]
# These examples are only parsed: they need vLLM or a Ray cluster, or they run until they are interrupted.
PARSE_ONLY_EXAMPLE = re.compile(r"vllm:|--replicas|^serve\b")


def build_fake_hub_source(data_section):
    """Return synthetic splits with the columns of every built-in benchmark that has this [data] section."""
    built_in_benchmarks = map(read_benchmark, BUILT_IN_BENCHMARK_DIRECTORY.glob("*.toml"))
    benchmarks = [benchmark for benchmark in built_in_benchmarks if benchmark.data == data_section]
    tasks = [task for benchmark in benchmarks for task in benchmark.tasks.values()]
    columns, context = benchmarks[0].columns, benchmarks[0].context
    splits = {}
    for split_index, (name, row_count) in enumerate({"train": 30, "validation": 10, "test": 10}.items()):
        rows = pandas.DataFrame(make_comment_rows(row_count, 1000 * split_index))
        cells = {columns.text: rows.text, columns.id or "id": rows.id, columns.group or "group": rows.id}
        cells |= dict.fromkeys([*columns.slices, *context.values()], rows.script)
        for task in tasks:
            if task.column:
                cells[task.column] = list(islice(cycle(task.values or task.labels), row_count))
            for period, column in enumerate(task.columns, 2):
                cells[column] = [int(index % period == 0) for index in range(row_count)]
        splits[name] = pandas.DataFrame(cells)
    return sources.open_data_source(splits)


def expand_glob(argument):
    """Return the one path that `argument` matches, as a shell would, or `argument` if it is not a glob."""
    if "*" not in argument or "=" in argument:
        return argument
    [path] = Path().glob(argument)
    return str(path)


@pytest.fixture
def fake_hub(tiny_models, monkeypatch):
    decoder, encoder = tiny_models.create_decoder(), tiny_models.create_encoder()

    def resolve_tiny_model(name):
        if "VLM" in name:
            return resolve_model_reference(create_vision_model("vision", fixed_response="A."))
        return resolve_model_reference(encoder if "bert" in name else decoder)

    monkeypatch.setattr(model_reference, "_resolve_hub_model", resolve_tiny_model)
    monkeypatch.setattr(sources, "open_hub_source", build_fake_hub_source)


@pytest.fixture
def docs_directory():
    """Fill the working directory with the input files that the examples name."""
    write_csv("mine.csv", [row | {"video": index // 3} for index, row in enumerate(make_comment_rows(60))])
    write_csv("new.csv", [{"text": row["text"]} for row in make_comment_rows(5, 100)])
    clips = [write_clip(f"clips/{color}.mp4", color) for color in ("red", "green", "blue")]
    rows = [{key: row[key] for key in ("text", "label", "title")} for row in make_comment_rows(12)]
    write_csv("clips.csv", [row | {"file": clips[index // 4]} for index, row in enumerate(rows)])
    shutil.copytree(
        PROJECT_ROOT / "studies",
        "studies",
        ignore=lambda _, names: [name for name in names if "." not in name],
    )
    Path("cc.pt.300.vec").write_text("1 2\nobrigado 0.1 0.2\n")
    predictions = {row["id"]: "Other" for row in make_comment_rows(10, 2000)}
    Path("predictions.json").write_text(json.dumps({"topic_predictions": predictions}))


def run_shell_examples(cli, script):
    for command_line in re.findall(r"^harness (.*)", script.replace("\\\n", ""), re.MULTILINE):
        arguments = [*map(expand_glob, shlex.split(command_line, comments=True))]
        if PARSE_ONLY_EXAMPLE.search(command_line):
            assert parse_arguments(arguments)
        else:
            assert cli("", *arguments).out or "--quiet" in arguments


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_in_order(cli, server, fake_hub, docs_directory, page):
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
        if language == "python":
            exec(code, {})
        elif language in ("toml", "jinja"):
            filename = re.search(r"\w+\.\w+", code)[0]  # The block's first comment names its file.
            Path(filename).write_text(code, encoding="utf-8")
        elif language == "sh":
            run_shell_examples(cli, code)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target_path = page.parent / target
        assert target_path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target_path.read_text(encoding="utf-8").lower(), re.MULTILINE)
            assert anchor in [heading.replace(" ", "-") for heading in headings]
