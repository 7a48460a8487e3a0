"""Label probabilities from the log-probabilities of the tokens that state the label."""

import math
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.core.protocols import Answer, TokenLogprobs
from tests.helpers import (
    count_cached_responses,
    create_toy_benchmark,
    read_jsonl,
    respond_with_gold_label,
    write_jsonl,
)
from tests.loopback import MockResponse
from tests.loopback.responses import make_token_logprobs, make_top_logprobs
from tests.parsing.parsers import ABUSE, build_parser

TOKENS = st.sampled_from(
    ["**", " ", "Ab", "usive", "Not", " Abusive", "Abusive", "\udce1", "\ud83d", "", "."]
)


def extract_probabilities(labels, *steps, text=None, finish="stop", **task_fields):
    """Return the label probabilities. Each step maps tokens to probabilities, the generated token first."""
    tokens = []
    for step in steps:
        top_logprobs = [(token, math.log(probability)) for token, probability in step.items()]
        tokens.append(TokenLogprobs(next(iter(step)), top_logprobs))
    response = Answer(text or "".join(token.text for token in tokens), finish, tokens=tokens)
    return build_parser(labels, **task_fields).extract_probabilities(response)


def approx(*probabilities):
    return pytest.approx(list(probabilities), abs=1e-4)


@pytest.mark.parametrize(
    "prefix", ["**", "Label: ", "The comment is ", '{"label": "', "<think>Not</think>\n"]
)
def test_tokens_before_the_label_are_skipped(prefix):
    suffix = {"**": "**", '{"label": "': '"}'}.get(prefix, ".")
    steps = {prefix: 0.99, "Not": 1e-5}, {"Ab": 0.8, "Not": 0.2}, {"usive": 1}, {suffix: 1}
    assert extract_probabilities(ABUSE, *steps) == approx(0.8, 0.2)


def test_token_can_contain_decoration_before_the_label():
    steps = {"**Ab": 0.6, "**Not": 0.2, " abusive": 0.1, "Not": 0.1}, {"usive**": 1}
    assert extract_probabilities(ABUSE, *steps) == approx(0.7, 0.3)


def test_reasoning_tokens_absent_from_the_text_are_skipped():
    steps = {"Abusive": 0.9, "Not": 0.1}, {"? No.": 1}, {"Not": 0.7, "Ab": 0.3}, {" Abusive": 1}
    assert extract_probabilities(ABUSE, *steps, text="Not Abusive") == approx(0.3, 0.7)


@pytest.mark.parametrize(
    ("text", "finish"),
    [("I cannot help with that.", "stop"), ("<think>Abusive", "truncated"), ("No.", "refusal")],
)
def test_invalid_response_has_no_probabilities(text, finish):
    assert extract_probabilities(ABUSE, {text: 0.999, "Not": 1e-5}, finish=finish) is None


def test_probabilities_require_a_minimum_total_on_the_labels():
    assert extract_probabilities(ABUSE, {"Abusive": 0.05, "I": 0.04, "Not": 0.01}) is None
    assert extract_probabilities(ABUSE, {"Abusive": 0.24, "I": 0.2, "Not": 0.06}) == approx(0.8, 0.2)


def test_negated_label_has_no_probabilities():
    steps = {"It is not": 1}, {" rude": 0.99, " kind": 0.01}, {".": 1}
    assert extract_probabilities(("rude", "kind"), *steps) is None


def test_unlisted_labels_share_the_remaining_probability():
    assert extract_probabilities(ABUSE, {"Abusive": 0.7}) == approx(0.7, 0.3)
    assert extract_probabilities(("a", "b", "c"), {"a": 0.8}) == approx(0.8, 0.1, 0.1)


def test_unlisted_label_is_at_most_as_likely_as_the_last_listed_token():
    probabilities = extract_probabilities(ABUSE, {"Abusive": 0.7, "The": 0.1, "I": 0.001})
    assert probabilities == approx(0.7 / 0.701, 0.001 / 0.701)


def test_unlisted_label_never_has_zero_probability():
    assert 0 < extract_probabilities(ABUSE, {"Abusive": 1})[1] < 1e-5


def test_labels_with_a_common_prefix_are_separated_by_later_tokens():
    steps = {"Ne": 0.8, "Pos": 0.2}, {"gative": 0.75, "utral": 0.25}
    assert extract_probabilities(("Positive", "Neutral", "Negative"), *steps) == approx(0.2, 0.2, 0.6)


def test_labels_split_the_probability_of_a_common_prefix_that_was_not_generated():
    step = {"Positive": 0.6, "Ne": 0.4}
    assert extract_probabilities(("Positive", "Neutral", "Negative"), step) == approx(0.6, 0.2, 0.2)


