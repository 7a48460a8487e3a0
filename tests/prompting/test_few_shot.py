import random
from collections import Counter, defaultdict
from itertools import groupby
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import harness
from harness.data.split import FEW_SHOT_BLOCK_COUNT
from harness.prompting.few_shot import FewShotSelector
from tests.helpers import (
    create_multilabel_benchmark,
    create_toy_benchmark,
    make_comment_rows,
    make_multilabel_rows,
    make_split,
    parse_sample_index,
    read_csv,
    read_jsonl,
    respond_with_gold_label,
    write_csv,
)
from tests.prompting.helpers import get_prompt_messages

EACH_STRATEGY = pytest.mark.parametrize("strategy", ["rotate", "fixed", "random", "nearest"])


class RecordingModel:
    name = "recorder"

    def __init__(self):
        self.identity = {"greedy": True}
        self.requests = []

    def answer(self, requests):
        for request in requests:
            self.requests.append(request)
            yield request, harness.Answer("kind", probabilities=[0.4, 0.6])


def count_example_labels(messages):
    return Counter(message["content"] for message in messages[2::2])


def test_fixed_examples_are_balanced_over_labels(cli):
    create_toy_benchmark()
    messages = get_prompt_messages(cli, "--shots 5 --select fixed")
    assert sorted(count_example_labels(messages).values()) == [2, 3]


@EACH_STRATEGY
def test_evaluation_text_is_never_an_example(cli, server, strategy):
    create_toy_benchmark()
    near_duplicates = [
        row | {"id": f"c{index}", "text": row["text"].upper() + " "}
        for index, row in enumerate(make_comment_rows(30))
    ]
    write_csv("toy/train.csv", near_duplicates + make_comment_rows(6, 500))
    cli(f"run --model gpt-4o --data toy --shots 6 --select {strategy} --limit 3")
    example_indices = {parse_sample_index(text) for call in server.calls for text in call.texts[1:-1:2]}
    assert example_indices == set(range(500, 506))


def test_calibration_sample_is_not_among_its_own_examples():
    model = RecordingModel()
    harness.run(model, data=create_toy_benchmark(6, validation=0), shots_per_label=6, calibrate=True)
    assert 6 < len(model.requests) < 6 + 6  # Some of the six held-out rows are excluded.
    assert all(request.messages[-1] not in request.messages[:-1] for request in model.requests)


@pytest.mark.parametrize("strategy", ["fixed", "random"])
def test_trained_model_rejects_select(cli, strategy):
    [run] = cli.json("train --model majority --data", create_toy_benchmark())
    assert "does not support --select" in cli.error(
        f"run --model {run['path']} --data toy --select {strategy}"
    )


# Multi-label tasks


@pytest.fixture
def two_label_benchmark():
    """A benchmark in which every row has "insult" and exactly one other label."""
    rows = [row for row in make_multilabel_rows(200) if row["insult"]]
    rows = [row | {"threat": row["threat"] * (1 - row["hate speech"])} for row in rows]
    return create_multilabel_benchmark(rows=[row for row in rows if row["threat"] or row["hate speech"]])


@EACH_STRATEGY
def test_shots_per_label_allow_empty_strata(cli, two_label_benchmark, strategy):
    [record] = cli.json(f"prompt --benchmark {two_label_benchmark} --select {strategy} --shots-per-label 2")
    assert count_example_labels(record["messages"]) == {"insult, threat": 2, "insult, hate speech": 2}


@EACH_STRATEGY
def test_shots_per_label_error_names_the_scarce_label(cli, two_label_benchmark, strategy):
    message = cli.error(f"prompt --benchmark {two_label_benchmark} --select {strategy} --shots-per-label 12")
    assert "of 'hate speech' are needed" in message


# --select nearest


@pytest.fixture
def geez_pool_texts():
    """The training texts of a benchmark whose test text resembles the first three, and least the second."""
    texts = ["ኣብ ዓዲ ግራት ዝነብር ሰብ", "ኣብ ዓዲ ዝነበረ", "ግራት ዝነብር እዩ", "ሓደ ክልተ", "ሓደ ሰለስተ", "hello"]
    create_toy_benchmark()
    rows = make_comment_rows(6)
    write_csv("toy/train.csv", [row | {"text": text} for row, text in zip(rows, texts, strict=True)])
    write_csv("toy/test.csv", [rows[0] | {"text": "ዓዲ ግራት ዝነብር"}])
    return texts


