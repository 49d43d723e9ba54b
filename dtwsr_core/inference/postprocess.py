"""Post-processing that keeps an upscaled image consistent with its input.

It removes color drift, detail that the input does not support, and overshoot beside edges. Every
statistic is local, so the result does not depend on the tiling.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ..imaging.resize import resize_bilinear

DRIFT_KERNEL_SIZE = 7  # input pixels; wide, so that JPEG blocks and aliasing are not copied back
PEAK_GAIN = 4  # how many times its height in the input a thin line or peak may grow
FLAT_THRESHOLD = 2 / 255  # below this 3x3 range, the added detail fades to zero
STATISTICS_KERNEL_SIZE = 5  # input pixels
# The detail's amplitude is limited to QUANTIZATION_LIMIT where the RMS of the input's top octave is
# QUANTIZATION_RMS, which rounding to 8 bits alone produces. The limit grows with the RMS cubed.
QUANTIZATION_RMS = 0.2 / 255
QUANTIZATION_LIMIT = 0.4 / 255
# Energy at the diagonal Nyquist frequency over that of the middle band: 1 for white noise.
WHITENESS_RANGE = 0.45, 0.8
GRAIN_RANGE = 8 / 255, 16 / 255  # standard deviations over which white texture stops being grain
GRAIN_ATTENUATION = 0.5
EPSILON = 1e-6


def enforce_input_consistency(results: Tensor, inputs: Tensor, base: Tensor) -> Tensor:
    """Correct upscaled images against their inputs.

    Args:
        results: The network's estimates, (estimates, B, C, H, W) float32.
        inputs: (B, C, h, w) float32 in 0..1, where H / h = W / w is an integer.
        base: The bicubic upscale of `inputs`, (B, C, H, W).

    Returns:
        A new tensor with the shape of `results`. Values are not clamped to 0..1.
    """
    size = results.shape[-2:]
    detail = results - base
    drift = F.avg_pool2d(detail.flatten(0, 1), size[0] // inputs.shape[-2])
    detail -= resize_bilinear(_blur_box_twice(drift, DRIFT_KERNEL_SIZE), *size).view_as(detail)
    gain, limit = (resize_bilinear(each, *size) for each in _compute_detail_controls(inputs))
    detail.mul_(gain).clamp_(-limit, limit)
    return _clamp_overshoot_(detail.add_(base), inputs)


def _compute_detail_controls(inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gain and the amplitude limit of the added detail, each (B, 1, h, w).

    The limit is near 0 where `inputs` has no energy in its top octave, since bicubic interpolation
    is already exact there. The gain is 0 in flat regions, and is reduced on faint white noise: a
    lens or a resize attenuates real texture near the Nyquist frequency, and the network inverts
    that attenuation, which would amplify sensor noise and film grain.
    """
    top_octave, diagonal, middle = _measure_band_amplitudes(inputs).split(1, dim=1)
    local_range = (_dilate_3x3(inputs) + _dilate_3x3(-inputs)).amax(1, keepdim=True)
    texture = _map_to_unit_range(_dilate_3x3(local_range), 0, FLAT_THRESHOLD)
    whiteness = _map_to_unit_range((diagonal / (middle + EPSILON)).square(), *WHITENESS_RANGE)
    grain = whiteness * (1 - _map_to_unit_range(diagonal, *GRAIN_RANGE))
    limit = QUANTIZATION_LIMIT * (top_octave / QUANTIZATION_RMS) ** 3
    return texture * (1 - GRAIN_ATTENUATION * grain), limit


def _measure_band_amplitudes(inputs: Tensor) -> Tensor:
    """Return the local RMS of the top octave, the diagonal and the middle band, (B, 3, h, w).

    The first filter has unit gain at the Nyquist frequency, and the others on white noise.
    """
    horizontal, vertical = (_compute_second_difference(inputs, dim) for dim in (-1, -2))
    top_octave = torch.maximum(
        _compute_second_difference(horizontal, -1).abs_(),
        _compute_second_difference(vertical, -2).abs_(),
    )
    diagonal = _compute_second_difference(horizontal, -2)
    middle = horizontal + vertical + diagonal / 2
    bands = torch.stack([top_octave / 16, diagonal / 6, middle / 5**0.5], dim=1)
    return _blur_box_twice(bands.square_().mean(2), STATISTICS_KERNEL_SIZE).sqrt_()


def _clamp_overshoot_(results: Tensor, inputs: Tensor) -> Tensor:
    """Clamp `results` (..., B, C, H, W) in place to the local bounds of `inputs` (B, C, h, w)."""
    bounds = -_compute_upper_bound(-inputs), _compute_upper_bound(inputs)
    lower, upper = (resize_bilinear(bound, *results.shape[-2:]) for bound in bounds)
    return results.clamp_(lower, upper)


def _compute_upper_bound(inputs: Tensor) -> Tensor:
    """Return a per-pixel upper bound for the output, with the shape of `inputs`.

    The bound is the 3x3 maximum of `inputs + PEAK_GAIN * top_hat`, where `top_hat` is `inputs`
    minus its 3x3 morphological opening. It is 0 in flat regions, so their edges cannot overshoot.
    """
    top_hat = inputs - _dilate_3x3(-_dilate_3x3(-inputs))
    return _dilate_3x3(inputs + PEAK_GAIN * top_hat)


def _compute_second_difference(values: Tensor, dim: int) -> Tensor:
    """Filter with (1, -2, 1) along `dim`. The two border samples are 0, as they are on a ramp."""
    result = torch.zeros_like(values)
    if (length := values.shape[dim] - 2) > 0:
        result.narrow(dim, 1, length).copy_(values.diff(2, dim))
    return result


def _blur_box_twice(values: Tensor, kernel_size: int) -> Tensor:
    for height, width in [(kernel_size, 1), (1, kernel_size)] * 2:
        padding = height // 2, width // 2
        values = F.avg_pool2d(values, (height, width), 1, padding, count_include_pad=False)
    return values


def _map_to_unit_range(values: Tensor, start: float, stop: float) -> Tensor:
    return ((values - start) / (stop - start)).clamp_(0, 1)


def _dilate_3x3(values: Tensor) -> Tensor:
    """Return the 3x3 maximum. On a CPU this is several times as fast as `max_pool2d`."""
    rows = F.pad(values, (1, 1, 1, 1), mode="replicate")
    columns = rows[..., :-2, :].maximum(rows[..., 1:-1, :]).maximum(rows[..., 2:, :])
    return columns[..., :-2].maximum(columns[..., 1:-1]).maximum(columns[..., 2:])
