"""The few-step diffusion process of DDGAN (Xiao et al., arXiv 2112.07804).

Timestep 0 is the clean signal x_0, and timestep `step_count` is almost pure noise. Signals are
4-dimensional with the batch first, and `timestep` is an integer tensor of shape (B,).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor

BETA_MIN, BETA_MAX = 0.1, 20.0  # of the variance-preserving schedule


def get_alpha_bar(timestep: Tensor, step_count: int) -> Tensor:
    """Return the fraction of x_t's variance that is signal, with the shape of `timestep`."""
    time = timestep / step_count
    return torch.exp(-BETA_MIN * time - (BETA_MAX - BETA_MIN) / 2 * time**2)


def sample_forward(clean: Tensor, timestep: Tensor, step_count: int, noise: Tensor) -> Tensor:
    """Return a sample of q(x_t | x_0), given standard normal `noise` shaped like `clean`."""
    alpha_bar = get_alpha_bar(timestep.view(-1, 1, 1, 1), step_count)
    return alpha_bar.sqrt() * clean + (1 - alpha_bar).sqrt() * noise


def sample_posterior(
    noisy: Tensor, clean: Tensor, timestep: Tensor, step_count: int, noise: Tensor, stride: int = 1
) -> Tensor:
    """Return a sample of q(x_{t-stride} | x_t, x_0), given standard normal `noise`."""
    timestep = timestep.view(-1, 1, 1, 1)
    alpha_bar = get_alpha_bar(timestep, step_count)
    target_alpha_bar = get_alpha_bar(timestep - stride, step_count)
    beta = 1 - alpha_bar / target_alpha_bar
    clean_weight = target_alpha_bar.sqrt() * beta / (1 - alpha_bar)
    noisy_weight = (1 - beta).sqrt() * (1 - target_alpha_bar) / (1 - alpha_bar)
    deviation = (beta * (1 - target_alpha_bar) / (1 - alpha_bar)).sqrt()
    return (clean_weight * clean).addcmul(noisy_weight, noisy).addcmul(deviation, noise)


def iterate_x0_predictions(
    denoise: Callable[[Tensor, int], Tensor],
    get_noise: Callable[[int], Tensor],
    timesteps: Sequence[int],
    step_count: int,
) -> Iterator[Tensor]:
    """Yield the prediction of x_0 at each timestep (Algorithm 2). The last one is the sample.

    Args:
        denoise: Maps (x_t, t) to a prediction of x_0.
        get_noise: Maps an index into `timesteps` to standard normal noise shaped like x_0.
        timesteps: Descending from `step_count`, with or without gaps.
        step_count: The number of timesteps in the schedule.
    """
    noisy = get_noise(0)
    clean = denoise(noisy, timesteps[0])
    yield clean
    for index, (previous, timestep) in enumerate(pairwise(timesteps), start=1):
        source = torch.full((1,), previous, device=noisy.device)
        stride = previous - timestep
        noisy = sample_posterior(noisy, clean, source, step_count, get_noise(index), stride)
        clean = denoise(noisy, timestep)
        yield clean
