from pathlib import Path

import pandas
import pytest

import harness
from tests.commands.corpora import compute_true_prevalence, sample_and_annotate, write_corpus
from tests.helpers import read_csv, write_csv

SAMPLE = "sample --data corpus.csv --size 100"
ESTIMATE = "estimate --data corpus.csv --checked sheet.csv"
EXTEND = "sample --data corpus.csv --size 150 --checked sheet.csv --output extended.csv"


def draw_sheet(cli, options=""):
    """Return the rows of a sheet of 40 rows. Later `options` override the earlier ones."""
    cli(f"sample --data corpus.csv --size 40 --output sheet.csv {options}")
    return read_csv("sheet.csv")


def draw_texts(cli, options):
    return [row["text"] for row in draw_sheet(cli, options)]


def test_sheet_hides_the_model_output(cli):
    write_corpus()
    cli(f"{SAMPLE} --method uncertain --show site --output sheet.csv")
    sheet = read_csv("sheet.csv")
    header = ["sheet_row", "text", "site", "your_label", "allowed_labels", "sheet_key", "sheet_draw"]
    assert list(sheet[0]) == header
    assert {row.pop("allowed_labels") for row in sheet} == {"one of: Rude | Not Rude"}
    assert "Rude" not in str(sheet)
    assert {row["your_label"] for row in sheet} == {""}
    assert len({row["sheet_draw"] for row in sheet}) == 1


def test_json_lists_the_distinct_rows_of_the_sheet(cli):
    corpus = write_corpus()
    [record] = cli.json(f"{SAMPLE} --method uncertain --output sheet.csv")
    texts = [row["text"] for row in read_csv("sheet.csv")]
    assert len(set(texts)) == 100
    assert [corpus[entry["corpus_row"] - 1]["text"] for entry in record["drawn"]] == texts


def test_uncertain_rows_have_higher_inclusion_probabilities(cli):
    corpus = write_corpus()
    [record] = cli.json(f"{SAMPLE} --method uncertain --output sheet.csv")
    by_confidence = sorted(
        record["drawn"], key=lambda entry: abs(corpus[entry["corpus_row"] - 1]["tone_prob_Rude"] - 0.5)
    )
    assert by_confidence[-1]["chance"] < 100 / 600 < by_confidence[0]["chance"]


def test_sample_does_not_depend_on_the_row_order(cli):
    write_csv("reversed.csv", write_corpus()[::-1])
    assert draw_texts(cli, "--seed 1") == draw_texts(cli, "--seed 1 --data reversed.csv")


def test_sample_depends_on_the_seed(cli):
    write_corpus()
    assert draw_texts(cli, "--seed 1") != draw_texts(cli, "--seed 2")


def test_text_and_confidence_columns_of_a_cascade_are_detected(cli):
    rows = [
        {
            "link": f"https://example.org/a/very/long/address/{index}",
            "comment": f"=say {index} times",
            "t_prediction": "ab"[index % 2],
            "t_answered_by": "a model with a name of many words",
            "t_certainty": 1 if index >= 50 else 0.2,
        }
        for index in range(400)
    ]
    write_csv("corpus.csv", rows)
    sheet = draw_sheet(cli, "--method uncertain")
    assert all(row["comment"].startswith("'=say") for row in sheet)
    assert sum(int(row["comment"].split()[1]) < 50 for row in sheet) > 10


@pytest.mark.parametrize("column", ["your_label", "notes"])
def test_edited_sheet_is_not_overwritten(cli, column):
    write_corpus()
    sheet = [row | {column: ""} for row in draw_sheet(cli)]
    sheet[7][column] = "Rude"
    edited_bytes = write_csv("sheet.csv", sheet).read_bytes()
    assert "was edited" in cli.error(f"{SAMPLE} --output sheet.csv")
    assert "one of the inputs" in cli.error(f"{SAMPLE} --output sheet.csv --checked sheet.csv")
    assert Path("sheet.csv").read_bytes() == edited_bytes


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("--output corpus.csv", "one of the inputs"),
        ("--output sheet.doc", "Cannot infer the output format"),
        ("--size 601", "has 600 rows"),
        ("--show tone_prob_Rude", "reveal the model's output"),
        ("--show title", "no column 'title'"),
        ("--prediction-column truth --method uncertain", "no probabilities or confidence"),
        ("--method uncertain --confidence-column site", "data row 1: 'a' in 'site' is not a number"),
        ("--confidence-column site", "requires --method uncertain"),
        ("--prediction-column tone_prob_Rude", "fractions or scores"),
        ("--prediction-column tone_cause", "holds no label"),
    ],
)
def test_invalid_option_is_rejected_before_writing(cli, options, expected_message):
    write_corpus()
    assert expected_message in cli.error(f"{SAMPLE} {options}")
    assert [path.name for path in Path().iterdir()] == ["corpus.csv"]


