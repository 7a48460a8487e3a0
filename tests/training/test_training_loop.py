"""Mixed precision, gradient accumulation, checkpoints, weight averaging and early stopping."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from tests.helpers import create_toy_benchmark
from tests.training.helpers import (
    FAST_TRAINING_FLAGS,
    read_model_json,
    read_probabilities,
    read_validation_scores,
    read_weights,
    resolve_model_argument,
)

STEPS_PER_EPOCH = 5  # of 80 training rows in batches of 16


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_encoder_learns_in_mixed_precision(cli, tiny_models, dtype):
    create_toy_benchmark(30, 300, 30)
    command = f"train --model {tiny_models.create_encoder()} --data toy {FAST_TRAINING_FLAGS} --dtype {dtype}"
    assert cli.json(command)[0]["score"] > 0.9


def test_gradient_accumulation_equals_one_larger_batch(cli, monkeypatch):
    # Dropout masks are drawn per micro-batch, so they would differ between the runs.
    monkeypatch.setattr(torch.nn.Dropout, "forward", lambda _, values: values)
    # The last step has 11 rows, in micro-batches of 8 and 3.
    command = f"train --model bilstm --data {create_toy_benchmark(9, 27, 9)} --epochs 1 --offsets none"

    def train_with_flags(flags):
        return read_probabilities(cli.json(f"{command} {flags}")[0])

    expected = train_with_flags("--batch-size 16")
    assert train_with_flags("--batch-size 8 --accumulate 2") == pytest.approx(expected, abs=1e-5)
    assert train_with_flags("--batch-size 8") != pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("model", "flags"), [("bilstm", "--batch-size 8 --accumulate 2"), ("encoder", "--average-weights")]
)
def test_interrupted_training_resumes_to_same_model(cli, tiny_models, model, flags):
    create_toy_benchmark(20, 80, 20)
    model_argument = resolve_model_argument(model, tiny_models)
    command = f"train --model {model_argument} --data toy {FAST_TRAINING_FLAGS} --patience 9 {flags}"
    [uninterrupted_run] = cli.json(command, "--runs-dir", "uninterrupted")
    step_count = 0
    expected_step_count = 4 * STEPS_PER_EPOCH + 1  # only the interrupted step is repeated

    def interrupt_eighth_step(optimizer, *_):
        nonlocal step_count
        if isinstance(optimizer, torch.optim.AdamW):
            step_count += 1
            if step_count == 8:
                raise KeyboardInterrupt

    with register_optimizer_step_pre_hook(interrupt_eighth_step):
        cli(command, "--checkpoint-interval", 0, status=1)
        [resumed_run] = cli.json(command)
        assert step_count == expected_step_count
        assert read_model_json(resumed_run)["training"] == read_model_json(uninterrupted_run)["training"]
        cli(command)
        assert step_count == expected_step_count


def train_and_record_embeddings(cli, flags=""):
    """Return the output of a BiLSTM run of two epochs, and its embedding weights after each step."""
    embeddings_by_step = []

    def record_embeddings(optimizer, *_):
        if isinstance(optimizer, torch.optim.SparseAdam):
            embeddings_by_step.append(optimizer.param_groups[0]["params"][0].detach().numpy().copy())

    create_toy_benchmark(20, 80, 20)
    with register_optimizer_step_post_hook(record_embeddings):
        [row] = cli.json(f"train --model bilstm --data toy {FAST_TRAINING_FLAGS} --epochs 2 {flags}")
    return row, embeddings_by_step


def test_averaged_weights_are_mean_of_best_epoch(cli):
    row, embeddings_by_step = train_and_record_embeddings(cli, "--average-weights")
    first_step = STEPS_PER_EPOCH * np.argmax(read_validation_scores(row))
    expected = np.mean(embeddings_by_step[first_step : first_step + STEPS_PER_EPOCH], axis=0)
    assert read_weights(row)["embedding.weight"] == pytest.approx(expected, abs=1e-6)


def test_weight_averaging_does_not_change_optimizer_steps(cli):
    averaged_run, averaged_steps = train_and_record_embeddings(cli, "--average-weights")
    plain_run, plain_steps = train_and_record_embeddings(cli)
    assert averaged_run["path"] != plain_run["path"]
    assert len(plain_steps) == 2 * STEPS_PER_EPOCH
    assert np.array_equal(averaged_steps, plain_steps)


def test_early_stopping_keeps_best_epoch(cli):
    create_toy_benchmark(20, 200, 40)
    [row] = cli.json("train --model bilstm --data toy --epochs 30 --patience 2 --split validation")
    scores = read_validation_scores(row)
    best_epoch = scores.index(max(scores)) + 1
    assert len(scores) == best_epoch + 2 < 30
    assert row["score"] == pytest.approx(max(scores))


def test_report_shows_validation_curve(cli):
    cli(f"train --model bilstm --data {create_toy_benchmark()} --epochs 2 --split validation")
    cli("report")
    assert "Validation macro-F1" in Path("report.html").read_text(encoding="utf-8")
