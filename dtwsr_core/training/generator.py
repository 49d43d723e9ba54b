"""The models in training: one `DTWSR`, or two of different scales on shared convolutions."""

from __future__ import annotations

from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..diffusion import sample_forward
from ..imaging.resize import resize_bicubic
from ..model.network import DTWSR, PREDICTOR_FEATURE_SCALE, Condition
from .recipe import Recipe
from .weight_tying import tie_weights

SHARED_PREFIXES = "draft.stem.", "denoiser.stem."


class GeneratorOutput(NamedTuple):
    """One model's estimate of a batch."""

    images: Tensor
    base: Tensor  # see `Condition`
    noisy: Tensor | None  # the packed spectrum x_t; None if only the base predictor ran


class Generator(nn.Module):
    """Runs one training timestep of each model, with no host synchronization.

    Args:
        models: One model, or one and its half-scale variant. The second then loses its stems and
            uses those of the first, so it adds little to the cost of an iteration.
        tied: Whether to apply `tie_weights`.
    """

    def __init__(self, models: list[DTWSR], tied: bool = False) -> None:
        super().__init__()
        self.tied, self.main = tied, models[0]
        self.half_scale = models[1] if len(models) > 1 else None
        if self.half_scale is not None:
            assert self.half_scale.draft is not None
            self.half_scale.draft.stem = nn.Identity()  # type: ignore[assignment]
            self.half_scale.denoiser.stem = nn.Identity()
        if tied:
            for model in models:
                tie_weights(model)

    @property
    def models(self) -> list[DTWSR]:
        return [self.main] if self.half_scale is None else [self.main, self.half_scale]

    def select_trainable_parts(self, recipe: Recipe) -> None:
        """Freeze the parts that no timestep of `recipe` uses."""
        self.requires_grad_(True)
        for model in self.models:
            if model.draft is not None:
                model.draft.requires_grad_(recipe.trains_first_step)
                model.denoiser.requires_grad_(recipe.trains_later_steps)
            if model.redraft is not None:
                model.redraft.requires_grad_(recipe.trains_later_steps)
            if model.retouch is not None:
                model.retouch.requires_grad_(1 in recipe.trained_timesteps)
            if self.tied:  # these would give each pixel of a cell its own gain and offset
                model.denoiser.low_decoder.modulation.requires_grad_(False)
                model.denoiser.high_decoder.modulation.requires_grad_(False)

    def forward(
        self, inputs: Tensor, targets: list[Tensor], timestep: Tensor, choices: tuple[int, ...]
    ) -> list[GeneratorOutput]:
        """Estimate each model's `targets` at `timestep` (B,), whose values are among `choices`."""
        step_count = self.main.config.steps
        need_first, need_later = step_count in choices, choices != (step_count,)
        if self.half_scale is None:
            conditions = [self.main.encode_condition(inputs, need_first, need_later)]
        else:
            conditions = list(self._iterate_shared_conditions(inputs, need_later))
        return [
            _estimate_images(model, condition, target, timestep, choices)
            for model, condition, target in zip(self.models, conditions, targets, strict=True)
        ]

    def _iterate_shared_conditions(self, inputs: Tensor, need_later: bool) -> Iterator[Condition]:
        assert self.main.draft is not None
        trunk_features = self.main.draft(2 * inputs - 1)
        features = PREDICTOR_FEATURE_SCALE * trunk_features.detach()
        for model in self.models:
            assert model.draft is not None
            size = model.config.view * model.config.scale
            first_estimate, _ = model.draft.run_tail(trunk_features, [], model.draft.head)
            condition = Condition(resize_bicubic(inputs, size, size), inputs, first_estimate)
            if need_later:
                # The second model's stem is the identity, so it embeds the first stem's output.
                tokens, features = model.denoiser.embed_condition(features)
                later_base = first_estimate.detach()
                condition = condition._replace(later_base=later_base, tokens=tokens)
            yield condition

    @torch.no_grad()
    def export_models(self) -> list[DTWSR]:
        """Return standalone copies with dense weights, on the CPU and ready for inference."""
        exported = []
        for model in self.models:
            copy = DTWSR(model.config, model.bank.cpu())
            for name, parameter in copy.named_parameters():
                source = self.main if name.startswith(SHARED_PREFIXES) else model
                parameter.copy_(attrgetter(name)(source))
            exported.append(copy.eval().requires_grad_(False))
        return exported


def _estimate_images(
    model: DTWSR, condition: Condition, targets: Tensor, timestep: Tensor, choices: tuple[int, ...]
) -> GeneratorOutput:
    base, first_estimate, step_count = condition.base, condition.first_estimate, model.config.steps
    if first_estimate is not None and choices == (step_count,):
        return GeneratorOutput(model.spectrum_to_images(first_estimate, base), base, None)
    # With a base predictor, diffuse its estimate. Traces of the target in x_t are a shortcut that
    # sampling lacks, and a model that relies on them copies its noise into the image.
    signal = condition.later_base
    if signal is None:
        signal = model.images_to_spectrum(targets, base)
    noisy = sample_forward(signal.detach(), timestep, step_count, torch.randn_like(signal))
    clean = model.denoise_spectrum(noisy, timestep, condition)
    images = model.spectrum_to_images(clean, base)
    timestep = timestep.view(-1, 1, 1, 1)
    if model.retouch is not None and 1 in choices:
        images = model.refine_spectrum(clean, condition).where(timestep == 1, images)
    if first_estimate is not None and step_count in choices:
        images = model.spectrum_to_images(first_estimate, base).where(
            timestep == step_count, images
        )
    return GeneratorOutput(images, base, noisy)
