"""Which model options each kind of model accepts, rejects or drops."""

from dataclasses import fields
from pathlib import Path

import pytest

import harness
from harness.core.errors import InputError
from harness.core.protocols import UnsupportedSettingError
from harness.options.groups import InferenceOptions, InputOptions, ModelOptions
from tests.clips import make_solid_image
from tests.helpers import create_toy_benchmark, read_csv, respond_with_gold_label, write_csv
from tests.loopback import LoopbackServer

OPTION_VALUES = {
    "shots": 2,
    "shots_per_label": 1,
    "select": "fixed",
    "prompt": "single",
    "calibrate": True,
    "decode=constrained": "constrained",
    "decode=score": "score",
    "temperature": 0.5,
    "max_tokens": 9,
    "reasoning_effort": "low",
    "dtype=float32": "float32",
    "dtype=int8": "int8",
    "engine_arg": {"enforce_eager": True},
    "replicas": 4,
    "map": {"rude": "rude"},
    "snapshot": "2026-01-01",
    "base_url": None,  # replaced with the loopback server's URL
    "api_key_env": "CUSTOM_KEY",
    "concurrency": 2,
    "rpm": 60,
    "max_retries": 1,
    "timeout": 5,
    "outage_timeout": 5,
    "batch": True,
    "abandon_batches": True,
    "accept_failed": True,
    "max_cost": 1,
}
INFERENCE_OPTIONS = [case for case in OPTION_VALUES if hasattr(InferenceOptions, case.partition("=")[0])]

PROMPT = {"shots", "shots_per_label", "select", "prompt"}
DECODING = {"calibrate", "decode=constrained", "decode=score"}
GENERATION = {"temperature", "max_tokens", "reasoning_effort"}
SCHEDULING = {"concurrency", "rpm", "max_retries", "timeout", "outage_timeout", "accept_failed"}
API = PROMPT | DECODING | GENERATION | SCHEDULING | {"snapshot", "base_url", "api_key_env", "max_cost"}
BATCH_API = {"batch", "abandon_batches"}
LOCAL = PROMPT | DECODING | GENERATION | {"dtype=float32", "replicas", "max_cost"}
TRAINED = {"decode=constrained", "decode=score", "map", "max_cost"}
SUPPORTED_OPTIONS = {
    "openai": API | BATCH_API,
    "anthropic": (API | BATCH_API) - {"temperature", "calibrate", "decode=score"},
    "compatible_server": API,
    "transformers": LOCAL | {"dtype=int8"},
    "vllm": LOCAL | {"engine_arg"},
    "custom_provider": PROMPT | DECODING | {"snapshot", "accept_failed", "max_cost"},
    "function_model": PROMPT | {"max_cost"},
    "trained_run": TRAINED,
    "third_party_classifier": TRAINED | {"dtype=float32"},
}
VISION_OPTIONS = {"temperature", "max_tokens", "dtype=float32", "max_cost"}


class ConstantProvider:
    name = "constant"

    def __init__(self):
        self.identity = {"version": 1}

    def answer(self, requests):
        for request in requests:
            yield request, harness.Answer("kind")


def respond_with_kind_label(messages):
    return "kind"


