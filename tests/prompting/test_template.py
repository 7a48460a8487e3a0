from pathlib import Path

import pytest

import harness
from harness.prompting.template import ALL_TEMPLATE_NAMES, PromptTemplate, resolve_template_names
from harness.tasks.multi import MultiLabel
from tests.helpers import create_toy_benchmark, make_comment_rows
from tests.prompting.helpers import get_prompt_messages, join_contents


def test_built_in_template_hashes_match_those_of_stored_runs():
    assert [PromptTemplate(name).name for name in (*ALL_TEMPLATE_NAMES, "single")] == [
        "chat-927c4b2c",
        "brief-5aea1577",
        "codebook-a86d5c26",
        "question-3304bb8f",
        "tagged-47ea91c6",
        "single-075c770f",
    ]
    assert [PromptTemplate(name, MultiLabel.include_overrides).name for name in ("chat", "single")] == [
        "chat-ad5b4f2e",
        "single-2106110b",
    ]


@pytest.fixture(params=ALL_TEMPLATE_NAMES)
def message_contents(request, cli):
    """The texts of a two-shot prompt with context, for a benchmark that sets every optional key."""
    path = create_toy_benchmark() / "benchmark.toml"
    task_keys = (
        'question = "QUESTION?"\ndescriptions = { rude = "MEANING" }\naliases = { kind = ["ONE", "TWO"] }'
    )
    path.write_text(f'about = "ABOUT"\n{path.read_text()}{task_keys}')
    messages = get_prompt_messages(cli, f"--prompt {request.param} --shots 2 --context title+description")
    return [message["content"] for message in messages]


def test_built_in_template_renders_every_benchmark_key(message_contents):
    system, *_, sample = message_contents
    for expected in ("ABOUT", "tone", "QUESTION?", "MEANING", "ONE", "TWO", "rude", "kind"):
        assert expected in system + sample.replace("On being rude", "")


def test_built_in_template_renders_the_examples_and_the_sample(message_contents):
    _, *turns, sample = message_contents
    assert sorted(turns[1::2]) == ["kind", "rude"]
    assert make_comment_rows(1)[0]["text"] in sample


def test_built_in_template_renders_context_in_every_user_message(message_contents):
    system, *turns = message_contents
    assert "title" in system or "context" in system
    for user_message in turns[::2]:
        assert "On being" in user_message
        assert "Two people talk." in user_message


def test_built_in_templates_render_nothing_for_unset_keys(cli):
    for record in cli.json("prompt --prompt all --data", create_toy_benchmark()):
        text = join_contents(record["messages"]).lower()
        assert "kind" in text
        for artifact in ("none", "()", "\n\n\n", "  ", " \n", "context", "title"):
            assert artifact not in text


def test_editing_an_included_file_creates_a_new_run(cli, server):
    create_toy_benchmark(3)
    Path("mine.jinja").write_text('{% include "part.jinja" %} {{ text }}')
    run_paths = set()
    for instruction in ("Classify:", "Judge:"):
        Path("part.jinja").write_text(instruction)
        [record] = cli.json("run --model gpt-4o --data toy --prompt mine.jinja")
        run_paths.add(record["path"])
    assert len(run_paths) == 2
    assert server.calls[-1].texts[0].startswith("Judge:")


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        (" single, all,chat,", ["single", *ALL_TEMPLATE_NAMES]),
        ("x.jinja,./x.jinja", ["x.jinja"]),
        ([Path("a,b.jinja"), "a,b.jinja", "chat,brief"], [Path("a,b.jinja"), "chat", "brief"]),
    ],
)
def test_template_list_is_deduplicated_in_order(option, expected):
    Path("a,b.jinja").write_text("{{ text }}")
    assert resolve_template_names(option) == expected


@pytest.mark.parametrize("option", ["a,b.jinja", Path("c,d.jinja")])
def test_path_with_a_comma_is_not_split(option):
    Path("a,b.jinja").write_text("{{ text }}")
    assert resolve_template_names(option) == [option]


def test_template_list_may_exceed_the_maximum_filename_length():
    assert len(resolve_template_names(",".join(f"template-{index}.jinja" for index in range(40)))) == 40


def test_prompt_command_shows_each_template(cli):
    records = cli.json("prompt --prompt all --data", create_toy_benchmark())
    assert [record["prompt"] for record in records] == list(ALL_TEMPLATE_NAMES)
    assert "sample s0, prompt brief, shots 0" in cli("prompt --data toy --prompt chat,brief").out


def list_system_names(*prompt_options):
    """Run one model with each of `prompt_options`, and return the sorted names on the leaderboard."""
    model = harness.FunctionModel(lambda messages: "kind", "m")
    create_toy_benchmark(3)
    for option in prompt_options:
        harness.run(model, data="toy", prompt=option)
    return sorted(record["name"] for record in harness.leaderboard().records)


def test_system_name_omits_the_only_template():
    assert list_system_names("brief") == ["m"]


def test_system_name_has_the_template_hash_only_if_the_stem_is_ambiguous():
    paths = [Path("mine.jinja"), Path("other/mine.jinja"), Path("my-own, too.jinja")]
    Path("other").mkdir()
    for path in paths:
        path.write_text(f"{path}: {{{{ text }}}}")
    names = [*ALL_TEMPLATE_NAMES, PromptTemplate(paths[0]).name, PromptTemplate(paths[1]).name, "my-own, too"]
    assert list_system_names("brief", ["all", *paths]) == sorted(f"m ({name})" for name in names)


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("run --data toy --prompt chat,breif", "No template 'breif'"),
        ("run --data toy --prompt ,", "--prompt is empty"),
        ("predict --labelled toy --text hello --prompt all", "--prompt"),
    ],
)
def test_invalid_template_list_is_rejected_before_any_request(cli, server, command, expected_message):
    create_toy_benchmark()
    assert expected_message in cli.error(command, "--model", "gpt-4o")
    assert not server.calls
