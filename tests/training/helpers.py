"""Flags and readers that the training tests share."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from harness.training.model_store import resolve_model_directory
from tests.helpers import read_jsonl

FAST_TRAINING_FLAGS = "--learning-rate 0.01 --epochs 4 --batch-size 16 --dtype float32"


def resolve_model_argument(model, tiny_models):
    """Return the value of --model for a recipe's name, where "encoder" stands for a tiny encoder."""
    return tiny_models.create_encoder() if model == "encoder" else model


def read_probabilities(row):
    """Return the probabilities in the records of a run. `row` is the run's JSON output."""
    return np.array([record["probabilities"] for record in read_jsonl(Path(row["path"], "records.jsonl"))])


def read_sample_texts(row):
    return [sample["text"] for sample in read_jsonl(Path(row["path"], "samples.jsonl"))]


def get_model_directory(row):
    return resolve_model_directory(Path(row["path"]))


def read_model_json(row):
    return json.loads((get_model_directory(row) / "model.json").read_text())


def read_weights(row):
    """Return the tensors of the first classifier of a run's model."""
    return load_file(get_model_directory(row) / "0/weights.safetensors")


def read_validation_scores(row):
    """Return the validation macro-F1 of the task `tone` after each epoch."""
    return [point["validation_macro_f1"] for point in read_model_json(row)["training"]["tone"]["curve"]]
