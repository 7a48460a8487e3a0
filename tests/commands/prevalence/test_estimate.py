import csv
import random
from pathlib import Path

import pytest

from tests.commands.corpora import compute_true_prevalence, sample_and_annotate, write_corpus
from tests.helpers import read_csv, write_csv

ESTIMATE_FROM_SHEET = "estimate --data corpus.csv --checked sheet.csv"
ESTIMATE_FROM_COLUMN = "estimate --data corpus.csv --checked-column human"


def is_in_interval(value, record):
    return record["ci"][0] <= value <= record["ci"][1]


def write_annotated_corpus(corpus, annotated_indices):
    """Write corpus.csv with the true label in the column `human` of these rows, and return its rows."""
    annotated_indices = set(annotated_indices)
    rows = [row | {"human": row["truth"] if i in annotated_indices else ""} for i, row in enumerate(corpus)]
    write_csv("corpus.csv", rows)
    return rows


def replace_first_labels(sheet, labels):
    return [row | {"your_label": label} for row, label in zip(sheet, labels, strict=False)] + sheet[
        len(labels) :
    ]


def test_politeness_estimate_corrects_the_model_bias(cli, shared_data):
    corpus = [row | {"truth": row["human"]} for row in read_csv(shared_data / "politeness/politeness.csv")]
    write_annotated_corpus(corpus, random.Random(0).sample(range(len(corpus)), 300))
    _, polite = cli.json(f"{ESTIMATE_FROM_COLUMN} --prediction-column gpt_4o")
    assert polite["label"] == "polite" and polite["naive"] == pytest.approx(0.735, abs=0.001)
    assert is_in_interval(0.5, polite) and polite["ci"][1] - polite["ci"][0] < 0.11
    assert "picked by hand make it invalid" in polite["warnings"][0]


@pytest.mark.parametrize("method", ["random", "uncertain"])
def test_sheet_corrects_the_naive_prevalence(cli, method):
    corpus = write_corpus()
    sample_and_annotate(cli, corpus, f"--method {method}", size=300)
    rude, not_rude = cli.json(ESTIMATE_FROM_SHEET)
    assert is_in_interval(compute_true_prevalence(corpus), rude)
    assert not is_in_interval(rude["naive"], rude)
    assert rude["share"] + not_rude["share"] == pytest.approx(1)


@pytest.mark.parametrize("method", ["random", "uncertain"])
def test_complete_sheet_gets_a_sentence_and_no_warning(cli, method):
    sample_and_annotate(cli, write_corpus(), f"--method {method}", size=300)
    rude, _ = cli.json(ESTIMATE_FROM_SHEET)
    assert rude["warnings"] == []
    assert f'{rude["share"]:.1%} "Rude"' in rude["sentence"]


@pytest.mark.parametrize("method", ["random", "uncertain"])
def test_required_annotations_depend_on_the_margin(cli, method):
    sample_and_annotate(cli, write_corpus(), f"--method {method}", size=300)
    assert cli.json(ESTIMATE_FROM_SHEET)[0]["more_checks"] > 50
    assert cli.json(f"{ESTIMATE_FROM_SHEET} --margin 0.2")[0]["more_checks"] == 0


def test_spreadsheet_edits_do_not_change_the_estimate(cli):
    corpus = [
        row | {"text": f"=1+{index}\nmore" if index % 3 else row["text"]}
        for index, row in enumerate(write_corpus())
    ]
    write_csv("corpus.csv", corpus)
    sheet = sample_and_annotate(cli, corpus, "--method uncertain")
    expected = cli.json(ESTIMATE_FROM_SHEET)
    spellings = {"Rude": [" rude", "RUDE "], "Not Rude": ["not  rude", "NotRude"]}
    with Path("sheet.csv").open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, ["notes", *reversed(sheet[0])], delimiter=";")
        writer.writeheader()
        for index, row in enumerate(sorted(sheet, key=lambda row: row["text"])):
            text = "#NAME?" if index % 5 == 0 else row["text"].lstrip("'").replace("\n", "\r\n")
            writer.writerow(row | {"text": text, "your_label": spellings[row["your_label"]][index % 2]})
    assert cli.json(ESTIMATE_FROM_SHEET) == expected


