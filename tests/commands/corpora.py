"""A synthetic model-labelled corpus with known true labels, and a simulated annotator for its sheets."""

import random

from tests.helpers import read_csv, write_csv


def write_corpus(row_count=600, path="corpus.csv"):
    """Write the corpus and return its rows.

    The prevalence of "Rude" is 10% on site a and 35% on site b. The model overpredicts it, and is less
    confident on its errors.
    """
    rng, rows = random.Random(0), []
    for index in range(row_count):
        site = "ab"[index % 2]
        true_label = "Rude" if rng.random() < (0.1 if site == "a" else 0.35) else "Not Rude"
        probability = rng.uniform(0.45, 1) if true_label == "Rude" else rng.uniform(0, 0.7)
        rows.append(
            {
                "text": f"comment {index}, ሰላም",
                "site": site,
                "truth": true_label,
                "tone_prediction": "Rude" if probability > 0.5 else "Not Rude",
                "tone_cause": "",
                "tone_prob_Rude": round(probability, 6),
                "tone_prob_Not Rude": round(1 - probability, 6),
            }
        )
    write_csv(path, rows)
    return rows


def sample_and_annotate(cli, corpus_rows, options="", size=100):
    """Draw sheet.csv from corpus.csv, fill in the true labels, and return the sheet's rows."""
    cli(f"sample --data corpus.csv --size {size} --output sheet.csv {options}")
    true_labels = {row["text"]: row["truth"] for row in corpus_rows}
    sheet = [
        row | {"your_label": true_labels[row["text"].removeprefix("'")]} for row in read_csv("sheet.csv")
    ]
    write_csv("sheet.csv", sheet)
    return sheet


def compute_true_prevalence(corpus_rows, label="Rude"):
    return sum(row["truth"] == label for row in corpus_rows) / len(corpus_rows)
