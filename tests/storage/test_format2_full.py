"""Every kind of run, cache entry and trained model as format 2 stored it, with the output that it gave.

The files in format2_full/ are never regenerated. `inputs/` has the data, templates and base models. Each
directory of `scenarios/` has:

- `runs/`: the runs, the cache and the trained models. Large weights are periodic, so that they compress.
- `commands.jsonl`: the commands that made them, with their output and the hashes of their HTTP bodies.
- `queries.jsonl`: commands that read them, with their output.
- `expected/`: the files that the commands wrote outside `runs/`.

`interrupted/` has the runs directories of commands that did not finish. `options.json` has each command's
flags, and its Python keywords with their defaults.
"""

import csv
import hashlib
import inspect
import io
import json
import lzma
import math
import os
import platform
import re
import shutil
import sqlite3
import tomllib
import zlib
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import harness
from harness.cli import main
from tests.helpers import find_abuse_labels, read_csv, read_jsonl
from tests.loopback.batches import StoredBatch
from tests.loopback.responses import MockResponse, ReceivedRequest, make_error_response, make_top_logprobs

FIXTURES = Path(__file__).with_name("fixtures") / "format2_full"
SCENARIOS = {path.name for path in FIXTURES.glob("scenarios/*")}
OPTIONS = json.loads((FIXTURES / "options.json").read_bytes())
MODIFICATION_TIME_NS = 1_700_000_000 * 10**9  # a local model's revision hashes its files' times
PROSE_KEYS = {"warning", "untested", "sentence"}  # only their presence is compared
SEEN_COLUMNS = {"tone_seen_in_training", "size_seen_in_training"}  # absent from the stored files of `predict`
MACHINE_KEYS = {"written", "versions", "folder", "device", "seconds"}  # of run.json and model files


def list_cases(file_name):
    """Return a pytest parameter of (scenario, case) for each line of every scenario's `file_name`."""
    return [
        pytest.param(path.parent.name, case, id=f"{path.parent.name}: {case['command']}")
        for path in sorted(FIXTURES.glob(f"scenarios/*/{file_name}"))
        for case in read_jsonl(path)
    ]


def copy_inputs():
    shutil.copytree(FIXTURES / "inputs", ".", dirs_exist_ok=True)
    for path in Path("models").rglob("*"):
        os.utime(path, ns=(MODIFICATION_TIME_NS, MODIFICATION_TIME_NS))


def copy_scenario(scenario, group="scenarios"):
    """Copy the inputs and the stored files to the working directory."""
    copy_inputs()
    shutil.copytree(FIXTURES / group / scenario, ".", dirs_exist_ok=True)
    decompress_weights(Path())


def decompress_weights(root):
    for path in list(root.glob("runs/**/*.xz")):
        path.with_suffix("").write_bytes(lzma.decompress(path.read_bytes()))
        path.unlink()


def remove_runs():
    """Remove the runs, and keep the cache and the trained models."""
    for path in list(Path("runs").glob("*/run.json")):
        shutil.rmtree(path.parent)


def copy_row_keyed_manifests(scenario):
    """Copy run.json of each few-shot run without ids, so that row numbers seed its examples."""
    root = FIXTURES / "scenarios" / scenario
    for path in root.glob("runs/*/run.json"):
        manifest = json.loads(path.read_bytes())
        has_examples = manifest["system"].get("prompt", {}).get("shots")
        if has_examples and not manifest["data"]["benchmark"]["columns"]["id"]:
            path.parent.relative_to(root).mkdir(parents=True)
            shutil.copy(path, path.relative_to(root))


