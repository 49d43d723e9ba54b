"""The sequence of model passes that takes a chunk of frames to the output size."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..imaging.resize import compute_bicubic_taps, resample_rows
from ..model.network import DTWSR
from .planes import Planes
from .scaling import get_output_size
from .tiled import Block, PassSettings, TiledPass


def build_passes(
    models: Sequence[DTWSR], size: Sequence[int], output_size: Sequence[int], settings: PassSettings
) -> list[TiledPass]:
    """Return a pass for each of `models`, from `size` to `output_size`."""
    passes = []
    for model in models[:-1]:
        native_size = get_output_size(size, model.config.scale)
        # Only the last pass adds texture, because a later pass would magnify it.
        passes.append(TiledPass(model, size, native_size, settings._replace(detail=0)))
        size = native_size
    return passes + [TiledPass(model, size, output_size, settings) for model in models[-1:]]


def split_frames(frames: range, passes: Sequence[TiledPass]) -> Iterator[range]:
    """Split `frames` into chunks that fit in one model call, or else into single frames.

    The last chunk overlaps the one before it if necessary, so that all have one length. Kernels
    round differently at different batch sizes, which would make equal frames unequal.
    """
    capacity = min((each.batch_size // each.tile_count for each in passes), default=1)
    length = math.ceil(len(frames) / math.ceil(len(frames) / max(capacity, 1)))
    last_start = frames.stop - length
    for start in *range(frames.start, last_start, length), last_start:
        yield range(start, start + length)


def run_passes(
    passes: Sequence[TiledPass], planes: Planes, output_size: Sequence[int], wrap: Sequence[bool]
) -> Iterator[tuple[float, Block | None]]:
    """Yield (completed fraction, block) after each tile. Only the last pass yields its blocks.

    With no passes, the planes are downscaled to `output_size`.
    """
    pixels = planes.pixels
    if not passes:
        yield 1, Block(slice(None), slice(None), _downscale_planes(pixels, output_size, wrap))
    completed, total = 0, sum(each.tile_count * each.tile_pixels for each in passes)
    for tiled_pass in passes:
        blocks = tiled_pass.iterate_blocks(pixels, planes.groups)
        is_last = tiled_pass is passes[-1]
        if not is_last:
            pixels = pixels.new_empty(*pixels.shape[:2], *tiled_pass.output_size)
        for block in blocks:
            if not is_last:
                pixels[..., block.rows, block.columns] = block.pixels
            completed += tiled_pass.tile_pixels
            yield completed / total, block if is_last else None


def _downscale_planes(pixels: Tensor, size: Sequence[int], wrap: Sequence[bool]) -> Tensor:
    for output_length, is_periodic in zip(size, wrap, strict=True):
        length = pixels.shape[-2]
        ratio = length / output_length
        centers = (torch.arange(output_length, dtype=torch.float64) + 0.5) * ratio
        taps = compute_bicubic_taps(centers, ratio, length, is_periodic, pixels.device)
        pixels = resample_rows(pixels, taps).mT
    return pixels.clamp_(0, 1)
