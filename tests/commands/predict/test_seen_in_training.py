"""`predict` marks a model's training rows, and the commands that read its output stay valid."""

import random
import shutil
from pathlib import Path

import pandas
import pytest

import harness
from tests.helpers import PROJECT_ROOT, create_toy_benchmark, read_csv, write_csv

SEEN_COLUMN = "label_seen_in_training"


def make_unlearnable_rows(count):
    """Return rows whose labels a model can only memorise, each with three annotators who agree."""
    rng = random.Random(0)
    labels = rng.choices("ab", k=count)
    return [
        {"text": f"@{rng.randbytes(9).hex()} {rng.randbytes(9).hex()}", "label": label}
        | dict.fromkeys("xyz", label)
        for label in labels
    ]


@pytest.fixture
def trained(cli):
    """The record of a model that was trained on 160 of the 200 rows of data.csv."""
    return cli.json("train --model tfidf --data", write_csv("data.csv", make_unlearnable_rows(200)))[0]


def label_data(cli, model, output="labelled.csv", data="data.csv"):
    cli(f"predict --model {model['path']} --data {data} --output {output}")


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".xlsx", ".parquet"])
def test_score_of_the_output_equals_the_test_score(cli, trained, suffix):
    label_data(cli, trained, f"labelled{suffix}")
    [record] = cli.json(f"score labelled{suffix} --data data.csv --split all")
    assert (record["tasks"]["label"]["n"], record["left_out"]) == (40, 160)
    assert record["score"] == pytest.approx(trained["score"])


def test_score_rejects_a_file_of_only_training_rows(cli, trained):
    label_data(cli, trained)
    write_csv("seen.csv", [row for row in read_csv("labelled.csv") if row[SEEN_COLUMN] == "True"])
    assert "marks every row" in cli.error("score seen.csv --data seen.csv --split all")


def test_score_rejects_a_mark_that_is_not_boolean(cli, trained):
    label_data(cli, trained)
    write_csv("edited.csv", [row | {SEEN_COLUMN: "maybe"} for row in read_csv("labelled.csv")])
    assert f"'maybe' in '{SEEN_COLUMN}'" in cli.error("score edited.csv --data data.csv --split all")


def test_marks_apply_only_to_their_own_model(cli, server, trained):
    server.respond = lambda call: "a"
    label_data(cli, trained)
    cli("predict --model gpt-4o --labelled data.csv --data labelled.csv --output both.csv")
    assert list(read_csv("both.csv")[0])[-3:] == [SEEN_COLUMN, "label_prediction_", "label_cause_"]
    command = "score both.csv --data data.csv --split all --prediction-column"
    assert cli.json(command, "label_prediction")[0]["left_out"] == 160
    assert cli.json(command, "label_prediction_")[0]["left_out"] == 0


def test_cascade_marks_the_rows_of_its_trained_stage(cli, server, trained):
    server.respond = lambda call: "a"
    cli(f"predict --model {trained['path']} --escalate gpt-4o --share 0.1 --data data.csv --output out.csv")
    assert [row[SEEN_COLUMN] for row in read_csv("out.csv")].count("True") == 160


def test_each_task_has_a_mark_that_covers_the_validation_rows(cli):
    [model] = cli.json("train --model tfidf --data", create_toy_benchmark(two_tasks=True))
    for split, expected in (("train", "True"), ("validation", "True"), ("test", "False")):
        label_data(cli, model, f"{split}.csv", f"toy/{split}.csv")
        rows = read_csv(f"{split}.csv")
        assert {row[f"{task}_seen_in_training"] for row in rows for task in ("tone", "size")} == {expected}


def test_format1_model_marks_rows_when_it_is_given_its_data(cli):
    shutil.copytree(PROJECT_ROOT / "tests/storage/fixtures/format1/study", ".", dirs_exist_ok=True)
    command = "predict --model runs/toy-tfidf-seed0-3729bbeed2 --data toy/train.csv --output"
    assert "not marked" in cli(command, "unmarked.csv").err
    assert "tone_seen_in_training" not in read_csv("unmarked.csv")[0]
    assert "not marked" not in cli(command, "marked.csv", "--labelled", "toy").err
    assert {row["tone_seen_in_training"] for row in read_csv("marked.csv")} == {"True"}


def test_agreement_uses_only_the_unseen_rows(cli, trained):
    label_data(cli, trained)
    Path("votes.toml").write_text(
        'name = "votes"\n[data]\ntest = "data.csv"\n'
        '[tasks.label]\nannotators = ["x", "y", "z"]\nlabels = ["a", "b"]\n'
    )
    [record] = cli.json("agreement labelled.csv --benchmark votes.toml")
    [system] = record["systems"]
    assert (record["n"], system["n"], system["winning_rate"]) == (200, 40, 0)


