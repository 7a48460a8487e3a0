"""A small set of runs and their report, created once for all the tests that read them."""

import re
from contextlib import chdir
from functools import cache

import pytest

import harness
from tests.helpers import (
    create_toy_benchmark,
    make_comment_rows,
    make_toy_labels,
    write_csv,
    write_prediction_file,
)

MARKUP = "</script><img src=x onerror='window.ran=1'> $\\bad{$"
GEEZ_NAME = "ሞዴል"
INVALID_RESPONSE = f"{MARKUP} " + "Let me think. " * 200 + "I give up."
SOURCES = ["runs", "first", "second", "constant.json"]
SAMPLE_COUNT = 60
ROWS = [row | {"text": f"ሰላም {MARKUP} {row['text']}"} for row in make_comment_rows(SAMPLE_COUNT)]


class ScriptedProvider:
    """Misclassifies the first `error_count` samples unless the prompt has a title.

    Its responses to the last `invalid_count` samples are long and invalid.
    """

    def __init__(self, name, error_count, price, invalid_count=0):
        self.name, self.identity = name, {"version": 1}
        self.error_count, self.price, self.invalid_count = error_count, price, invalid_count
        self.received_prompts = []

    def answer(self, requests):
        for request in requests:
            self.received_prompts.append(request.messages)
            content = request.messages[-1]["content"]
            index = int(re.search(r" n(\d+)", content)[1])
            [gold_label] = {ROWS[index]["label"], ROWS[index]["size"]} & set(request.labels)
            [other_label] = set(request.labels) - {gold_label}
            is_error = index < self.error_count and "Title:" not in content
            text = f"**{other_label if is_error else gold_label}**"
            if index >= SAMPLE_COUNT - self.invalid_count:
                text = INVALID_RESPONSE
            yield request, harness.Answer(text, cost=self.price)


@cache
def create_report_runs(base_directory):
    """Return the directory of the runs and report.html, and the prompts that the model `plain` received."""
    directory = base_directory / "report-runs"
    directory.mkdir()
    with chdir(directory), pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("XDG_STATE_HOME", f"{directory}-state")
        create_toy_benchmark(SAMPLE_COUNT, two_tasks=True)
        write_csv("toy/test.csv", ROWS)
        provider = ScriptedProvider("plain", error_count=40, price=0.0001)
        harness.run(provider, data="toy", shots=[0, 2, 10])
        harness.run(ScriptedProvider("plain", error_count=40, price=0.001), data="toy", context="title")
        harness.run(ScriptedProvider(GEEZ_NAME, error_count=1, price=0.0002), data="toy")
        harness.run(ScriptedProvider(MARKUP, error_count=5, price=0.0003, invalid_count=6), data="toy")
        # These two repeats of one system have the same file name.
        for name, error_indices in {"first": range(3), "second": range(6)}.items():
            labels = make_toy_labels(SAMPLE_COUNT, error_indices)
            write_prediction_file(f"{name}/p.json", labels, model_name="plain", prompt_type="few_shot")
        sizes = ["short"] * 30 + ["long"] * 30
        write_prediction_file("first/size.json", sizes, "size", model_name="plain", prompt_type="few_shot")
        write_prediction_file("constant.json", ["kind"] * SAMPLE_COUNT)
        harness.report(SOURCES, data="toy", output="report.html")
    return directory, provider.received_prompts