def test_nearest_orders_examples_by_increasing_similarity(cli, geez_pool_texts):
    messages = get_prompt_messages(cli, "--shots 3 --select nearest")
    example_texts = [message["content"].removeprefix("Text: ") for message in messages[1:-1:2]]
    assert set(example_texts) == set(geez_pool_texts[:3])
    assert example_texts[0] == geez_pool_texts[1]


def test_nearest_supports_shots_per_label(cli, geez_pool_texts):
    messages = get_prompt_messages(cli, "--shots-per-label 2 --select nearest")
    assert count_example_labels(messages) == {"rude": 2, "kind": 2}


# --select rotate

ANY_ROTATION = given(st.integers(0, 2**31), st.integers(1, 7), st.booleans(), st.booleans())


def select_rotated_examples(split, seed=0, shot_count=4, per_label=False):
    """Return the examples of each row of `split`, from a pool in which a row's label is its index mod 3."""
    pool = make_split([row % 3 for row in range(300)], 3)
    get_example_rows = FewShotSelector(pool, "t", shot_count, per_label, "rotate", None).build_lookup(
        split, seed
    )
    return [get_example_rows(row) for row in range(len(split))]


def make_evaluation_split(is_grouped):
    return make_split([0] * 200, 3, [row % 50 for row in range(200)] if is_grouped else None)


@settings(max_examples=20)
@ANY_ROTATION
def test_rows_of_a_block_have_the_same_examples(seed, shot_count, per_label, is_grouped):
    split = make_evaluation_split(is_grouped)
    examples = select_rotated_examples(split, seed, shot_count, per_label)
    assert len(set(zip(split.block_indices, examples, strict=True))) == len(set(split.block_indices))


@settings(max_examples=20)
@ANY_ROTATION
def test_rotated_examples_are_balanced_over_labels(seed, shot_count, per_label, is_grouped):
    split = make_evaluation_split(is_grouped)
    for example_rows in set(select_rotated_examples(split, seed, shot_count, per_label)):
        label_counts = [sum(row % 3 == label for row in example_rows) for label in range(3)]
        assert len(set(example_rows)) == (3 * shot_count if per_label else shot_count)
        assert max(label_counts) - min(label_counts) <= 1


@settings(max_examples=20)
@ANY_ROTATION
def test_rotated_examples_are_independent_of_other_rows(seed, shot_count, per_label, is_grouped):
    split = make_evaluation_split(is_grouped)
    examples = select_rotated_examples(split, seed, shot_count, per_label)
    rows = random.Random(seed).sample(range(200), 9)
    subset_examples = select_rotated_examples(split.take(rows), seed, shot_count, per_label)
    assert subset_examples == [examples[row] for row in rows]


@pytest.fixture(scope="module")
def example_sets():
    """The distinct sets of four examples, over all blocks and three seeds."""
    split = make_split([0] * 400, 3)
    return {example_rows for seed in range(3) for example_rows in select_rotated_examples(split, seed)}


def test_each_block_and_seed_has_different_examples(example_sets):
    assert len(example_sets) == 3 * FEW_SHOT_BLOCK_COUNT


def test_label_with_the_extra_example_varies(example_sets):
    majority_labels = Counter(Counter(row % 3 for row in rows).most_common(1)[0][0] for rows in example_sets)
    assert min(majority_labels[label] for label in range(3)) > 20


def test_label_of_the_last_example_varies(example_sets):
    last_labels = Counter(rows[-1] % 3 for rows in example_sets)
    assert min(last_labels[label] for label in range(3)) > 20


@pytest.fixture(scope="module", params=["chat", "single"])
def rotated_requests(request, tmp_path_factory):
    """The requests of a calibrated four-shot run on two tasks, in the order in which they were sent."""
    directory = tmp_path_factory.mktemp("rotation")
    data = create_toy_benchmark(150, two_tasks=True, directory=directory / "toy")
    model = RecordingModel()
    harness.run(model, data=data, shots=4, prompt=request.param, calibrate=True, runs_dir=directory / "runs")
    return model.requests