@pytest.fixture(scope="module")
def module_server():
    with LoopbackServer() as running_server:
        yield running_server


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return create_toy_benchmark(test=3, directory=tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def trained_run(data, tmp_path_factory):
    return harness.train("majority", data=data, runs_dir=tmp_path_factory.mktemp("runs")).paths[0]


@pytest.fixture(scope="module")
def models(tiny_models, trained_run):
    return {
        "openai": "gpt-4o",
        "anthropic": "anthropic:claude-sonnet-5-6",
        "compatible_server": "ollama:small",
        "transformers": f"transformers:{tiny_models.create_decoder()}",
        "vllm": f"vllm:{tiny_models.create_decoder()}",
        "custom_provider": ConstantProvider(),
        "function_model": harness.FunctionModel(respond_with_kind_label, "kind", version="1"),
        "trained_run": trained_run,
        "third_party_classifier": f"transformers:{tiny_models.create_classifier('rude', 'kind')}",
    }


@pytest.fixture
def image_table():
    make_solid_image("green").save("image.jpg")
    return write_csv("images.csv", [{"text": "hello", "image": "image.jpg"}])


def build_keywords(case, server_url):
    if case == "base_url":
        return {"base_url": server_url}
    return {case.partition("=")[0]: OPTION_VALUES[case]}


def build_flag_pattern(case):
    if case == "calibrate":
        return "--calibrate|--decode score"  # --calibrate implies --decode score.
    return "--" + case.partition("=")[0].replace("_", "-")


def test_matrix_covers_every_model_option():
    option_names = {field.name for field in fields(ModelOptions)} - {
        field.name for field in fields(InputOptions)
    }
    model_independent_options = {"runs_dir", "dry_run", "escalate", "share"}
    assert option_names - model_independent_options == {case.partition("=")[0] for case in OPTION_VALUES}


@pytest.mark.parametrize("model_kind", SUPPORTED_OPTIONS)
@pytest.mark.parametrize("case", OPTION_VALUES)
def test_option_is_accepted_only_if_supported(module_server, models, data, monkeypatch, model_kind, case):
    if model_kind == "vllm":  # A dry run checks that vLLM is installed, but never imports it.
        Path("vllm.py").touch()
        monkeypatch.syspath_prepend(Path.cwd())
    if (case, model_kind) == ("dtype=int8", "transformers"):
        pytest.skip("depends on the hardware: see test_int8.py")
    keywords = {"data": data, "dry_run": True, **build_keywords(case, module_server.url)}
    if case in SUPPORTED_OPTIONS[model_kind]:
        if case == "replicas":
            pytest.importorskip("ray")
        assert harness.run(models[model_kind], **keywords).complete
    else:
        # A sweep drops the setting of an UnsupportedSettingError, but dropping --batch doubles the price.
        is_never_dropped = (case, model_kind) == ("batch", "compatible_server")
        expected_error = InputError if is_never_dropped else UnsupportedSettingError
        with pytest.raises(expected_error, match=build_flag_pattern(case)):
            harness.run(models[model_kind], **keywords)


@pytest.mark.parametrize("case", INFERENCE_OPTIONS)
def test_vision_option_is_accepted_only_if_supported(module_server, tmp_path, image_table, case):
    from tests.tiny_vision import create_vision_model

    model = f"transformers:{create_vision_model(tmp_path / 'vision')}"
    keywords = {
        "data": image_table,
        "media_column": "image",
        "dry_run": True,
        **build_keywords(case, module_server.url),
    }
    if case in VISION_OPTIONS:
        assert harness.caption(model, **keywords).records[0]["to_send"] == 1
    else:
        with pytest.raises(UnsupportedSettingError, match=build_flag_pattern(case)):
            harness.caption(model, **keywords)


def test_unsupported_option_is_rejected_before_any_request(cli, server, data):
    message = cli.error(f"run --model gpt-4o,claude-haiku-5-5 --data {data} --dtype int8 --replicas 4")
    assert message == "Error: gpt-4o is an API model, which does not support --dtype. Remove --dtype."
    assert not server.calls


def test_sweep_drops_an_option_for_the_models_that_lack_it(server, models, data):
    sweep = ["gpt-4o", models["transformers"], models["custom_provider"]]
    results = harness.run(sweep, data=data, dtype="float32", max_tokens=2, rpm=6000)
    assert results.complete
    assert [sorted(record["not_applied"]) for record in results.records] == [
        ["--dtype"],
        ["--rpm"],
        ["--dtype", "--max-tokens", "--rpm"],
    ]


def test_dropped_option_changes_no_key(server, models, data):
    [standalone_path] = harness.run("gpt-4o", data=data).paths
    results = harness.run(["gpt-4o", models["third_party_classifier"]], data=data, dtype="float32")
    assert results.paths[0] == standalone_path and len(server.calls) == 3


def test_batch_sweep_rejects_an_api_model_without_a_batch_api(cli, server, data, monkeypatch):
    monkeypatch.setenv("OLLAMA_BASE_URL", f"{server.url}/v1")
    message = cli.error(f"run --model gpt-4o,ollama:small --data {data} --batch")
    assert "ollama:small" in message
    assert "without --batch" in message
    assert not server.calls
    assert not server.batches.stored


def test_batch_sweep_drops_batch_for_a_trained_model(cli, server, trained_run, data):
    records = cli.json(f"run --model gpt-4o,{trained_run} --data {data} --batch")
    assert [record["not_applied"] for record in records] == [[], ["--batch"]]
    assert server.batches.sizes == [3]


def test_cascade_accepts_an_option_of_its_second_model(cli, server, trained_run, data):
    server.respond = respond_with_gold_label
    cli(f"run --model {trained_run} --escalate gpt-4o --share 1 --data {data} --batch")
    assert server.batches.sizes == [3]


def test_cascade_rejects_an_option_that_neither_model_supports(cli, server, trained_run, data):
    assert "--replicas" in cli.error(
        f"run --model {trained_run} --escalate gpt-4o --data {data} --replicas 2"
    )


def test_local_scoring_rejects_a_sampling_temperature(models, data):
    with pytest.raises(UnsupportedSettingError, match="--temperature"):
        harness.run(models["transformers"], data=data, decode="score", temperature=0.5)


def test_caption_applies_an_option_to_the_model_that_supports_it(cli, server, image_table):
    command = f"caption --data {image_table} --media-column image --model gpt-4o --refine claude-haiku-5-5"
    assert "--temperature was applied to one model only" in cli(command, "--temperature", 0.5).err
    assert [call.body.get("temperature") for call in server.calls] == [0.5, None]


def test_caption_rejects_an_option_that_neither_model_supports(cli, server, image_table):
    command = f"caption --data {image_table} --media-column image --model gpt-4o --refine claude-haiku-5-5"
    assert "--dtype" in cli.error(command, "--dtype", "float32")


def test_caption_accepts_a_function_as_its_second_model(server, image_table):
    [path] = harness.caption(
        "gpt-4o", refine=respond_with_kind_label, data=image_table, media_column="image"
    ).paths
    assert read_csv(path)[0]["description"] == "kind"


def test_study_omits_a_top_level_option_for_a_step_that_lacks_it(cli, server, trained_run, data):
    Path("study.toml").write_text(
        f'data = "{data}"\nbatch = true\n'
        f'[[steps]]\ncommand = "run"\nmodel = "{trained_run}"\n[[steps]]\ncommand = "run"\nmodel = "gpt-4o"\n'
    )
    assert "Step 1 (run) omits the top-level batch" in cli("study study.toml").err
    assert server.batches.sizes == [3]


def test_study_rejects_an_unsupported_option_of_a_step(cli, server, data):
    Path("study.toml").write_text(
        f'data = "{data}"\n[[steps]]\ncommand = "run"\nmodel = "gpt-4o"\nreplicas = 2\n'
    )
    assert "does not support --replicas" in cli.error("study study.toml")