def create_reply(call):
    """Return the loopback server's reply, which depends only on the request and is sometimes wrong."""
    model, prompt = call.body["model"], call.texts[-1]
    checksum = zlib.crc32(f"{model} {call.texts}".encode())
    if call.images or "draft" in prompt.lower():
        return f"A plain picture, as {model} describes it."
    if model == "strict" and "temperature" in call.body:
        return make_error_response(400, "Unsupported parameter: 'temperature'", "invalid_request_error")
    if model == "failing" and call.sample.endswith(" n1"):
        return make_error_response(400, "This request is declined.", "invalid_request_error")
    if model == "failing" and call.sample.endswith(" n2"):
        return make_error_response(
            413, "Request too large on tokens per minute (TPM)", "tokens", "rate_limit_exceeded"
        )
    if "hate speech" in call.texts[0]:
        return create_multi_label_reply(call)
    labels = ["ጸርፊ", "ጽቡቕ"] if "ጸርፊ" in call.texts[0] else ["rude", "kind"]
    if "short, long" in call.texts[0]:
        labels = ["short", "long"]
    is_rude = any(word in call.sample for word in ("idiot", "fool", "clown", "ዓሻ"))
    label, other_label = labels if is_rude != (checksum % 5 == 0) else reversed(labels)
    if call.body.get("logprobs"):
        probability = 0.55 + checksum % 40 / 100
        return MockResponse(
            label, logprobs=[make_top_logprobs({label: probability, other_label: 1 - probability})]
        )
    if model == "gpt-4.1-nano" and checksum % 3 == 0:
        return ["I cannot help with that.", "Hard to say."][checksum % 2]
    return label


def create_multi_label_reply(call):
    labels = find_abuse_labels(call.sample)
    if not call.body.get("logprobs"):
        return ", ".join(labels) or "none"
    tokens = []
    for label in ("insult", "threat", "hate speech"):
        probability_by_token = {" yes": 0.8, " no": 0.2} if label in labels else {" no": 0.9, " yes": 0.1}
        tokens += [
            make_top_logprobs({f"{label}:": 1.0}),
            make_top_logprobs(probability_by_token),
            make_top_logprobs({"\n": 1.0}),
        ]
    return MockResponse("".join(token["token"] for token in tokens), logprobs=tokens)


class CustomProvider:
    name = "custom"

    def __init__(self):
        self.identity = {"version": 1, "sampling": {"top_k": 3}}

    def answer(self, requests):
        for request in requests:
            probability = 0.1 + zlib.crc32(request.messages[-1]["content"].encode()) % 80 / 100
            probabilities = [probability, 1 - probability]
            label = request.labels[probability < 0.5]
            yield request, harness.Answer(label, probabilities=probabilities, model="custom-1", cost=0.001)


def label_by_length(messages):
    return ["rude", "kind"][len(messages[-1]["content"]) % 2]


def execute_case(cli, case):
    """Return the JSON output of a case: a command line, or `harness.run` with a model defined in Python."""
    if "keywords" not in case:
        return cli.json(case["command"], status=case["status"])
    models = {
        "provider": CustomProvider(),
        "function": harness.FunctionModel(label_by_length, "by-length", version="1"),
    }
    keywords = case["keywords"] | {"model": models[case["keywords"]["model"]]}
    return json.loads(harness.run(**keywords).render("json"))


def get_csv_header(cli, case):
    if case["command"].startswith(("prompt", "init")):  # which have no CSV format
        return []
    output = cli(case["command"], "--format", "csv", status=case["status"]).out
    return next(csv.reader(io.StringIO(output)), [])


def hash_bodies(calls):
    """Return the sorted, distinct hashes of the HTTP bodies, without those of probe requests."""
    bodies = {json.dumps(call.body, sort_keys=True) for call in calls if not call.is_probe}
    return sorted(hashlib.sha256(body.encode()).hexdigest()[:12] for body in bodies)


def flatten_json(value, ignored_keys=(), path=""):
    """Return a dict from each leaf's path to its value."""
    if isinstance(value, dict) and value:
        children = {key: child for key, child in value.items() if key not in ignored_keys}
        children |= {key: bool(children[key]) for key in PROSE_KEYS & children.keys()}
    elif isinstance(value, list) and value:
        children = dict(enumerate(value))
    else:
        return {path: value}
    leaves = {}
    for key, child in children.items():
        leaves |= flatten_json(child, ignored_keys, f"{path}/{key}")
    return leaves


def assert_same_json(actual, expected, ignored_keys=()):
    actual, expected = flatten_json(actual, ignored_keys), flatten_json(expected, ignored_keys)
    differences = [
        f"{path}: {actual.get(path, 'absent')!r}, expected {expected.get(path, 'absent')!r}"
        for path in expected | actual
        if path not in actual or path not in expected or not is_close(actual[path], expected[path])
    ]
    assert not differences, "\n".join(differences[:20])


