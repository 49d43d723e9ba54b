"""Color conversion and quantization of (B, 3, H, W) RGB images in 0..1."""

from __future__ import annotations

import torch
from torch import Tensor

RED_WEIGHT, GREEN_WEIGHT, BLUE_WEIGHT = 0.299, 0.587, 0.114  # BT.601 full range, as in JPEG
STUDIO_WEIGHTS = 65.481, 128.553, 24.966  # the same weights, for the 219 studio-range levels


def quantize_8bit(images: Tensor) -> Tensor:
    """Clamp to 0..1 and round to multiples of 1/255."""
    return (images.clamp(0, 1) * 255).round() / 255


def compute_luma(images: Tensor) -> Tensor:
    """Return BT.601 studio-range luma (B, 1, H, W), without the black level offset."""
    red, green, blue = images.chunk(3, dim=1)
    red_weight, green_weight, blue_weight = STUDIO_WEIGHTS
    return (red_weight * red + green_weight * green + blue_weight * blue) / 255


def split_luma_chroma(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return full-range luma (B, 1, H, W), and chroma (B, 2, H, W) as blue and red minus luma."""
    red, green, blue = images.split(1, dim=1)
    luma = RED_WEIGHT * red + GREEN_WEIGHT * green + BLUE_WEIGHT * blue
    return luma, torch.cat([blue, red], dim=1) - luma


def merge_luma_chroma(luma: Tensor, chroma: Tensor) -> Tensor:
    """Invert `split_luma_chroma`."""
    blue, red = chroma.split(1, dim=1)
    green = (RED_WEIGHT * red + BLUE_WEIGHT * blue) / -GREEN_WEIGHT
    return torch.cat([red, green, blue], dim=1).add_(luma)
