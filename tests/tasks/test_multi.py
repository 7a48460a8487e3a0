"""Multi-label tasks, from their metrics to each command."""

import json
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn import metrics

import harness
from harness.core.config import Metric
from harness.metrics.multilabel import compute_multilabel_confusion_counts
from perf.multi_label import simulate
from tests.helpers import (
    ABUSE_KEYWORDS,
    create_multilabel_benchmark,
    create_toy_benchmark,
    find_abuse_labels,
    make_comment_rows,
    make_multilabel_rows,
    parse_sample_index,
    read_csv,
    read_jsonl,
    write_csv,
)
from tests.loopback.responses import MockResponse, make_top_logprobs

ALL_LABELS = list(ABUSE_KEYWORDS)


def respond_with_gold_labels(messages):
    return ", ".join(find_abuse_labels(messages[-1]["content"])) or "none"


@pytest.mark.parametrize(
    ("task_keys", "expected_message"),
    [
        ('column = "c"\nlabels = ["a", "None"]', "no label applies"),
        ('columns = ["a,b", "c"]', "comma"),
        ('labels = ["a", "b"]', "`column`"),
        ("annotators = { a = [], b = [] }", "columns for each"),
        ('columns = "a"', "a list in [ ]"),
    ],
)
def test_invalid_task_is_rejected(cli, task_keys, expected_message):
    assert expected_message in cli.error("data --benchmark", create_multilabel_benchmark(task=task_keys))


# Metrics


@given(st.integers(2, 30).flatmap(lambda rows: arrays(np.intp, (2, rows, 4), elements=st.integers(0, 1))))
def test_metrics_match_scikit_learn(gold_and_predicted):
    gold, predicted = gold_and_predicted
    gold[0] = 1  # scikit-learn would also average over a label that never occurs.
    counts = compute_multilabel_confusion_counts(gold, predicted, "error")
    actual = [counts.macro_f1, counts.micro_f1, counts.compute_weighted_average(counts.f1)]
    expected = [metrics.f1_score(gold, predicted, average=mode) for mode in ("macro", "micro", "weighted")]
    assert actual == pytest.approx(expected)
    assert counts.accuracy == pytest.approx(metrics.accuracy_score(gold, predicted))


@pytest.mark.parametrize(
    ("policy", "build_substitute"), [("error", lambda gold: 1 - gold), ("miss", np.zeros_like)]
)
def test_invalid_response_is_scored_as_the_substitute_of_its_policy(policy, build_substitute):
    gold = np.array([[1, 0], [0, 1], [0, 0], [1, 1]])
    predicted = np.array([[1, 0], [-1, -1], [-1, -1], [1, 1]])
    counts = compute_multilabel_confusion_counts(gold, predicted, policy)
    substituted = np.where(predicted < 0, build_substitute(gold), predicted)
    mcc_by_label = list(map(metrics.matthews_corrcoef, gold.T, substituted.T, strict=True))
    assert counts.f1 == pytest.approx(metrics.f1_score(gold, substituted, average=None))
    assert counts.mcc == pytest.approx(np.mean(mcc_by_label))
    assert counts.accuracy == 0.5


@pytest.fixture(scope="module")
def simulated_rates():
    return simulate(300, Metric("micro_f1"), 150)


def test_confidence_interval_has_nominal_coverage(simulated_rates):
    assert simulated_rates.coverage >= 0.91


def test_significance_test_controls_false_positives(simulated_rates):
    assert simulated_rates.false_positives <= 0.09


def test_significance_test_has_adequate_power(simulated_rates):
    assert simulated_rates.power >= 0.6


# Prompted models


@pytest.mark.parametrize("model", ["gpt-4o", "claude-haiku-5-5"])
@pytest.mark.parametrize("decode", ["generate", "constrained"])
def test_one_request_asks_for_all_labels_of_a_sample(cli, server, model, decode):
    def respond(call):
        labels = find_abuse_labels(call.sample)
        return json.dumps({"labels": labels}) if decode == "constrained" else ", ".join(labels) or "none"

    server.respond = respond
    benchmark = create_multilabel_benchmark()
    [record] = cli.json(f"run --model {model} --benchmark {benchmark} --shots 4 --decode {decode}")
    scores = record["tasks"]["abuse"]
    assert (scores["macro_f1"], scores["micro_f1"], scores["exact_match"]) == (1, 1, 1)
    assert len(server.calls) == 30
    system_message, *turns = server.calls[0].texts
    assert "or with none if" in system_message
    assert "exactly one" not in system_message
    assert "none" in turns
    assert ('"array"' in json.dumps(server.calls[0].body)) == (decode == "constrained")


