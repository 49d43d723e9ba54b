"""The scale, the schedule and each layer's padded size for an image size."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from .presets import Family, Size
from .schedule import Schedule

VAE_SCALE_FACTOR = 8
START_ABOVE = 1.5  # the area ratio up to which models sample correctly without the patch
_BUCKET_MULTIPLE = 64  # the sides of SDXL's training sizes are multiples of this
_SHORT_SCHEDULE = Schedule(hold_until=0.2, end_at=0.6)


def _get_axis_scales(size: Size, native_size: Size) -> Size:
    return math.ceil(size[0] / native_size[0]), math.ceil(size[1] / native_size[1])


@dataclass(frozen=True)
class Plan:
    """The paper's settings for sampling an image of `size`, (H, W) in pixels, with `family`."""

    family: Family
    size: Size

    @cached_property
    def native_size(self) -> Size:
        """The training size that `scale` refers to, in pixels.

        Among the sizes with equal scales on both axes, it is the one that needs the least padding.
        If there is none, it is the one with the nearest aspect ratio.
        """

        def get_padding_rank(native: Size) -> tuple[int, float]:
            return _get_axis_scales(self.size, native)[0] * sum(native), native[0] / native[1]

        sizes = self.family.native_sizes
        isotropic = [size for size in sizes if len(set(_get_axis_scales(self.size, size))) == 1]
        if isotropic:
            return min(isotropic, key=get_padding_rank)
        return self._find_nearest_aspect_ratio(sizes)

    @property
    def conditioning_size(self) -> Size:
        """The size conditioning in pixels: the training size nearest to the image's aspect ratio.

        `native_size` is chosen for its padding, and can have another orientation. A family with one
        training size also gets the image's aspect ratio at that area as a candidate.
        """
        sizes = self.family.native_sizes
        if len(sizes) == 1:
            divisor = math.sqrt(self.area_ratio) * _BUCKET_MULTIPLE
            height, width = (max(round(side / divisor), 1) * _BUCKET_MULTIPLE for side in self.size)
            sizes = (*sizes, (height, width))
        return self._find_nearest_aspect_ratio(sizes)

    def _find_nearest_aspect_ratio(self, sizes: Iterable[Size]) -> Size:
        aspect_ratio = self.size[0] / self.size[1]
        return min(sizes, key=lambda size: abs(math.log(size[0] / size[1] / aspect_ratio)))

    @property
    def scale(self) -> int:
        """The dilation at full strength: the least multiple of `native_size` that covers `size`."""
        return max(_get_axis_scales(self.size, self.native_size))

    @property
    def area_ratio(self) -> float:
        """The image's area divided by the training area."""
        return math.prod(self.size) / math.prod(self.family.native_sizes[0])

    @property
    def schedule(self) -> Schedule:
        """The paper's schedule for this family and size."""
        is_short = self.area_ratio <= self.family.short_schedule_area
        return _SHORT_SCHEDULE if is_short else Schedule()

    def padded(self, level: int) -> Size:
        """Return the filter's (H, W) for features `level` downsamplings below the latent."""
        pixels_per_feature = VAE_SCALE_FACTOR * 2**level
        height, width = (math.ceil(side / pixels_per_feature) for side in self.native_size)
        return self.scale * height, self.scale * width
