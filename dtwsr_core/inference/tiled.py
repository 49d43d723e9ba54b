"""Tiled inference with one model, entirely on the model's device.

Tiles run in row-major order and are blended by overlap-add. Each one completes a block of the
output, so only the overlaps with later tiles stay in memory.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from ..imaging.resize import ResizeTaps, gather_pixels, resample_rows
from ..model.network import DTWSR
from ..model.patches import CHANNELS
from .compute import TileLimits
from .planes import PlaneGroup
from .sampler import sample_images
from .tile_layout import TileSpan, compute_tile_spans, get_max_tile_size

MAX_BATCH_SIZE = 256
NOISE_PERIOD = 512  # output pixels; the noise repeats, so that its cost does not grow


class PassSettings(NamedTuple):
    """The arguments of `upscale` that a pass depends on."""

    wrap: tuple[bool, bool]  # whether the rows and the columns are periodic
    limits: TileLimits
    detail: float
    seed: int
    dtype: torch.dtype | None


class Block(NamedTuple):
    """A finished rectangle of the output."""

    rows: slice
    columns: slice
    pixels: Tensor  # float32 (F, planes, h, w) in 0..1


class TiledPass:
    """One model's pass over frames of one size.

    Args:
        model: The network.
        size: The input's (H, W).
        output_size: At most `size` times the model's scale. Each tile is downscaled to match.
        settings: The remaining arguments.

    Attributes:
        tile_count: The tiles in one frame.
        tile_pixels: The input pixels in one tile.
        batch_size: The tiles that one model call takes, over all frames.
    """

    def __init__(
        self, model: DTWSR, size: Sequence[int], output_size: Sequence[int], settings: PassSettings
    ) -> None:
        config, device = model.config, model.bank.device
        wrap, limits, detail, seed, dtype = settings
        self.model, self.output_size, self.detail = model, output_size, detail
        self.dtype = dtype or (torch.float16 if device.type == "cuda" else torch.float32)
        max_size = get_max_tile_size(config, limits.tile_size)
        self.rows = compute_tile_spans(size[0], output_size[0], config, max_size, wrap[0], device)
        if limits.may_widen:  # fewer, wider tiles of the same area have less overlap
            max_size = get_max_tile_size(config, max_size**2 // len(self.rows[0].source))
        self.columns = compute_tile_spans(
            size[1], output_size[1], config, max_size, wrap[1], device
        )
        self.tile_count = len(self.rows) * len(self.columns)
        self.tile_pixels = len(self.rows[0].source) * len(self.columns[0].source)
        self.batch_size = min(max(limits.batch_pixels // self.tile_pixels, 1), MAX_BATCH_SIZE)

        self.noise = torch.empty(0)
        if detail or model.draft is None:  # a base predictor reads no noise
            period = [
                math.ceil(min(n * config.scale, NOISE_PERIOD) / config.cell_size) for n in size
            ]
            shape = (*period, CHANNELS * config.cell_size**2)
            self.noise = _generate_noise(shape, len(config.timesteps), seed).to(device)

    def iterate_blocks(self, pixels: Tensor, groups: list[PlaneGroup]) -> Iterator[Block]:
        """Upscale the planes `pixels` (F, planes, H, W), and yield one block for each tile."""
        results = self._iterate_tile_results(pixels, groups)
        bottom_overlaps: list[Tensor | None] = [None] * len(self.columns)
        for row in self.rows:
            right_overlap = None
            for index, column in enumerate(self.columns):
                tile = _select_rows(_select_rows(next(results), row).mT, column).mT
                tile = tile * torch.outer(row.weights, column.weights)
                tile, right_overlap = _add_overlap(tile, right_overlap, column, -1)
                tile, bottom_overlaps[index] = _add_overlap(tile, bottom_overlaps[index], row, -2)
                yield Block(row.completed, column.completed, tile.clamp_(0, 1))

    def _iterate_tile_results(self, pixels: Tensor, groups: list[PlaneGroup]) -> Iterator[Tensor]:
        tiles = list(product(self.rows, self.columns))
        tiles_per_call = max(self.batch_size // len(pixels), 1)
        for start in range(0, len(tiles), tiles_per_call):
            batch = tiles[start : start + tiles_per_call]
            inputs = torch.stack([gather_pixels(pixels, r.source, c.source) for r, c in batch])
            results = [self._upscale_group(inputs, batch, group) for group in groups]
            yield from torch.cat(results, dim=2) if len(results) > 1 else results[0]

    def _upscale_group(
        self, inputs: Tensor, tiles: list[tuple[TileSpan, TileSpan]], group: PlaneGroup
    ) -> Tensor:
        """Map `inputs` (tiles, F, planes, h, w) to the group's (tiles, F, 1 or 3, H, W)."""
        detail = self.detail if group.is_color else 0

        def get_noise(index: int) -> Tensor:
            field = self.noise[index]
            rows = torch.stack([row.cells for row, _ in tiles]) % field.shape[0]
            columns = torch.stack([column.cells for _, column in tiles]) % field.shape[1]
            noise = field[rows[:, :, None], columns[:, None]]
            return noise[:, None].expand(*inputs.shape[:2], -1, -1, -1).flatten(0, 1)

        images = inputs[:, :, group.channels].flatten(0, 1).expand(-1, CHANNELS, -1, -1)
        is_float32 = self.dtype == torch.float32
        with nullcontext() if is_float32 else torch.autocast(inputs.device.type, self.dtype):
            estimates = sample_images(
                self.model,
                images.contiguous(),
                get_noise,
                need_first=detail < 1,
                need_last=detail > 0,
            )
        results = estimates[0].lerp(estimates[1], detail) if 0 < detail < 1 else estimates[0]
        results = torch.unflatten(results, 0, inputs.shape[:2])
        gray = results.mean(2, keepdim=True)
        return gray if group.is_gray is None else results.lerp_(gray, group.is_gray)


@lru_cache(maxsize=2)  # ComfyUI's stock node makes one call for each of its own tiles
def _generate_noise(shape: tuple[int, ...], count: int, seed: int) -> Tensor:
    """Return (count, *shape) from the CPU's generator, so that every device gets equal noise."""
    generator = torch.Generator().manual_seed(seed % 2**64)
    return torch.stack([torch.randn(shape, generator=generator) for _ in range(count)])


def _select_rows(tile: Tensor, span: TileSpan) -> Tensor:
    if isinstance(span.selection, ResizeTaps):
        return resample_rows(tile, span.selection)
    return tile[..., span.selection, :]


def _add_overlap(
    tile: Tensor, overlap: Tensor | None, span: TileSpan, dim: int
) -> tuple[Tensor, Tensor]:
    """Add the previous tile's `overlap`, and split into the completed part and the next overlap."""
    if overlap is not None:
        tile.narrow(dim, 0, overlap.shape[dim]).add_(overlap)
    completed, remainder = tile.tensor_split([span.completed.stop - span.completed.start], dim)
    return completed, remainder.clone()  # a view would keep the whole tile in memory
