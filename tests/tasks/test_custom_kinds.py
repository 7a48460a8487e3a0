"""Task kinds that a user registers in `KINDS`, and their runs in a process that has not registered them."""

import json
import re
from pathlib import Path

import pytest

import harness
from harness.tasks import KINDS
from harness.tasks.multi import MultiLabel
from harness.tasks.single import SingleLabel
from tests.helpers import (
    ABUSE_KEYWORDS,
    create_multilabel_benchmark,
    create_toy_benchmark,
    find_abuse_labels,
    make_multilabel_rows,
    read_csv,
    write_csv,
)

LABEL_COLUMNS = f"columns = {json.dumps([*ABUSE_KEYWORDS])}"


class Tags(MultiLabel):
    """Behaves as its parent does, so the built-in kind gives the expected results."""


class Ordinal(SingleLabel):
    def decide(self, probabilities):
        return (probabilities.cumsum(axis=1) < 0.5).sum(axis=1)


class FixedProbabilities:
    """The mode is the first label, and the median is the second."""

    name = "fixed"
    identity = {"version": 1}  # noqa: RUF012

    def answer(self, requests):
        for request in requests:
            yield request, harness.Answer("low", probabilities=[0.4, 0.3, 0.3])


class KeywordModel:
    name = "keywords"
    identity = {"version": 1}  # noqa: RUF012

    def __init__(self):
        self.requests = []

    def answer(self, requests):
        for request in requests:
            self.requests.append(request)
            labels = find_abuse_labels(request.messages[-1]["content"])
            yield request, harness.Answer(", ".join(labels) or request.none)


def create_tags_benchmark(rows=None, task=LABEL_COLUMNS):
    """Write tags.toml, and multi.toml, which differs only in `kind`."""
    source = Path(create_multilabel_benchmark(rows=rows, task=task)).read_text()
    Path("tags.toml").write_text(source.replace('kind = "multi"', 'kind = "tags"'))


def create_ordinal_benchmark():
    labels = ["low", "middle", "middle", "middle", "high"]
    rows = [{"text": f"{labels[index % 5]} n{index}", "level": labels[index % 5]} for index in range(100)]
    write_csv("ordinal.csv", rows)
    Path("ordinal.toml").write_text(
        'name = "levels"\n[data]\ntrain = "ordinal.csv"\ncarve = { test = 0.2, validation = 0.2 }\n'
        '[tasks.level]\nkind = "ordinal"\ncolumn = "level"\nlabels = ["low", "middle", "high"]\n'
    )


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.fixture
def tags(monkeypatch):
    monkeypatch.setitem(KINDS, "tags", Tags)
    create_tags_benchmark()


@pytest.fixture
def tags_run(tags, cli):
    [record] = cli.json("train --model tfidf --benchmark tags.toml")
    return record["path"]


@pytest.fixture
def ordinal_run(monkeypatch):
    monkeypatch.setitem(KINDS, "ordinal", Ordinal)
    create_ordinal_benchmark()
    [path] = harness.run(FixedProbabilities(), benchmark="ordinal.toml", decode="score").paths
    return path


@pytest.fixture
def unregistered_run(ordinal_run, monkeypatch):
    monkeypatch.delitem(KINDS, "ordinal")
    return ordinal_run


def test_multilabel_subclass_sends_the_requests_of_its_parent(tags):
    subclass_model, parent_model = KeywordModel(), KeywordModel()
    harness.run(subclass_model, benchmark="tags.toml", shots=2)
    harness.run(parent_model, benchmark="multi.toml", shots=2, runs_dir="parent")
    assert len(subclass_model.requests) == 30
    assert subclass_model.requests == parent_model.requests


def test_multilabel_subclass_has_the_system_of_its_parent(tags):
    [subclass_path] = harness.run(KeywordModel(), benchmark="tags.toml").paths
    [parent_path] = harness.run(KeywordModel(), benchmark="multi.toml", runs_dir="parent").paths
    assert subclass_path.name == parent_path.name


def test_multilabel_subclass_run_is_scored(tags, cli):
    [path] = harness.run(KeywordModel(), benchmark="tags.toml").paths
    [record] = cli.json("score", path)
    assert record["tasks"]["abuse"]["exact_match"] == record["tasks"]["abuse"]["macro_f1"] == 1


def test_multilabel_subclass_trains_as_its_parent(tags_run, cli):
    [expected] = cli.json("train --model tfidf --benchmark multi.toml --runs-dir parent")
    [record] = cli.json("score", tags_run)
    assert record["tasks"] == expected["tasks"]


def test_multilabel_subclass_model_applies_to_its_parents_benchmark(tags_run, cli):
    [expected] = cli.json("score", tags_run)
    [record] = cli.json("run --benchmark multi.toml --runs-dir parent --model", tags_run)
    assert record["score"] == expected["score"]


def test_multilabel_subclass_is_on_the_leaderboard(tags_run, cli):
    harness.run(KeywordModel(), benchmark="tags.toml")
    [tfidf] = cli.json("score", tags_run)
    exact_match = {
        record["model"]: record["tasks"]["abuse"]["exact_match"] for record in cli.json("leaderboard")
    }
    assert exact_match == {"keywords": 1, "tfidf": tfidf["tasks"]["abuse"]["exact_match"]}


def test_multilabel_subclass_report_shows_exact_match(tags_run, cli):
    cli("report --output report.html")
    assert "exact match" in Path("report.html").read_text()


