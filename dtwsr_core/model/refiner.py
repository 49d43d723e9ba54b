"""Pixel-space refinement at the last timestep: sharpens luma edges and aligns chroma with them.

A linear head must learn an edge separately at each offset in its cell. These layers run at the
output resolution and are translation-equivariant, so they learn it once.
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..config import DTWSRConfig
from ..imaging.color import merge_luma_chroma, split_luma_chroma
from ..imaging.resize import resize_bilinear
from .conv_blocks import Stem, zero_init
from .patches import CHANNELS
from .row_bands import apply_in_row_bands

LUMA_CHANNELS = 16  # feature channels at the output resolution
LUMA_BAND_COUNT = 3  # band-pass images that `LumaRefiner` reads
FINE_BAND_GAIN = 3  # brings the finest band to about the amplitude of the others
MIN_CONTRAST = 2e-3

CHROMA_WIDTH, CHROMA_BLOCK_COUNT = 32, 4
DILATIONS = 1, 2, 4, 2, 1  # of the guided filter's passes, in low-band pixels
# Channels of the chroma head: chroma shift (2), shading, blend logit, then for each pass
# neighbor log weight, guide log precision, chroma log precision, log regularization and boost.
GLOBAL_CONTROL_SIZES, PASS_CONTROL_COUNT = (2, 1, 1), 5
MAX_CONTROL = 12  # most controls are exponents; this keeps their exponentials finite
CHROMA_SHIFT_GAIN = 0.05
SHADING_LUMA_OFFSET = 0.1  # bounds chroma / luma in black regions
# Added to the controls, these set the behavior of a zero-initialized head.
BLEND_LOGIT_BIAS, LOG_WEIGHT_BIAS, LOG_PRECISION_BIAS, LOG_REGULARIZATION_BIAS = 1, -1, 3, -7
MIN_LOG_WEIGHT = -30  # avoids subnormal numbers, which are slow on a CPU
MIN_REGULARIZATION = 1e-6


class PixelRefiner(nn.Module):
    """Refines luma, then filters chroma with the refined luma as the guide."""

    def __init__(self, config: DTWSRConfig) -> None:
        super().__init__()
        # Checkpoints store these attribute names.
        self.brightness = LumaRefiner(config.stem_width or CHANNELS, config.retouch_blocks)
        self.colour = GuidedChromaFilter()

    def forward(self, images: Tensor, inputs: Tensor, features: Tensor) -> Tensor:
        """Refine `images` (B, 3, H, W). `inputs` and `features` have the low band's size."""
        luma, chroma = split_luma_chroma(images)
        luma = self.brightness(luma, features)
        return merge_luma_chroma(luma, self.colour(luma, chroma, inputs))


class LumaRefiner(nn.Module):
    """Adds a sum of full-resolution detail features, with gains predicted at low resolution.

    The detail features are computed from contrast-normalized band-pass images, so low-contrast and
    high-contrast edges train the same weights.
    """

    def __init__(self, feature_channels: int, block_count: int) -> None:
        super().__init__()
        self.strokes = Stem(LUMA_BAND_COUNT, LUMA_CHANNELS, block_count)
        self.amounts = zero_init(nn.Conv2d(feature_channels, LUMA_CHANNELS, 3, padding=1))

    def forward(self, luma: Tensor, features: Tensor) -> Tensor:
        fine = _blur_binomial(luma, 1)
        medium = _blur_binomial(fine, 2)
        bands = torch.cat(
            [FINE_BAND_GAIN * (luma - fine), fine - medium, medium - _blur_binomial(medium, 4)], 1
        )
        amplitude = bands.abs().mean(1, keepdim=True)
        contrast = _blur_binomial(_blur_binomial(amplitude, 1), 2) + MIN_CONTRAST
        normalized = bands / (2 * contrast)
        radius, scale = 1 + 2 * len(self.strokes.blocks), luma.shape[-1] // features.shape[-1]
        detail = apply_in_row_bands(
            self._sum_detail_features,
            self.amounts(features),
            normalized,
            dim=2,
            halo=math.ceil(radius / scale),
            working_bytes=LUMA_CHANNELS * luma.nbytes,
        )
        return luma.addcmul(contrast, detail)

    def _sum_detail_features(self, gains: Tensor, normalized: Tensor) -> Tensor:
        detail_features: Tensor = self.strokes(normalized).tanh_()
        gains = resize_bilinear(gains, *normalized.shape[-2:])
        return (gains * detail_features).sum(1, keepdim=True)


