"""A library call leaves the caller's process as it was."""

import csv
import gc
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import MappingProxyType

import datasets
import pytest
import sklearn.linear_model  # noqa: F401 - importing it sets environment variables and loads thread pools
import torch
import transformers
from huggingface_hub.utils import are_progress_bars_disabled
from threadpoolctl import threadpool_info

import harness
from harness.core.process_state import count_references, set_environment_defaults
from tests.clips import make_solid_image
from tests.helpers import create_toy_benchmark, make_comment_rows, write_csv
from tests.tiny_vision import create_vision_model


def get_process_state():
    return {
        "working_directory": Path.cwd(),
        "environment": dict(os.environ),
        "gc": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "csv_field_size_limit": csv.field_size_limit(),
        "log_levels": [logging.getLogger(name).level for name in ("", "transformers", "datasets")],
        "progress_bars": (transformers.logging.is_progress_bar_enabled(), are_progress_bars_disabled()),
        "datasets": (datasets.config.HF_HUB_OFFLINE, datasets.config.HF_UPDATE_DOWNLOAD_COUNTS),
        "torch_rng": torch.get_rng_state().numpy().tobytes(),
        "torch_threads": torch.get_num_threads(),
        "native_threads": {pool["filepath"]: pool["num_threads"] for pool in threadpool_info()},
    }


def test_commands_restore_process_state(server, tiny_models):
    data = create_toy_benchmark(6)
    encoder = tiny_models.create_encoder()
    decoder = tiny_models.create_decoder()
    captioner = create_vision_model("vision")
    make_solid_image("red").save("red.png")
    write_csv("images.csv", [{"image": "red.png"}])
    write_csv("dataset/test.csv", make_comment_rows(6))
    Path("hub.toml").write_text(
        'name = "hub"\n[data]\nhub = "dataset"\n[tasks.tone]\ncolumn = "label"\nlabels = ["rude", "kind"]\n'
    )
    Path(data, "study.toml").write_text('[[steps]]\ncommand = "train"\nmodel = "tfidf"\ndata = "."\n')
    gc.unfreeze()  # The freeze count would otherwise fall whenever a frozen object is released.
    expected_state = get_process_state()

    harness.run("gpt-4o", data=data, base_url=f"{server.url}/v1")
    harness.run(decoder, data=data, temperature=1, max_tokens=3)
    trained = harness.train(["bilstm", encoder], data=data, epochs=1)
    harness.run(trained.paths, data=data, split="validation")
    harness.train(encoder, data=data, frozen=True)
    harness.caption(captioner, data="images.csv", media_column="image", max_tokens=2, temperature=1)
    harness.describe(benchmark="hub.toml")
    harness.study(f"{data}/study.toml")

    assert get_process_state() == expected_state
    assert csv.field_size_limit() == 131_072
    assert transformers.logging.get_verbosity() == logging.WARNING


@pytest.mark.parametrize("last_row", ['"unclosed,kind', "too,many,cells", "text,"])
def test_failed_command_restores_csv_limit(last_row):
    Path("data.csv").write_text(f"text,label\n{last_row}\n")
    with pytest.raises(harness.InputError) as error:
        harness.train("majority", data="data.csv")
    assert error.traceback  # It still references the frames that read the file.
    assert csv.field_size_limit() == 131_072


def test_gc_thresholds_are_unchanged_during_command():
    observed_thresholds = set()

    def classify(messages):
        observed_thresholds.add(gc.get_threshold())
        return "kind"

    harness.run(classify, data=create_toy_benchmark(1))
    assert observed_thresholds == {gc.get_threshold()}


@pytest.mark.parametrize(("model", "path"), [("gpt-4o", "/v1"), ("anthropic:claude-haiku-5-5", "")])
def test_credentials_are_withheld_without_editing_environment(server, monkeypatch, model, path):
    for name in ("OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_ADMIN_KEY", "ANTHROPIC_AUTH_TOKEN"):
        monkeypatch.setenv(name, "secret")
    for name in ("OPENAI_CUSTOM_HEADERS", "ANTHROPIC_CUSTOM_HEADERS"):
        monkeypatch.setenv(name, "X-Team: secret\nAuthorization: Bearer secret")
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", MappingProxyType(dict(os.environ)))
        harness.run(model, data=create_toy_benchmark(1), base_url=server.url + path)
    [call] = server.calls
    assert [value for value in call.headers.values() if "secret" in value] == []


def test_concurrent_training_gives_same_weights_as_sequential_training():
    data = create_toy_benchmark(train=200)

    def train_weights(runs_directory, seed):
        harness.train("bilstm", data=data, epochs=2, seed=seed, runs_dir=runs_directory)
        [weights_path] = Path(runs_directory).glob("trained-models/*/0/*.safetensors")
        return weights_path.read_bytes()

    expected_weights = [train_weights("first", 0), train_weights("second", 1)]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(train_weights, ["third", "fourth"], [0, 1])) == expected_weights


def test_overlapping_scopes_restore_setting_after_last_exit():
    set_variable = count_references(lambda: set_environment_defaults({"SCOPED_VARIABLE": "1"}))
    with ExitStack() as second_scope:
        with set_variable():
            second_scope.enter_context(set_variable())
        assert os.environ["SCOPED_VARIABLE"] == "1"
    assert "SCOPED_VARIABLE" not in os.environ
