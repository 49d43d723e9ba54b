"""Pseudorandom tensors seeded by their names. The golden files were computed from these values."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

VECTOR_STANDARD_DEVIATION = 0.1


def make_normal(name: str, shape: Sequence[int]) -> Tensor:
    """Return float32 standard normal samples, seeded by the CRC-32 of `name`."""
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    return torch.from_numpy(values).float()


def make_parameter(name: str, shape: Sequence[int]) -> Tensor:
    """Return a weight with variance 1 / fan-in, a norm scale near 1, or a bias near 0."""
    if len(shape) > 1:
        return make_normal(name, shape) / math.sqrt(math.prod(shape[1:]))
    mean = 1.0 if name.endswith(".weight") else 0.0
    return VECTOR_STANDARD_DEVIATION * make_normal(name, shape) + mean


def make_weights(module: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    """Return a state dict for `module`. `prefix` is added to the keys and does not affect seeds."""
    return {
        prefix + name: make_parameter(name, tensor.shape)
        for name, tensor in module.state_dict().items()
    }
