"""Execution settings, and the tile and batch sizes that follow from them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..config import DTWSRConfig
from ..model.network import DTWSR
from ..model.patches import CHANNELS
from ..model.refiner import LUMA_CHANNELS

CPU_TILE_SIZE = 288  # larger tiles lose more to memory traffic than they save in overlap
DEVICE_TILE_SIZE = 544  # covers 1024 and 2048 pixels with 2 and 4 tiles
DEVICE_BATCH_PIXELS = 2 * DEVICE_TILE_SIZE**2  # enough work to hide the kernel launches
MIN_RETRY_TILE_SIZE = 16
DEFAULT_MEMORY_BYTES = 2 << 30
FLOAT_BYTES = 4


class TensorCounts(NamedTuple):
    """How many tensors of each kind a model call holds at its peak."""

    features: float  # of a stem, at the input resolution
    images: float  # RGB, at the output resolution
    tokens: float
    luma_features: float  # of the refiner, at the output resolution

    def get_bytes_per_pixel(self, config: DTWSRConfig) -> int:
        """Return their size in float32, for each input pixel."""
        token_types = 1 + sum(count for count, _ in config.bands)
        values = self.tokens * token_types * config.width * (config.scale / config.cell_size) ** 2
        values += self.features * config.stem_width + self.images * CHANNELS * config.scale**2
        if config.retouch_blocks:
            values += self.luma_features * LUMA_CHANNELS * config.scale**2
        return round(FLOAT_BYTES * values)


MAX_TENSOR_COUNTS = TensorCounts(features=4, images=12, tokens=16, luma_features=6)


@dataclass(frozen=True)
class Compute:
    """Execution settings. They change the result only by rounding and by tile borders.

    Raises:
        ValueError: `tile` is negative.
    """

    dtype: torch.dtype | None = None  # default: float16 on CUDA, otherwise float32
    tile: int = 0  # tile size in input pixels; 0 selects it from the device and `memory`
    memory: int | None = None  # device bytes to use; default: half of CUDA's free, otherwise 2 GB

    def __post_init__(self) -> None:
        if self.tile < 0:
            raise ValueError(f"tile is {self.tile}; give a size in pixels, or 0 for automatic.")


class TileLimits(NamedTuple):
    """Bounds on one model call, in input pixels."""

    tile_size: int
    batch_pixels: int  # over all tiles and frames; a single tile may exceed it
    may_widen: bool = False  # whether `tile_size` bounds only the height and the area

    def reduce_memory(self) -> TileLimits | None:
        """Return limits with half the batch, or else half the tile size, or None at the minimum."""
        if self.batch_pixels >= 2 * self.tile_size**2:
            return self._replace(batch_pixels=self.batch_pixels // 2)
        size = self.tile_size // 2
        return TileLimits(size, size**2) if self.tile_size > MIN_RETRY_TILE_SIZE else None


def select_tile_limits(models: Sequence[DTWSR], compute: Compute) -> TileLimits:
    """Return the fastest limits for the device of `models` that fit in `compute.memory`."""
    device, memory = models[0].bank.device, compute.memory
    if not memory:
        is_cuda = device.type == "cuda"
        memory = torch.cuda.mem_get_info(device)[0] // 2 if is_cuda else DEFAULT_MEMORY_BYTES
    bytes_per_pixel = max(MAX_TENSOR_COUNTS.get_bytes_per_pixel(model.config) for model in models)
    pixels = max(memory // bytes_per_pixel, 1)
    if device.type == "cpu":
        size = compute.tile or min(CPU_TILE_SIZE, math.isqrt(pixels))
        if not (config := models[-1].config).window:  # such a model has a fixed tile size
            size = config.view
        return TileLimits(size, min(size**2, pixels), may_widen=not compute.tile)
    size = compute.tile or min(DEVICE_TILE_SIZE, math.isqrt(pixels))
    return TileLimits(size, min(DEVICE_BATCH_PIXELS, pixels))
