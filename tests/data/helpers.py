"""Test data and helpers for the tests of `harness.data`."""

from collections import Counter

from harness.core.config import DataSpec
from harness.data.dataset import open_dataset
from tests.helpers import make_comment_rows

LABELLED_ROWS = [{"text": row["text"], "label": row["label"]} for row in make_comment_rows(60)]
LABEL_COUNTS = {"kind": 40, "rude": 20}


def load_split(name, **spec_fields):
    return open_dataset(DataSpec(**spec_fields)).load_split(name)


def count_labels(cli, options):
    """Return the label counts that `harness data` reports for the only task, summed over the splits."""
    totals = Counter()
    for split in cli.json(f"data {options}"):
        [label_counts] = split["labels"].values()
        totals.update(label_counts)
    return dict(totals)
