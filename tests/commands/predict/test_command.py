from pathlib import Path

import pytest

import harness
from harness.data.readers import open_table
from harness.rendering.writers import TABLE_WRITERS
from harness.training.fitted_model import FittedModel
from tests.helpers import (
    create_toy_benchmark,
    make_comment_rows,
    parse_sample_index,
    read_csv,
    respond_with_gold_label,
    write_csv,
)
from tests.loopback import make_error_response

COMMENT_ROWS = make_comment_rows(25, 600)
GOLD_LABELS = [row["label"] for row in COMMENT_ROWS]


@pytest.fixture
def input_rows():
    """The rows of new.csv, whose cells a careless reader or writer would alter."""
    rows = [
        {"ref": f"00{index}", "Text": row["text"], "note": "=1+1"} for index, row in enumerate(COMMENT_ROWS)
    ]
    write_csv("new.csv", rows)
    return rows


@pytest.fixture
def trained_run(cli):
    return cli.json("train --model tfidf --data", create_toy_benchmark(train=90))[0]["path"]


@pytest.fixture
def prompted_command(input_rows):
    return (
        f"predict --model gpt-4o --labelled {create_toy_benchmark()} --shots 2 --select random "
        "--data new.csv --concurrency 1 --chunk-size 10"
    )


@pytest.fixture
def aborted_command(cli, server, prompted_command):
    """A command that got one invalid and 11 valid responses before the server returned status 401."""

    def respond(call):
        if len(server.calls) > 12:
            return make_error_response(401)
        return "Hm" if parse_sample_index(call.sample) == 600 else respond_with_gold_label(call)

    server.respond = respond
    cli(prompted_command, status=1)
    server.respond = respond_with_gold_label
    return prompted_command


def read_output_column(column):
    return [row[column] for row in read_csv("new-labelled.csv")]


@pytest.mark.parametrize("suffix", TABLE_WRITERS)
def test_output_appends_predictions_to_the_input_rows(cli, trained_run, input_rows, suffix):
    cli(f"predict --model {trained_run} --data new.csv --output out{suffix}")
    table = open_table(Path(f"out{suffix}"), ["text"])
    added_columns = [
        "tone_prediction",
        "tone_cause",
        "tone_prob_rude",
        "tone_prob_kind",
        "tone_seen_in_training",
    ]
    assert table.header == ["ref", "Text", "note", *added_columns]
    columns = table.read_columns(table.header)
    assert columns["ref"] == [row["ref"] for row in input_rows]
    assert columns["tone_prediction"] == GOLD_LABELS
    assert set(columns["note"]) == {"=1+1"}
    assert (b"'=1+1" in Path(table.name).read_bytes()) == (suffix in (".csv", ".tsv"))


@pytest.mark.parametrize("output", ["new.csv", "link.csv"])
def test_input_file_is_never_overwritten(cli, trained_run, input_rows, output):
    Path("link.csv").symlink_to("new.csv")
    assert "never overwritten" in cli.error(f"predict --model {trained_run} --data new.csv --output {output}")
    assert read_csv("new.csv") == input_rows


def test_trained_model_labels_a_single_text(cli, trained_run):
    assert cli.json(f"predict --model {trained_run} --text 'you idiot'")[0]["tone_prediction"] == "rude"


def test_prompted_model_labels_a_single_text(cli, server):
    server.respond = lambda call: "Other"
    assert cli.json("predict --model gpt-4o --task topic --text ሰላም") == [
        {"text": "ሰላም", "topic_prediction": "Other", "topic_cause": ""}
    ]


def test_trained_model_resumes_at_the_interrupted_chunk(cli, trained_run, input_rows, monkeypatch):
    predict_proba = FittedModel.predict_proba
    call_count = 0

    def interrupt_third_call(*arguments):
        nonlocal call_count
        call_count += 1
        if call_count == 3:
            raise KeyboardInterrupt
        return predict_proba(*arguments)

    monkeypatch.setattr(FittedModel, "predict_proba", interrupt_third_call)
    command = f"predict --model {trained_run} --data new.csv --chunk-size 10"
    cli(command, status=1)
    assert not Path("new-labelled.csv").exists()
    cli(command)
    assert call_count == 4
    assert len(read_csv("new-labelled.csv")) == 25


def test_dry_run_counts_requests_without_sending_them(cli, server, prompted_command):
    assert cli.json(prompted_command, "--dry-run")[0]["to_send"] == 25
    assert not server.calls


def test_aborted_command_writes_the_cause_of_each_missing_label(aborted_command):
    assert read_output_column("tone_cause") == ["no_label"] + [""] * 11 + ["failed"] * 13


def test_rerun_sends_only_the_failed_requests(cli, server, aborted_command):
    cli(aborted_command, "--max-cost", 0, status=1)
    cli(aborted_command, "--batch")
    assert sum(server.batches.sizes) == 13
    assert read_output_column("tone_prediction") == ["", *GOLD_LABELS[1:]]


def test_malformed_row_is_reported_before_any_request(cli, server, input_rows):
    Path("new.csv").write_text(Path("new.csv").read_text() + "a,b,c,d\n")
    message = cli.error(
        "predict --model gpt-4o --data new.csv --chunk-size 10 --labelled", create_toy_benchmark()
    )
    assert "row 27" in message
    assert not server.calls


def test_predictions_on_the_test_split_score_like_the_run(cli, trained_run):
    cli(f"predict --model {trained_run} --data toy/test.csv --output again.csv")
    run_record, file_record = cli.json(f"score {trained_run} again.csv")
    assert file_record["tasks"]["tone"]["confusion"] == run_record["tasks"]["tone"]["confusion"]


def test_each_prediction_column_is_scored_with_its_own_probabilities(cli):
    majority, tfidf = cli.json("train --model majority,tfidf --data", create_toy_benchmark())
    cli(f"predict --model {majority['path']} --data toy/test.csv --output once.csv")
    cli(f"predict --model {tfidf['path']} --data once.csv --output twice.csv")
    harness.predict(lambda _: "kind", data="twice.csv", labelled="toy", output="thrice.csv")

    def get_auroc(column):
        [record] = cli.json(f"score thrice.csv --data toy --prediction-column {column}")
        return record["tasks"]["tone"].get("auroc")

    assert get_auroc("tone_prediction") == 0.5
    assert get_auroc("tone_prediction_") == pytest.approx(tfidf["tasks"]["tone"]["auroc"]) != 0.5
    assert get_auroc("tone_prediction__") is None


@pytest.mark.parametrize(
    ("command", "name"),
    [("train --model tfidf --data", "~$mine.xlsx"), ("run --benchmark demo --model", "~nobody-here")],
)
def test_tilde_name_that_is_no_home_directory_gets_an_error_message(cli, command, name):
    assert name in cli.error(command, name)