@pytest.fixture
def checklist_command(server):
    """A command whose model gives each gold label the probability 0.45, and each other label 0.1."""

    def respond(call):
        tokens = []
        for label in ALL_LABELS:
            probability = 0.45 if label in find_abuse_labels(call.sample) else 0.1
            tokens += [
                make_top_logprobs({label: 1}),
                make_top_logprobs({":": 1}),
                make_top_logprobs({" no": 0.9 * (1 - probability), " yes": 0.9 * probability, " maybe": 0.1}),
                make_top_logprobs({"\n": 1}),
            ]
        return MockResponse("".join(token["token"] for token in tokens), logprobs=tokens)

    server.respond = respond
    return f"run --model gpt-4o --benchmark {create_multilabel_benchmark()} --shots 1"


def test_probabilities_are_read_from_each_line_of_the_checklist(cli, checklist_command):
    [run] = cli.json(checklist_command, "--decode", "score")
    assert (run["tasks"]["abuse"]["macro_f1"], run["tasks"]["abuse"]["auroc"]) == (0, 1)
    records = read_jsonl(f"{run['path']}/records.jsonl")
    assert {round(p, 3) for record in records for p in record["probabilities"]} == {0.1, 0.45}


def test_scoring_request_asks_for_a_checklist(cli, server, checklist_command):
    cli(checklist_command, "--decode", "score")
    body = server.calls[0].body
    assert body["max_completion_tokens"] > 16
    assert "threat: " in body["messages"][2]["content"]


def test_calibration_moves_the_threshold_of_each_label(cli, checklist_command):
    [run] = cli.json(checklist_command, "--calibrate")
    assert run["tasks"]["abuse"]["macro_f1"] == 1
    assert cli.json("score", run["path"])[0]["tasks"]["abuse"]["macro_f1"] == 1


def test_every_built_in_template_asks_for_a_list(cli):
    for record in cli.json("prompt --prompt all,single --benchmark", create_multilabel_benchmark()):
        text = str(record["messages"])
        assert "every label that applies" in text
        assert "exactly one" not in text
        assert "one of" not in text


def test_template_can_rename_the_none_label():
    Path("pt.jinja").write_text(
        '{% set label_names = {"insult": "xingamento", "none": "nada"} %}'
        '{% include "parts/instructions.jinja" %}{{ text }}'
    )

    def respond_in_portuguese(messages):
        assert "or with nada" in messages[-1]["content"]
        return respond_with_gold_labels(messages).replace("insult", "xingamento").replace("none", "nada")

    results = harness.run(respond_in_portuguese, benchmark=create_multilabel_benchmark(), prompt="pt.jinja")
    assert results.records[0]["score"] == 1


# Trained models, and the commands that read runs


@pytest.fixture(scope="module")
def stored_runs(tmp_path_factory):
    """A directory with three trained runs and one with invalid responses, and their records by name."""

    def respond_without_threat(messages):
        return respond_with_gold_labels(messages).replace("threat", "what?")

    directory = tmp_path_factory.mktemp("multilabel")
    with chdir(directory):
        benchmark = create_multilabel_benchmark(200)
        options = {"batch_size": 8, "epochs": 6, "patience": 6, "learning_rate": 0.01, "augment": True}
        trained = harness.train("majority,tfidf,bilstm", benchmark=benchmark, **options).records
        [prompted] = harness.run(respond_without_threat, benchmark=benchmark).records
    return directory, {record["model"]: record for record in trained} | {"prompted": prompted}


@pytest.fixture
def runs(stored_runs):
    """The records of `stored_runs`, whose files are copied to the test's working directory."""
    directory, records = stored_runs
    shutil.copytree(directory, ".", dirs_exist_ok=True)
    return records


def test_baselines_learn_the_task(runs):
    assert runs["majority"]["score"] < 0.3
    assert runs["tfidf"]["score"] > 0.95
    assert runs["bilstm"]["score"] > 0.9


def test_leaderboard_ranks_the_majority_baseline_last(cli, runs):
    assert [record["rank"] for record in cli.json("leaderboard") if record["model"] == "majority"] == [4]


def test_compare_reports_each_label(cli, runs):
    [comparison] = cli.json("compare", runs["majority"]["path"], runs["tfidf"]["path"])
    assert comparison["p"] < 0.001
    assert list(comparison["per_class"]) == ALL_LABELS


def test_audit_reports_the_invalid_rate_by_gold_label(cli, runs):
    [audit] = cli.json("audit", runs["prompted"]["path"])
    assert audit["by_gold"]["threat"]["rate"] == 1
    assert audit["by_gold"]["none"]["rate"] == 0


def test_score_shows_the_micro_average(cli, runs):
    assert "micro average" in cli("score", runs["tfidf"]["path"], "--errors", 3).out