def test_multilabel_subclass_predictions_are_scored_as_a_file(tags_run, cli):
    cli("predict --data multi.csv --output labelled.csv --model", tags_run)
    [expected] = cli.json("score labelled.csv --benchmark multi.toml --split all")
    [record] = cli.json("score labelled.csv --benchmark tags.toml --split all")
    assert record["tasks"] == expected["tasks"]


def test_multilabel_subclass_has_the_agreement_of_its_parent(tags, cli):
    rows = []
    for index, row in enumerate(make_multilabel_rows(100)):
        labels = ", ".join(find_abuse_labels(row["text"])) or "none"
        rows.append({"text": row["text"], "a": labels, "b": labels, "c": labels if index % 4 else "threat"})
    create_tags_benchmark(rows, f'annotators = ["a", "b", "c"]\nlabels = {json.dumps([*ABUSE_KEYWORDS])}')
    [path] = harness.run(KeywordModel(), benchmark="tags.toml").paths
    expected = cli.json("agreement --benchmark multi.toml --export expected.csv", path)
    assert cli.json("agreement --benchmark tags.toml --export disputed.csv", path) == expected
    assert read_csv("disputed.csv") == read_csv("expected.csv")


def test_multilabel_subclass_predictions_give_a_prevalence_estimate(tags_run, cli):
    write_csv("corpus.csv", [{"text": row["text"]} for row in make_multilabel_rows(210)])
    output = cli("predict --data corpus.csv --output labelled.csv --model", tags_run).out
    sample_command = re.search(r"`harness (sample .*?)`", output)[1]
    assert sample_command == "sample --data labelled.csv --kind multi"
    cli(sample_command, "--size", 210, "--output", "sheet.csv")
    rows = read_csv("sheet.csv")
    [label_column] = [name for name, cell in rows[-1].items() if not cell and "label" in name.lower()]
    write_csv(
        "sheet.csv",
        [row | {label_column: ", ".join(find_abuse_labels(row["text"])) or "none"} for row in rows],
    )
    records = cli.json("estimate --data labelled.csv --checked sheet.csv")
    prevalence = {record["label"]: record["share"] for record in records}
    assert prevalence == pytest.approx({"insult": 1 / 2, "threat": 1 / 3, "hate speech": 1 / 7})


def test_multilabel_subclass_is_validated_as_its_parent(tags, cli):
    create_tags_benchmark(task='columns = ["insult", "threat"]\nlabels = ["insult", "none"]')
    message = cli.error("train --model majority --benchmark tags.toml")
    assert "tags.toml: tasks.abuse: 'none' means that no label applies" in message


def test_single_label_subclass_rejects_a_column_per_label(tags, cli, monkeypatch):
    monkeypatch.setitem(KINDS, "tags", Ordinal)
    assert 'requires kind = "multi"' in cli.error("train --model majority --benchmark tags.toml")


def test_ordinal_run_is_read_back_with_the_median(ordinal_run, cli):
    [record] = cli.json("score", ordinal_run)
    assert record["tasks"]["level"]["confusion"] == [[0, 4, 0, 0], [0, 12, 0, 0], [0, 4, 0, 0]]


@pytest.mark.parametrize("command", ["score", "leaderboard", "report --output report.html"])
def test_unregistered_kind_error_names_the_run_the_kind_and_the_fix(unregistered_run, cli, command):
    message = cli.error(command, unregistered_run)
    assert str(unregistered_run) in message
    assert "harness.tasks.KINDS['ordinal']" in message
    assert "corrupt" not in message


def test_unregistered_kind_leaves_other_runs_readable(unregistered_run, cli):
    cli("train --model majority --data", create_toy_benchmark())
    result = cli("leaderboard --format json")
    assert [record["model"] for record in result.json] == ["majority"]
    assert "harness.tasks.KINDS['ordinal']" in result.err


def test_unregistered_kind_is_listed_with_its_own_status(unregistered_run, cli):
    result = cli("runs --format json")
    assert [record["status"] for record in result.json] == ["unregistered kind"]
    assert "harness.tasks.KINDS['ordinal']" in result.err


def test_unregistered_kind_run_is_not_removed(unregistered_run, cli):
    files = read_files(unregistered_run)
    assert "harness.tasks.KINDS['ordinal']" in cli.error("runs --remove", unregistered_run)
    assert read_files(unregistered_run) == files


def test_unregistered_kind_stops_a_rerun(unregistered_run):
    files = read_files(unregistered_run)
    with pytest.raises(harness.InputError, match=r"harness\.tasks\.KINDS\['ordinal'\]"):
        harness.run(FixedProbabilities(), benchmark="ordinal.toml", decode="score")
    assert read_files(unregistered_run) == files


def test_unregistered_kind_run_survives_a_rerun_under_another_kind(unregistered_run):
    files = read_files(unregistered_run)
    Path("single.toml").write_text(Path("ordinal.toml").read_text().replace('"ordinal"', '"single"'))
    [path] = harness.run(FixedProbabilities(), benchmark="single.toml", decode="score").paths
    assert path != unregistered_run
    assert read_files(unregistered_run) == files


def test_unregistered_kind_of_a_trained_model_is_named(tags_run, cli, monkeypatch):
    monkeypatch.delitem(KINDS, "tags")
    message = cli.error("predict --data multi.csv --output labelled.csv --model", tags_run)
    assert "harness.tasks.KINDS['tags']" in message
