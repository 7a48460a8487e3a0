import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import harness
from harness.core.benchmark import Benchmark
from harness.core.protocols import Answer
from harness.data.split import Split
from harness.prompting.label_names import build_renamed_kind, resolve_label_names
from harness.prompting.template import ALL_TEMPLATE_NAMES
from tests.helpers import (
    create_toy_benchmark,
    make_comment_rows,
    parse_sample_index,
    read_csv,
    read_jsonl,
    respond_with_gold_label,
    write_csv,
)
from tests.loopback import MockResponse
from tests.loopback.responses import make_token_logprobs
from tests.prompting.helpers import get_prompt_messages, join_contents

LABEL_NAMES = {"rude": "ጸርፊ", "kind": "ጽቡቕ ቃል"}
RUN_COMMAND = "run --model gpt-4o --data toy --prompt custom.jinja"


def write_template(label_names, base="chat"):
    literal = json.dumps(label_names, ensure_ascii=False)
    source = f'{{% extends "{base}.jinja" %}}\n{{% set label_names = {literal} %}}'
    Path("custom.jinja").write_text(source, encoding="utf-8")


def render_prompt_text(cli):
    return join_contents(get_prompt_messages(cli, "--prompt custom.jinja --shots 2"))


@pytest.mark.parametrize("base", [*ALL_TEMPLATE_NAMES, "single"])
def test_label_names_change_nothing_else_in_the_prompt(cli, base):
    path = create_toy_benchmark() / "benchmark.toml"
    source = (
        path.read_text() + 'descriptions = { rude = "MEANING" }\n[tasks.tone.aliases]\nkind = ["gentil"]\n'
    )
    path.write_text(source)
    write_template({}, base)
    expected = render_prompt_text(cli)
    for label, name in LABEL_NAMES.items():
        expected = expected.replace(label, name)
    assert "MEANING" in expected

    # An alias that equals the label's new name is omitted from the prompt.
    path.write_text(source + 'rude = ["ጸርፊ"]', encoding="utf-8")
    write_template(LABEL_NAMES, base)
    assert render_prompt_text(cli) == expected


@pytest.fixture(params=[LABEL_NAMES, {"rude": "ጸርፊ"}, {"rude": "kind", "kind": "rude"}])
def renamed_run(request, cli, server):
    """The record of a run with correct responses under new label names, whose template has been deleted."""

    def respond(call):
        label = respond_with_gold_label(call)
        return f"**{request.param.get(label, label)}**"

    server.respond = respond
    create_toy_benchmark(9)
    write_template(request.param)
    [record] = cli.json(RUN_COMMAND)
    Path("custom.jinja").unlink()
    return record


def test_renamed_run_is_ranked_without_its_template(cli, server, renamed_run):
    server.respond = respond_with_gold_label
    cli("run --model gpt-4o --data toy")
    assert {(record["name"], record["score"], record["rank"]) for record in cli.json("leaderboard")} == {
        ("gpt-4o (chat)", renamed_run["score"], 1),
        ("gpt-4o (custom)", 1, 1),
    }


def test_prediction_file_of_a_renamed_run_uses_the_benchmark_labels(cli, renamed_run):
    shutil.copy(Path(renamed_run["path"], "predictions.json"), "copy.json")
    assert json.loads(Path("copy.json").read_bytes())["tone_predictions"]["s0"] == "rude"
    assert cli.json("score copy.json --data toy --reparse")[0]["score"] == 1


@pytest.fixture
def server_with_one_original_label(server):
    """A server that responds with `LABEL_NAMES`, except for "kind" in sample 1, which is then invalid."""
    server.respond = lambda call: (
        "kind" if parse_sample_index(call.sample) == 1 else LABEL_NAMES[respond_with_gold_label(call)]
    )
    create_toy_benchmark(6)
    write_template(LABEL_NAMES)


def test_audit_parses_the_names_and_reports_the_labels(cli, server_with_one_original_label):
    cli(RUN_COMMAND)
    [audit] = cli.json("audit")
    assert (audit["invalid"], audit["causes"]["no_label"]) == (1, 1)
    assert set(audit["by_gold"]) == set(LABEL_NAMES)


def test_predict_parses_the_names_and_writes_the_labels(cli, server_with_one_original_label):
    write_csv("new.csv", make_comment_rows(3))
    cli("predict --model gpt-4o --labelled toy --prompt custom.jinja --data new.csv")
    assert [row["tone_prediction"] for row in read_csv("new-labelled.csv")] == ["rude", "", "kind"]


def test_constrained_decoding_uses_the_names(cli, server):
    server.respond = lambda call: LABEL_NAMES[respond_with_gold_label(call)]
    create_toy_benchmark(6)
    write_template(LABEL_NAMES)
    assert cli.json(RUN_COMMAND, "--decode", "constrained")[0]["score"] == 1
    schema = server.calls[0].body["response_format"]["json_schema"]["schema"]
    assert schema["properties"]["label"]["enum"] == list(LABEL_NAMES.values())


