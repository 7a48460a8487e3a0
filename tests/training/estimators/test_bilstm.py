"""The BiLSTM recipes, on word embeddings and on a frozen encoder."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from harness.core.config import DataSpec, TrainingConfig
from harness.data.dataset import open_dataset
from harness.training.classifier import ClassifierInputs, FitRequest
from harness.training.estimators.bilstm import BiLstm, fit
from tests.helpers import create_toy_benchmark
from tests.training.helpers import FAST_TRAINING_FLAGS, read_probabilities, read_weights


@pytest.mark.parametrize("block_count", [0, 2])
def test_logits_do_not_depend_on_padding(block_count):
    network = BiLstm(["you", "fool"], 8, [2], 64, "float32", block_count)
    for weight in network.blocks.parameters():  # a new block is the identity, which would hide its mask
        torch.nn.init.normal_(weight, std=0.1)

    def compute_first_logits(texts):
        [logits] = network.compute_outputs(network.tokenize(ClassifierInputs(texts)), "")
        return logits[0].tolist()

    expected = compute_first_logits(["fool"])
    assert compute_first_logits(["fool", "you " * 20]) == pytest.approx(expected, abs=1e-5)


def test_word_vectors_initialize_embedding(cli):
    Path("v.vec").write_text("3 2\nFool 0.5 -1 \nሰላም 2 3\nunused 0 0\n", encoding="utf-8")
    [row] = cli.json(f"train --model bilstm --data {create_toy_benchmark()} --embeddings v.vec --epochs 1")
    distances = np.abs(read_weights(row)["embedding.weight"] - [2, 3]).max(axis=1)
    assert distances.min() < 0.01


@pytest.mark.parametrize(
    ("embeddings", "expected_cause"),
    [("cc.pt.300.vec", "There is no file cc.pt.300.vec"), ("toy/test.csv", "word vectors")],
)
def test_unreadable_word_vector_file_is_rejected(cli, embeddings, expected_cause):
    create_toy_benchmark()
    assert expected_cause in cli.error(f"train --model bilstm --data toy --embeddings {embeddings}")


@pytest.mark.parametrize(("model", "learning_rate"), [("bilstm", 0.01), ("bilstm-transformer", 0.002)])
def test_saved_model_on_encoder_reproduces_learned_probabilities(cli, tiny_models, model, learning_rate):
    # An untrained encoder's states identify a word, which determines `size`, but not a word's tone.
    data_flags = f"--data {create_toy_benchmark(60, 200, 60, two_tasks=True)} --task size"
    command = f"train --model {model} --embeddings {tiny_models.create_encoder()} {data_flags}"
    [row] = cli.json(f"{command} {FAST_TRAINING_FLAGS} --learning-rate {learning_rate}")
    [rerun] = cli.json(f"run --model {row['path']} {data_flags} --runs-dir elsewhere")
    assert row["tasks"]["size"]["macro_f1"] > 0.85
    assert read_probabilities(rerun) == pytest.approx(read_probabilities(row), abs=1e-5)


def test_caching_encoder_states_does_not_change_model(tiny_models):
    dataset = open_dataset(DataSpec(data=create_toy_benchmark(20, 60, 20)))
    test_inputs = ClassifierInputs.from_split(dataset.load_split("test"), ["title"])

    def fit_and_predict(directory, **cache_options):
        Path(directory).mkdir()
        request = FitRequest(
            model="bilstm",
            tasks=["tone"],
            train=dataset.load_split("train"),
            validation=dataset.load_split("validation"),
            context_fields=["title"],
            config=TrainingConfig(learning_rate=0.01, epochs=4, batch_size=16, dtype="float32"),
            seed=0,
            output_directory=Path(directory),
            embeddings=tiny_models.create_encoder(),
            **cache_options,
        )
        [probabilities] = fit(request).predict_proba(test_inputs, request.kinds)
        return probabilities

    expected = fit_and_predict("uncached", max_cache_bytes=0)
    assert fit_and_predict("cached") == pytest.approx(expected, abs=1e-3)


@pytest.fixture
def run_on_local_encoder(cli, tiny_models):
    shutil.copytree(tiny_models.create_encoder(), "encoder")
    create_toy_benchmark(20, 60, 20)
    command = f"train --model bilstm --embeddings encoder --data toy {FAST_TRAINING_FLAGS} --epochs 1"
    return cli.json(command, "--context", "title")[0]


def test_saved_model_has_no_encoder_weights(run_on_local_encoder):
    module_names = {name.partition(".")[0] for name in read_weights(run_on_local_encoder)}
    assert module_names == {"lstm", "dense", "heads"}


def test_modified_encoder_is_rejected(cli, run_on_local_encoder):
    Path("encoder/edited.txt").touch()
    message = cli.error(f"predict --model {run_on_local_encoder['path']} --data toy/test.csv")
    assert "has moved or changed" in message
