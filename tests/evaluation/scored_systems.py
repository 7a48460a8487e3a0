"""Prediction files and output accessors for the tests of metrics, slices and rankings."""

import csv
import io

from tests.helpers import create_toy_benchmark, make_toy_labels, write_prediction_file


def create_two_prediction_files():
    """Create the benchmark `toy` and two systems in the directory `p`.

    `geez` misclassifies a third of the Ge'ez samples, which have odd indices. `good` has one error.
    """
    create_toy_benchmark(120)
    write_prediction_file("p/geez.json", make_toy_labels(120, range(1, 40, 2)))
    write_prediction_file("p/good.json", make_toy_labels(120, [0]))


def get_tone_scores(record):
    return record["tasks"]["tone"]


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text)))