def is_close(actual, expected):
    if isinstance(actual, float) and isinstance(expected, float):
        return math.isclose(actual, expected, rel_tol=1e-4, abs_tol=1e-6)
    if isinstance(expected, str):  # A score's signature ends with the version that computed it.
        expected = expected.replace("|harness:0.2.0", f"|harness:{harness.__version__}")
    return actual == expected


def list_stored_directories(root):
    """Return the names of the runs and trained models. Each ends with a hash of its system key."""
    manifests = [*root.glob("runs/*/run.json"), *root.glob("runs/trained-models/*/model.json")]
    return sorted(path.parent.relative_to(root).as_posix() for path in manifests)


def read_cache(root):
    """Return the cache's tables. The key of `answers` is a request key and the reported model."""
    path = root / "runs" / "cache.sqlite"
    if not path.exists():
        return {}
    with closing(sqlite3.connect(path)) as database:
        answers = database.execute("SELECT hex(key), snapshot, answer FROM answers")
        return {
            "answers": {f"{key} {json.loads(model)}": json.loads(answer) for key, model, answer in answers},
            "served": sorted(map(repr, database.execute("SELECT model, snapshot FROM served"))),
            "adaptations": {
                model: json.loads(changes) for model, changes in database.execute("SELECT * FROM adaptations")
            },
            "setbacks": sorted(map(list, database.execute("SELECT hex(key), kind FROM setbacks"))),
        }


def read_stored_files(root):
    """Return the parsed JSON and JSON Lines files of the runs and trained models, by relative path."""
    contents = {}
    for directory in list_stored_directories(root):
        for path in sorted((root / directory).rglob("*.json*")):
            name = path.relative_to(root).as_posix()
            if path.suffix == ".jsonl":
                contents[name] = read_jsonl(path)
            elif not path.name.startswith(("config", "tokenizer")):  # transformers writes these
                contents[name] = json.loads(path.read_bytes())
    return contents


def read_tensors(root):
    paths = root.glob("runs/trained-models/**/*.safetensors")
    return {
        (path.relative_to(root).as_posix(), name): tensor
        for path in paths
        for name, tensor in load_file(path).items()
    }


def assert_expected_files(scenario):
    directory = FIXTURES / "scenarios" / scenario / "expected"
    readers = {
        ".csv": read_csv_values,
        ".json": lambda path: json.loads(path.read_bytes()),
        ".toml": lambda path: tomllib.loads(path.read_text(encoding="utf-8")),
    }
    for path in directory.rglob("*.*"):
        read_file = readers[path.suffix]
        ignored_keys = {"evaluation_date", *SEEN_COLUMNS}
        assert_same_json(read_file(path.relative_to(directory)), read_file(path), ignored_keys)


def read_csv_values(path):
    """Return the rows of a CSV file, with decimal numbers as floats."""
    return [
        {column: float(cell) if re.fullmatch(r"\d+\.\d+", cell) else cell for column, cell in row.items()}
        for row in read_csv(path)
    ]


@pytest.fixture
def loopback(fixture_server):
    fixture_server.respond = create_reply
    return fixture_server


@pytest.fixture(autouse=True)
def vllm_stub(tmp_path_factory, monkeypatch):
    """An empty `vllm` module. The adapter checks that one is installed, but cache hits need no engine."""
    directory = tmp_path_factory.mktemp("site-packages")
    (directory / "vllm.py").touch()
    monkeypatch.syspath_prepend(directory)


@pytest.mark.parametrize("scenario", sorted(SCENARIOS))
def test_rerun_reuses_stored_runs(cli, loopback, scenario):
    copy_scenario(scenario)
    directories, cache = list_stored_directories(Path()), read_cache(Path())
    for case in read_jsonl("commands.jsonl"):
        assert_same_json({case["command"]: execute_case(cli, case)}, {case["command"]: case["output"]})
    assert loopback.calls == []
    assert list_stored_directories(Path()) == directories
    assert read_cache(Path()) == cache
    assert_expected_files(scenario)


