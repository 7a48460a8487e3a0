"""The Python API: its exports, argument types, results and custom models."""

import asyncio
import inspect
from importlib import import_module

import datasets
import numpy
import pandas
import pytest

import harness
from harness.commands.registry import COMMANDS
from tests.helpers import make_comment_rows, parse_sample_index


def predict_gold_label(messages):
    return "rude" if parse_sample_index(messages[-1]["content"]) % 3 == 0 else "kind"


@pytest.fixture
def frame():
    return pandas.DataFrame(make_comment_rows(100))


@pytest.fixture
def prompted_run(frame):
    return harness.run(predict_gold_label, data=frame, shots=2)


@pytest.fixture
def majority_run(frame):
    return harness.train("majority", data=datasets.Dataset.from_pandas(frame))


def test_results_convert_to_data_frames(prompted_run, majority_run):
    leaderboard = harness.leaderboard([prompted_run, majority_run]).to_frame()
    assert leaderboard[["model", "rank"]].values.tolist() == [["majority", 2], ["predict_gold_label", 1]]
    assert harness.compare(majority_run, prompted_run).to_frame().loc[0, "delta"] > 0.5
    assert harness.score(prompted_run).to_frame().loc[0, "label.macro_f1"] == 1


def test_results_display_as_tables(prompted_run, majority_run):
    leaderboard = harness.leaderboard([prompted_run, majority_run])
    assert "<table>" in leaderboard._repr_html_()
    assert "predict_gold_label" in repr(leaderboard)


def test_predict_labels_data_frame(frame, majority_run):
    labelled = harness.predict(majority_run.paths[0], data=frame[["text"]]).to_frame()
    assert labelled.text.tolist() == frame.text.tolist()
    assert set(labelled.label_prediction) == {"kind"}


def test_importing_command_modules_shadows_no_function():
    for command in COMMANDS.values():
        import_module(f"harness.commands.{command.module}")
    assert all(inspect.isfunction(getattr(harness, name)) for name in COMMANDS)


def test_star_import_gives_commands_and_public_classes():
    namespace = {}
    exec("from harness import *", namespace)
    classes = {"Answer", "FunctionModel", "HarnessError", "InputError", "Provider", "Request", "Results"}
    assert namespace.keys() - {"__builtins__"} == {*COMMANDS, *classes, "__version__"}


def test_run_works_inside_running_event_loop(server, frame):
    async def run_notebook_cell():
        return harness.run("gpt-4o", data=frame)

    assert asyncio.run(run_notebook_cell()).complete
    assert len(server.calls) == 20


def test_function_responses_are_reused_only_with_version(frame):
    calls = []

    def classify(messages):
        calls.append(messages)
        return predict_gold_label(messages)

    versioned_model = harness.FunctionModel(classify, "versioned", version="1")
    for model in (classify, classify, versioned_model, versioned_model):
        harness.run(model, data=frame)
    assert len(calls) == 3 * 20


def test_run_resumes_after_custom_provider_crashes(frame):
    class CrashingProvider:
        name = "crashing"
        request_count = 0

        @property
        def identity(self):
            return {"version": 1}

        def answer(self, requests):
            for request in requests:
                self.request_count += 1
                if self.request_count == 11:
                    raise KeyError("a bug in the provider")
                yield request, harness.Answer(predict_gold_label(request.messages))

    provider = CrashingProvider()
    with pytest.raises(KeyError):
        harness.run(provider, data=frame)
    assert harness.run(provider, data=frame).records[0]["score"] == 1
    assert provider.request_count == 21


@pytest.mark.parametrize("keywords", [{"select": "best"}, {"limit": "ten"}, {"data": [1, 2]}], ids=str)
def test_invalid_argument_raises_input_error(frame, keywords):
    with pytest.raises(harness.InputError):
        harness.run(predict_gold_label, **{"data": frame} | keywords)


def test_numpy_values_are_accepted(frame):
    results = harness.run(predict_gold_label, data=frame, seed=numpy.int64(1), shots=numpy.arange(0, 4, 2))
    assert [record["shots"] for record in results.records] == [0, 2]


def test_tilde_in_paths_is_expanded(frame, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    harness.run(predict_gold_label, data=frame, runs_dir="~/runs")
    harness.report(["~/runs"], output="~/report.html", runs_dir="~/runs")
    harness.predict(predict_gold_label, labelled=frame, text="hello n3", runs_dir="~/runs")
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
    assert (tmp_path / "home/report.html").exists()


def test_tilde_in_text_is_not_expanded(frame):
    [record] = harness.predict(predict_gold_label, labelled=frame, text="~/ n3").records
    assert record["text"] == "~/ n3"


def test_input_warning_is_shown_once_per_command(capsys, tmp_path):
    step = '[[steps]]\ncommand = "data"\nbenchmark = "demo"\n'
    (tmp_path / "study.toml").write_text(step * 2)
    for _ in range(2):
        harness.study("study.toml")
        assert capsys.readouterr().err.count("Split demo into") == 1


def test_events_are_reported_by_every_command(server, capsys):
    for directory in ("first", "second"):
        harness.run("gpt-4o", benchmark="demo", task="topic", limit=5, runs_dir=directory, output="t.md")
    stderr = capsys.readouterr().err
    assert [stderr.count(message) for message in ("received 5 responses", "Wrote t.md")] == [2, 2]
