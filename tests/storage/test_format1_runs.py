"""Runs that format 1 stored for a plain CSV file. The files in fixtures/format1 are never regenerated."""

import shutil
from pathlib import Path

import pytest

import harness


@pytest.fixture(autouse=True)
def stored_runs(isolated_environment):
    shutil.copytree(Path(__file__).with_name("fixtures") / "format1", ".", dirs_exist_ok=True)


def test_runs_load_as_complete():
    rows = harness.leaderboard("stored").records
    summaries = {row["model"]: (row["complete"], row["tasks"]["label"]["n"]) for row in rows}
    assert summaries == {"tfidf": (True, 6), "stored": (True, 6)}


def test_audit_reads_stored_responses_and_prompts():
    [audit] = harness.audit(list(Path("stored").glob("*-stored-*"))).records
    assert audit["causes"]["no_label"] == 6
    assert audit["commonest"][0]["prompt"][0]["content"].startswith("Label this:")


def test_cache_covers_the_same_requests():
    def fail_on_request(messages):
        raise AssertionError("The response should have been cached.")

    model = harness.FunctionModel(fail_on_request, "stored", version="1")
    results = harness.run(
        model, data="data.csv", prompt="prompt.jinja", shots=2, select="fixed", limit=5, runs_dir="stored"
    )
    assert results.complete


def test_trained_model_reproduces_stored_scores():
    [path] = Path("stored").glob("*-tfidf-*")
    expected = harness.score(path).records[0]["tasks"]["label"]
    actual = harness.run(path, data="data.csv").records[0]["tasks"]["label"]
    assert actual["confusion"] == expected["confusion"]
    assert actual["ece"] == pytest.approx(expected["ece"])