@pytest.mark.parametrize("scenario", sorted(SCENARIOS - {"failures"}))
def test_cache_and_trained_models_rebuild_stored_runs(cli, loopback, scenario):
    copy_scenario(scenario)
    files, cache = read_stored_files(Path()), read_cache(Path())
    remove_runs()
    copy_row_keyed_manifests(scenario)
    for case in read_jsonl("commands.jsonl"):
        execute_case(cli, case)
    assert loopback.calls == []
    assert read_cache(Path()) == cache
    assert_same_json(read_stored_files(Path()), files, {*MACHINE_KEYS, "key_source"})


@pytest.mark.parametrize("scenario", sorted(SCENARIOS - {"engines", "failures", "neural"}))
def test_first_run_gives_stored_keys_and_files(cli, loopback, scenario):
    stored = FIXTURES / "scenarios" / scenario
    copy_inputs()
    copy_row_keyed_manifests(scenario)
    for case in read_jsonl(stored / "commands.jsonl"):
        loopback.calls.clear()
        execute_case(cli, case)
        assert hash_bodies(loopback.calls) == case["bodies"], case["command"]
    assert list_stored_directories(Path()) == list_stored_directories(stored)
    shutil.copytree(stored / "runs", "stored/runs")
    assert_same_json(read_cache(Path()), read_cache(Path("stored")))
    assert_same_json(read_stored_files(Path()), read_stored_files(stored), {*MACHINE_KEYS, "key_source"})
    assert_expected_files(scenario)
    decompress_weights(Path("stored"))
    tensors, stored_tensors = read_tensors(Path()), read_tensors(Path("stored"))
    assert tensors.keys() == stored_tensors.keys()
    for name, tensor in tensors.items():
        tolerance = 0.01 if tensor.dtype.kind == "f" else 0
        np.testing.assert_allclose(tensor, stored_tensors[name], rtol=0, atol=tolerance, err_msg=str(name))


def test_first_neural_training_gives_stored_keys_and_shapes(cli):
    """The weights are not compared, since random initialization depends on the platform."""
    stored = Path("stored")
    shutil.copytree(FIXTURES / "scenarios" / "neural", stored)
    decompress_weights(stored)
    copy_inputs()
    for case in read_jsonl(stored / "commands.jsonl"):
        execute_case(cli, case)
    assert list_stored_directories(Path()) == list_stored_directories(stored)
    files, stored_files = read_stored_files(Path()), read_stored_files(stored)
    assert flatten_json(files, {"versions"}).keys() == flatten_json(stored_files, {"versions"}).keys()
    for name in files:
        if name.endswith(("shape.json", "encoder.json")):
            assert_same_json(files[name], stored_files[name], MACHINE_KEYS)
    shapes = {name: tensor.shape for name, tensor in read_tensors(Path()).items()}
    assert shapes == {name: tensor.shape for name, tensor in read_tensors(stored).items()}


@pytest.mark.parametrize(("scenario", "case"), list_cases("queries.jsonl"))
def test_query_gives_stored_output(cli, loopback, scenario, case):
    copy_scenario(scenario)
    expected_output, expected_header = case["output"], case["csv_header"]
    if "to_send" in expected_header:  # The stored cost estimates have no `in_open_batches`.
        expected_output = [estimate | {"in_open_batches": 0} for estimate in expected_output]
        expected_header = [*expected_header, "in_open_batches"]
    assert_same_json(execute_case(cli, case), expected_output)
    assert get_csv_header(cli, case) == expected_header
    assert loopback.calls == []


@pytest.mark.parametrize(
    ("scenario", "expected_sections"),
    [
        ("analysis", {"cost", "context", "classes", "audit", "samples"}),
        ("votes", {"annotators"}),
        ("linear", {"learning"}),
        ("neural", {"training"}),
    ],
)
def test_report_renders_stored_runs(cli, scenario, expected_sections):
    """Its templates are strict, so an attribute that they cannot find fails the command."""
    copy_scenario(scenario)
    cli("report")
    sections = re.findall(r'<section id="(\w+)"', Path("report.html").read_text(encoding="utf-8"))
    assert {"findings", "leaderboard", *expected_sections} <= set(sections)


def test_first_run_records_stored_failures(cli, loopback):
    shutil.copytree(FIXTURES / "scenarios" / "failures", "stored")
    copy_inputs()
    [case] = read_jsonl("stored/commands.jsonl")
    assert_same_json(cli.json(case["command"], "--max-retries", 1), case["output"])
    assert_same_json(read_cache(Path()), read_cache(Path("stored")))


