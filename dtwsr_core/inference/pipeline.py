"""Upscaling of image batches to any scale: the entry point of the nodes and the command."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal

import torch
from torch import Tensor

from ..checkpoint import BUNDLED, load_model
from ..model.network import DTWSR
from .compute import FLOAT_BYTES, Compute, select_tile_limits
from .memory import estimate_ram_bytes, is_out_of_memory, require_ram
from .passes import build_passes, run_passes, split_frames
from .planes import Planes
from .sampler import ProgressCallback
from .scaling import get_output_size, plan_passes, resolve_scale, select_passes
from .tiled import PassSettings
from .transfer import copy_blocks, upload_frames

DEFAULT_DETAIL = 0.7

Wrap = bool | Literal["x", "y"]
WRAPPED_AXES = {False: (False, False), True: (True, True), "x": (False, True), "y": (True, False)}
BlockIndex = tuple[slice, slice, slice, slice]


def load_bundled(scale: float | None = None, device: torch.device | str = "cpu") -> list[DTWSR]:
    """Load the bundled models that `scale` needs, or all of them if it is None."""
    scales = BUNDLED if scale is None else set(plan_passes(scale, BUNDLED))
    return [load_model(BUNDLED[each]).to(device) for each in scales]


def upscale(
    images: Tensor,
    scale: float = 4,
    models: Sequence[DTWSR] | None = None,
    *,
    width: int = 0,
    height: int = 0,
    detail: float = DEFAULT_DETAIL,
    seed: int = 0,
    wrap: Wrap = False,
    compute: Compute = Compute(),  # noqa: B008
    progress: ProgressCallback = lambda fraction: None,
) -> Tensor:
    """Upscale a batch of images.

    Args:
        images: Floats (B, C, H, W). There are 3 color channels if C >= 3, otherwise 1. Colors are
            nominally in 0..1, and values outside that range are kept. The next channel is alpha,
            and any further ones are masks; these are clamped to 0..1.
        scale: From 1 to 16. Each side becomes round(side * scale).
        models: The work runs on their device. The default is the bundled models, on the CPU.
        width: If not 0, overrides `scale`: the output's width, at the same aspect ratio.
        height: Likewise. With both, the output fits inside `width` x `height`.
        detail: From 0, the first estimate, to 1, the last timestep's.
        seed: The seed of the noise, which is the same for every image.
        wrap: Keeps opposite edges seamless: True for both axes, "x" for left and right only, "y"
            for top and bottom only.
        compute: The precision, the tile size and the memory limit.
        progress: Called with a fraction that rises to 1. It may raise to cancel the job.

    Returns:
        Float32 (B, C, H', W') on the CPU, in channels-last memory order.

    Raises:
        ValueError: An argument is invalid, or the job does not fit in the available RAM.
    """
    validate_images(images)
    scale = resolve_scale(images.shape[-2:], scale, width, height)
    models = models or load_bundled(max(scale, 1))
    require_ram(estimate_ram_bytes(images.shape, scale, models, FLOAT_BYTES, detail, compute))
    size = get_output_size(images.shape[-2:], scale)
    output = torch.empty(len(images), *size, images.shape[1], dtype=torch.float32).movedim(-1, 1)
    blocks = iterate_upscaled_blocks(
        images,
        scale,
        models,
        detail=detail,
        seed=seed,
        wrap=wrap,
        compute=compute,
        progress=progress,
    )
    copy_blocks((output[index], block) for index, block in blocks)
    return output


def validate_images(images: Tensor) -> None:
    """Raise ValueError unless `images` is a non-empty floating-point (B, C, H, W) tensor."""
    if images.ndim != 4 or not images.is_floating_point() or not images.numel():
        raise ValueError(
            "images must be floats in 0..1 with shape (B, C, H, W), got "
            f"{images.dtype} with shape {tuple(images.shape)}."
        )


@torch.no_grad()
def iterate_upscaled_blocks(
    images: Tensor,
    scale: float,
    models: Sequence[DTWSR],
    *,
    masks: Tensor | None = None,
    detail: float = DEFAULT_DETAIL,
    seed: int = 0,
    wrap: Wrap = False,
    compute: Compute = Compute(),  # noqa: B008
    progress: ProgressCallback = lambda fraction: None,
) -> Iterator[tuple[BlockIndex, Tensor]]:
    """Upscale as `upscale` does, for a caller that allocates the output and checks the RAM.

    Args:
        scale: A result of `resolve_scale`.
        masks: Transparency (M, 1, h, w) of any size. `1 - masks` becomes a further channel, and the
            shorter of the two batches repeats.

    Yields:
        (index, block) for `output[index] = block`. Each block is float32 on the device of `models`.
        If the device runs out of memory, the current frames are yielded again in smaller blocks.
    """
    if not 0 <= detail <= 1:
        raise ValueError(f"detail is {detail:g}; it must be from 0 to 1.")
    if wrap not in WRAPPED_AXES:
        raise ValueError(f"wrap is {wrap!r}; it must be True, False, 'x' or 'y'.")
    device, size = models[0].bank.device, images.shape[-2:]
    output_size, wrapped_axes = get_output_size(size, scale), WRAPPED_AXES[wrap]
    frame_count = len(images) if masks is None else max(len(images), len(masks))
    selected = select_passes(scale, models)
    limits = select_tile_limits(selected or models, compute)
    completed_count, max_fraction = 0, 0.0
    while completed_count < frame_count:
        try:
            settings = PassSettings(wrapped_axes, limits, detail, seed, compute.dtype)
            passes = build_passes(selected, size, output_size, settings)
            for frames in split_frames(range(completed_count, frame_count), passes):
                chunk_masks = None if masks is None else upload_frames(masks, frames, device)[0]
                planes = Planes(*upload_frames(images, frames, device), chunk_masks, wrapped_axes)
                for fraction, block in run_passes(passes, planes, output_size, wrapped_axes):
                    position = frames.start + fraction * len(frames)
                    max_fraction = max(max_fraction, position / frame_count)
                    progress(max_fraction)
                    if block is not None:
                        index = slice(frames.start, frames.stop), slice(None)
                        yield (*index, block.rows, block.columns), planes.merge_block(block.pixels)
                completed_count = frames.stop
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error) or (reduced := limits.reduce_memory()) is None:
                raise
            limits = reduced
