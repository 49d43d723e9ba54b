"""Sinusoidal timestep and position embeddings."""

from __future__ import annotations

import torch
from torch import Tensor

from ..config import DTWSRConfig

MAX_PERIOD = 10_000


def get_sinusoidal_embedding(values: Tensor, width: int) -> Tensor:
    """Return the embedding of `values`, with shape (*values.shape, width)."""
    frequencies = MAX_PERIOD ** -(torch.arange(width // 2, device=values.device) / (width // 2))
    angles = values[..., None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


def get_position_embedding(
    rows: int, columns: int, config: DTWSRConfig, device: torch.device
) -> Tensor:
    """Return each token's embedding of (level, sub-band, row, column).

    The shape is (rows, columns, token types, width), with types [input, low band, high bands].
    """
    # The input is (0, 0), the low band (levels, 0), and high bands count down from (levels, 1).
    high_index = torch.arange(-2, 3 * config.levels, device=device)
    level = (config.levels - high_index.clamp(min=0) // 3).where(high_index > -2, 0)
    band = (high_index % 3 + 1).where(high_index >= 0, 0)
    row = torch.arange(rows, device=device)[:, None, None]
    column = torch.arange(columns, device=device)[:, None]
    coordinates = level, band, row, column
    parts = [
        get_sinusoidal_embedding(coordinate, config.width // len(coordinates))
        for coordinate in coordinates
    ]
    return torch.cat([part.expand(rows, columns, len(band), -1) for part in parts], dim=-1)