def test_api_logprobs_are_matched_to_the_names(cli, server):
    def respond(call):
        is_rude = respond_with_gold_label(call) == "rude"
        name, other_name = ("grosso", "gentil") if is_rude else ("gentil", "grosso")
        return MockResponse(name, logprobs=[make_token_logprobs(**{name: 0.8, other_name: 0.2})])

    server.respond = respond
    create_toy_benchmark(6)
    write_template({"rude": "grosso", "kind": "gentil"})
    [run_record] = cli.json(RUN_COMMAND, "--decode", "score")
    [stored_record] = cli.json("score", run_record["path"])
    for record in (run_record, stored_record):
        assert record["tasks"]["tone"]["auroc"] == 1
        assert record["tasks"]["tone"]["ece"] == pytest.approx(0.2)


def test_local_scoring_matches_a_benchmark_with_the_names_as_labels(tiny_models):
    path = create_toy_benchmark(6) / "benchmark.toml"
    write_template({"rude": "fool", "kind": "lovely"})
    relabelled = '["fool", "lovely"]\nvalues = ["rude", "kind"]'
    path.with_name("other.toml").write_text(path.read_text().replace('["rude", "kind"]', relabelled))
    options = {"model": tiny_models.create_decoder(), "decode": "score", "shots": 2, "dtype": "float32"}
    [run_path] = harness.run(data="toy", prompt="custom.jinja", **options).paths
    [reference_path] = harness.run(benchmark="toy/other.toml", runs_dir="reference", **options).paths
    records = read_jsonl(run_path / "records.jsonl")
    for record, expected in zip(records, read_jsonl(reference_path / "records.jsonl"), strict=True):
        assert record["probabilities"] == pytest.approx(expected["probabilities"])
        assert record["gold"] in LABEL_NAMES


def test_task_entry_overrides_a_shared_name():
    labels_by_task = {"a": ["yes", "no"], "b": ["yes", "no", "0"], "c": ["up", "down"]}
    tasks = {task: {"column": task, "labels": labels} for task, labels in labels_by_task.items()}
    label_names = {"yes": " sim ", "b": {"yes": "claro", 0: 7}}
    assert resolve_label_names(label_names, Benchmark(name="x", tasks=tasks), Path()) == {
        "a": {"yes": "sim"},
        "b": {"yes": "claro", "0": "7"},
        "c": {},
    }


def test_single_task_runs_merge_into_one_leaderboard_entry(cli, server):
    create_toy_benchmark(6, two_tasks=True)
    write_template({"rude": "ጸርፊ", "size": {"short": "curto"}})
    for task in ("tone", "size"):
        cli(RUN_COMMAND, "--task", task)
    [record] = cli.json("leaderboard")
    assert [task["invalid_rate"] for task in record["tasks"].values()] == [0, 0]
    assert {tuple(call.labels) for call in server.calls} == {("ጸርፊ", "kind"), ("curto", "long")}


@settings(max_examples=12)
@given(st.permutations(["a b", "not a b", "ጸርፊ", "Invalid", "1", "não"]))
def test_any_name_round_trips_through_formatting_and_parsing(names):
    labels = ["a b", "not a b", "1", "x"]
    benchmark = Benchmark(name="x", tasks={"t": {"column": "t", "labels": labels}})
    names_by_task = resolve_label_names(dict(zip(labels, names, strict=False)), benchmark, Path())
    kind = build_renamed_kind(Split(benchmark, "test", [], [], {}), "t", names_by_task["t"])
    for index, name in enumerate(names[:4]):
        assert kind.format_label(index) == name
        assert kind.parse_response(Answer(f"Label: {name}"), "").label == index


@pytest.mark.parametrize(
    ("expression", "expected_message"),
    [
        ('{"Rude": "x"}', "no label 'Rude'. Choose from: 'rude', 'kind', 'short', 'long'"),
        ('{"tones": {"rude": "x"}}', "no task 'tones'"),
        ('{"size": {"rude": "x"}}', "the task 'size' has no label 'rude'"),
        ('{"rude": "X", "kind": "x"}', "both 'rude' and 'kind'"),
        ('{"short": "Long"}', "both 'short' and 'long'"),
        ('{"short": "lengthy"}', "both 'short' and 'long'"),
        ('{"rude": " "}', "one line of text"),
        ('{"rude": "a\\nb"}', "one line of text"),
        ('{"rude": ["a", "b"]}', "one line of text"),
        ('{"rude": true}', "one line of text"),
        ('["a", "b"]', "to a literal"),
        ('{"rude": task}', "to a literal"),
        ("{} %}{% set label_names = {}", "once"),
        ("{} %}{% if task %}{% set label_names = {} %}{% endif", "outside any block"),
    ],
)
def test_invalid_label_names_are_reported_before_any_request(cli, server, expression, expected_message):
    with (create_toy_benchmark(3, two_tasks=True) / "benchmark.toml").open("a") as file:
        file.write('aliases = { long = ["lengthy"] }')
    Path("custom.jinja").write_text(f"{{% set label_names = {expression} %}}{{{{ text }}}}")
    message = cli.error(RUN_COMMAND)
    assert expected_message in message
    assert "custom.jinja" in message
    assert not server.calls
