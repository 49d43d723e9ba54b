"""The sampler that inference and training's validation share."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..diffusion import iterate_x0_predictions
from ..imaging.resize import resize_bicubic
from ..model.network import DTWSR
from .postprocess import enforce_input_consistency

ProgressCallback = Callable[[float], None]


def sample_images(
    model: DTWSR,
    inputs: Tensor,
    get_noise: Callable[[int], Tensor],
    *,
    need_first: bool = True,
    need_last: bool = True,
) -> Tensor:
    """Run the diffusion sampler and the post-processing on one batch, without tiling.

    Args:
        model: The network, on the device of `inputs`.
        inputs: (B, 3, h, w) in 0..1, with sides that are multiples of `config.input_multiple`.
        get_noise: Maps an index into `config.timesteps` to a packed spectrum of normal noise.
        need_first: Whether to return the first timestep's estimate (`detail` 0).
        need_last: Whether to return the last timestep's estimate (`detail` 1).

    Returns:
        The requested estimates in that order, as float32 (estimates, B, 3, H, W), not clamped.
    """
    config, condition = model.config, model.encode_condition(inputs, need_first, need_last)

    # These two are `model.forward` for a Python timestep, which needs no device synchronization.
    def predict_spectrum(noisy: Tensor, timestep: int) -> Tensor:
        if timestep == config.steps and condition.first_estimate is not None:
            return condition.first_estimate
        timesteps = torch.full((1,), timestep, device=noisy.device)
        return model.denoise_spectrum(noisy, timesteps, condition)

    def decode_spectrum(spectrum: Tensor, timestep: int) -> Tensor:
        if timestep == 1 and spectrum is not condition.first_estimate:
            return model.refine_spectrum(spectrum, condition)
        return model.spectrum_to_images(spectrum, condition.base)

    timesteps = config.timesteps if need_last else config.timesteps[:1]
    if not need_last and condition.first_estimate is not None:
        spectra = [condition.first_estimate]  # needs no noise
    else:
        spectra = list(iterate_x0_predictions(predict_spectrum, get_noise, timesteps, config.steps))
    indices = [0, -1] if need_first and need_last else [-1]
    estimates = [decode_spectrum(spectra[index], timesteps[index]) for index in indices]
    base = condition.base
    if not config.residual_gain:
        base = resize_bicubic(inputs, *estimates[0].shape[-2:])
    return enforce_input_consistency(torch.stack(estimates), inputs, base)