def test_extended_sheet_starts_with_the_earlier_annotations(cli):
    sheet = sample_and_annotate(cli, write_corpus(), "--method uncertain --seed 3")
    assert "The 100 earlier annotations" in cli(EXTEND).out
    extended = [(row["text"], row["your_label"]) for row in read_csv("extended.csv")]
    assert extended[:100] == [(row["text"], row["your_label"]) for row in sheet]
    assert {label for _, label in extended[100:]} == {""}


def test_extending_a_sheet_does_not_change_the_estimate(cli):
    sample_and_annotate(cli, write_corpus(), "--method uncertain --seed 3")
    cli(EXTEND)
    interval = cli.json("estimate --data corpus.csv --checked extended.csv")[0]["ci"]
    assert interval == pytest.approx(cli.json(ESTIMATE)[0]["ci"])


def test_extension_requires_a_larger_size(cli):
    sample_and_annotate(cli, write_corpus())
    assert "the new total" in cli.error(f"{SAMPLE} --checked sheet.csv")


def test_uncertainty_sample_cannot_be_extended_to_most_of_the_corpus(cli):
    rows = [{"text": f"t{i}", "prediction": "a", "confidence": 1 - (i % 50 / 50) ** 4} for i in range(600)]
    write_csv("corpus.csv", rows)
    sheet = draw_sheet(cli, "--size 100 --method uncertain")
    write_csv("sheet.csv", [row | {"your_label": "a"} for row in sheet])
    assert "The 100 earlier" in cli(EXTEND).out
    assert "smaller --size" in cli.error(f"{EXTEND} --size 450 --output larger.csv")


def write_corpus_without_probabilities():
    write_csv("corpus.csv", [{"text": f"t{i}", "prediction": ["insult", "none"][i % 2]} for i in range(200)])


def test_sheet_allows_new_labels_if_the_label_set_is_unknown(cli):
    write_corpus_without_probabilities()
    assert "add a label" in draw_sheet(cli)[-1]["allowed_labels"]


def test_sheet_stores_kind_and_labels(cli):
    write_corpus_without_probabilities()
    sheet = draw_sheet(cli, "--kind multi --labels insults,Insult,threat")
    write_csv("first.csv", [row | {"your_label": "insults, threat"} for row in sheet])
    extended = draw_sheet(cli, "--size 50 --checked first.csv")
    assert extended[-1]["allowed_labels"] == "any of: insult, insults, threat (with commas), or none"
    positive_counts = {record["label"]: record["found"] for record in cli.json(ESTIMATE)}
    assert positive_counts == {"insult": 0, "insults": 40, "threat": 40}


def test_long_label_list_is_only_on_the_first_row(cli):
    write_csv("corpus.csv", [{"text": f"t{i}", "prediction": f"topic {i % 40}"} for i in range(200)])
    first_row, *other_rows = draw_sheet(cli)
    assert first_row["allowed_labels"].count("topic") == 40
    assert {row["allowed_labels"] for row in other_rows} == {"as for sheet_row 1"}


def test_python_api_accepts_and_returns_data_frames():
    corpus = write_corpus()
    frame = pandas.DataFrame(corpus)
    sheet = harness.sample(frame).to_frame()
    sheet["your_label"] = sheet.text.map(frame.set_index("text").truth)
    estimates = harness.estimate(frame.sample(frac=1, random_state=0), checked=sheet).to_frame()
    assert estimates.ci_low[0] < compute_true_prevalence(corpus) < estimates.ci_high[0] < estimates.naive[0]