def test_prediction_file_scores_like_its_run(cli, runs):
    tfidf = runs["tfidf"]
    assert cli.json("score", f"{tfidf['path']}/predictions.json")[0]["score"] == tfidf["score"]


def test_predict_decides_each_label_independently(cli, runs):
    write_csv("new.csv", [{"text": "you idiot burn"}, {"text": "the video today"}])
    cli("predict --data new.csv --model", runs["tfidf"]["path"])
    abusive, harmless = read_csv("new-labelled.csv")
    assert (abusive["abuse_prediction"], harmless["abuse_prediction"]) == ("insult, threat", "none")
    assert float(abusive["abuse_prob_insult"]) + float(abusive["abuse_prob_threat"]) > 1


def test_label_absent_from_training_is_never_predicted():
    rows = make_multilabel_rows(150)  # Every third row has "threat", so all of those are in the test split.
    split_names = ["test", "train", "validation"]
    frames = {name: pandas.DataFrame(rows[offset::3]) for offset, name in enumerate(split_names)}
    [record] = harness.train("tfidf", benchmark=create_multilabel_benchmark(), data=frames).records
    assert record["tasks"]["abuse"]["per_class"]["threat"]["f1"] == 0


def test_label_map_drops_a_label_of_a_trained_model(cli):
    [run] = cli.json("train --model tfidf --benchmark", create_multilabel_benchmark())
    [row] = cli.json("predict --text 'burn, idiot' --map threat=none --model", run["path"])
    assert row["abuse_prediction"] == "insult"
    assert "abuse_prob_none" not in row


# External prediction files


def build_score_command(row_count):
    return f"score p.csv --benchmark {create_multilabel_benchmark(row_count)} --split all"


@pytest.mark.parametrize(
    "format_row",
    [
        lambda labels, row: {"prediction": str(labels)},
        lambda labels, row: {"id": parse_sample_index(row["text"]), "prediction": ";".join(labels)},
        lambda labels, row: {"prediction": [int(label in labels) for label in ALL_LABELS]},
        lambda labels, row: {
            "text": row["text"],
            **{f"{label}_prediction": "x" * (label in labels) for label in ALL_LABELS},
        },
        lambda labels, row: {label: 0.1 + 0.8 * (label in labels) for label in ALL_LABELS},
        lambda labels, row: row | {f"pred_{label}": int(label in labels) for label in ALL_LABELS},
    ],
)
def test_every_prediction_layout_gives_the_scikit_learn_score(cli, format_row):
    rows = make_multilabel_rows(60)
    gold = [[row[label] for label in ALL_LABELS] for row in rows]
    predicted = np.random.default_rng(0).random((60, 3)) < 0.4
    label_lists = [np.array(ALL_LABELS)[mask].tolist() for mask in predicted]
    write_csv("p.csv", list(map(format_row, label_lists, rows, strict=True)))
    [record] = cli.json(build_score_command(60))
    assert record["score"] == pytest.approx(metrics.f1_score(gold, predicted, average="macro"))


def make_reversed_prediction_rows():
    """Return correct predictions in reverse order, with the gold columns and the text under "comment"."""
    rows = []
    for row in reversed(make_multilabel_rows(60)):
        gold_cells = {label: row[label] for label in ALL_LABELS}
        rows.append({"comment": row["text"], "prediction": list(gold_cells.values()), **gold_cells})
    return rows


def test_reordered_file_is_joined_on_a_text_column_of_any_name(cli):
    write_csv("p.csv", make_reversed_prediction_rows())
    assert cli.json(build_score_command(60))[0]["score"] == 1


def test_reordered_file_without_texts_is_rejected(cli):
    write_csv("p.csv", [row | {"comment": ""} for row in make_reversed_prediction_rows()])
    assert "disagrees with the gold" in cli.error(build_score_command(60))


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [("", "has the gold labels"), ("--prediction-column ouptut", "no column of predictions")],
)
def test_gold_labels_are_never_scored_as_predictions(cli, options, expected_message):
    rows = [{"id": row["id"], "label": row["label"], "output": "kind"} for row in make_comment_rows(30)]
    write_csv("p.csv", rows)
    assert expected_message in cli.error(f"score p.csv --data {create_toy_benchmark()} {options}")


def test_label_map_merges_prediction_columns(cli):
    rows = [
        {
            "slur_pred": row["insult"],
            "rude_pred": 0,
            "threat_pred": row["threat"],
            "hate speech_pred": row["hate speech"],
        }
        for row in make_multilabel_rows(100)
    ]
    write_csv("p.csv", rows)
    assert cli.json(build_score_command(100), "--map", "slur=insult,rude=insult")[0]["score"] == 1
