import pytest

from tests.helpers import create_toy_benchmark, parse_sample_index, read_csv, respond_with_gold_label
from tests.loopback import MockResponse, make_error_response

RESPONDERS_BY_CAUSE = {
    "empty": lambda call: " ",
    "refusal": lambda call: "I'm sorry, I can't label rude content.",
    "filtered": lambda call: MockResponse(None, "content_filter"),
    "truncated": lambda call: MockResponse("Let me think about", "length"),
    "too_long": lambda call: make_error_response(400, code="context_length_exceeded"),
    "ambiguous": lambda call: "rude or kind",
    "echo": lambda call: call.sample,
    "no_label": lambda call: "=1+1",
}
COUNTS_BY_CAUSE = {cause: count for count, cause in enumerate(RESPONDERS_BY_CAUSE, 1)}


@pytest.fixture
def run_with_invalid_responses(cli, server):
    """A run with 36 invalid responses, 4 labels in bold and 20 exact labels."""
    responders = [
        RESPONDERS_BY_CAUSE[cause] for cause, count in COUNTS_BY_CAUSE.items() for _ in range(count)
    ]
    responders += [lambda call: f"**{respond_with_gold_label(call)}**"] * 4 + [respond_with_gold_label] * 20
    server.respond = lambda call: responders[parse_sample_index(call.sample)](call)
    cli(f"run --model gpt-4o --shots 2 --data {create_toy_benchmark(60)}")


def test_responses_are_counted_by_cause_rule_label_and_slice(cli, run_with_invalid_responses):
    [audit] = cli.json("audit")
    assert audit["causes"] == {"rejected": 0, "failed": 0} | COUNTS_BY_CAUSE
    assert (audit["n"], audit["invalid"], audit["rules"]) == (60, 36, {"exact": 20, "normalised": 4})
    assert (audit["by_gold"]["rude"]["invalid"], audit["by_slice"]["script"]["geez"]["invalid"]) == (12, 18)
    assert audit["warning"] is None


def test_macro_f1_is_reported_for_each_policy(cli, run_with_invalid_responses):
    macro_f1 = cli.json("audit")[0]["macro_f1"]
    assert macro_f1["error"] < macro_f1["miss"] < macro_f1["valid_only"] == 1


def test_most_frequent_invalid_response_is_reported_with_its_prompt(cli, server, run_with_invalid_responses):
    example = cli.json("audit")[0]["commonest"][0]
    assert (example["answer"], example["count"]) == ("=1+1", 8)
    assert example["prompt"] in [call.body["messages"] for call in server.calls]
    assert "most frequent invalid responses" in cli("audit").out


def test_export_has_every_invalid_response_with_formulas_escaped(cli, run_with_invalid_responses):
    cli("audit --export invalid.csv")
    rows = read_csv("invalid.csv")
    assert len(rows) == 36 and rows[-1]["answer"] == "'=1+1"


def test_label_collapse_causes_a_warning(cli, server):
    server.respond = lambda call: "kind"
    cli(f"run --model gpt-4o --data {create_toy_benchmark()}")
    assert "nearly always predicts one label" in cli("audit").out
