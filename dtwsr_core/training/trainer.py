"""One phase's iterations of the supplement's Algorithm 1, generalized to the recipe's losses."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import nullcontext
from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from .discriminators import SpectralConv
from .execution import Backend, CudaGraphRunner
from .generator import Generator
from .losses import compute_gan_loss
from .objective import DiscriminatorInputs, FrozenNetworks, Objective, build_adversaries
from .optim import build_optimizers, get_adversarial_weight, get_learning_rates, update_ema
from .recipe import Recipe

LOSS_SMOOTHING = 0.02  # weight of the newest iteration in the reported means


class Trainer:
    """Holds the optimizers, discriminators and EMA of one phase, and trains `generator` in place.

    Args:
        generator: The models, on the backend's device.
        recipe: The phase's settings.
        sample_batch: Returns the inputs and each model's targets, as `PairSampler` does.
        frozen: The pretrained networks that `recipe` needs.
        backend: The execution mode.
    """

    def __init__(
        self,
        generator: Generator,
        recipe: Recipe,
        sample_batch: Callable[[], tuple[Tensor, list[Tensor]]],
        frozen: FrozenNetworks,
        backend: Backend,
    ) -> None:
        self.generator, self.recipe, self.sample_batch = generator, recipe, sample_batch
        self.backend, device = backend, backend.device
        generator.zero_grad()
        generator.select_trainable_parts(recipe)
        self.ema_generator = copy.deepcopy(generator).requires_grad_(False)
        pairs = zip(generator.parameters(), self.ema_generator.parameters(), strict=True)
        averages = {weight: average for weight, average in pairs if weight.requires_grad}
        self.weights: list[Tensor] = list(averages)
        self.averages: list[Tensor] = list(averages.values())

        self.objective = Objective(recipe, generator.models, frozen, backend)
        self.adversaries = build_adversaries(recipe, generator.main.config.steps)
        networks = {name: adversary.network for name, adversary in self.adversaries.items()}
        self.discriminators = backend.move_module(nn.ModuleDict(networks))
        self.optimizers = build_optimizers(generator, self.discriminators, recipe, device)
        self.adversarial_weight = torch.zeros((), device=device)
        self.timestep_bounds = torch.tensor(
            [*accumulate(recipe.step_shares)], device=device
        ).float()
        self.loss_names: list[str] = []
        self.loss_means: Tensor | None = None

        self.generate_images = backend.compile_function(generator.forward)
        self.logit_functions = {
            name: backend.compile_function(network.forward) for name, network in networks.items()
        }
        self.update_weights: Callable[[], Tensor] = self._update_weights
        if backend.uses_cuda_graph:
            self.update_weights = CudaGraphRunner(self._update_weights)

    @property
    def networks(self) -> nn.Module:
        """Every module with state, under its prefix in a state file."""
        networks = nn.ModuleDict(dict(self.discriminators.items()))
        for prefix, generator in ("model", self.generator), ("average", self.ema_generator):
            names = prefix, f"{prefix}_half_scale"
            networks.update(dict(zip(names, generator.models, strict=False)))
        return networks

    def run_iteration(self, iteration: int, progress: float) -> None:
        """Train on one batch, at an `iteration` and a `progress` (0 to 1) of the phase."""
        rates = get_learning_rates(self.recipe, iteration, progress)
        for name, optimizer in self.optimizers.items():
            optimizer.param_groups[0]["lr"].fill_(rates[name])
        self.adversarial_weight.fill_(get_adversarial_weight(self.recipe, progress))
        losses = self.update_weights()
        update_ema(self.averages, self.weights, self.recipe.ema, iteration)
        if self.loss_means is None:
            self.loss_means = losses.clone()
        self.loss_means.lerp_(losses, LOSS_SMOOTHING)

    def read_losses(self) -> dict[str, float]:
        """Return the running mean of each loss. This waits for the device."""
        assert self.loss_means is not None
        return dict(zip(self.loss_names, self.loss_means.tolist(), strict=True))

    def _update_weights(self) -> Tensor:
        """Update the discriminators, then the generator. Return the losses in `loss_names`."""
        inputs, targets = self.sample_batch()
        timestep = self._sample_timesteps()
        # Windows hold so few tokens that plain products beat the fused kernels' bias gradient.
        has_windows = self.generator.main.config.window > 0
        attention = sdpa_kernel(SDPBackend.MATH) if has_windows else nullcontext()
        with attention, self.backend.enable_autocast():
            outputs = self.generate_images(inputs, targets, timestep, self.recipe.trained_timesteps)
        losses, discriminator_inputs = self.objective.compute_losses(outputs, targets, timestep)
        terms = [self.recipe.loss_weights[name] * loss for name, loss in losses.items()]

        if discriminator_inputs:
            losses |= self._update_discriminators(discriminator_inputs)
            self.discriminators.requires_grad_(False)
            for name, (_, fake, fake_timestep) in discriminator_inputs.items():
                adversary = self.adversaries[name]
                with self.backend.enable_autocast():
                    logits = self.logit_functions[name](fake, fake_timestep)
                loss = losses[adversary.loss_name] = compute_gan_loss(logits, 1)
                terms.append(self.adversarial_weight * adversary.relative_weight * loss)
            self.discriminators.requires_grad_(True)

        self._backward_and_step(terms, self.generator, ["adam", "muon"])
        self.loss_names = list(losses)
        return torch.stack(list(losses.values())).detach()

    def _sample_timesteps(self) -> Tensor:
        """Return ascending timesteps, stratified so that every batch has the recipe's mix."""
        count, bounds = self.recipe.batch, self.timestep_bounds
        points = torch.arange(count, device=bounds.device) + torch.rand((), device=bounds.device)
        indices = torch.searchsorted(bounds, points / count * bounds[-1], right=True)
        return (indices + 1).clamp(max=max(self.recipe.trained_timesteps))  # against rounding

    def _update_discriminators(self, inputs: dict[str, DiscriminatorInputs]) -> dict[str, Tensor]:
        losses = {}
        for name, (real, fake, timestep) in inputs.items():
            both = [torch.cat([x, y.detach()]) for x, y in zip(real, fake, strict=True)]
            with self.backend.enable_autocast():
                logits = self.logit_functions[name](both, timestep.repeat(2))
            real_logits, fake_logits = zip(*(each.chunk(2) for each in logits), strict=True)
            real_loss = compute_gan_loss(real_logits, self.adversaries[name].real_label)
            losses[name] = (real_loss + compute_gan_loss(fake_logits, 0)) / 2
        self._backward_and_step(list(losses.values()), self.discriminators, ["critic"])
        for module in self.discriminators.modules():
            if isinstance(module, SpectralConv):
                module.run_power_iteration()
        return losses

    def _backward_and_step(
        self, terms: list[Tensor], module: nn.Module, optimizer_names: list[str]
    ) -> None:
        module.zero_grad()
        torch.stack(terms).sum().backward()
        self.backend.average_gradients(module)
        with self.backend.enable_autocast():  # for Muon's products
            for name in optimizer_names:
                if name in self.optimizers:
                    self.optimizers[name].step()
