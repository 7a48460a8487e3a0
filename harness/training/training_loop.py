"""The training loop of the neural classifiers, with early stopping on validation macro-F1."""

import math
import time
from collections.abc import Sequence
from itertools import batched

import numpy as np
import torch
from torch import Tensor, nn

from harness.core.console import ProgressBar, log_info
from harness.core.errors import RunAbortedError
from harness.core.hardware import select_device
from harness.core.serialization import create_rng
from harness.training.checkpoint import Checkpoint, TrainingState, load_weights, save_weights
from harness.training.classifier import ClassifierInputs, FitRequest
from harness.training.network import Network, TokenizedInputs

_BATCHES_PER_LENGTH_BUCKET = 50
_AVERAGED_STEPS_PER_EPOCH = 32
_MAX_GRADIENT_NORM = 1.0


def train_network(
    network: Network, embedding: nn.Module | None, request: FitRequest, learning_rate: float, epoch_count: int
) -> None:
    """Train `network`, and leave the best epoch's weights in it and in `request.output_directory`.

    Training resumes from a checkpoint in that directory, if there is one. `embedding` is the network's
    trainable token embedding, which gets sparse updates. `learning_rate` is the peak of the schedule.
    """
    config, device = request.config, select_device()
    network.to(device)
    train_tokens = network.tokenize(ClassifierInputs.from_split(request.train, request.context_fields))
    validation_tokens = network.tokenize(
        ClassifierInputs.from_split(request.validation, request.context_fields)
    )
    request.log["cut"] = train_tokens.report_truncation("training inputs")
    class_weights = [
        torch.as_tensor(request.compute_class_weights(task), dtype=torch.float32, device=device)
        for task in request.tasks
    ]
    optimizers = _create_optimizers(network, embedding, config.weight_decay)
    scaler = torch.amp.GradScaler(device.type, enabled=network.dtype == "float16")
    checkpoint = Checkpoint(request.output_directory, network, optimizers)
    state = checkpoint.resume()
    steps_per_epoch = math.ceil(len(request.train) / config.effective_batch_size)
    total_steps = steps_per_epoch * epoch_count
    averaging_interval = math.ceil(steps_per_epoch / _AVERAGED_STEPS_PER_EPOCH)
    last_checkpoint_time = time.monotonic()

    def accumulate_gradients(rows: list[int]) -> None:
        for start in range(0, len(rows), config.batch_size):
            micro_batch = rows[start : start + config.batch_size]
            with network.enter_autocast():
                logits = network(**train_tokens.collate(micro_batch, device))
            # The loss is weighted by the row count, since a step's last micro-batch can be smaller.
            loss = _compute_loss(request, micro_batch, logits, class_weights) * (len(micro_batch) / len(rows))
            scaler.scale(loss).backward()
            state.loss += loss.item()

    while state.step < total_steps and state.epochs_since_best < config.patience:
        epoch, completed_steps = divmod(state.step, steps_per_epoch)
        batches = _build_epoch_batches(train_tokens.lengths, config.effective_batch_size, request.seed, epoch)
        batches = batches[completed_steps:]
        network.train()
        title = f"{request.model}, epoch {epoch + 1} of {epoch_count}"
        with ProgressBar(title, sum(map(len, batches))) as progress:
            for rows in batches:
                # Seeding every step makes resumed training identical to uninterrupted training.
                torch.manual_seed(create_rng(request.seed, state.step).getrandbits(63))
                accumulate_gradients(rows)
                factor = _compute_learning_rate_factor(state.step, total_steps, config.warmup)
                _step_optimizers(optimizers, scaler, learning_rate * factor)
                state.step += 1
                if config.average_weights and state.step % averaging_interval == 0:
                    _update_mean_weights(network, state)
                mean_loss = state.loss / (state.step - epoch * steps_per_epoch)
                progress.advance(len(rows), f"loss {mean_loss:.3f}")
                is_checkpoint_due = time.monotonic() - last_checkpoint_time >= request.checkpoint_interval
                if is_checkpoint_due and rows is not batches[-1]:
                    checkpoint.save(state)
                    last_checkpoint_time = time.monotonic()
        _finish_epoch(network, request, validation_tokens, state, steps_per_epoch)
        if state.step < total_steps:
            checkpoint.save(state)
            last_checkpoint_time = time.monotonic()

    request.log["curve"] = state.curve
    load_weights(network, request.output_directory)
    checkpoint.remove()