def test_sheet_never_shows_the_mark(cli, trained):
    label_data(cli, trained)
    assert "would reveal" in cli.error(f"sample --data labelled.csv --size 40 --show {SEEN_COLUMN}")


def simulate_corpus(seed, seen_count=240, unseen_annotated_count=60, row_count=1500):
    """Return a corpus whose model is perfect on its training rows, and misses most other positives.

    `human` has the labels of the training rows and of some others.
    """
    rng, rows = random.Random(seed), []
    for index in range(row_count):
        is_seen, is_rude = index < seen_count, rng.random() < 0.3
        is_predicted = is_rude if is_seen else rng.random() < (0.4 if is_rude else 0.05)
        label = "rude" if is_rude else "kind"
        rows.append(
            {
                "text": f"comment {index}",
                "truth": label,
                "human": label if index < seen_count + unseen_annotated_count else "",
                "label_prediction": "rude" if is_predicted else "kind",
                SEEN_COLUMN: is_seen,
            }
        )
    rng.shuffle(rows)
    return pandas.DataFrame(rows)


def covers_prevalence(corpus, **options):
    _, rude = harness.estimate(corpus, **options).records
    return rude["ci"][0] <= (corpus["truth"] == "rude").mean() <= rude["ci"][1]


def annotate_sheet(corpus, seed, size):
    sheet = harness.sample(corpus, size=size, seed=seed).to_frame()
    return sheet.assign(your_label=sheet["text"].map(corpus.set_index("text")["truth"]))


def test_estimate_covers_the_prevalence_when_the_annotations_trained_the_model():
    corpora = [simulate_corpus(seed) for seed in range(100)]
    unmarked_corpora = [corpus.drop(columns=SEEN_COLUMN) for corpus in corpora[:20]]
    assert 91 <= sum(covers_prevalence(corpus, checked_column="human") for corpus in corpora) <= 99
    assert sum(covers_prevalence(corpus, checked_column="human") for corpus in unmarked_corpora) < 10


def test_estimate_from_a_sheet_covers_the_prevalence_of_the_whole_corpus():
    corpus = simulate_corpus(0, seen_count=600)
    sheets = [annotate_sheet(corpus, seed, size=100) for seed in range(60)]
    assert sum(covers_prevalence(corpus, checked=sheet) for sheet in sheets) >= 54


def test_model_that_was_trained_on_the_sheet_is_stratified():
    corpus = simulate_corpus(0, seen_count=0)
    sheet = annotate_sheet(corpus, seed=0, size=300)
    is_seen = corpus["text"].isin(sheet["text"][:240])
    corpus["new_prediction"] = corpus["truth"].where(is_seen, corpus["label_prediction"])
    corpus["new_seen_in_training"] = is_seen
    corpus["human"] = corpus["truth"].where(corpus["text"].isin(sheet["text"]), "")
    from_sheet, from_column = (
        harness.estimate(corpus, prediction_column="new_prediction", **options).records[1]
        for options in ({"checked": sheet}, {"checked_column": "human"})
    )
    assert from_sheet["ci"] == pytest.approx(from_column["ci"])
    assert "saw 240 rows in training" in from_sheet["warnings"][0]


def test_estimate_needs_annotations_of_unseen_rows():
    with pytest.raises(harness.InputError, match="5 annotated rows that the model was not trained on"):
        harness.estimate(simulate_corpus(0, unseen_annotated_count=5), checked_column="human")


def test_estimate_needs_annotations_of_a_large_seen_stratum():
    corpus = simulate_corpus(0, seen_count=600)
    corpus.loc[corpus[SEEN_COLUMN], "human"] = ""
    with pytest.raises(harness.InputError, match="0 of the 600 rows that the model was trained on"):
        harness.estimate(corpus, checked_column="human")


def test_group_with_only_training_rows_annotated_has_no_estimate():
    corpus = simulate_corpus(0)
    is_unseen_annotation = (corpus["human"] != "") & ~corpus[SEEN_COLUMN]
    corpus["site"] = ["a" if flag or index % 2 else "b" for index, flag in enumerate(is_unseen_annotation)]
    group_a, group_b = harness.estimate(corpus, checked_column="human", by="site").records[0]["groups"]
    assert group_a["ci"] and group_b["checked"] > 100 and group_b["ci"] is None
