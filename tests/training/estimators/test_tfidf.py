"""The `tfidf` and `tfidf-nb` recipes, compared with scikit-learn."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import MultinomialNB

from harness.data.ngrams import count_word_ngrams, stack_tfidf_features
from harness.training.classifier import ClassifierInputs
from harness.training.estimators import tfidf
from harness.training.estimators.tfidf_nb import fit_naive_bayes_weighting
from tests.helpers import create_multilabel_benchmark, create_toy_benchmark, make_comment_rows, write_csv
from tests.training.helpers import get_model_directory, read_model_json, read_probabilities


def test_tfidf_probabilities_match_scikit_learn(cli):
    """The benchmark's first label is in no training row, so its probability must be 0."""
    benchmark_file = create_toy_benchmark(train=90) / "benchmark.toml"
    benchmark_file.write_text(benchmark_file.read_text().replace('["rude"', '["unseen", "rude"'))
    [run] = cli.json("train --model tfidf --data toy --offsets none --class-weights none")
    weightings = tfidf.load(get_model_directory(run) / "0").weightings

    def compute_features(rows):
        inputs = ClassifierInputs([row["text"] for row in rows])
        return stack_tfidf_features(weightings, tfidf.count_ngrams(inputs))

    train_rows = make_comment_rows(90, 100_000)
    c_value = read_model_json(run)["training"]["tone"]["C"]["tone"]
    reference = LogisticRegression(alpha=1 / c_value)
    reference.fit(compute_features(train_rows), [row["label"] == "kind" for row in train_rows])
    expected = np.pad(reference.predict_proba(compute_features(make_comment_rows(30))), [(0, 0), (1, 0)])
    assert read_probabilities(run) == pytest.approx(expected, abs=1e-3)


def test_naive_bayes_weights_match_scikit_learn():
    """The third label is in no row, so it must not affect the weights."""
    counts = count_word_ngrams(row["text"] for row in make_comment_rows(90))
    is_rude = np.arange(90) % 3 == 0
    weighting = fit_naive_bayes_weighting(counts, np.stack([is_rude, ~is_rude, np.zeros(90, bool)], axis=1))
    reference = MultinomialNB(alpha=0.3).fit(counts[:, weighting.features] > 0, is_rude)
    expected = np.abs(reference.feature_log_prob_[1] - reference.feature_log_prob_[0])
    assert weighting.idf == pytest.approx(expected, abs=1e-5)


def test_tfidf_nb_learns_multi_label_task(cli):
    [run] = cli.json(f"train --model tfidf-nb --benchmark {create_multilabel_benchmark(200)}")
    assert run["score"] > 0.9


def test_tfidf_nb_learns_with_context_that_has_no_words(cli):
    create_toy_benchmark()
    write_csv("toy/train.csv", [row | {"title": "."} for row in make_comment_rows(90, 500)])
    assert cli.json("train --model tfidf-nb --data toy --context title")[0]["score"] > 0.9
