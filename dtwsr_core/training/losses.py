"""Loss functions. Errors are in the paper's units, where images span -1..1."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..imaging.color import compute_luma
from ..model.network import DTWSR
from .recipe import Recipe

AMPLITUDE_PATCH_SIZE = 16
DRIFT_BLOCK_SIZE = 8
RMS_EPSILON, SCREEN_EPSILON, NORM_EPSILON = 1e-6, 1e-8, 1e-12


def compute_reconstruction_losses(
    results: Tensor, targets: Tensor, model: DTWSR, recipe: Recipe
) -> dict[str, Tensor]:
    """Return the reconstruction losses that have a weight in `recipe`, by log key.

    `results` and `targets` are (B, 3, H, W) in 0..1. `model` supplies the wavelet transform.
    """
    error, losses = 2 * (results - targets), {}
    if recipe.pixel_weight:
        losses["pixel"] = error.abs().mean()
    if recipe.rms_weight:
        losses["rms"] = (compute_luma(error).square().mean((1, 2, 3)) + RMS_EPSILON).sqrt().mean()
    if recipe.chroma_weight:
        losses["chroma"] = (error - error.mean(1, keepdim=True)).abs().mean()
    if recipe.drift_weight:
        losses["drift"] = F.avg_pool2d(error, DRIFT_BLOCK_SIZE, ceil_mode=True).abs().mean()
    if recipe.spectrum_weight or recipe.screen_weight:
        spectrum = model.images_to_spectrum(error) / model.gain
        if recipe.spectrum_weight:
            losses["spectrum"] = spectrum.abs().mean()
        if recipe.screen_weight:
            periodic = spectrum.mean((1, 2))
            losses["screen"] = (periodic.square().mean(1) + SCREEN_EPSILON).sqrt().mean()
    return losses


def compute_amplitude_loss(results: Tensor, targets: Tensor) -> Tensor:
    """Return the L1 distance between the local luma amplitude spectra of two image batches.

    Both are (B, 3, H, W) in 0..1. Phase is discarded, so the loss compares the strength and
    orientation of texture and not its position.
    """
    size = AMPLITUDE_PATCH_SIZE
    window = torch.hann_window(size + 1, device=results.device)[1:]

    def compute_amplitudes(images: Tensor) -> Tensor:
        patches = compute_luma(images).unfold(2, size, size // 2).unfold(3, size, size // 2)
        patches = (patches - patches.mean((-2, -1), keepdim=True)) * window * window[:, None]
        return torch.abs(torch.fft.rfft2(patches, norm="ortho"))

    return 2 * F.l1_loss(compute_amplitudes(results), compute_amplitudes(targets))


def compute_gan_loss(logits: Iterable[Tensor], label: float) -> Tensor:
    """Return the mean cross-entropy of `logits` for `label`: 1 is real and 0 is generated."""
    losses = [(F.softplus(each.float()) - label * each.float()).mean() for each in logits]
    return torch.stack(losses).mean()


class _LimitGradients(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, count: int) -> tuple[Tensor, ...]:
        return tuple(images.clone() for _ in range(count))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        total, *others = (gradient.nan_to_num(0, 0, 0) for gradient in gradients)
        limit = total.norm()
        for gradient in others:
            total = total + gradient * (limit / (gradient.norm() + NORM_EPSILON)).clamp(max=1)
        return total, None


def copy_with_gradient_limit(images: Tensor, count: int) -> tuple[Tensor, ...]:
    """Return `count` copies of `images`. No copy's gradient exceeds the first one's in norm."""
    copies: tuple[Tensor, ...] = _LimitGradients.apply(images, count)
    return copies