class GuidedChromaFilter(nn.Module):
    """Fits chroma as a local linear function of luma: a guided filter (He et al., 2010).

    JPEG blurs chroma across edges but preserves luma, so luma can restore the edges. A small CNN
    predicts each pass's weights, and the weight with which the fit replaces the chroma.

    With a zero head the filter blurs chroma, because an identity initialization hardly learns. A
    head that is both zero and frozen has never been trained, so its blend weight is 0.
    """

    def __init__(self) -> None:
        super().__init__()
        self.control_sizes = [*GLOBAL_CONTROL_SIZES, *(PASS_CONTROL_COUNT for _ in DILATIONS)]
        self.stem = Stem(2 * CHANNELS, CHROMA_WIDTH, CHROMA_BLOCK_COUNT)
        self.head = zero_init(nn.Conv2d(CHROMA_WIDTH, sum(self.control_sizes), 3, padding=1))

    def forward(self, luma: Tensor, chroma: Tensor, inputs: Tensor) -> Tensor:
        """Filter `chroma` (B, 2, H, W). `inputs` are RGB images at the low band's size."""
        image = torch.cat([luma, chroma], dim=1).detach()
        pooled = F.interpolate(image, inputs.shape[-2:], mode="area")
        controls = self.head(self.stem(2 * torch.cat([*split_luma_chroma(inputs), pooled], 1)))
        controls = controls.float().contiguous().clamp(-MAX_CONTROL, MAX_CONTROL)
        shift, shading, blend_logit, *pass_controls = controls.split(self.control_sizes, dim=1)
        guide, fitted = pooled[:, :1], pooled[:, 1:] + CHROMA_SHIFT_GAIN * shift
        # The prior slope keeps chroma / luma constant, as shading does on a uniform surface.
        slope = shading * fitted / (guide.clamp(min=0) + SHADING_LUMA_OFFSET)
        guide_detail = 2 * (guide - _blur_binomial(guide, 1))
        for dilation, control in zip(DILATIONS, pass_controls, strict=True):
            fitted, slope = fit_local_linear_model(guide, fitted, slope, dilation, control[:, :-1])
            boost = slope * control[:, -1:]
            fitted, slope = fitted + boost * guide_detail, slope + boost
        intercept = fitted - slope * guide
        blend_weight = (blend_logit + BLEND_LOGIT_BIAS).sigmoid()
        if not self.head.weight.requires_grad:  # an `if` on the weights would synchronize a GPU
            blend_weight = blend_weight.where(self.head.weight.any(), 0)
        fit = intercept, slope, blend_weight
        intercept, slope, blend_weight = (resize_bilinear(x, *chroma.shape[-2:]) for x in fit)
        return chroma.lerp(intercept.addcmul(slope, luma), blend_weight)


def fit_local_linear_model(
    guide: Tensor, chroma: Tensor, prior_slope: Tensor, dilation: int, controls: Tensor
) -> tuple[Tensor, Tensor]:
    """Regress `chroma` on `guide` over each pixel and its 8 neighbors, by weighted least squares.

    Args:
        guide: Luma (B, 1, h, w).
        chroma: (B, 2, h, w).
        prior_slope: (B, 2, h, w). The slope is regularized toward it where `guide` is flat.
        dilation: The distance to the neighbors, in pixels.
        controls: (B, 4, h, w), the first four of a pass's controls.

    Returns:
        The fitted chroma and the slope, both (B, 2, h, w).
    """
    log_weight, guide_log_precision, chroma_log_precision, log_regularization = controls[
        :, :, None
    ].split(1, dim=1)
    guide_deltas = _get_neighbor_differences(guide, dilation)
    chroma_deltas = _get_neighbor_differences(chroma, dilation)
    distances = (guide_log_precision + LOG_PRECISION_BIAS).exp() * guide_deltas.square()
    chroma_precision = (chroma_log_precision + LOG_PRECISION_BIAS).exp()
    distances = distances + chroma_precision * chroma_deltas.square().sum(1, keepdim=True)
    weights = (log_weight + LOG_WEIGHT_BIAS - distances).clamp(min=MIN_LOG_WEIGHT).exp()
    weights = weights / (1 + weights.sum(2, keepdim=True))  # the center pixel has weight 1
    weighted = weights * guide_deltas
    guide_mean, chroma_mean = weighted.sum(2), (weights * chroma_deltas).sum(2)
    variance = (weighted * guide_deltas).sum(2) - guide_mean.square()
    covariance = (weighted * chroma_deltas).sum(2) - guide_mean * chroma_mean
    regularization = (log_regularization[:, :, 0] + LOG_REGULARIZATION_BIAS).exp()
    regularization = regularization + MIN_REGULARIZATION
    slope = (covariance + regularization * prior_slope) / (variance + regularization)
    return chroma + chroma_mean - slope * guide_mean, slope


def _get_neighbor_differences(values: Tensor, dilation: int) -> Tensor:
    """Return neighbor minus center for the 8 neighbors at `dilation`, as (B, C, 8, H, W)."""
    height, width = values.shape[-2:]
    padded = F.pad(values, (dilation,) * 4, mode="replicate")
    offsets = [(i * dilation, j * dilation) for i in range(3) for j in range(3) if (i, j) != (1, 1)]
    neighbors = [padded[..., top : top + height, left : left + width] for top, left in offsets]
    return torch.stack(neighbors, dim=2) - values[:, :, None]


def _blur_binomial(values: Tensor, dilation: int) -> Tensor:
    """Apply a dilated [1, 2, 1] kernel on both axes. Autocast would round a `conv2d` too much."""
    values = F.pad(values, (dilation,) * 4, mode="replicate")
    for axis in -1, -2:
        length = values.shape[axis] - 2 * dilation
        before, center, after = (values.narrow(axis, i * dilation, length) for i in range(3))
        values = (before + after).add_(center, alpha=2)
    return values / 16
