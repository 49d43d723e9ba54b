"""A recipe's losses for one batch, and the inputs of its discriminators."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import torch
from einops import rearrange
from torch import Tensor, nn

from ..config import DTWSRConfig
from ..diffusion import sample_posterior
from ..model.network import DTWSR
from .discriminators import (
    DinoDiscriminator,
    FeatureDiscriminator,
    PairDiscriminator,
    PixelDiscriminator,
)
from .execution import Backend
from .generator import GeneratorOutput
from .losses import compute_amplitude_loss, compute_reconstruction_losses, copy_with_gradient_limit
from .recipe import Recipe

if TYPE_CHECKING:
    from ..evaluation.lpips import LPIPS
    from .dino import DinoFeatures

MAX_CROP_OFFSET = 16  # pixels; the stride of VGG16's last stage
MOSAIC_TILE_COUNT = 4
# The half-scale model's reconstruction weight. Beside crop losses it is 1 / MOSAIC_TILE_COUNT, its
# weight in those, so that both models balance their losses alike.
HALF_SCALE_WEIGHT = 0.6
DINO_RELATIVE_WEIGHT = 0.7  # to the pixel discriminator's
SMOOTHED_REAL_LABEL = 0.9


class FrozenNetworks(NamedTuple):
    lpips: LPIPS | None = None
    dino: DinoFeatures | None = None


class DiscriminatorInputs(NamedTuple):
    real: list[Tensor]
    fake: list[Tensor]
    timestep: Tensor


class Adversary(NamedTuple):
    """A discriminator and the constants of its losses."""

    network: nn.Module
    loss_name: str = "adversarial"  # log key of the generator's loss
    relative_weight: float = 1.0
    real_label: float = 1.0


def get_loss_crop_size(config: DTWSRConfig) -> int:
    side = config.view * config.scale
    return side - min(MAX_CROP_OFFSET, side // 8 * 2)


def load_frozen_networks(
    config: DTWSRConfig, recipes: list[Recipe], backend: Backend
) -> FrozenNetworks:
    """Load the pretrained networks that `recipes` need, and download them on first use."""
    networks = FrozenNetworks()
    if any(recipe.needs_vgg for recipe in recipes):
        from ..evaluation.lpips import LPIPS

        networks = networks._replace(lpips=backend.move_module(LPIPS()))
    if any(recipe.discriminator_kind == "dino" for recipe in recipes):
        from .dino import DinoFeatures

        dino = DinoFeatures(get_loss_crop_size(config))
        networks = networks._replace(dino=backend.move_module(dino))
    return networks


def build_adversaries(recipe: Recipe, step_count: int) -> dict[str, Adversary]:
    """Return the discriminators of `recipe`, by log key and prefix in a state file."""
    width = recipe.critic_width
    if recipe.discriminator_kind == "pair":
        return {"critic": Adversary(PairDiscriminator(step_count, width))}
    if recipe.discriminator_kind == "features":
        return {"critic": Adversary(FeatureDiscriminator(step_count, width))}
    if recipe.discriminator_kind == "dino":
        from .dino import OUTPUT_BLOCK_INDICES, WIDTH

        heads = DinoDiscriminator(len(OUTPUT_BLOCK_INDICES), WIDTH, width)
        return {
            "critic": Adversary(PixelDiscriminator(width), real_label=SMOOTHED_REAL_LABEL),
            "dino_critic": Adversary(
                heads, "dino_adversarial", DINO_RELATIVE_WEIGHT, SMOOTHED_REAL_LABEL
            ),
        }
    return {}


class Objective:
    """Computes every loss that needs no discriminator. All tensor shapes are constant."""

    def __init__(
        self, recipe: Recipe, models: list[DTWSR], frozen: FrozenNetworks, backend: Backend
    ) -> None:
        self.recipe, self.models, self.frozen, self.backend = recipe, models, frozen, backend
        self.crop_size = get_loss_crop_size(models[0].config)
        # A base predictor that trains beside the denoiser gets only reconstruction losses.
        # Timesteps are stratified and ascending, so the denoiser's samples come first.
        self.perceptual_count = recipe.batch
        if models[0].draft is not None and recipe.trains_later_steps:
            later_fraction = sum(recipe.step_shares[:-1]) / sum(recipe.step_shares)
            self.perceptual_count = max(math.floor(recipe.batch * later_fraction), 1)
        self.compute_reconstruction = backend.compile_function(self._compute_reconstruction)
        self.compare_vgg_features = backend.compile_function(self._compare_vgg_features)
        self.extract_dino_features = backend.compile_function(self._extract_dino_features)

    def compute_losses(
        self, outputs: list[GeneratorOutput], targets: list[Tensor], timestep: Tensor
    ) -> tuple[dict[str, Tensor], dict[str, DiscriminatorInputs]]:
        """Return the unweighted losses and each discriminator's inputs, both by log key."""
        recipe, results, inputs = self.recipe, [output.images for output in outputs], {}
        losses = self.compute_reconstruction(results, targets)
        if recipe.discriminator_kind == "pair":
            inputs["critic"] = self._sample_noisy_pairs(outputs[0], targets[0], timestep)
        if not recipe.has_crop_losses:
            return losses, inputs

        real, fake, timestep = self._sample_crops(targets, results, timestep)
        if recipe.amplitude_weight:
            losses["amplitude"] = compute_amplitude_loss(fake, real)
        pixel_fake = dino_fake = fake
        if recipe.discriminator_kind == "dino" and recipe.perceptual_weight:
            # However confident a discriminator becomes, its gradient cannot exceed that of LPIPS.
            fake, pixel_fake, dino_fake = copy_with_gradient_limit(fake, 3)
        with self.backend.enable_autocast():
            if recipe.needs_vgg:
                losses["lpips"], features = self.compare_vgg_features(real, fake)
                if features:
                    inputs["critic"] = DiscriminatorInputs(*features, timestep)
            if recipe.discriminator_kind == "dino":
                inputs["critic"] = DiscriminatorInputs([real], [pixel_fake], timestep)
                features = self.extract_dino_features(real, dino_fake)
                inputs["dino_critic"] = DiscriminatorInputs(*features, timestep)
        return losses, inputs

    def _compute_reconstruction(
        self, results: list[Tensor], targets: list[Tensor]
    ) -> dict[str, Tensor]:
        main, *others = [
            compute_reconstruction_losses(result, target, model, self.recipe)
            for result, target, model in zip(results, targets, self.models, strict=True)
        ]
        if not others:
            return main
        weight = 1 / MOSAIC_TILE_COUNT if self.recipe.has_crop_losses else HALF_SCALE_WEIGHT
        return {
            name: (loss + weight * others[0][name]) / (1 + weight) for name, loss in main.items()
        }

    def _compare_vgg_features(
        self, real: Tensor, fake: Tensor
    ) -> tuple[Tensor, tuple[list[Tensor], list[Tensor]] | None]:
        """Return LPIPS, and both batches' features if the discriminator reads them."""
        lpips = self.frozen.lpips
        assert lpips is not None
        features = lpips.extract_features(real), lpips.extract_features(fake)
        distance = lpips.compute_stage_distances(*features).float().sum()
        return distance, features if self.recipe.discriminator_kind == "features" else None

    def _extract_dino_features(
        self, real: Tensor, fake: Tensor
    ) -> tuple[list[Tensor], list[Tensor]]:
        assert self.frozen.dino is not None
        return self.frozen.dino(real), self.frozen.dino(fake)

    def _sample_crops(
        self, targets: list[Tensor], results: list[Tensor], timestep: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return crops of `targets` and `results`, and their timesteps.

        With a fixed alignment to VGG's pooling stride, the generator lowers LPIPS by adding a
        periodic pattern, and VGG's anisotropy turns it into scan lines. So the offset is random and
        half of the batches are transposed. Half-scale crops are appended as 2x2 mosaics.
        """
        device, size, count = timestep.device, self.crop_size, self.perceptual_count
        offsets = torch.randint(targets[0].shape[-1] - size + 1, (2,), device=device)
        is_transposed = torch.rand((), device=device) < 0.5
        tile_count = math.ceil(count / MOSAIC_TILE_COUNT) * MOSAIC_TILE_COUNT
        tile_indices = torch.arange(tile_count, device=device) % count

        def crop_images(images: Tensor, divisor: int) -> Tensor:
            indices = (offsets // divisor)[:, None] + torch.arange(size // divisor, device=device)
            return images.index_select(2, indices[0]).index_select(3, indices[1])

        def join_scales(batches: list[Tensor]) -> Tensor:
            crops = crop_images(batches[0][:count], 1)
            if len(batches) > 1:
                tiles = crop_images(batches[1].index_select(0, tile_indices), 2)
                mosaics = rearrange(tiles, "(b p q) c h w -> b c (p h) (q w)", p=2, q=2)
                crops = torch.cat([crops, mosaics])
            return crops.mT.where(is_transposed, crops).contiguous()

        timestep = timestep[:count]
        if len(targets) > 1:
            timestep = torch.cat([timestep, timestep[::MOSAIC_TILE_COUNT]])
        return join_scales(targets), join_scales(results), timestep

    def _sample_noisy_pairs(
        self, output: GeneratorOutput, targets: Tensor, timestep: Tensor
    ) -> DiscriminatorInputs:
        """Return (x_{t-1}, x_t) for x_0 the target and the estimate, as in Algorithm 1.

        The wavelet transform is orthogonal, so the posterior is the same in the image domain.
        """
        model, count = self.models[0], self.perceptual_count
        if output.noisy is None:
            noisy = torch.randn_like(targets)  # the first timestep's x_t holds no signal
        else:
            noisy = model.gain * model.spectrum_to_images(output.noisy)

        def sample_pair(images: Tensor) -> list[Tensor]:
            clean, noise = model.gain * (images - output.base), torch.randn_like(images)
            earlier = sample_posterior(noisy, clean, timestep, model.config.steps, noise)
            return [earlier[:count], noisy[:count]]

        return DiscriminatorInputs(
            sample_pair(targets), sample_pair(output.images), timestep[:count]
        )
