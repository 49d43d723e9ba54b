"""Low-frequency guidance: keeping a reference latent's composition during sampling.

Latents are (B, C, H, W) images or (B, C, T, H, W) videos. The filters act on H and W.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .lowpass import LowPassFilter
from .presets import Size

LowPass = Callable[[Tensor], Tensor]
VIDEO_NDIM = 5


def resize_planes(planes: Tensor, size: Size, mode: str, antialias: bool = False) -> Tensor:
    """Resize (B, ..., h, w) to (B, ..., *size) with `F.interpolate`."""
    resized: Tensor = F.interpolate(planes.flatten(1, -3), size, mode=mode, antialias=antialias)
    return resized.reshape(*planes.shape[:-2], *size)


def resize_latent(latent: Tensor, shape: Sequence[int]) -> Tensor:
    """Resize an image or video latent to the (H, W) or (T, H, W) at the end of `shape`.

    Frames are interpolated linearly, with the first and the last one fixed.
    """
    height, width = shape[-2:]
    if latent.shape[-2:] != (height, width):
        latent = resize_planes(latent, (height, width), "bicubic", antialias=True)
    if latent.ndim == VIDEO_NDIM and latent.shape[2] != shape[2]:
        latent = F.interpolate(latent, tuple(shape[2:]), mode="trilinear", align_corners=True)
    return latent


def apply_spectral_low_pass(latent: Tensor, downscale_factor: float) -> Tensor:
    """Keep all frequencies below Nyquist / `downscale_factor`, with FouriScale's mask."""
    height, width = latent.shape[-2:]
    for dim in -2, -1:  # The filter is circular: mirror the input to decouple opposite edges.
        latent = torch.cat([latent, latent.flip(dim)], dim)
    low_band = LowPassFilter((2 * height, 2 * width), downscale_factor).apply(latent)
    return low_band[..., :height, :width]


def apply_bilinear_low_pass(latent: Tensor, downscale_factor: float) -> Tensor:
    """Downscale by `downscale_factor` and upscale back, as ScaleDiff does."""
    height, width = latent.shape[-2:]
    low_size = max(int(height / downscale_factor), 1), max(int(width / downscale_factor), 1)
    downscaled = resize_planes(latent, low_size, "bilinear", antialias=True)
    return resize_planes(downscaled, (height, width), "bilinear")


def blend_low_frequencies(
    estimate: Tensor, reference: Tensor, weight: float, low_pass: LowPass
) -> Tensor:
    """Return `estimate + weight * low_pass(reference - estimate)`.

    Args:
        estimate: A floating-point image or video latent.
        reference: A latent with the same device, batch size, channels and number of dimensions.
            It is resized to the shape of `estimate`.
        weight: 0 returns `estimate`; 1 replaces its low frequencies.
        low_pass: A linear filter that preserves the shape.
    """
    difference = resize_latent(reference, estimate.shape).to(estimate) - estimate
    return estimate + weight * low_pass(difference)
