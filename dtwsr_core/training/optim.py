"""Optimizers, the learning rate schedule and the weights' exponential moving average (EMA)."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from .recipe import Recipe

MUON_MOMENTUM = 0.9
MUON_WEIGHT_DECAY = 0.04
ADAMW_UPDATE_RMS = 0.2  # Muon's updates are scaled to this, so that both take the same rates
NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.775, 2.0315
NEWTON_SCHULZ_ITERATIONS = 5
DISCRIMINATOR_BETA1 = 0.5
EMA_WARMUP_ITERATIONS = 10
MAX_WARMUP_FRACTION = 0.1  # of a phase


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Bring the singular values of `matrices` (N, rows, columns) near 1 by Newton-Schulz."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT).mT
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    x: Tensor = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


class Muon(torch.optim.Optimizer):
    """Muon (Jordan et al., 2024). Unlike torch's, it accepts convolution kernels and batches."""

    def __init__(self, parameters: Iterable[nn.Parameter], lr: float | Tensor) -> None:
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        [group] = self.param_groups
        by_shape = defaultdict(list)
        for parameter in group["params"]:
            if parameter.grad is not None:
                by_shape[parameter.shape].append(parameter)
        for parameters in by_shape.values():
            updates = orthogonalize_matrices(self._update_momentum(parameters)).float()
            updates = updates * (group["lr"] * ADAMW_UPDATE_RMS * max(updates.shape[1:]) ** 0.5)
            weights = [parameter.movedim(1, -1) for parameter in parameters]
            torch._foreach_mul_(weights, 1 - group["lr"] * MUON_WEIGHT_DECAY)
            torch._foreach_sub_(weights, list(updates.contiguous().view(-1, *weights[0].shape)))

    def _update_momentum(self, parameters: list[Any]) -> Tensor:
        """Return the Nesterov directions of equally shaped `parameters` as stacked matrices."""
        # These are views for channels-last kernels.
        gradients = [parameter.grad.movedim(1, -1).flatten(1) for parameter in parameters]
        for parameter, gradient in zip(parameters, gradients, strict=True):
            if not self.state[parameter]:
                self.state[parameter]["momentum"] = torch.zeros_like(gradient)
        momenta = [self.state[parameter]["momentum"] for parameter in parameters]
        torch._foreach_lerp_(momenta, gradients, 1 - MUON_MOMENTUM)
        return torch.stack(gradients).lerp_(torch.stack(momenta), MUON_MOMENTUM)


def is_hidden_matrix(parameter_name: str) -> bool:
    """Return whether Muon optimizes the model parameter of this state-dict name."""
    name = parameter_name.removesuffix(".original")  # of a parametrized weight
    if name.endswith("entry.parametrizations.weight"):  # see `UnitScaleWeight`
        return True
    in_block = "blocks" in name and "modulation" not in name
    return name.endswith("weight") and (in_block or "embed_source" in name)


def build_optimizers(
    generator: nn.Module, discriminators: nn.Module, recipe: Recipe, device: torch.device
) -> dict[str, torch.optim.Optimizer]:
    """Return the optimizers that have trainable parameters, by their prefix in a state file.

    Each learning rate is a tensor on `device`, so that a CUDA graph sees its updates.
    """
    groups: dict[str, list[nn.Parameter]] = defaultdict(list)
    for name, parameter in generator.named_parameters():
        if parameter.requires_grad:
            uses_muon = recipe.muon_rate > 0 and is_hidden_matrix(name)
            groups["muon" if uses_muon else "adam"].append(parameter)
    for parameter in discriminators.parameters():
        groups["critic"].append(parameter)

    def build_optimizer(name: str) -> torch.optim.Optimizer:
        rate = torch.zeros((), device=device)
        if name == "muon":
            return Muon(groups[name], rate)
        betas = DISCRIMINATOR_BETA1 if name == "critic" else recipe.betas[0], recipe.betas[1]
        is_cuda = device.type == "cuda"
        return torch.optim.AdamW(groups[name], rate, betas, fused=True, capturable=is_cuda)

    return {name: build_optimizer(name) for name in groups}


def get_learning_rates(recipe: Recipe, iteration: int, progress: float) -> dict[str, float]:
    """Return each optimizer's rate at an `iteration` and a `progress` (0 to 1) of the phase."""
    warmup = max((iteration + 1) / (recipe.warmup_steps + 1), progress / MAX_WARMUP_FRACTION)
    decay = (1 - progress) / recipe.decay_share if recipe.decay_share else 1
    rates = {"adam": recipe.rate, "muon": recipe.muon_rate, "critic": recipe.critic_rate}
    return {name: rate * min(warmup, decay, 1) for name, rate in rates.items()}


def get_adversarial_weight(recipe: Recipe, progress: float) -> float:
    """Return the weight of the adversarial loss at a `progress` (0 to 1) of the phase."""
    weight = (1 - progress) * recipe.adversarial_start + progress * recipe.adversarial_end
    return weight * min(progress / MAX_WARMUP_FRACTION, 1) if recipe.warmup_steps else weight


def update_ema(averages: list[Tensor], weights: list[Tensor], decay: float, iteration: int) -> None:
    """Move `averages` toward `weights`. Early iterations use a lower decay than `decay`."""
    update = get_ema_multi_avg_fn(min(decay, iteration / (iteration + EMA_WARMUP_ITERATIONS)))
    update(averages, weights, None)