def _finish_epoch(
    network: Network,
    request: FitRequest,
    validation_tokens: TokenizedInputs,
    state: TrainingState,
    steps_per_epoch: int,
) -> None:
    """Score the weights (their mean, with `average_weights`), and save them if they are the best so far."""
    if not math.isfinite(state.loss):
        raise RunAbortedError(f"Training {request.model} diverged. Lower --learning-rate.")
    _swap_with_mean_weights(network, state)
    probabilities = network.compute_probabilities(validation_tokens, request.kinds)
    macro_f1 = request.compute_validation_f1(dict(zip(request.tasks, probabilities, strict=True)))
    epoch, mean_loss = len(state.curve) + 1, state.loss / steps_per_epoch
    state.curve.append({"epoch": epoch, "loss": mean_loss, "validation_macro_f1": macro_f1})
    if state.epochs_since_best == 0:
        save_weights(network, request.output_directory)
    _swap_with_mean_weights(network, state)
    state.loss, state.averaged, state.mean_weights = 0.0, 0, {}
    log_info(f"{request.model}, epoch {epoch}: loss {mean_loss:.3f}, validation macro-F1 {macro_f1:.4f}")


def _update_mean_weights(network: Network, state: TrainingState) -> None:
    """Add the current weights to the epoch's running mean."""
    state.averaged += 1
    for name, weight in network.named_parameters():
        if name in state.mean_weights:
            state.mean_weights[name].lerp_(weight.data, 1 / state.averaged)
        else:
            state.mean_weights[name] = weight.data.clone()


def _swap_with_mean_weights(network: Network, state: TrainingState) -> None:
    """Swap the values in place, since the optimizers and cuDNN keep references to the weights' memory."""
    for name, mean in state.mean_weights.items():
        weight = network.get_parameter(name).data
        state.mean_weights[name] = weight.clone()
        weight.copy_(mean)


def _build_epoch_batches(lengths: Sequence[int], batch_size: int, seed: int, epoch: int) -> list[list[int]]:
    """Return shuffled batches of row indices, bucketed by length to minimize padding."""
    rng = np.random.default_rng([seed, epoch])
    shuffled_rows = rng.permutation(len(lengths)).tolist()
    order = []
    for bucket in batched(shuffled_rows, batch_size * _BATCHES_PER_LENGTH_BUCKET, strict=False):
        order += sorted(bucket, key=lengths.__getitem__)
    batch_starts = rng.permutation(range(0, len(order), batch_size))
    return [order[start : start + batch_size] for start in batch_starts]


def _compute_loss(
    request: FitRequest, rows: list[int], logits: Sequence[Tensor], class_weights: Sequence[Tensor]
) -> Tensor:
    """Return the mean of the tasks' losses. `logits` and `class_weights` have one entry per task."""
    train = request.train
    losses = [
        train.kinds[task].compute_loss(task_logits, train.gold[task].take(rows), task_weights)
        for task, task_logits, task_weights in zip(request.tasks, logits, class_weights, strict=True)
    ]
    return torch.stack(losses).mean()


def _compute_learning_rate_factor(step: int, total_steps: int, warmup_fraction: float) -> float:
    """Return the multiplier of a schedule with linear warmup, followed by linear decay to zero."""
    warmup_steps = warmup_fraction * total_steps
    if step < warmup_steps:
        return min(1.0, (step + 1) / warmup_steps)
    return (total_steps - step) / (total_steps - warmup_steps)


def _create_optimizers(
    network: Network, embedding: nn.Module | None, weight_decay: float
) -> list[torch.optim.Optimizer]:
    """Return AdamW for the dense weights, followed by SparseAdam for `embedding` where that is supported.

    The token embeddings are most of an encoder's weights, and a step updates few of them.
    """
    sparse_weights = []
    if type(embedding) is nn.Embedding and select_device().type in ("cpu", "cuda"):
        embedding.sparse = True
        sparse_weights.append(embedding.weight)
    sparse_ids = {id(weight) for weight in sparse_weights}
    dense_weights = [weight for weight in network.parameters() if id(weight) not in sparse_ids]
    parameter_groups = [
        {"params": [weight for weight in dense_weights if weight.ndim > 1], "weight_decay": weight_decay},
        {"params": [weight for weight in dense_weights if weight.ndim <= 1], "weight_decay": 0.0},
    ]
    optimizers: list[torch.optim.Optimizer] = [torch.optim.AdamW(parameter_groups, fused=True)]
    if sparse_weights:
        optimizers.append(torch.optim.SparseAdam(sparse_weights))
    return optimizers


def _step_optimizers(
    optimizers: Sequence[torch.optim.Optimizer], scaler: torch.amp.GradScaler, learning_rate: float
) -> None:
    """Clip the dense gradients, update all weights, and reset the gradients."""
    dense_optimizer = optimizers[0]
    scaler.unscale_(dense_optimizer)
    dense_weights = [weight for group in dense_optimizer.param_groups for weight in group["params"]]
    nn.utils.clip_grad_norm_(dense_weights, _MAX_GRADIENT_NORM)
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = learning_rate
        scaler.step(optimizer)
        optimizer.zero_grad()
    scaler.update()
