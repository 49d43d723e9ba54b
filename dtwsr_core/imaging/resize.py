"""Resizing and border padding of floating-point (B, C, H, W) images."""

from __future__ import annotations

import math
from functools import reduce
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

BICUBIC_RADIUS = 2  # in pixels of the smaller of the two sizes
BICUBIC_COEFFICIENT = -0.5  # Keys' parameter `a`, as in MATLAB and Pillow


class ResizeTaps(NamedTuple):
    """A resampling of one axis: output i is the sum over k of weights[k, i] * x[indices[k, i]]."""

    indices: Tensor
    weights: Tensor


def resize_bicubic(images: Tensor, height: int, width: int) -> Tensor:
    """Resize with MATLAB's and Pillow's kernel, antialiased when downscaling. Does not clamp."""
    if images.shape[-2:] == (height, width):
        return images
    return F.interpolate(images, (height, width), mode="bicubic", antialias=True)


def resize_bilinear(values: Tensor, height: int, width: int) -> Tensor:
    """Resize without overshoot, for bounds and weights."""
    return F.interpolate(values, (height, width), mode="bilinear")


def get_padded_indices(start: int, stop: int, length: int, wrap: bool = False) -> Tensor:
    """Map positions start..stop to indices in 0..length, by symmetric or circular padding."""
    return _fold_positions(torch.arange(start, stop), length, wrap)


def gather_pixels(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Return the pixels at the given indices, as (..., len(rows), len(columns))."""
    return images[..., rows[:, None], columns]


def resize_with_padding(images: Tensor, height: int, width: int) -> Tensor:
    """Apply `resize_bicubic` with symmetric padding, as MATLAB does."""
    indices, margins = [], []
    for old, new in zip(images.shape[-2:], (height, width), strict=True):
        # The padding covers the kernel, and is a whole number of pixels at both sizes.
        common = math.gcd(old, new)
        units = math.ceil(BICUBIC_RADIUS * common / min(old, new))
        padding = units * old // common
        indices.append(get_padded_indices(-padding, old + padding, old))
        margins.append(units * new // common)
    top, left = margins
    resized = resize_bicubic(gather_pixels(images, *indices), height + 2 * top, width + 2 * left)
    return resized[..., top:-top, left:-left]


def evaluate_cubic_kernel(offsets: Tensor) -> Tensor:
    """Return the weights of `resize_bicubic`'s kernel at `offsets` pixels from its center."""
    x, a = offsets.abs().clamp(max=BICUBIC_RADIUS), BICUBIC_COEFFICIENT
    return torch.where(x < 1, ((a + 2) * x - a - 3) * x * x + 1, a * (x - 1) * (x - 2) ** 2)


def compute_bicubic_taps(
    centers: Tensor, ratio: float, length: int, wrap: bool, device: torch.device
) -> ResizeTaps:
    """Return the taps of `resize_bicubic`'s kernel at arbitrary positions, such as in a tile.

    Args:
        centers: The output pixels' centers in input pixels, where pixel i spans i..i+1.
        ratio: Input pixels for each output pixel, 1 or more.
        length: The input's size on this axis.
        wrap: Whether the input is padded circularly, instead of symmetrically.
        device: The device of the result.
    """
    radius = BICUBIC_RADIUS * ratio
    positions = (centers - radius + 0.5).floor() + torch.arange(math.ceil(2 * radius))[:, None]
    weights = evaluate_cubic_kernel((positions + 0.5 - centers) / ratio)
    indices = _fold_positions(positions.long(), length, wrap)
    return ResizeTaps(indices.to(device), (weights / weights.sum(0)).float().to(device))


def resample_rows(images: Tensor, taps: ResizeTaps) -> Tensor:
    """Resample the second-to-last axis of `images`. Equal channels stay exactly equal."""
    images = images.contiguous()  # so that `index_select` copies whole rows
    terms = (
        images.index_select(-2, indices).mul_(weights[:, None])
        for indices, weights in zip(*taps, strict=True)
    )
    return reduce(Tensor.add_, terms)


def _fold_positions(positions: Tensor, length: int, wrap: bool) -> Tensor:
    if wrap:
        return positions % length
    folded = positions % (2 * length)
    return torch.minimum(folded, 2 * length - 1 - folded)
