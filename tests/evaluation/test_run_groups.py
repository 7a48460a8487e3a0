"""Which runs form one run group, and how the names of different groups distinguish them."""

from pathlib import Path

import pytest

import harness
from tests.helpers import create_toy_benchmark, respond_with_gold_label

# Each edit of the benchmark file is a pair of old and new text, and inserts the word MARK.
EDITS = {
    "question": ('labels = ["rude", "kind"]\n', 'labels = ["rude", "kind"]\nquestion = "MARK?"\n'),
    "about": ('name = "toy"\n', 'name = "toy"\nabout = "MARK"\n'),
    "descriptions": ('["rude", "kind"]\n', '["rude", "kind"]\ndescriptions = { rude = "MARK" }\n'),
    "aliases": ('["rude", "kind"]\n', '["rude", "kind"]\naliases = { rude = ["MARK"] }\n'),
}


def edit_benchmark(old_text, new_text):
    path = Path("toy/benchmark.toml")
    assert old_text in path.read_text()
    path.write_text(path.read_text().replace(old_text, new_text))


@pytest.fixture
def run_command(server):
    """The command for a model that is correct only if its prompt contains MARK."""
    server.respond = lambda call: respond_with_gold_label(call) if "MARK" in "".join(call.texts) else "kind"
    Path("custom.jinja").write_text(
        "{{ about }} {{ question }} {{ descriptions }} {{ aliases }}\nText: {{ text }}"
    )
    return f"run --model gpt-4o --prompt custom.jinja --data {create_toy_benchmark()}"


@pytest.mark.parametrize("key", EDITS)
def test_edit_that_changes_the_prompt_adds_a_group_named_after_the_edit(cli, run_command, key):
    cli(run_command)
    edit_benchmark(*EDITS[key])
    cli(run_command)
    entries = cli.json("leaderboard")
    assert [(entry["score"], entry["repeats"]) for entry in entries] == [(1, 1), (0.4, 1)]
    edited_name, original_name = (entry["name"] for entry in entries)
    assert key in edited_name and "MARK" in edited_name
    assert key in original_name and "MARK" not in original_name


def test_reverting_an_edit_reuses_the_original_run(cli, server, run_command):
    [original_run] = cli.json(run_command)
    edit_benchmark(*EDITS["question"])
    cli(run_command)
    edit_benchmark(*reversed(EDITS["question"]))
    assert cli.json(run_command)[0]["path"] == original_run["path"]
    assert len(server.calls) == 60


@pytest.mark.parametrize("shots", [0, 2])
@pytest.mark.parametrize("edit", [('slices = ["script"]', 'slices = ["size"]'), EDITS["aliases"]])
def test_rerun_after_an_edit_that_changes_no_prompt_is_deduplicated(cli, server, edit, shots):
    server.respond = respond_with_gold_label
    Path("custom.jinja").write_text("Text: {{ text }}")
    command = f"run --model gpt-4o --prompt custom.jinja --data {create_toy_benchmark()} --shots {shots}"
    cli(command)
    edit_benchmark(*edit)
    cli(command)
    assert [entry["repeats"] for entry in cli.json("leaderboard")] == [1]
    assert len(server.calls) == 30


def test_runs_of_separate_tasks_are_grouped_even_if_a_task_was_edited_before_its_run(cli, server):
    cli(f"run --model gpt-4o --data {create_toy_benchmark(two_tasks=True)} --task size")
    edit_benchmark(*EDITS["question"])
    cli("run --model gpt-4o --data toy --task tone")
    [entry] = cli.json("leaderboard")
    assert set(entry["tasks"]) == {"tone", "size"}
    assert entry["score"]


def test_changed_context_column_adds_a_group(cli, server):
    server.respond = lambda call: "rude" if "being rude" in call.texts[-1] else "kind"
    command = f"run --model gpt-4o --data {create_toy_benchmark()} --context title"
    cli(command)
    edit_benchmark('title = "title"', 'title = "script"')
    cli(command)
    assert [entry["score"] for entry in cli.json("leaderboard")] == [1, 0.4]


def test_copy_of_a_prediction_file_counts_as_the_same_run(cli, server):
    [run] = cli.json(f"run --model gpt-4o --data {create_toy_benchmark()} --shots 2")
    Path("copy.json").write_bytes(Path(run["path"], "predictions.json").read_bytes())
    assert [entry["repeats"] for entry in cli.json("leaderboard runs copy.json")] == [1]


def test_stored_and_new_seeds_have_the_same_system_name(cli, server):
    cli(f"run --model gpt-4o --data {create_toy_benchmark()} --temperature 1")
    assert "temperature" not in cli("run --model gpt-4o --data toy --temperature 1 --seeds 2").out


class ConstantProvider:
    """Returns probabilities that depend only on its name and on how often the prompt contains MARK."""

    def __init__(self, name, cost=None):
        self.name, self.cost = name, cost
        self.identity = {"endpoint": "somewhere"} if cost else {}

    def answer(self, requests):
        for request in requests:
            probability = 1 / (len(self.name) + str(request.messages).count("MARK"))
            yield request, harness.Answer("", probabilities=[probability, 1 - probability], cost=self.cost)


def run_cascade(**options):
    harness.run(ConstantProvider("small"), escalate=ConstantProvider("larger"), data="toy", **options)


def run_ensemble(**options):
    members = harness.run([ConstantProvider("small"), ConstantProvider("larger")], data="toy", **options)
    harness.ensemble(members.paths)


def list_composite_entries(**options):
    entries = harness.leaderboard(**options).records
    return [entry for entry in entries if entry["method"] in ("cascade", "ensemble")]


@pytest.fixture(params=[run_cascade, run_ensemble])
def run_composite(request):
    """A function that runs a cascade or an ensemble, which has already run each of two tasks separately."""
    create_toy_benchmark(12, two_tasks=True)
    for task in ("tone", "size"):
        request.param(task=task)
    return request.param


def test_composite_runs_of_separate_tasks_are_grouped(run_composite):
    [entry] = list_composite_entries()
    assert set(entry["tasks"]) == {"tone", "size"}
    assert entry["score"]


def test_composite_run_of_an_edited_task_adds_a_group(run_composite):
    edit_benchmark(*EDITS["question"])
    run_composite(task="tone")
    assert [set(entry["tasks"]) for entry in list_composite_entries()] == [{"tone", "size"}] * 2


def test_cascade_rerun_after_an_edit_that_changes_no_prompt_is_deduplicated():
    create_toy_benchmark(12)
    Path("custom.jinja").write_text("Text: {{ text }}")
    run_cascade(prompt="custom.jinja")
    edit_benchmark(*EDITS["about"])
    run_cascade(prompt="custom.jinja")
    assert len(harness.runs().records) == 2
    assert len(list_composite_entries()) == 1


def test_cascade_templates_are_pooled():
    create_toy_benchmark(12)
    for name in ("one", "two"):
        Path(f"{name}.jinja").write_text(name + ": {{ text }}")
    run_cascade(prompt="one.jinja,two.jinja")
    [entry] = list_composite_entries(pool_prompts=True)
    assert len(entry["by_prompt"]) == 2
    assert len(list_composite_entries()) == 2


def test_cascade_with_only_a_paid_first_model_has_a_cost(cli):
    first_model = ConstantProvider("small", cost=0.01)
    harness.run(first_model, escalate=ConstantProvider("larger"), data=create_toy_benchmark(12))
    assert "$10.00" in cli("leaderboard --cost").out
