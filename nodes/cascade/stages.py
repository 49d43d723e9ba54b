"""The cascade's loop: each stage enlarges the latent and refines it under the guide."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import comfy.sample
import comfy.utils
import latent_preview
from torch import Tensor

from ..cores import fouriscale
from ..sampling.latent_guide import add_latent_guide
from .conditioning import Conditioning, scale_conditioning
from .pixel_upscaler import PixelUpscaler
from .progress import SectionedProgressBar

# On the progress bar, a stage's decoding, upscaling and encoding count as this many steps.
UPSCALE_STEP_EQUIVALENT = 2


@dataclass(frozen=True, kw_only=True)
class Cascade:
    """The settings that all stages share."""

    model: Any
    upscaler: PixelUpscaler
    guidance: fouriscale.CascadeGuidance
    guide_strength: float
    sigmas: Tensor  # of one stage; empty at denoise 0
    seed: int
    cfg: float
    sampler_name: str
    scheduler: str
    noise_mask: Tensor | None
    batch_indices: list[int] | None

    @property
    def step_count(self) -> int:
        return max(len(self.sigmas) - 1, 0)

    def run_stages(
        self,
        samples: Tensor,
        positive: Conditioning,
        negative: Conditioning,
        sizes: list[fouriscale.Size],
    ) -> Tensor:
        """Return `samples` (B, C, [T,] h, w) after one stage for each (H, W) in `sizes`."""
        total_area = sum(map(math.prod, sizes))
        bar = SectionedProgressBar((UPSCALE_STEP_EQUIVALENT + self.step_count) * total_area)
        for size in sizes:
            area = math.prod(size)
            # Cached because positive and negative usually hold the same reference latents.
            enlarge_latent = cache(partial(self._enlarge_latent, size=size))
            with bar.run_section(UPSCALE_STEP_EQUIVALENT * area):
                reference = enlarge_latent(samples)
            if self.step_count == 0:
                samples = reference
                continue
            with bar.run_section(0):
                positive = scale_conditioning(positive, samples.shape, size, enlarge_latent)
                negative = scale_conditioning(negative, samples.shape, size, enlarge_latent)
            with bar.run_section(self.step_count * area):
                samples = self._refine_latent(reference, positive, negative)
        return samples

    def _enlarge_latent(self, samples: Tensor, size: fouriscale.Size) -> Tensor:
        if samples.shape[-2:] == size:
            return samples
        samples = samples.float()
        return self.guidance.mix_frequencies(samples, self.upscaler.upscale_latent(samples, size))

    def _refine_latent(
        self, reference: Tensor, positive: Conditioning, negative: Conditioning
    ) -> Tensor:
        """Add noise to `reference` and denoise it, guided by its low band."""
        first_sigma = float(self.sigmas[0])

        def get_weight(sigma: float, _: Any) -> float:
            return self.guide_strength * self.guidance.get_weight(sigma, first_sigma)

        model = add_latent_guide(self.model, reference, self.guidance.apply_low_pass, get_weight)
        samples: Tensor = comfy.sample.sample(
            model,
            noise=comfy.sample.prepare_noise(reference, self.seed, self.batch_indices),
            steps=self.step_count,
            cfg=self.cfg,
            sampler_name=self.sampler_name,
            scheduler=self.scheduler,
            positive=positive,
            negative=negative,
            latent_image=reference,
            noise_mask=self.noise_mask,
            sigmas=self.sigmas,
            callback=latent_preview.prepare_callback(model, self.step_count),
            disable_pbar=not comfy.utils.PROGRESS_BAR_ENABLED,
            seed=self.seed,
        )
        return samples
