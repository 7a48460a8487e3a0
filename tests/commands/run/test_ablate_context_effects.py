import pytest

from tests.helpers import create_toy_benchmark, respond_with_gold_label


def respond_correctly_only_with_title(call):
    """Only gpt-4o benefits from context. None selects the server's default response."""
    uses_title = call.body["model"] == "gpt-4o" and "Title:" in call.texts[-1]
    return respond_with_gold_label(call) if uses_title else None


def test_ablate_detects_only_the_real_effect(cli, server):
    server.respond = respond_correctly_only_with_title
    records = cli.json(f"ablate --model gpt-4o,gpt-4.1 --data {create_toy_benchmark(150)}")
    assert [record["context"] for record in records] == ["none", "title", "title+description"] * 2
    results = [record["tasks"]["tone"] for record in records]
    is_significant = [result["p"] and result["p"] < 0.05 for result in results]
    assert is_significant == [None, True, True, None, False, False]
    baseline, with_title = results[:2]
    assert with_title["delta"] == pytest.approx(1 - baseline["macro_f1"])
    assert with_title["p"] == 2 * with_title["p_uncorrected"]


def test_ablate_reuses_a_stored_run(cli, server):
    cli(f"run --model gpt-4o --data {create_toy_benchmark(10)}")
    cli("ablate --model gpt-4o,gpt-4.1 --data toy")
    assert len(server.calls) == 6 * 10


def test_ablate_without_a_model_reads_the_stored_runs(cli, server):
    server.respond = respond_correctly_only_with_title
    expected = cli.json(f"ablate --model gpt-4o,gpt-4.1 --data {create_toy_benchmark(10)}")
    assert sorted(cli.json("ablate"), key=expected.index) == expected


def test_ablate_reads_tiald_prediction_files(cli, shared_data):
    records = cli.json(f"ablate {shared_data}/tiald/predictions --data {shared_data}/tiald/stand-in")
    assert len(records) == 8 * 3 + 5 * 2
