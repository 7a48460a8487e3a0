"""`sample` and `estimate` on the files that `predict` writes."""

from pathlib import Path

import harness
from harness.data.readers import open_table
from harness.rendering.writers import write_table
from tests.helpers import (
    create_multilabel_benchmark,
    find_abuse_labels,
    make_comment_rows,
    make_multilabel_rows,
    read_csv,
    write_csv,
)


def extract_suggested_command(results):
    return results.text.split("`harness ")[1].partition("`")[0]


def predict_with_two_models():
    """Label new.csv into once.csv and that into twice.csv, and return the second step's results."""
    names = {"rude": "Hate, targeted", "kind": "Fine"}
    write_csv("mine.csv", [row | {"label": names[row["label"]]} for row in make_comment_rows(60)])
    write_csv("new.csv", [{"text": row["text"]} for row in make_comment_rows(40, 600)])
    harness.predict(lambda _: "Fine", labelled="mine.csv", data="new.csv", output="once.csv")
    [baseline] = harness.train("majority", data="mine.csv").paths
    return harness.predict(baseline, data="once.csv", output="twice.csv")


def test_suggested_command_declares_labels_that_were_never_predicted(cli):
    def predict_only_insults(messages):
        return "insult" if "insult" in find_abuse_labels(messages[-1]["content"]) else "clean"

    benchmark = create_multilabel_benchmark(
        task='columns = ["insult", "threat", "hate speech"]\nnone = "clean"'
    )
    data = write_csv("new.csv", make_multilabel_rows(40))
    results = harness.predict(predict_only_insults, benchmark=benchmark, data=data)
    assert {row["abuse_prediction"] for row in read_csv("new-labelled.csv")} == {"insult", "none"}
    output = cli(f"{extract_suggested_command(results)} --size 30").out
    assert "any of: insult, threat, hate speech (with commas), or none." in output


def test_second_model_gets_suffixed_columns():
    predict_with_two_models()
    unsuffixed_columns = [name for name in read_csv("twice.csv")[0] if not name.endswith("_")]
    assert unsuffixed_columns == list(read_csv("once.csv")[0])


def test_suggested_command_selects_the_second_model(cli):
    command = extract_suggested_command(predict_with_two_models())
    assert "--prediction-column label_prediction_" in command
    assert "one of: Fine | Hate, targeted." in cli(f"{command} --size 30").out


def test_default_xlsx_sheet_round_trips(cli):
    rows = make_comment_rows(80)
    write_csv("mine.csv", rows)
    write_csv("new.csv", [{"text": row["text"]} for row in rows])
    harness.predict(harness.FunctionModel(lambda _: "rude", "constant"), labelled="mine.csv", data="new.csv")
    [record] = cli.json("sample --data new-labelled.csv --size 50")
    assert record["path"] == "new-labelled-to-check.xlsx"
    sheet = open_table(Path(record["path"]), [])
    true_labels = {row["text"]: row["label"] for row in rows}
    annotated_rows = [[*row[:2], true_labels[row[1]], *row[3:]] for row in sheet.read_rows()]
    write_table(Path("annotated.xlsx"), sheet.header, annotated_rows)

    rude, kind = cli.json("estimate --data new-labelled.csv --checked annotated.xlsx")

    assert rude["naive"] == 1 and kind["naive"] == 0
    assert kind["ci"][0] < sum(row["label"] == "kind" for row in rows) / 80 < kind["ci"][1]
