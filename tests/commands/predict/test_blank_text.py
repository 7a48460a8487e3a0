"""`harness predict` on a row whose text is blank."""

from tests.helpers import create_toy_benchmark, read_csv, write_csv


def test_blank_text_sends_no_request(cli, server):
    create_toy_benchmark()
    write_csv("new.csv", [{"text": " ", "ref": 1}, {"text": "you fool n3", "ref": 2}])
    cli("predict --model gpt-4o --labelled toy --data new.csv --concurrency 1")
    assert [row["tone_cause"] for row in read_csv("new-labelled.csv")] == ["empty", ""]
    assert len(server.calls) == 1
