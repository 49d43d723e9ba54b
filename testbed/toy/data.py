"""Training data and evaluation for the toy models: one striped shape on a noisy background.

A toy latent has four channels in about -1..1: red, green, blue and the object's mask.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

SHAPES = ("circle", "square", "diamond")
NO_SHAPE = "none"
NATIVE_LATENT_SIZE = 16
VAE_SCALE_FACTOR = 8
NATIVE_IMAGE_SIZE = VAE_SCALE_FACTOR * NATIVE_LATENT_SIZE
MASK_CHANNEL = 3
BACKGROUND_COLOR = (-0.5, -0.2, 0.0)
OBJECT_COLOR = (0.7, 0.2, -0.5)
MEAN_AREA_FRACTION = 0.18
MAX_ZOOM = 4
MIN_OBJECT_AREA_FRACTION = 0.01
MIN_SHAPE_IOU = 0.8


def render_silhouette(shape: str, size: int, centers: Tensor, area_fractions: Tensor) -> Tensor:
    """Render antialiased shapes.

    Args:
        shape: One of `SHAPES`.
        size: Height and width of the result in pixels.
        centers: (B, 2) coordinates (y, x) in the unit square.
        area_fractions: (B,) fractions of the image that the shapes cover.

    Returns:
        (B, size, size) coverage in 0..1.
    """
    axis = (torch.arange(size) + 0.5) / size
    y = (axis[:, None] - centers[:, 0, None, None]).abs()
    x = (axis - centers[:, 1, None, None]).abs()
    distance, unit_area = {
        "circle": (x.hypot(y), torch.pi),
        "square": (x.maximum(y), 4),
        "diamond": ((x + y) / 2**0.5, 4),
    }[shape]
    radii = (area_fractions / unit_area).sqrt()[:, None, None]
    return ((radii - distance) * size + 0.5).clamp(0, 1)


def sample_placements(
    count: int, generator: torch.Generator | None = None
) -> tuple[Tensor, Tensor]:
    """Return centers (count, 2) in the middle third, and area fractions (count,) of mean ±20%."""
    uniform = torch.rand(count, 3, generator=generator)
    return 0.33 + 0.34 * uniform[:, :2], MEAN_AREA_FRACTION * (0.8 + 0.4 * uniform[:, 2])


def zoom_placements(centers: Tensor, area_fractions: Tensor) -> tuple[Tensor, Tensor]:
    """Return the placements in random crops, magnified 1 to `MAX_ZOOM` times."""
    zooms = MAX_ZOOM ** torch.rand(len(centers), 1)
    corners = (zooms - 1) * torch.rand_like(centers)
    return centers * zooms - corners, area_fractions * zooms[:, 0] ** 2


def render_scenes(shape: str, centers: Tensor, area_fractions: Tensor) -> Tensor:
    """Return native-size latents (B, 4, H, W), with texture from torch's global generator."""
    count = len(centers)
    mask = render_silhouette(shape, NATIVE_LATENT_SIZE, centers, area_fractions)[:, None]
    texture = F.interpolate(torch.randn(count, 1, 6, 6), NATIVE_LATENT_SIZE, mode="bicubic")
    background = torch.tensor(BACKGROUND_COLOR).view(3, 1, 1) + 0.18 * texture
    rows = torch.arange(NATIVE_LATENT_SIZE)[:, None] + 4 * torch.rand(count, 1, 1, 1)
    foreground = torch.tensor(OBJECT_COLOR).view(3, 1, 1) + 0.2 * torch.sin(rows * torch.pi / 2)
    colors = background.lerp(foreground.expand_as(background), mask)
    return torch.cat([colors + 0.04 * torch.randn_like(background), 2 * mask - 1], dim=1)


def get_object_masks(latents: Tensor) -> Tensor:
    """Return the boolean masks (..., H, W) of latents (..., 4, H, W)."""
    return latents[..., MASK_CHANNEL, :, :] > 0


class Detection(NamedTuple):
    """The objects in a latent. `shape` and `area_fraction` describe the largest."""

    object_count: int
    shape: str
    area_fraction: float


def detect_objects(latent: Tensor) -> Detection:
    """Find the connected components of a square latent's (4, H, H) mask.

    Components below `MIN_OBJECT_AREA_FRACTION` are ignored. The largest is classified by its IoU
    with each of `SHAPES` at the same area and centroid, or as `NO_SHAPE` below `MIN_SHAPE_IOU`.
    """
    labels = torch.from_numpy(ndimage.label(get_object_masks(latent).numpy())[0]).long()
    areas = labels.flatten().bincount(minlength=2)[1:] / labels.numel()
    if areas.max() < MIN_OBJECT_AREA_FRACTION:
        return Detection(0, NO_SHAPE, 0.0)
    largest, size = labels == areas.argmax() + 1, len(labels)
    center = (largest.nonzero().float().mean(0, keepdim=True) + 0.5) / size
    ious = {
        shape: compute_iou(
            largest, render_silhouette(shape, size, center, areas.max()[None])[0] > 0.5
        )
        for shape in SHAPES
    }
    best_shape = max(ious, key=ious.__getitem__)
    return Detection(
        object_count=int((areas >= MIN_OBJECT_AREA_FRACTION).sum()),
        shape=best_shape if ious[best_shape] > MIN_SHAPE_IOU else NO_SHAPE,
        area_fraction=float(areas.max()),
    )


def compute_iou(first: Tensor, second: Tensor) -> float:
    """Return the intersection over union of two boolean masks; 0 if both are empty."""
    return float((first & second).sum() / (first | second).sum().clamp_min(1))


def compute_mean_iou(first: Tensor, second: Tensor) -> float:
    """Return the mean IoU of corresponding boolean masks in two batches (B, H, W)."""
    return sum(map(compute_iou, first, second)) / len(first)
