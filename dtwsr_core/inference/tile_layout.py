"""The layout of equal, overlapping tiles along one axis, with weights that blend them."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..config import DTWSRConfig
from ..imaging.resize import ResizeTaps, compute_bicubic_taps, get_padded_indices

# Effective receptive field radii, in input pixels.
WINDOW_MARGIN = 12
REFINER_MARGIN = 16
GLOBAL_MARGIN_DIVISOR = 10  # with global attention, the margin is this fraction of the tile
MIN_TILE_MARGINS = 3  # a tile holds two margins and at least as much interior as one of them
MIN_BLEND_WEIGHT = 1e-6


class TileSpan(NamedTuple):
    """One tile along one axis."""

    source: Tensor  # indices of the input pixels that the tile reads
    cells: Tensor  # indices of the image's cells that it covers, which select the noise
    selection: slice | ResizeTaps  # crops or resamples the tile's result to `target`
    target: slice  # the output pixels where the tile's blend weight is positive
    weights: Tensor  # blend weights for `target`; over all tiles they sum to 1 at each pixel
    completed: slice  # the start of `target`, which no later tile overlaps


def get_tile_margin(config: DTWSRConfig) -> int:
    """Return half of the overlap between neighboring tiles, in input pixels."""
    if config.window:
        margin = REFINER_MARGIN if config.retouch_blocks else WINDOW_MARGIN
        return _round_up(margin, config.input_multiple)
    if config.view < MIN_TILE_MARGINS * config.input_multiple:
        return 0
    return _round_up(config.view // GLOBAL_MARGIN_DIVISOR, config.input_multiple)


def get_max_tile_size(config: DTWSRConfig, requested_size: int) -> int:
    """Return the smallest valid tile size >= `requested_size`, in input pixels.

    With global attention the only valid size is the training crop size, `config.view`.
    """
    if not config.window:
        return config.view
    minimum = MIN_TILE_MARGINS * get_tile_margin(config)
    return _round_up(max(requested_size, minimum), config.input_multiple)


def compute_tile_spans(
    length: int,
    output_length: int,
    config: DTWSRConfig,
    max_size: int,
    wrap: bool,
    device: torch.device,
) -> list[TileSpan]:
    """Cover an axis with tiles, in ascending order.

    Args:
        length: The input's size on this axis.
        output_length: The output's size, from `length` to `length * config.scale`.
        config: The model's config.
        max_size: A result of `get_max_tile_size`.
        wrap: Whether to pad both ends circularly, instead of the far end symmetrically.
        device: The device of the spans' tensors.
    """
    overlap, scale = 2 * get_tile_margin(config), config.scale
    padding = overlap // 2 if wrap else 0
    size, padded_starts = _place_tiles(length + 2 * padding, config, max_size)
    starts = [start - padding for start in padded_starts]

    # The centers of the output pixels, in input pixels.
    centers = (torch.arange(output_length, dtype=torch.float64) + 0.5) * (length / output_length)
    targets, weights, total = [], [], torch.zeros_like(centers)
    for start in starts:
        # The weight is 0 in the outer quarter of an overlap, and rises over its middle half.
        low = start + overlap / 4 if start > starts[0] else -math.inf
        high = start + size - overlap / 4 if start < starts[-1] else math.inf
        bounds = torch.searchsorted(centers, centers.new_tensor([low, high]))
        target = slice(*bounds.tolist())
        distances = torch.stack([centers[target] - low, high - centers[target]])
        weight = (2 * distances / overlap).clamp(MIN_BLEND_WEIGHT, 1).prod(0) if overlap else 1
        total[target] += weight
        targets.append(target)
        weights.append(weight)

    spans = []
    stops = [*(target.start for target in targets[1:]), output_length]
    for start, target, weight, stop in zip(starts, targets, weights, stops, strict=True):
        origin = start * scale
        selection: slice | ResizeTaps = slice(target.start - origin, target.stop - origin)
        if output_length != length * scale:
            ratio = length * scale / output_length
            selection = compute_bicubic_taps(
                centers[target] * scale - origin, ratio, size * scale, False, device
            )
        cells = torch.arange(size * scale // config.cell_size) + origin // config.cell_size
        if wrap:
            cells %= math.ceil(length * scale / config.cell_size)
        spans.append(
            TileSpan(
                source=get_padded_indices(start, start + size, length, wrap).to(device),
                cells=cells.to(device),
                selection=selection,
                target=target,
                weights=(weight / total[target]).float().to(device),
                completed=slice(target.start, stop),
            )
        )
    return spans


def _place_tiles(length: int, config: DTWSRConfig, max_size: int) -> tuple[int, list[int]]:
    """Return the size and the start positions of tiles that cover `length` input pixels.

    All start at multiples of `config.input_multiple`, so that their attention windows coincide.
    """
    overlap, length = 2 * get_tile_margin(config), _round_up(length, config.input_multiple)
    size = max_size
    if config.window:  # use the smallest size that needs no more tiles than `max_size` does
        count = max(math.ceil((length - overlap) / (max_size - overlap)), 1)
        size = _round_up((length + overlap * (count - 1)) / count, config.input_multiple)
    last = max(length - size, 0)
    return size, [*range(0, last, max(size - overlap, 1)), last]


def _round_up(value: float, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple
