"""The stages of ScaleDiff's cascade (Koh et al., 2025): sizes, frequency mixing and guidance."""

from __future__ import annotations

import math
from dataclasses import dataclass

from torch import Tensor

from .latent_guidance import apply_bilinear_low_pass, blend_low_frequencies, resize_planes
from .plan import VAE_SCALE_FACTOR
from .presets import Size
from .schedule import round_if_near_integer

MAX_STAGE_SCALE = 2
# The authors' values for SDXL and for Flux, whose VAEs both downscale by VAE_SCALE_FACTOR. Other
# models get Flux's. For SD1.5, at half of SDXL's size, it keeps as much of the image as SDXL's.
SDXL_DOWNSCALE_FACTOR = 8
DEFAULT_DOWNSCALE_FACTOR = 4


def get_stage_sizes(size: Size, scale: float) -> list[Size]:
    """Return the latent size after each stage of a cascade from `size` to `scale` times `size`.

    The stages are the fewest that enlarge by at most `MAX_STAGE_SCALE` each, with equal ratios.
    The last size is rounded to the nearest latent pixel. Earlier ones are rounded up to even
    sides, which a transformer with 2x2 patches need not pad.

    Raises:
        ValueError: `scale` is below 1 or not finite.
    """
    if not 1 <= scale < math.inf:
        raise ValueError(f"scale is {scale:g}; it must be a finite number of at least 1.")
    stage_count = math.ceil(round_if_near_integer(math.log(scale, MAX_STAGE_SCALE)))

    def get_even_side(side: int, stage: int) -> int:
        return 2 * math.ceil(round_if_near_integer(side * scale ** (stage / stage_count) / 2))

    height, width = size
    intermediate_sizes = [
        (get_even_side(height, stage), get_even_side(width, stage))
        for stage in range(1, stage_count)
    ]
    return [*intermediate_sizes, (round(height * scale), round(width * scale))]


@dataclass(frozen=True, kw_only=True)
class CascadeGuidance:
    """The low band and the guidance weights for one kind of model."""

    is_flow: bool = False  # whether a noisy latent is (1 - sigma) * x + sigma * noise
    is_sdxl: bool = False
    vae_scale_factor: int = VAE_SCALE_FACTOR

    @property
    def downscale_factor(self) -> float:
        """In latent pixels. A finer latent, such as a pixel-space model's, gets a larger one."""
        factor = SDXL_DOWNSCALE_FACTOR if self.is_sdxl else DEFAULT_DOWNSCALE_FACTOR
        return factor * max(VAE_SCALE_FACTOR / self.vae_scale_factor, 1)

    def apply_low_pass(self, latent: Tensor) -> Tensor:
        return apply_bilinear_low_pass(latent, self.downscale_factor)

    def mix_frequencies(self, latent: Tensor, encoded: Tensor) -> Tensor:
        """Return a stage's reference: the low band of `latent` and the high band of `encoded`.

        Args:
            latent: (B, C, [T,] h, w), the previous stage's result.
            encoded: (B, C, [T,] H, W), the encoding of its upscaled image.
        """
        upscaled = resize_planes(latent, (encoded.shape[-2], encoded.shape[-1]), "bicubic")
        return blend_low_frequencies(encoded, upscaled, 1.0, self.apply_low_pass)

    def get_weight(self, sigma: float, first_sigma: float) -> float:
        """Return the guide's weight in 0..1 at `sigma`, in a stage that starts at `first_sigma`."""
        if self.is_flow:
            return min(sigma, 1.0)
        return min(_get_noise_variance(sigma) / _get_noise_variance(first_sigma), 1.0)


def _get_noise_variance(sigma: float) -> float:
    """Return 1 - alpha_bar, the variance of the noise in a variance-preserving process."""
    return sigma**2 / (1 + sigma**2)