def test_stored_rejection_needs_no_confirming_request(cli, loopback):
    copy_scenario("failures")
    remove_runs()
    [case] = read_jsonl("commands.jsonl")
    assert_same_json(cli.json(case["command"], "--max-retries", 1), case["output"])
    sample_ids = [call.sample.rpartition(" ")[2] for call in loopback.calls if not call.is_probe]
    assert set(sample_ids) == {"n1", "n2"}
    assert sample_ids.count("n1") == 1


def test_stored_adaptation_applies_to_new_requests(cli, loopback):
    copy_scenario("providers")
    cli(f"run --model strict --base-url {loopback.url}/v1 --data toy --task tone --limit 4")
    [call] = loopback.calls
    assert "temperature" not in call.body


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_open_batch_is_collected(cli, loopback, provider):
    copy_scenario(f"{provider}-batch", "interrupted")
    [case] = read_jsonl("command.jsonl")
    calls = {key: ReceivedRequest(provider, body) for key, body in case["batch"].items()}
    loopback.batches.stored["batch_0"] = StoredBatch("batch_0", calls)
    assert_same_json(execute_case(cli, case), case["output"])
    assert list(loopback.batches.stored) == ["batch_0"]
    assert loopback.calls == []


def resume_training(cli):
    """Return the learning curves after resuming the stored checkpoint: the actual one and the expected."""
    copy_scenario("training", "interrupted")
    [case] = read_jsonl("command.jsonl")
    execute_case(cli, case)
    [log] = Path("runs/trained-models").glob("*/0/log.json")
    return json.loads(log.read_bytes())["curve"], case["curve"]


def test_training_resumes_from_stored_checkpoint(cli):
    """The checkpoint is in epoch 2. Its loss of epoch 1 is a marker that no training would compute."""
    curve, _ = resume_training(cli)
    assert [point["epoch"] for point in curve] == [1, 2]
    assert curve[0]["loss"] == 123


def test_resumed_training_gives_stored_loss(cli):
    import torch

    if platform.machine() != "x86_64" or torch.accelerator.is_available():
        pytest.skip("the dropout masks are those of an x86-64 CPU")
    assert_same_json(*resume_training(cli))


def test_stored_receipt_allows_replacing_output(cli):
    copy_scenario("receipt", "interrupted")
    path_hash = hashlib.sha256(json.dumps(str(Path("output.csv").resolve())).encode()).hexdigest()
    Path("runs/.outputs").mkdir()
    Path("receipt.json").rename(f"runs/.outputs/{path_hash[:16]}.json")
    [case] = read_jsonl("command.jsonl")
    execute_case(cli, case)
    assert [name for name in read_csv("output.csv")[0] if name not in SEEN_COLUMNS] == case["columns"]


def test_int8_has_stored_identity(cli):
    import torch

    if torch.accelerator.is_available() or not torch.backends.mkldnn.is_available():
        pytest.skip("int8 needs a CPU with oneDNN")
    copy_inputs()
    [row] = cli.json("run --model transformers:models/llama --data toy --limit 1 --max-tokens 1 --dtype int8")
    parameters = json.loads(Path(row["path"], "run.json").read_bytes())["system"]["model"]["parameters"]
    assert parameters.pop("float_dtype") in ("float32", "bfloat16")  # by the CPU's instruction set
    assert parameters == json.loads((FIXTURES / "int8.json").read_bytes())


@pytest.mark.parametrize("command", OPTIONS)
def test_python_keywords_keep_stored_defaults(command):
    parameters = inspect.signature(getattr(harness, command)).parameters
    expected = OPTIONS[command]["keywords"]
    assert {name: format_default(parameters[name]) for name in expected} == expected


def format_default(parameter):
    return "required" if parameter.default is parameter.empty else repr(parameter.default)


@pytest.mark.parametrize("command", OPTIONS)
def test_help_lists_stored_flags(capsys, command):
    with pytest.raises(SystemExit):
        main([OPTIONS[command]["cli_name"], "--help"])
    assert set(OPTIONS[command]["flags"]) <= set(re.findall(r"--[\w-]+", capsys.readouterr().out))
