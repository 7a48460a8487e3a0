"""Saving and loading of a network's best weights, and of the checkpoint that training resumes from."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from harness.core.console import log_info
from harness.core.errors import RunAbortedError
from harness.core.files import write_atomically
from harness.core.hardware import select_device
from harness.training.network import Network

_WEIGHTS_FILENAME = "weights.safetensors"
_CHECKPOINT_FILENAME = "checkpoint.safetensors"


@dataclass
class TrainingState:
    """The progress of training. The field names are keys in a checkpoint, so they must not change."""

    step: int = 0
    loss: float = 0.0  # summed over this epoch's steps
    curve: list[dict[str, float]] = field(default_factory=list)  # one entry per completed epoch
    averaged: int = 0  # the number of this epoch's steps that are in `mean_weights`
    mean_weights: dict[str, Tensor] = field(default_factory=dict)

    @property
    def epochs_since_best(self) -> int:
        scores = [point["validation_macro_f1"] for point in self.curve]
        return len(scores) - 1 - scores.index(max(scores)) if scores else 0


def save_weights(network: Network, directory: Path) -> None:
    _save_tensors(directory / _WEIGHTS_FILENAME, network.state_dict())


def load_weights(network: Network, directory: Path) -> None:
    network.load_state_dict(load_file(directory / _WEIGHTS_FILENAME))
    network.to(select_device())


@dataclass(frozen=True)
class Checkpoint:
    """The file with the weights, optimizer states and `TrainingState` of unfinished training."""

    directory: Path
    network: Network
    optimizers: Sequence[torch.optim.Optimizer]

    def save(self, state: TrainingState) -> None:
        tensors = {f"network/{name}": tensor for name, tensor in self.network.state_dict().items()}
        tensors |= {f"mean/{name}": tensor for name, tensor in state.mean_weights.items()}
        for optimizer_index, optimizer in enumerate(self.optimizers):
            for parameter_index, moments in optimizer.state_dict()["state"].items():
                for name, value in moments.items():
                    tensors[f"{optimizer_index}/{parameter_index}/{name}"] = torch.as_tensor(value)
        state_fields = {name: value for name, value in vars(state).items() if name != "mean_weights"}
        _save_tensors(self.directory / _CHECKPOINT_FILENAME, tensors, {"state": json.dumps(state_fields)})

    def resume(self) -> TrainingState:
        """Restore the network and the optimizers, and return the saved state (default: a new one)."""
        path = self.directory / _CHECKPOINT_FILENAME
        if not path.exists():
            return TrainingState()
        tensors_by_prefix: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in load_file(path).items():
            prefix, _, name = key.partition("/")
            tensors_by_prefix[prefix][name] = tensor
        self.network.load_state_dict(tensors_by_prefix["network"])
        for optimizer_index, optimizer in enumerate(self.optimizers):
            moments: dict[int, dict[str, Any]] = defaultdict(dict)
            for key, tensor in tensors_by_prefix[str(optimizer_index)].items():
                parameter_index, _, name = key.partition("/")
                moments[int(parameter_index)][name] = tensor.item() if name == "step" else tensor
            optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
        with safe_open(path, "pt") as file:
            state = TrainingState(**json.loads(file.metadata()["state"]))
        state.mean_weights = {
            name: mean.to(self.network.device) for name, mean in tensors_by_prefix["mean"].items()
        }
        log_info(f"Resuming training from step {state.step:,}.")
        return state

    def remove(self) -> None:
        (self.directory / _CHECKPOINT_FILENAME).unlink(missing_ok=True)


def _save_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    cpu_tensors = {name: tensor.contiguous().cpu() for name, tensor in tensors.items()}
    with write_atomically(path) as temporary_path:
        try:
            save_file(cpu_tensors, temporary_path, metadata)
        except SafetensorError as error:
            raise RunAbortedError(
                f"Could not write {path} ({error}). Free some disk space and run the command again."
            ) from None
