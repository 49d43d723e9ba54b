"""Checkpoint files: safetensors, with the config and a format version in the metadata."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from .atomic_write import atomic_write
from .config import DTWSRConfig
from .model.network import DTWSR

FORMAT_VERSION = 1
MAX_CONFIG_VALUE = 1 << 14  # far above any real size or count
BUNDLED = {
    scale: Path(__file__).parent / "weights" / f"dtwsr-{scale}x.safetensors" for scale in (2, 4)
}


class CheckpointError(ValueError):
    """A checkpoint cannot be loaded. The message names the file, the cause and the remedy."""


def resolve_model_path(name: str) -> Path:
    """Return the path of the bundled model called `name` (such as dtwsr-4x), or `Path(name)`."""
    return {path.stem: path for path in BUNDLED.values()}.get(name, Path(name))


def save_model(model: DTWSR, path: str | Path) -> None:
    """Write the weights and the config of `model` to `path` atomically."""
    write_tensors(Path(path), "dtwsr", model.state_dict(), {"config": asdict(model.config)})


def load_model(path: str | Path) -> DTWSR:
    """Load a checkpoint that `save_model` wrote.

    Returns:
        The model on the CPU in float32, in eval mode and with gradients disabled.

    Raises:
        CheckpointError: The file is missing, damaged, of another kind or of a newer format.
    """
    tensors, fields = read_tensors(Path(path), "dtwsr")
    try:
        config = _parse_config(fields["config"], tensors)
        with torch.random.fork_rng(devices=[]):  # preserve the caller's RNG state
            model = DTWSR(config, tensors["bank"].float())
        model.load_state_dict(tensors)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise CheckpointError(
            f"{path}: its tensors and config do not match a DTWSR model. "
            f"Get a fresh copy of the file. ({str(error)[:300]})"
        ) from error
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise CheckpointError(f"{path}: some weights are NaN or infinite. Use an earlier save.")
    return model.eval().requires_grad_(False)


def _parse_config(values: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> DTWSRConfig:
    """Return the config if it describes exactly `tensors`, without allocating its model."""
    for name, value in dict(values).items():
        limit = len(tensors) if name.endswith("_blocks") else MAX_CONFIG_VALUE
        if not isinstance(value, str) and not value <= limit:
            raise ValueError(f"{name}={value} exceeds {limit}")
    config = DTWSRConfig(**values)
    with torch.device("meta"):
        expected = DTWSR(config, tensors["bank"]).state_dict()
    for name in sorted(expected.keys() | tensors.keys()):
        if name not in expected or name not in tensors:
            raise ValueError(f"tensor {name} is {'missing' if name in expected else 'unexpected'}")
        if (shape := tensors[name].shape) != expected[name].shape:
            raise ValueError(f"{name} is {tuple(shape)}, expected {tuple(expected[name].shape)}")
    return config


def describe_model(path: Path) -> str:
    """Return a checkpoint's parameter count, file size and config as lines of text."""
    model = load_model(path)
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    lines = [f"{parameter_count:,} parameters, {path.stat().st_size / 1e6:.1f} MB"]
    lines += [f"{name}={value}" for name, value in asdict(model.config).items()]
    return "\n  ".join([str(path), *lines])


def write_tensors(
    path: Path, kind: str, tensors: Mapping[str, Tensor], fields: Mapping[str, Any]
) -> None:
    """Write `tensors` atomically, with `kind` and the JSON-encoded `fields` in the metadata."""
    metadata = {"kind": kind, "format_version": str(FORMAT_VERSION), "fields": json.dumps(fields)}
    contiguous = {name: tensor.detach().contiguous() for name, tensor in tensors.items()}
    with atomic_write(path) as temporary_path:
        # safetensors.torch.save_file would ignore the umask.
        temporary_path.write_bytes(safetensors.torch.save(contiguous, metadata))


def read_tensors(path: Path, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the `tensors` and `fields` that `write_tensors` stored under this `kind`.

    Raises:
        CheckpointError: The file is missing, damaged, of another kind or of a newer format.
    """
    if not path.is_file():
        raise CheckpointError(f"{path}: no such file. Check the name, or restore the file.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("kind") != kind:
                raise CheckpointError(
                    f"{path} is not a {kind} file. DTWSR loads the model.safetensors that "
                    "`dtwsr train` writes; ESRGAN and other upscalers need their own loader."
                )
            if int(metadata["format_version"]) > FORMAT_VERSION:
                raise CheckpointError(
                    f"{path} has format version {metadata['format_version']}, and this release "
                    f"reads up to {FORMAT_VERSION}. Update the pack."
                )
            # Clone, so that no memory map keeps the file open.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            return tensors, json.loads(metadata["fields"])
    except (safetensors.SafetensorError, KeyError, json.JSONDecodeError) as error:
        raise CheckpointError(
            f"{path} is truncated or is not a safetensors file (pickles such as .pth are never "
            f"loaded). Get a fresh copy. ({error})"
        ) from error
