"""Conversion between frames with any channels and range, and the planes that the models upscale.

The models accept only gray or RGB in 0..1. Colors outside that range are split into the clamped
colors and the excess, which is normalized and upscaled as a second image. Values inside the range
are therefore unaffected by highlights elsewhere in the frame.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..model.patches import CHANNELS
from .transparency import merge_hidden_pixels, separate_hidden_pixels

BlockReader = Callable[[Tensor], Tensor]


class PlaneGroup(NamedTuple):
    """Planes that form one input image for the model."""

    channels: slice  # 1 or 3 planes
    is_color: bool  # whether `detail` applies; otherwise the group gets the first estimate
    is_gray: Tensor | None = None  # for 3 planes: (F, 1, 1, 1), 1 where a frame's planes are equal


class Planes:
    """The planes of a chunk of frames.

    Args:
        frames: Float32 (F, C, H, W), with the channels that `upscale` describes.
        is_in_range: Whether all values of `frames` are in 0..1.
        masks: Transparency or a selection (F, 1, h, w), which becomes the last channel as opacity.
        wrap: Whether the rows and the columns are periodic.

    Attributes:
        pixels: (F, planes, H, W) in 0..1.
        groups: A partition of the planes.
    """

    def __init__(
        self, frames: Tensor, is_in_range: bool, masks: Tensor | None, wrap: tuple[bool, bool]
    ) -> None:
        self.groups: list[PlaneGroup] = []
        self._images: list[Tensor] = []
        color_count = CHANNELS if frames.shape[1] >= CHANNELS else 1
        colors = frames[:, :color_count]
        mattes = [frames[:, i, None].clamp(0, 1) for i in range(color_count, frames.shape[1])]
        has_alpha = bool(mattes)
        if masks is not None:
            mattes.append(1 - F.interpolate(masks, frames.shape[-2:], mode="bilinear").clamp(0, 1))
        self._matte_channels = [self._add_group(matte, is_color=False) for matte in mattes]

        self._read_hidden: BlockReader | None = None
        if mattes and (
            layers := separate_hidden_pixels(
                colors, mattes[0], may_be_selection=not has_alpha, wrap=wrap
            )
        ):
            colors, hidden = layers
            if hidden.shape[-2:] == (1, 1):  # a fill color, which needs no upscaling
                self._read_hidden = lambda block: hidden
            else:
                self._read_hidden = self._add_colors(hidden, is_in_range)
        self._read_colors = self._add_colors(colors, is_in_range)
        self.pixels = torch.cat(self._images, 1) if len(self._images) > 1 else self._images[0]
        self._images.clear()

    def merge_block(self, block: Tensor) -> Tensor:
        """Convert upscaled planes (F, planes, h, w) to the output's channels."""
        colors = self._read_colors(block)
        mattes = [block[:, channels] for channels in self._matte_channels]
        if self._read_hidden:
            colors = merge_hidden_pixels(colors, self._read_hidden(block), mattes[0])
        return torch.cat([colors, *mattes], 1) if mattes else colors

    def _add_colors(self, colors: Tensor, is_in_range: bool) -> BlockReader:
        """Add the groups for `colors`, and return a function that reads them from a block."""
        if is_in_range:
            channels = self._add_group(colors, is_color=True)
            return lambda block: block[:, channels]
        clamped = colors.clamp(0, 1)
        excess = colors - clamped
        minimum = excess.amin((1, 2, 3), keepdim=True)
        extent = excess.amax((1, 2, 3), keepdim=True) - minimum
        excess.sub_(minimum).div_(extent.where(extent > 0, 1))
        channels = self._add_group(clamped, is_color=True)
        excess_channels = self._add_group(excess, is_color=False)
        return lambda block: block[:, channels] + (block[:, excess_channels] * extent + minimum)

    def _add_group(self, image: Tensor, is_color: bool) -> slice:
        start = self.groups[-1].channels.stop if self.groups else 0
        channels, is_gray = slice(start, start + image.shape[1]), None
        if image.shape[1] == CHANNELS:
            red, green, blue = image.split(1, dim=1)
            is_gray = (red == green).logical_and_(green == blue).all((2, 3), keepdim=True).float()
        self.groups.append(PlaneGroup(channels, is_color, is_gray))
        self._images.append(image)
        return channels
