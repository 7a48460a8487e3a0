from pathlib import Path

import pytest

from harness.core.config import DataSpec, PromptSpec
from harness.data.dataset import open_dataset
from harness.prompting.prompt_builder import PromptBuilderFactory, PromptCacheBudget
from tests.helpers import create_toy_benchmark, make_comment_rows, read_jsonl, write_csv
from tests.prompting.helpers import get_prompt_messages

EACH_STRATEGY = pytest.mark.parametrize("strategy", ["rotate", "fixed", "random", "nearest"])
CHAT_OPTIONS = "--shots 5 --select fixed --context title+description"
SINGLE_OPTIONS = "--prompt single --shots-per-label 2 --select random --context title"


def test_chat_prompt_has_example_turns_and_then_the_sample(cli):
    create_toy_benchmark()
    messages = get_prompt_messages(cli, f"{CHAT_OPTIONS} --id s3")
    text = make_comment_rows(4)[3]["text"]
    assert [message["role"] for message in messages] == ["system", *["user", "assistant"] * 5, "user"]
    assert messages[-1]["content"] == f"Title: On being rude\nDescription: Two people talk.\nText: {text}"


def test_chat_prompts_differ_only_in_the_last_message(cli):
    create_toy_benchmark()
    first = get_prompt_messages(cli, f"{CHAT_OPTIONS} --id s3")
    second = get_prompt_messages(cli, f"{CHAT_OPTIONS} --id s4")
    assert first[:-1] == second[:-1]


def test_single_template_has_inline_examples_without_context(cli):
    create_toy_benchmark()
    [message] = get_prompt_messages(cli, SINGLE_OPTIONS)
    text = message["content"]
    assert (text.count("Label: rude"), text.count("Label: kind"), text.count("Title:")) == (2, 2, 1)


def test_random_inline_examples_differ_between_samples(cli):
    create_toy_benchmark()
    [first] = get_prompt_messages(cli, SINGLE_OPTIONS)
    [second] = get_prompt_messages(cli, f"{SINGLE_OPTIONS} --id s1")
    assert first["content"].partition("Now")[0] != second["content"].partition("Now")[0]


@EACH_STRATEGY
def test_prompt_is_independent_of_limit_and_concurrency(cli, server, strategy):
    command = f"run --model gpt-4o --data {create_toy_benchmark()} --shots 3 --select {strategy}"
    cli(command, "--limit", 7, "--concurrency", 1)
    cli(command)
    assert len(server.calls) == 30


@EACH_STRATEGY
def test_stored_prompt_equals_the_sent_and_the_previewed_prompt(cli, server, strategy):
    options = f"--shots 3 --select {strategy}"
    [run] = cli.json(f"run --model gpt-4o --data {create_toy_benchmark()} {options}")
    record = read_jsonl(Path(run["path"], "records.jsonl"))[5]
    prefix = read_jsonl(Path(run["path"], "prefixes.jsonl"))[record["prefix"]]
    stored_messages = [*prefix, {"role": "user", "content": record["prompt"]}]
    assert stored_messages == get_prompt_messages(cli, f"{options} --id s5")
    assert stored_messages in [call.body["messages"] for call in server.calls]


def create_benchmark_with_text(text):
    create_toy_benchmark()
    write_csv("toy/test.csv", [make_comment_rows(1)[0] | {"text": text}])


def test_sample_text_is_not_evaluated_as_a_template(cli):
    create_benchmark_with_text("{{ 7 * 7 }} {% if %} \x1b[2J")
    assert get_prompt_messages(cli)[-1]["content"] == "Text: {{ 7 * 7 }} {% if %} \x1b[2J"


def test_escape_sequence_in_a_sample_does_not_reach_the_terminal(cli):
    create_benchmark_with_text("{{ 7 * 7 }} {% if %} \x1b[2J")
    assert "\x1b" not in cli("prompt --data toy").out


def test_descriptions_and_aliases_reach_the_prompt(cli):
    with (create_toy_benchmark() / "benchmark.toml").open("a") as file:
        file.write('descriptions = { rude = "insults someone" }\naliases = { kind = ["gentil"] }\n')
    assert "rude: insults someone\nkind is also called gentil." in get_prompt_messages(cli)[0]["content"]


@pytest.mark.parametrize(
    ("template", "expected_message"),
    [
        ("{{ txet }}", "'txet' is undefined"),
        ("{{ text }\n", "line 1"),
        ("{{ text }} {{ context.titel }}", "titel"),
        ("{{ text.__class__.__mro__ }}", "unsafe"),
        ("{{ context.title }}", "never shows the sample"),
        ("{{ text }}", "omits a field that --context names"),
        ("{% macro system() %}{{ text }}{% endmacro %}{{ text }}", "system()"),
        ("{% include '../secret' %}", "includes"),
        ("{{ context.title }} {{ text }} {{ 1 // 0 if text.endswith('n29') }}", "by zero"),
    ],
)
def test_invalid_template_is_reported_before_any_request(cli, server, template, expected_message):
    Path("mine.jinja").write_text(template)
    create_toy_benchmark()
    assert expected_message in cli.error("run --model gpt-4o --data toy --context title --prompt mine.jinja")
    assert not server.calls


def test_error_names_the_omitted_context_field(cli):
    Path("twice.jinja").write_text("{{ context.description }} {{ text }} {{ context.description }}")
    command = f"prompt --data {create_toy_benchmark()} --prompt twice.jinja --context title+description"
    assert "Add {{ context.title }}" in cli.error(command)


def create_builder(cache_budget):
    dataset = open_dataset(DataSpec(data=create_toy_benchmark()))
    spec = PromptSpec(template="chat", shots=2, select="fixed")
    factory = PromptBuilderFactory(dataset, "test", None, cache_budget)
    return factory.create_builder(spec, dataset.load_split("test"), "tone", (), 0)


def render_prompts(builder):
    return [builder.build_messages(row) for row in range(30)]


def test_prompt_cache_holds_only_what_fits_its_budget():
    builder = create_builder(PromptCacheBudget(5000))
    first_pass, second_pass = render_prompts(builder), render_prompts(builder)
    assert first_pass == second_pass
    hit_count = sum(first is second for first, second in zip(first_pass, second_pass, strict=True))
    assert 3 < hit_count < 15


def test_clearing_the_prompt_cache_restores_its_budget():
    budget = PromptCacheBudget(5000)
    builder = create_builder(budget)
    render_prompts(builder)
    assert budget.remaining_bytes < 1000
    builder.clear_cache()
    assert budget.remaining_bytes == 5000