def test_prefix_of_a_sheet_equals_a_smaller_sample(cli):
    corpus = write_corpus()
    sheet = sample_and_annotate(cli, corpus, "--method uncertain")
    write_csv("sheet.csv", [*sheet[:60], *(row | {"your_label": ""} for row in sheet[60:])][::-1])
    from_prefix, _ = cli.json(ESTIMATE_FROM_SHEET)
    Path("sheet.csv").unlink()
    sample_and_annotate(cli, corpus, "--method uncertain", size=60)
    assert from_prefix["ci"] == pytest.approx(cli.json(ESTIMATE_FROM_SHEET)[0]["ci"])
    assert from_prefix["warnings"] == []


def test_skipped_rows_cause_a_warning(cli):
    sheet = sample_and_annotate(cli, write_corpus(), "--method uncertain")
    write_csv("sheet.csv", sheet[:20] + sheet[25:])
    record, _ = cli.json(ESTIMATE_FROM_SHEET)
    assert "5 left empty" in record["warnings"][0] and record["sentence"] is None


def test_sorted_corpus_is_joined_by_the_displayed_columns(cli):
    corpus = [row | {"text": f"same {index // 2}"} for index, row in enumerate(write_corpus())]
    write_csv("corpus.csv", corpus)
    cli("sample --data corpus.csv --size 100 --show site --output sheet.csv")
    true_labels = {(row["text"], row["site"]): row["truth"] for row in corpus}
    sheet = [row | {"your_label": true_labels[row["text"], row["site"]]} for row in read_csv("sheet.csv")]
    write_csv("sheet.csv", sheet)
    expected, _ = cli.json(ESTIMATE_FROM_SHEET)
    corpus.sort(key=lambda row: row["tone_prob_Rude"])
    write_csv("corpus.csv", [{"added": 1} | row for row in corpus])
    result = cli(f"{ESTIMATE_FROM_SHEET} --format json")
    assert "was sorted" in result.err
    assert result.json[0]["ci"] == pytest.approx(expected["ci"])


@pytest.mark.parametrize(
    ("edit_corpus", "expected_message"),
    [
        (lambda rows: rows[1:], "drawn from 600 rows"),
        (lambda rows: [rows[0] | {"text": "other"}, *rows[1:]], "cells in 'text' of corpus.csv have changed"),
        (lambda rows: [row | {"tone_prediction": row["truth"]} for row in rows], "manual corrections"),
    ],
)
def test_edited_corpus_is_rejected(cli, edit_corpus, expected_message):
    corpus = write_corpus()
    sample_and_annotate(cli, corpus)
    write_csv("corpus.csv", edit_corpus(corpus))
    assert expected_message in cli.error(ESTIMATE_FROM_SHEET)


@pytest.mark.parametrize(
    ("labels", "expected_message"),
    [
        (["Rdue"], "'Rdue', which looks like a typo for 'Rude'"),
        (["Not Rud"] * 9, "a typo for 'Not Rude'"),
        (["spam"] * 20 + ["spma"], "a typo for 'spam'"),
        (["?"], "looks like a missing value"),
        (["Rude, Not Rude"], "--kind multi"),
        (["0", "1"] * 50, "the same names"),
    ],
)
def test_invalid_annotation_is_rejected(cli, labels, expected_message):
    write_csv("sheet.csv", replace_first_labels(sample_and_annotate(cli, write_corpus(150)), labels))
    assert expected_message in cli.error(ESTIMATE_FROM_SHEET)


@pytest.mark.parametrize(
    ("edit_sheet", "expected_message"),
    [
        (lambda rows: rows[:29], "29 annotated rows, too few"),
        (lambda rows: [*rows, rows[0] | {"sheet_key": ""}], "data row 101: its sheet_key"),
        (lambda rows: [*rows, rows[0] | {"your_label": "other"}], "sheet_row 1 twice"),
        (
            lambda rows: [{"text": row["text"], "your_label": "Rude"} for row in rows],
            "no row with 'sheet_key'",
        ),
        (lambda rows: [a | {"text": b["text"]} for a, b in zip(rows, rows[::-1], strict=True)], "only some"),
    ],
)
def test_corrupt_sheet_is_rejected(cli, edit_sheet, expected_message):
    write_csv("sheet.csv", edit_sheet(sample_and_annotate(cli, write_corpus(150))))
    assert expected_message in cli.error(ESTIMATE_FROM_SHEET)


