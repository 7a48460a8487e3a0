"""Lists of labels in a corpus's predictions and annotations."""

import pytest

from tests.helpers import write_csv

ESTIMATE = "estimate --data corpus.csv --prediction-column model --checked-column human"


def write_corpus(predictions, annotations):
    pairs = list(zip(predictions, annotations, strict=True)) * 20
    rows = [
        {"text": f"t{index}", "model": model, "human": human if index < len(pairs) // 2 else ""}
        for index, (model, human) in enumerate(pairs)
    ]
    write_csv("corpus.csv", rows)


def test_joined_labels_are_lists(cli):
    write_corpus(["spam", "insult", "spam#insult", "spam"], ["spam", "insult", "insult/spam", "spam"])
    prevalences = {record["label"]: record["share"] for record in cli.json(ESTIMATE)}
    assert prevalences == pytest.approx({"insult": 0.5, "spam": 0.75})


def test_single_kind_keeps_joined_labels_whole(cli):
    labels = ["food", "food#price", "service"]
    write_corpus(labels, labels)
    assert [record["label"] for record in cli.json(f"{ESTIMATE} --kind single")] == labels


def test_joined_annotation_is_rejected_for_a_single_label_model(cli):
    write_corpus(["spam", "insult", "spam"], ["spam", "insult", "spam#insult"])
    assert "--kind multi" in cli.error(ESTIMATE)