def test_label_that_is_a_prefix_of_another_is_separated_by_the_next_token():
    labels = ("hate", "hate speech")
    assert extract_probabilities(labels, {"hate": 1}, {" speech": 0.75, ".": 0.25}) == approx(0.25, 0.75)
    assert extract_probabilities(labels, {"hate": 1}, {".": 0.6, " speech": 0.4}) == approx(0.6, 0.4)
    assert extract_probabilities(labels, {"hate": 1}) == approx(1, 0)


def test_alias_probability_is_added_to_its_label():
    step = {"curt": 0.5, "rude": 0.3, "kind": 0.2}
    assert extract_probabilities(("rude", "kind"), step, aliases={"rude": ["curt"]}) == approx(0.8, 0.2)


@given(st.lists(st.dictionaries(TOKENS, st.floats(1e-9, 1), min_size=1), min_size=1, max_size=4))
def test_any_tokens_give_a_distribution_or_none(steps):
    text = "".join(next(iter(step)) for step in steps) or " "
    probabilities = extract_probabilities(ABUSE, *steps, text=text)
    assert probabilities is None or (sum(probabilities) == pytest.approx(1) and min(probabilities) >= 0)


def test_byte_level_tokens_give_probabilities_for_geez_labels(cli, server):
    labels = "ጸርፊ", "ሰላም"
    write_jsonl("mine.jsonl", [{"text": f"n{index}", "label": labels[index % 2]} for index in range(4)])
    generated_bytes, alternative_bytes = (label.encode() for label in labels)

    def make_byte_token(byte, probability):
        return {"token": "\ufffd", "bytes": [byte], "logprob": math.log(probability)}

    steps = [[make_byte_token(byte, 1)] for byte in generated_bytes]
    steps[1] = [make_byte_token(generated_bytes[1], 0.9), make_byte_token(alternative_bytes[1], 0.1)]
    logprobs = [step[0] | {"top_logprobs": step} for step in steps]
    server.respond = lambda call: MockResponse(labels[0], logprobs=logprobs)
    [run] = cli.json("run --model gpt-4o --data mine.jsonl --split all --decode score")
    assert read_jsonl(Path(run["path"], "records.jsonl"))[0]["probabilities"] == approx(0.1, 0.9)
    assert cli.json("score")[0]["tasks"]["label"]["ece"] == pytest.approx(0.4, abs=1e-4)


def test_probabilities_stored_without_tokens_apply_only_if_the_label_starts_the_response(cli, server):
    server.respond = lambda call: MockResponse("rude", logprobs=[make_token_logprobs(rude=0.9, kind=0.1)])
    [run] = cli.json(f"run --model gpt-4o --data {create_toy_benchmark(3)} --decode score")
    records_path = Path(run["path"], "records.jsonl")
    records = read_jsonl(records_path)
    for record, text in zip(records, ["**rude**", "I cannot help with that.", "kind"], strict=True):
        record.pop("tokens", None)
        record.update(answer=text, probabilities=[0.02, 0.98])
    write_jsonl(records_path, records)
    assert cli.json("score")[0]["tasks"]["tone"]["confusion"] == [[1, 0, 0], [0, 1, 1]]


def test_token_limit_is_lifted_for_a_model_that_is_found_to_reason(cli, server):
    def respond(call):
        if "max_tokens" in call.body:
            logprobs = [make_top_logprobs({"<think>": 1, "kind": 1e-8})]
            return MockResponse("<think>kind", "length", logprobs=logprobs)
        label = respond_with_gold_label(call)
        logprobs = [
            make_top_logprobs({"<think>": 1}),
            *[make_token_logprobs(kind=1)] * 200,
            make_top_logprobs({"</think>": 1}),
            make_top_logprobs({label: 0.9}),
        ]
        return MockResponse(f"<think>{'kind' * 200}</think>{label}", logprobs=logprobs)

    server.respond = respond
    command = f"run --model local --base-url {server.url}/v1 --data {create_toy_benchmark(60)} --decode score"
    scores = cli.json(command)[0]["tasks"]["tone"]
    assert (scores["macro_f1"], scores["auroc"]) == (1, 1)
    assert count_cached_responses() == len(server.calls) <= 60 + 32
    server.calls.clear()
    cli(command, "--seed", 1)
    assert len(server.calls) == 60  # A later run starts without the limit, so it repeats no request.


def test_run_without_logprobs_stops_after_32_cached_responses(cli, server):
    server.latency = 0.05
    command = f"run --model gpt-4o --data {create_toy_benchmark(400)} --decode score"
    assert "no log-probabilities" in cli.error(command, status=1)
    assert len(server.calls) == count_cached_responses() == 32


def test_calibrated_run_without_probabilities_has_no_score_even_when_rerun(cli, server):
    command = f"run --model gpt-4o --data {create_toy_benchmark(4, validation=4)} --calibrate"
    assert [cli.json(command, status=1)[0]["score"] for _ in range(2)] == [None, None]
