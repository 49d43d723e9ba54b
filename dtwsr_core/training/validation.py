"""Scores and sample grids, on the images held out from training."""

from __future__ import annotations

import math
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

import torch
from einops import rearrange
from torch import Tensor

from ..evaluation.metrics import compute_psnr
from ..imaging.color import quantize_8bit
from ..imaging.image_io import write_png
from ..imaging.resize import resize_with_padding
from ..inference.sampler import sample_images
from ..model.network import DTWSR
from .dataset import ImageSet
from .execution import Backend

if TYPE_CHECKING:
    from ..evaluation.lpips import LPIPS

MAX_GRID_COLUMNS = 6
MAX_PSNR = 50  # dB; flat images score far higher and would dominate the mean


def load_validation_targets(images: ImageSet) -> Tensor:
    """Return the center crops of the validation images, (N, 3, side, side) in 0..1."""
    crops, side = [], images.side
    for image in images.iterate_images(images.validation_paths):
        top, left = ((length - side) // 2 for length in image.shape[1:])
        crops.append(image[:, top : top + side, left : left + side] / 255)
    if not crops:
        raise ValueError("No validation image can be read. Remove the files in the warnings above.")
    return torch.stack(crops)


@torch.no_grad()
def validate_model(
    model: DTWSR, targets: Tensor, lpips: LPIPS | None, backend: Backend, grid_path: Path
) -> dict[str, float]:
    """Return the scores by log key, and write rows of bicubic, first, full and target images."""
    view, side, device = model.config.view, model.config.view * model.config.scale, backend.device
    targets = quantize_8bit(resize_with_padding(targets.to(device), side, side))
    inputs = quantize_8bit(resize_with_padding(targets, view, view))
    generator = torch.Generator(device).manual_seed(0)
    shape = backend.move_module(model).images_to_spectrum(targets).shape
    with backend.enable_autocast():
        first, full = quantize_8bit(
            sample_images(
                model, inputs, lambda _: torch.randn(shape, generator=generator, device=device)
            )
        )
    bicubic = quantize_8bit(resize_with_padding(inputs, side, side))
    results, scores = {"bicubic": bicubic, "first": first, "full": full}, {}
    for name, result in results.items():
        pairs = zip(result.split(1), targets.split(1), strict=True)
        scores[f"{name}_db"] = fmean(min(compute_psnr(*pair), MAX_PSNR) for pair in pairs)
    if lpips is not None:
        with backend.enable_autocast():
            scores["first_lpips"], scores["full_lpips"] = lpips.compute_scores(
                [first, full], targets
            )
    stride = math.ceil(len(targets) / MAX_GRID_COLUMNS)
    rows = torch.stack([*results.values(), targets])[:, ::stride]
    write_png(rearrange(rows, "r n c h w -> c (r h) (n w)").cpu(), grid_path)
    return scores
