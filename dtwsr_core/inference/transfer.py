"""Copies between the CPU and the model's device.

On CUDA both directions use their own stream, so they overlap the computation on the current one.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from functools import cache

import torch
from torch import Tensor

MAX_PENDING_DOWNLOADS = 4  # bounds the pinned memory, and how far the CPU runs ahead of the GPU


def upload_frames(batch: Tensor, frames: range, device: torch.device) -> tuple[Tensor, bool]:
    """Copy `frames` of `batch` (B, C, H, W) to `device`. Indices past B repeat the batch.

    Returns:
        The frames as float32, which may alias `batch`, and whether all values are in 0..1.

    Raises:
        ValueError: A value is NaN or infinite.
    """
    if device.type != "cuda" or batch.is_cuda:
        return _upload_and_validate(batch, frames, device)
    # The validation waits for this stream only, not for the previous frames' computation.
    with torch.cuda.stream(_get_copy_stream(device, "upload")):
        pixels, is_in_range = _upload_and_validate(batch, frames, device)
    pixels.record_stream(torch.cuda.current_stream(device))
    return pixels, is_in_range


def copy_blocks(copies: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Run `target.copy_(block)` for each (target, block), in order.

    A CUDA block goes through pinned memory while `copies` computes the next ones.
    """
    pending: deque[tuple[Tensor, Tensor, torch.Event]] = deque()

    def finish_download() -> None:
        target, pinned, event = pending.popleft()
        event.synchronize()
        target.copy_(pinned)

    for target, block in copies:
        block = block.to(target.dtype)
        if not (block.is_cuda and target.is_cpu):
            target.copy_(block)
            continue
        stream = _get_copy_stream(block.device, "download")
        # Match the target's memory order, so that the CPU's copy is sequential.
        order = sorted(range(target.ndim), key=target.stride, reverse=True)
        target, block = target.permute(order), block.permute(order).contiguous()
        stream.wait_stream(torch.cuda.current_stream(block.device))
        with torch.cuda.stream(stream):
            pinned = torch.empty(block.shape, dtype=block.dtype, pin_memory=True)
            pending.append((target, pinned.copy_(block, non_blocking=True), stream.record_event()))
        block.record_stream(stream)
        while pending and (len(pending) > MAX_PENDING_DOWNLOADS or pending[0][2].query()):
            finish_download()
    while pending:
        finish_download()


@cache
def _get_copy_stream(device: torch.device, direction: str) -> torch.cuda.Stream:
    """Return one stream for each `direction`. The allocator keeps a memory pool for each stream."""
    return torch.cuda.Stream(device)


def _upload_and_validate(batch: Tensor, frames: range, device: torch.device) -> tuple[Tensor, bool]:
    # MPS has no float64. Narrower types are converted after the copy, on the device.
    dtype = torch.float32 if batch.dtype == torch.float64 else batch.dtype
    if frames.stop <= len(batch):
        pixels = batch[frames.start : frames.stop].to(device, dtype)
    else:
        pixels = torch.stack([batch[index % len(batch)].to(device, dtype) for index in frames])
    pixels = pixels.float()
    extrema = torch.stack([pixels.amin(), pixels.amax()]).cpu()
    if not extrema.isfinite().all():
        raise ValueError("The image holds NaN or infinity. Fix the step that produced it.")
    return pixels, bool(extrema[0] >= 0 and extrema[1] <= 1)
