"""Everything that a run needs to resume exactly, as one safetensors file."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from ..checkpoint import CheckpointError, read_tensors, write_tensors
from .settings import RunSettings
from .trainer import Trainer

KIND = "dtwsr-training"


@dataclass
class RunState:
    """The metadata of a state file."""

    settings: RunSettings
    step: int = 0  # completed iterations, over all phases
    seconds: float = 0.0
    phase_index: int = 0
    phase_start_step: int = 0
    # The seed, and digests of the dataset and the initial weights. Releases up to 0.6 stored none.
    sources: dict[str, int | str] = field(default_factory=dict)


def write_state(path: Path, state: RunState, trainer: Trainer) -> None:
    tensors = trainer.networks.state_dict()
    for name, optimizer in trainer.optimizers.items():
        for index, slots in optimizer.state_dict()["state"].items():
            tensors |= {f"{name}/{index}/{slot}": value for slot, value in slots.items()}
    write_tensors(path, KIND, tensors, asdict(state) | {"settings": state.settings.to_json()})


def read_state(path: Path) -> tuple[RunState, dict[str, Tensor]]:
    """Return the metadata, and the tensors for `restore_trainer`.

    Raises:
        CheckpointError: The file is damaged or has settings that this release does not know.
    """
    tensors, fields = read_tensors(path, KIND)
    try:
        return RunState(RunSettings.from_json(fields.pop("settings")), **fields), tensors
    except (KeyError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"{path} has settings that this release cannot use ({error}). Update the pack, or "
            "start a new run from the run's model with --init."
        ) from error


def restore_trainer(trainer: Trainer, tensors: dict[str, Tensor]) -> None:
    """Load the networks and the optimizers' state, whose keys are `optimizer/index/slot`."""
    trainer.networks.load_state_dict({key: t for key, t in tensors.items() if "/" not in key})
    for key, tensor in tensors.items():
        if "/" in key:
            name, index, slot = key.split("/")
            optimizer = trainer.optimizers[name]
            parameter = optimizer.param_groups[0]["params"][int(index)]
            if tensor.shape == parameter.shape:
                # Fused AdamW reads its state in the parameter's memory format.
                tensor = torch.empty_like(parameter).copy_(tensor)
            optimizer.state[parameter][slot] = tensor.to(parameter.device)
