"""Pyramid patches: the patch size doubles at each finer level, so all sub-bands share one grid.

A cell is the square of output pixels that one patch describes. A packed spectrum is
(B, rows, columns, 3 * cell_size**2): for each cell, its patch of every sub-band, low band first.
"""

from __future__ import annotations

import math

import torch
from einops import rearrange
from torch import Tensor

from ..config import DTWSRConfig

CHANNELS = 3


def pack_spectrum(bands: list[Tensor], config: DTWSRConfig) -> Tensor:
    """Convert the result of `compute_dwt2` to a packed spectrum."""
    patches = [
        rearrange(group, "b k c (h p) (w q) -> b h w (k c p q)", p=size, q=size)
        for group, (_, size) in zip(bands, config.bands, strict=True)
    ]
    return torch.cat(patches, dim=-1)


def unpack_spectrum(spectrum: Tensor, config: DTWSRConfig) -> list[Tensor]:
    """Invert `pack_spectrum`."""
    return [
        rearrange(group, "b h w k (c p q) -> b k c (h p) (w q)", p=size, q=size)
        for group, (_, size) in zip(split_by_level(spectrum, config), config.bands, strict=True)
    ]


def split_by_level(spectrum: Tensor, config: DTWSRConfig) -> list[Tensor]:
    """Return views (B, rows, columns, sub-bands, patch values), the low band first."""
    shapes = [(count, CHANNELS * size * size) for count, size in config.bands]
    groups = spectrum.split([math.prod(shape) for shape in shapes], dim=-1)
    return [group.unflatten(-1, shape) for group, shape in zip(groups, shapes, strict=True)]


def patchify(features: Tensor, patch_size: int) -> Tensor:
    """Convert (B, C, H, W) to (B, rows, columns, patch_size**2 * C)."""
    return rearrange(features, "b c (h p) (w q) -> b h w (p q c)", p=patch_size, q=patch_size)


def compute_neighborhood_median(spectrum: Tensor) -> Tensor:
    """Return each coefficient's separable median over 3x3 cells, with reflected borders.

    A feature that is one row or one column of cells wide does not affect the result.
    """
    for axis in 1, 2:
        last = spectrum.shape[axis] - 1
        indices = torch.arange(last + 1, device=spectrum.device)
        before = spectrum.index_select(axis, (indices - 1).abs().clamp(max=last))
        after = spectrum.index_select(axis, (last - (last - indices - 1).abs()).clamp(min=0))
        # Unlike `clamp`, `maximum` and `minimum` split the gradient at a tie. A zero-initialized
        # model has only ties, and would otherwise get no gradient.
        spectrum = spectrum.maximum(before.minimum(after)).minimum(before.maximum(after))
    return spectrum
