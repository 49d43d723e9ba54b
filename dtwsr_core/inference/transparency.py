"""Keeps the colors of transparent pixels from forming a fringe along the visible edges.

The visible colors are extended over the transparent pixels and upscaled. The original colors are
then restored wherever the output is still fully transparent, so they are not lost either.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

DILATION_RADIUS = 6  # in input pixels
# A pixel is hidden if its alpha is at most this fraction of a neighbor's. Editors that work in
# premultiplied alpha leave arbitrary colors there.
MAX_HIDDEN_ALPHA_RATIO = 1 / 32
MIN_VISIBLE_ALPHA = 0.5 / 255

# The color difference across a mask's boundary is a discontinuity if it exceeds the adjacent
# difference on the visible side by this factor and this margin.
DISCONTINUITY_FACTOR, DISCONTINUITY_MARGIN = 2, 4 / 255
# The fraction of a cut-out's boundary that is discontinuous. A photograph reaches 0.2 by chance.
MIN_DISCONTINUOUS_FRACTION, MIN_DISCONTINUOUS_FRACTION_IF_FLAT = 0.5, 0.1
# An edge within an image is antialiased: its contrast is higher across three or four pixels than
# across the two at the boundary.
MAX_CUTOUT_CONTRAST_GROWTH = 1.15
# A cut-out's background is wide or reaches the image border. Otherwise the mask traces strokes.
MAX_STROKE_WIDTH = 8  # in input pixels
MIN_BACKGROUND_FRACTION = 0.25


class ColorLayers(NamedTuple):
    visible: Tensor  # (B, C, H, W), independent of the hidden pixels' colors
    hidden: Tensor  # the original colors, or (B, C, 1, 1) if the hidden pixels have one color


def separate_hidden_pixels(
    colors: Tensor,
    alpha: Tensor,
    *,
    may_be_selection: bool = False,
    wrap: tuple[bool, bool] = (False, False),
) -> ColorLayers | None:
    """Split images into the layers that `merge_hidden_pixels` joins after upscaling.

    Args:
        colors: Floats (B, C, H, W) with straight alpha, on any device.
        alpha: Opacity (B, 1, H, W) in 0..1.
        may_be_selection: `alpha` comes from a mask, which is either transparency or a selection.
            It counts as transparency only for images that are cut out along its boundary.
        wrap: Whether the (vertical, horizontal) axis is periodic.

    Returns:
        None if `colors` can be upscaled as it is.
    """
    is_hidden = alpha <= F.max_pool2d(alpha, 3, 1, 1) * MAX_HIDDEN_ALPHA_RATIO
    if not is_hidden.any():
        return None
    most_transparent = alpha.flatten(2).argmin(2, keepdim=True).expand(-1, colors.shape[1], -1)
    fill_color = colors.flatten(2).gather(2, most_transparent)[..., None]
    is_flat = ((colors == fill_color) | (alpha > 0)).flatten(1).all(1)
    is_cutout = torch.ones_like(is_flat)
    if may_be_selection:
        is_cutout = _detect_cutouts(colors, alpha == 0, is_flat) & _detect_backgrounds(alpha == 0)
        if not is_cutout.any():
            return None
    weights = alpha.masked_fill(is_hidden, 0).where(is_cutout.view(-1, 1, 1, 1), 1)
    visible = _extend_visible_colors(colors, weights, wrap)
    return ColorLayers(visible, fill_color if (is_flat & is_cutout).all() else colors)


def merge_hidden_pixels(visible: Tensor, hidden: Tensor, alpha: Tensor) -> Tensor:
    """Return `hidden` where `alpha` rounds to 0 at 8 bits, and `visible` elsewhere."""
    return torch.where(alpha < MIN_VISIBLE_ALPHA, hidden, visible)


def _extend_visible_colors(colors: Tensor, weights: Tensor, wrap: tuple[bool, bool]) -> Tensor:
    """Dilate the colors whose weight is not 0 by DILATION_RADIUS. The rest get their mean."""
    tiny = torch.finfo(weights.dtype).tiny
    total_weight = weights.sum((2, 3), keepdim=True).clamp_min(tiny)
    mean_color = (colors * weights).sum((2, 3), keepdim=True) / total_weight
    for _ in range(DILATION_RADIUS):
        is_known, neighbor_weights = weights > 0, _sum_neighborhood(weights, wrap)
        neighbor_mean = _sum_neighborhood(colors * weights, wrap) / neighbor_weights.clamp_min(tiny)
        colors = colors.where(is_known, neighbor_mean)
        weights = weights.where(is_known, neighbor_weights.clamp_max(1))
    return colors.where(weights > 0, mean_color)


def _sum_neighborhood(values: Tensor, wrap: tuple[bool, bool]) -> Tensor:
    """Return the 3x3 box sum of (B, C, H, W)."""
    values = F.pad(values, (0, 0, 1, 1), "circular" if wrap[0] else "constant")
    values = values[..., :-2, :] + values[..., 1:-1, :] + values[..., 2:, :]
    values = F.pad(values, (1, 1, 0, 0), "circular" if wrap[1] else "constant")
    return values[..., :-2] + values[..., 1:-1] + values[..., 2:]


def _detect_backgrounds(is_hidden: Tensor) -> Tensor:
    """Return (B,) booleans: whether `is_hidden` (B, 1, H, W) is more than enclosed strokes."""
    hidden, size, radius = is_hidden.float(), MAX_STROKE_WIDTH + 1, MAX_STROKE_WIDTH // 2

    def dilate_mask(mask: Tensor) -> Tensor:
        mask = F.max_pool2d(mask, (size, 1), 1, (radius, 0))
        return F.max_pool2d(mask, (1, size), 1, (0, radius))

    opened = dilate_mask(-dilate_mask(-hidden))
    is_wide = opened.sum((1, 2, 3)) > MIN_BACKGROUND_FRACTION * hidden.sum((1, 2, 3))
    sides = [hidden.select(dimension, index) for dimension in (2, 3) for index in (0, -1)]
    return is_wide | (torch.cat(sides, -1).mean((1, 2)) > MIN_BACKGROUND_FRACTION)


def _detect_cutouts(colors: Tensor, is_hidden: Tensor, is_flat: Tensor) -> Tensor:
    """Return (B,) booleans: whether each image ends abruptly at the boundary of `is_hidden`.

    Every run of four pixels (visible, visible, hidden, hidden) along a row or a column is
    examined, in both directions. Under a selection, the image continues across such a run.
    """
    totals = colors.new_zeros(6, len(colors))
    for dimension in 2, 3:
        length = colors.shape[dimension] - 3
        if length < 1:
            continue
        for offsets in (0, 1, 2, 3), (3, 2, 1, 0):
            hidden = [is_hidden.narrow(dimension, offset, length)[:, 0] for offset in offsets]
            is_run = ~hidden[0] & ~hidden[1] & hidden[2] & hidden[3]
            inner, edge, first_hidden, second_hidden = (
                colors.narrow(dimension, offset, length).movedim(1, -1)[is_run]
                for offset in offsets
            )
            contrast = (edge - first_hidden).abs().amax(1)
            threshold = DISCONTINUITY_FACTOR * (edge - inner).abs().amax(1) + DISCONTINUITY_MARGIN
            wide_contrasts = (inner - first_hidden, edge - second_hidden, inner - second_hidden)
            terms = [torch.ones_like(contrast), contrast > threshold, contrast]
            terms += [difference.abs().amax(1) for difference in wide_contrasts]
            totals.index_add_(1, is_run.nonzero()[:, 0], torch.stack(terms))
    run_count, discontinuity_count, contrast = totals[:3]
    min_fraction = torch.where(
        is_flat, MIN_DISCONTINUOUS_FRACTION_IF_FLAT, MIN_DISCONTINUOUS_FRACTION
    )
    is_discontinuous = discontinuity_count > min_fraction * run_count
    is_abrupt = totals[3:].amax(0) <= MAX_CUTOUT_CONTRAST_GROWTH * contrast
    return torch.logical_and(is_discontinuous, is_abrupt)