def test_requests_of_a_block_are_sent_consecutively(rotated_requests):
    prefixes = [prefix for prefix, _ in groupby(request.prefix for request in rotated_requests)]
    assert len(rotated_requests) == 2 * (150 + 20)
    assert len(prefixes) == len(set(prefixes))
    assert FEW_SHOT_BLOCK_COUNT < len(prefixes) <= 64


def test_shared_prefix_includes_the_examples_of_the_block(rotated_requests):
    for request in rotated_requests:
        assert "".join(message["content"] for message in request.messages).startswith(request.prefix.text)
        assert request.prefix.text.count("Text: ") == 4


@pytest.mark.parametrize("model", ["gpt-6-luna", "claude-sonnet-5-6"])
def test_prefix_is_cached_only_if_another_request_reads_it(cli, server, model):
    data = create_toy_benchmark(60, train=120)
    [run] = cli.json(f"run --model {model} --data {data} --shots 100 --concurrency 1")
    request_counts = Counter(record["prefix"] for record in read_jsonl(Path(run["path"], "records.jsonl")))
    shared_prefix_count = sum(count > 1 for count in request_counts.values())
    marked_prefixes = [call.marked_prefix for call in server.calls]
    assert 1 < shared_prefix_count < len(request_counts)
    assert server.prompt_cache.writes == shared_prefix_count
    assert marked_prefixes.count(None) == len(request_counts) - shared_prefix_count
    # The requests that write the cache are sent first.
    assert len(set(marked_prefixes[:shared_prefix_count]) - {None}) == shared_prefix_count


@pytest.fixture
def strategy_runs(cli, server):
    create_toy_benchmark(6)
    for option in ("", "--select rotate", "--select fixed"):
        cli(f"run --model gpt-4o --data toy --shots 0,2 {option}")


def test_rotate_is_the_default_strategy(server, strategy_runs):
    assert len(server.calls) == 18
    assert len(list(Path("runs").glob("*/run.json"))) == 3


def test_leaderboard_names_only_the_non_default_strategy(cli, strategy_runs):
    systems = {
        (record["name"], record["shots"], record["settings"].get("select"))
        for record in cli.json("leaderboard")
    }
    assert systems == {("gpt-4o", 0, None), ("gpt-4o", 2, "rotate"), ("gpt-4o (fixed)", 2, "fixed")}


def test_predict_selects_examples_by_text_not_by_position(cli, server):
    # The response depends on the examples, through the length of the prompt.
    server.respond = lambda call: ["rude", "kind"][len("".join(call.texts)) % 2]
    rows = [{"text": row["text"]} for row in make_comment_rows(40, 500)]
    write_csv("first.csv", rows)
    write_csv("second.csv", [*sorted(rows, key=str), {"text": " "}, *rows[:5]])
    command = f"predict --model gpt-4o --labelled {create_toy_benchmark()} --shots 2 --chunk-size 16"
    assert cli.json(command, "--data", "first.csv", "--dry-run")[0]["to_send"] == 40

    predictions_by_text = defaultdict(set)
    for name in ("first", "second"):
        cli(command, "--data", f"{name}.csv")
        for row in read_csv(f"{name}-labelled.csv"):
            predictions_by_text[row["text"]].add(row["tone_prediction"])
    cli(command, "--text", rows[7]["text"])
    assert len(server.calls) == 40
    assert {len(predictions) for predictions in predictions_by_text.values()} == {1}
    assert len({tuple(call.texts[:-1]) for call in server.calls}) > FEW_SHOT_BLOCK_COUNT / 2


@pytest.mark.parametrize("column_keys", ['id = "id"', "", 'id = "id"\ngroup = "size"'])
def test_predict_reuses_the_cached_responses_of_a_run(cli, server, column_keys):
    server.respond = respond_with_gold_label
    benchmark_path = create_toy_benchmark(12) / "benchmark.toml"
    benchmark_path.write_text(benchmark_path.read_text().replace('id = "id"', column_keys))
    cli("run --model gpt-4o --data toy --shots 2")
    write_csv("new.csv", [{"text": row["text"]} for row in reversed(make_comment_rows(13))])
    cli("predict --model gpt-4o --labelled toy --shots 2 --data new.csv")
    assert len(server.calls) == 13
