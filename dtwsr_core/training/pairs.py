"""Training pairs, cropped and degraded on the device with no host synchronization."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..config import DTWSRConfig
from ..imaging.color import quantize_8bit
from . import kernels
from .jpeg import MACROBLOCK_SIZE, JpegSimulator
from .recipe import Recipe

RESIZE_STRIDES = 1, 4 / 3, 3 / 4  # source pixels for each target pixel: none, shrink, zoom
GRAY_PROBABILITY = 0.25  # of a recolored target
NOISE_SIGMAS = 1, 7  # 8-bit levels
# Faint noise in soft inputs keeps a model from sharpening by amplifying it.
SOFT_NOISE_SIGMAS = 0, 1.2
COLOR_NOISE_PROBABILITY = 0.4
MAX_ANISOTROPY = 2  # the horizontal blur differs from the vertical by up to this many periods
JPEG_QUALITIES = 28, 96
JPEG_QUALITY_EXPONENT = 1.5  # above 1, high qualities are the most common
CHROMA_SUBSAMPLING_PROBABILITY = 0.75


class ImagePool(NamedTuple):
    """Images of any sizes in one buffer."""

    pixels: Tensor  # uint8 (pixel count, 3); each image is a row-major run
    offsets: Tensor  # (N,): the index of each image's first pixel
    sizes: Tensor  # (N, 2): heights and widths
    is_batch: bool = False  # whether it holds exactly one image for each batch item


def get_region_size(config: DTWSRConfig, recipe: Recipe) -> int:
    """Return the side of the square of source pixels that one pair reads."""
    crop_size = (config.view + 2 * kernels.KERNEL_RADIUS) * config.scale
    stride = max(RESIZE_STRIDES) if recipe.shrink_share else 1
    return crop_size + 2 * math.ceil(crop_size * (stride - 1) / 2)


class PairSampler:
    """Samples batches from `pool` with the device's default random generator.

    Args:
        pool: Images whose sides are at least `config.view * config.scale`.
        config: Gives the input size and the scale.
        recipe: Gives the batch size and the probabilities.
        half_scale: Whether to also return targets of half the size.
    """

    def __init__(
        self, pool: ImagePool, config: DTWSRConfig, recipe: Recipe, half_scale: bool = False
    ) -> None:
        self.pool, self.recipe, self.device = pool, recipe, pool.pixels.device
        side, self.margin = config.view * config.scale, kernels.KERNEL_RADIUS * config.scale
        crop_size, self.region_size = side + 2 * self.margin, get_region_size(config, recipe)
        self.spans = torch.tensor([math.ceil(side * s) for s in RESIZE_STRIDES], device=self.device)
        self.resize_matrices = torch.stack(
            [kernels.build_lanczos_matrix(crop_size, self.region_size, s) for s in RESIZE_STRIDES]
        ).to(self.device)
        matrices = kernels.build_downscaling_matrices(config.view, config.scale)
        self.downscaling_matrices = matrices.to(self.device)
        self.half_matrix = None
        if half_scale:
            self.half_matrix = kernels.build_lanczos_matrix(side // 2, crop_size, 2).to(self.device)
        self.jpeg = JpegSimulator(self.device)

    def sample_batch(self) -> tuple[Tensor, list[Tensor]]:
        """Return the inputs (B, 3, view, view) and each scale's targets, as float32 in 0..1."""
        crops = self._sample_crops()
        targets = [crops[..., self.margin : -self.margin, self.margin : -self.margin].contiguous()]
        if self.half_matrix is not None:
            targets.append((self.half_matrix @ crops @ self.half_matrix.T).clamp(0, 1))
        return self._degrade_crops(crops), targets

    def _sample_crops(self) -> Tensor:
        """Return augmented targets with a margin for the downscaling kernels."""
        pool, recipe = self.pool, self.recipe
        if pool.is_batch:
            offsets, sizes = pool.offsets, pool.sizes
        else:
            indices = self._sample_integers(len(pool.offsets))
            offsets, sizes = pool.offsets[indices], pool.sizes[indices]
        can_shrink = sizes.amin(1) >= self.spans[1]
        variant = torch.where(self._sample_flags(recipe.zoom_share), 2, 0)
        variant = torch.where(self._sample_flags(recipe.shrink_share) & can_shrink, 1, variant)

        # The 8 symmetries of the square, or only a horizontal flip.
        rotation_probability = 0 if recipe.whole_pictures else 0.5
        heights, widths = sizes.unbind(1)
        rows = self._sample_positions(heights, self.spans[variant], rotation_probability)
        columns = self._sample_positions(widths, self.spans[variant], 0.5)
        rows = offsets[:, None] + rows * widths[:, None]
        is_transposed = self._sample_flags(rotation_probability)[:, None]
        rows, columns = columns.where(is_transposed, rows), rows.where(is_transposed, columns)
        pixel_indices = rows[:, None, :, None] + columns[:, None, None, :]
        crops = pool.pixels[pixel_indices, self._sample_channels()[..., None, None]] / 255

        if recipe.shrink_share or recipe.zoom_share:
            matrices = self.resize_matrices[variant][:, None]
            crops = quantize_8bit(matrices @ crops @ matrices.mT)
        return crops

    def _sample_positions(self, lengths: Tensor, spans: Tensor, flip_probability: float) -> Tensor:
        """Return (B, region size) indices on one axis. Only the margin is mirrored at borders."""
        slack = lengths - spans
        starts = (self._sample_uniform() * (slack + 1)).long().minimum(slack)
        starts = starts - (self.region_size - spans) // 2
        steps = torch.arange(self.region_size, device=self.device)
        steps = steps.flip(0).where(self._sample_flags(flip_probability)[:, None], steps)
        period = 2 * lengths[:, None]
        folded = (starts[:, None] + steps) % period
        return folded.minimum(period - 1 - folded)

    def _sample_channels(self) -> Tensor:
        """Return (B, 3): the source channel of each output channel."""
        order = torch.rand(self.recipe.batch, 3, device=self.device).argsort(1)
        order = order[:, :1].where(self._sample_flags(GRAY_PROBABILITY)[:, None], order)
        is_recolored = self._sample_flags(self.recipe.recolour_share)[:, None]
        return order.where(is_recolored, torch.arange(3, device=self.device))

    def _degrade_crops(self, crops: Tensor) -> Tensor:
        recipe = self.recipe
        is_soft, is_sharp = map(self._sample_flags, (recipe.soft_share, recipe.sharp_share))
        index = self._sample_integers(kernels.GROUP_SIZE)
        other_index = torch.where(is_sharp, kernels.SHARP_START + index, kernels.BICUBIC_INDEX)
        anisotropy = self._sample_integers(2 * MAX_ANISOTROPY + 1) - MAX_ANISOTROPY
        shifted = (index + kernels.SHAPE_PERIOD * anisotropy).clamp(0, kernels.GROUP_SIZE - 1)
        vertical, horizontal = (
            self.downscaling_matrices[(kernels.SOFT_START + each).where(is_soft, other_index)]
            for each in (index, shifted)
        )
        inputs = vertical[:, None] @ crops @ horizontal[:, None].mT

        sigma = self._sample_uniform(*SOFT_NOISE_SIGMAS).where(is_soft, 0)
        is_noisy = self._sample_flags(recipe.noise_share)
        sigma = self._sample_uniform(*NOISE_SIGMAS).where(is_noisy, sigma).view(-1, 1, 1, 1)
        noise = torch.randn_like(inputs)
        has_color_noise = self._sample_flags(COLOR_NOISE_PROBABILITY).view(-1, 1, 1, 1)
        inputs = quantize_8bit(inputs + noise.where(has_color_noise, noise[:, :1]) * sigma / 255)
        if not recipe.jpeg_share:
            return inputs

        lowest, highest = JPEG_QUALITIES
        quality = highest - (highest - lowest) * self._sample_uniform() ** JPEG_QUALITY_EXPONENT
        is_subsampled = self._sample_flags(CHROMA_SUBSAMPLING_PROBABILITY)
        offsets = torch.randint(MACROBLOCK_SIZE, (2, recipe.batch), device=self.device)
        compressed = self.jpeg.compress_images(inputs, quality.long(), is_subsampled, offsets)
        is_compressed = self._sample_flags(recipe.jpeg_share).view(-1, 1, 1, 1)
        return quantize_8bit(compressed).where(is_compressed, inputs)

    def _sample_uniform(self, low: float = 0, high: float = 1) -> Tensor:
        return torch.empty(self.recipe.batch, device=self.device).uniform_(low, high)

    def _sample_flags(self, probability: float) -> Tensor:
        return self._sample_uniform() < probability

    def _sample_integers(self, stop: int) -> Tensor:
        return torch.randint(stop, (self.recipe.batch,), device=self.device)