def test_labels_that_were_never_predicted_are_estimated(cli):
    sheet = sample_and_annotate(cli, write_corpus())
    write_csv("sheet.csv", replace_first_labels(sheet, ["Spam", "spam", "Crude"]))
    records = cli.json(f"{ESTIMATE_FROM_SHEET} --labels Crude,Threat")
    crude, spam, threat = records[2:]
    assert (spam["label"], spam["naive"], spam["found"], crude["found"]) == ("Spam", 0, 2, 1)
    assert threat["share"] == threat["ci"][0] == 0 and 0.02 < threat["ci"][1] < 0.04
    assert "never predicted 'Crude', 'Spam'" in spam["warnings"][0]
    assert sum(record["share"] for record in records) == pytest.approx(1)


def test_rows_without_a_prediction_stay_in_the_population(cli):
    refusal = {"tone_prediction": "", "tone_cause": "refusal", "tone_prob_Rude": "", "tone_prob_Not Rude": ""}
    corpus = [
        row | refusal if row["truth"] == "Rude" and index % 5 else row
        for index, row in enumerate(write_corpus())
    ]
    write_csv("corpus.csv", corpus)
    sample_and_annotate(cli, corpus, "--method uncertain", size=200)
    rude, not_rude = cli.json(ESTIMATE_FROM_SHEET)
    assert rude["rows"] == 600 and rude["unlabelled"] == sum(not row["tone_prediction"] for row in corpus)
    assert is_in_interval(compute_true_prevalence(corpus), rude)
    assert rude["naive"] + not_rude["naive"] == pytest.approx(1)


@pytest.mark.parametrize("has_probabilities", [True, False])
def test_multi_label_corpus_has_an_estimate_per_label(cli, has_probabilities):
    rng, corpus, labels = random.Random(1), [], ["insult", "racism"]
    for index in range(400):
        true_labels = [label for label in labels if rng.random() < 0.3]
        probabilities = {label: 0.4 * (label in true_labels) + 0.6 * rng.random() for label in labels}
        row = {
            "text": f"t {index}",
            "truth": "; ".join(true_labels).upper() or "None",
            "c_prediction": ", ".join(label for label in labels if probabilities[label] > 0.5) or "none",
        }
        if has_probabilities:
            row |= {f"c_prob_{label}": probabilities[label] for label in labels}
        corpus.append(row)
    write_csv("corpus.csv", corpus)
    sample_and_annotate(cli, corpus, "--method uncertain" if has_probabilities else "")
    records = cli.json(ESTIMATE_FROM_SHEET)
    assert [record["label"] for record in records] == labels
    for record in records:
        assert is_in_interval(sum(record["label"].upper() in row["truth"] for row in corpus) / 400, record)
        assert record["naive"] == sum(record["label"] in row["c_prediction"] for row in corpus) / 400


def test_single_label_may_contain_a_comma_or_be_none(cli):
    labels = ["Hate, targeted", "Hate, untargeted", "none"]
    write_csv("corpus.csv", [{"prediction": label, "human": label} for label in labels * 4])
    records = cli.json(ESTIMATE_FROM_COLUMN)
    assert [record["label"] for record in records] == labels
    assert records[0]["ci"] == pytest.approx([1 / 3, 1 / 3])  # Every row is annotated.


@pytest.fixture
def grouped_corpus(cli):
    """An annotated corpus with the sites a, b and c, and a site with one row. Only b differs from a."""
    corpus = write_corpus()
    for row in corpus[2::4]:  # half of site a
        row["site"] = "c"
    corpus[0]["site"] = "tiny"
    write_csv("corpus.csv", corpus)
    sample_and_annotate(cli, corpus, size=300)
    return corpus


def test_only_groups_with_enough_annotations_are_estimated(cli, grouped_corpus):
    *groups, tiny_group = cli.json(f"{ESTIMATE_FROM_SHEET} --by site")[0]["groups"]
    assert tiny_group["share"] is None
    for group in groups:
        rows = [row for row in grouped_corpus if row["site"] == group["group"]]
        assert is_in_interval(compute_true_prevalence(rows), group)


def test_differences_are_consistent_with_the_group_estimates(cli, grouped_corpus):
    rude, not_rude = cli.json(f"{ESTIMATE_FROM_SHEET} --by site")
    prevalences = {group["group"]: group["share"] for group in rude["groups"]}
    for difference in rude["differences"]:
        expected_delta = prevalences[difference["b"]] - prevalences[difference["a"]]
        assert difference["delta"] == pytest.approx(expected_delta)
        assert is_in_interval(0, difference) == (difference["p_uncorrected"] >= 0.05)
    assert not_rude["differences"][0]["delta"] == pytest.approx(-rude["differences"][0]["delta"])


