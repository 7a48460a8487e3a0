"""A training text is recognised with decomposed accents, and after it has passed through `predict`."""

import hashlib
import unicodedata

import numpy as np
import pytest

from harness.training.seen_texts import SeenTexts
from tests.helpers import make_comment_rows, write_csv

ROWS = [{"text": f"@user São João {row['text']}", "label": row["label"]} for row in make_comment_rows(80)]


def decompose(text):
    return unicodedata.normalize("NFD", text)


@pytest.mark.parametrize("file_name", ["data.csv", "decomposed.csv", "escaped.csv", "labelled.csv"])
def test_variants_of_training_rows_are_excluded(cli, file_name):
    [trained] = cli.json("train --model tfidf --data", write_csv("data.csv", ROWS))
    write_csv("decomposed.csv", [row | {"text": decompose(row["text"])} for row in ROWS])
    write_csv("escaped.csv", [row | {"text": f"'{row['text']}"} for row in ROWS])
    cli(f"predict --model {trained['path']} --data data.csv --output labelled.csv")
    [record] = cli.json(f"run --model {trained['path']} --data {file_name} --split all")
    assert (record["tasks"]["label"]["n"], record["left_out"]) == (16, 64)


@pytest.mark.parametrize("stored_key", ["@user são", decompose("@user são"), decompose("'@user são")])
def test_keys_of_older_models_match_every_variant(stored_key):
    hashes = np.frombuffer(hashlib.blake2b(stored_key.encode(), digest_size=8).digest(), "<u8")
    texts = ["@user São", decompose("@user São"), "'@user São", "@user Sao"]
    is_seen = SeenTexts(hashes, hashes[:0]).compute_seen_mask(texts, with_validation=True)
    assert is_seen.tolist() == [True, True, True, False]


def test_older_key_with_a_leading_quote_still_matches():
    hashes = np.frombuffer(hashlib.blake2b(b"'tis so", digest_size=8).digest(), "<u8")
    assert SeenTexts(hashes, hashes[:0]).compute_seen_mask(["'Tis so"], with_validation=True).all()


def test_output_of_predict_hits_the_cache(cli, server):
    rows = [*ROWS[:8], {"text": "'@user quoted' n8", "label": "kind"}]
    server.respond = lambda call: "kind"
    write_csv("data.csv", rows)
    cli("predict --model gpt-4o --labelled data.csv --data data.csv --output labelled.csv")
    server.calls.clear()
    cli("predict --model gpt-4o --labelled data.csv --data labelled.csv --output again.csv")
    assert server.calls == []