def test_real_differences_are_significant_after_holm_correction(cli, grouped_corpus):
    differences = cli.json(f"{ESTIMATE_FROM_SHEET} --by site")[0]["differences"]
    assert all(
        difference["p"] < 0.05 for difference in differences if "b" in (difference["a"], difference["b"])
    )
    smallest = min(differences, key=lambda difference: difference["p"])
    assert smallest["p"] == pytest.approx(3 * smallest["p_uncorrected"], abs=0)


def test_group_tables_fit_in_80_columns(cli, grouped_corpus):
    lines = cli(f"{ESTIMATE_FROM_SHEET} --by site,site+truth").out.splitlines()
    assert "Prevalence by site+truth" in lines
    assert max(len(line) for line in lines if "a paper" not in line) <= 80


def test_csv_has_a_row_per_label_and_group(cli, grouped_corpus):
    assert len(cli(f"{ESTIMATE_FROM_SHEET} --by site --format csv").out.splitlines()) == 1 + 2 * 5


def test_unrepresentative_sample_causes_a_warning(cli):
    corpus = write_corpus()
    write_annotated_corpus(
        corpus, [i for i, row in enumerate(corpus) if row["tone_prediction"] == "Rude"][:60]
    )
    assert "look picked by hand" in cli(ESTIMATE_FROM_COLUMN).out


def test_contiguous_sample_causes_a_warning(cli):
    write_annotated_corpus(write_corpus(), range(60))
    output = cli(ESTIMATE_FROM_COLUMN).out
    assert "one block of the file" in output and "For a paper" not in output


def write_two_group_corpus(is_annotated):
    """Write 2,000 rows, a fifth of them in group y, and return the `estimate` command for them."""
    rows = [
        {
            "text": f"t{index}",
            "prediction": "ab"[index % 2],
            "group": "y" if index % 10 < 2 else "x",
            "human": "ab"[index % 2] if is_annotated(index) else "",
        }
        for index in range(2000)
    ]
    write_csv("corpus.csv", rows)
    return f"{ESTIMATE_FROM_COLUMN} --by group"


@pytest.mark.parametrize(
    ("is_annotated", "expected_warning"),
    [
        (lambda index: index % 3 == 0 if index % 10 < 2 else index % 13 == 0, "unequal rates"),
        (lambda index: index < 200 and index != 6, "one block"),
    ],
)
def test_sampling_warning_replaces_the_sentence_in_json_and_csv(cli, is_annotated, expected_warning):
    command = write_two_group_corpus(is_annotated)
    assert cli.json(command)[0]["sentence"] is None
    assert expected_warning in cli(f"{command} --format csv").out


def test_systematic_sample_gets_a_sentence(cli):
    assert cli.json(write_two_group_corpus(lambda index: index % 7 == 0))[0]["sentence"]


def test_latex_omits_hints(cli):
    latex = cli(write_two_group_corpus(lambda index: index % 7 == 0), "--format", "latex").out
    assert "More annotations" not in latex and "For a paper" not in latex


def test_column_detection_ignores_case_and_separators(cli):
    rows = write_annotated_corpus(write_corpus(100), range(0, 100, 2))
    expected = cli.json(ESTIMATE_FROM_COLUMN)
    write_csv("corpus.csv", [{name.replace("_", " ").title(): row[name] for name in row} for row in rows])
    assert cli.json(ESTIMATE_FROM_COLUMN) == expected


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("estimate --data corpus.csv", "harness sample"),
        ("estimate --checked-column human", "--data"),
        (f"{ESTIMATE_FROM_COLUMN} --by year", "Correct --by"),
        (f"{ESTIMATE_FROM_COLUMN} --prediction-column human", "holds the model's labels"),
    ],
)
def test_missing_or_invalid_option_is_rejected(cli, command, expected_message):
    write_annotated_corpus(write_corpus(100), range(0, 100, 2))
    assert expected_message in cli.error(command)


def test_several_prediction_columns_require_a_choice(cli):
    write_annotated_corpus([row | {"topic_prediction": "x"} for row in write_corpus(100)], range(0, 100, 2))
    assert "Choose one with --prediction-column" in cli.error(ESTIMATE_FROM_COLUMN)


def test_corpus_without_predictions_is_rejected(cli):
    write_csv("corpus.csv", [{"text": "a", "human": "Rude"}])
    assert "harness predict" in cli.error(ESTIMATE_FROM_COLUMN)
