"""The low-pass frequency masks, applied to feature maps as real matrix products."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

import torch
from einops import rearrange
from torch import Tensor

from .presets import Size
from .schedule import round_if_near_integer

_STRONG_RAMP_DIVISOR = 8  # the strong mask's ramp spans this fraction of the axis
_MATRIX_CACHE_SIZE = 32  # one sampling step uses about ten filters


@dataclass(frozen=True)
class LowPassFilter:
    """Passes the frequencies that downscaling would keep, and ramps down to `floor` above them.

    Attributes:
        padded_size: The (H, W) that the input is zero-padded to, which is the filter's period.
        downscale_factor: 1 or more. The cutoff is the Nyquist frequency divided by it.
        floor: The gain at the highest frequencies, from 0 to 1.
        mild: Whether the ramp spans the whole stopband.
    """

    padded_size: Size
    downscale_factor: float
    floor: float = 0.0
    mild: bool = False

    def get_axis_mask(self, length: int) -> Tensor:
        """Return the authors' 1-D mask: float64, shape (length,), in FFT order.

        It is not an even function: frequency -k has the gain of frequency k - 1.
        """
        factor = self.downscale_factor
        if self.mild:
            ramp_width = int(round_if_near_integer((factor - 1) * length / (2 * factor)))
        else:
            ramp_width = max(length // _STRONG_RAMP_DIVISOR, 1)
        if ramp_width == 0:
            return torch.ones(length, dtype=torch.float64)
        indices = torch.arange(length, dtype=torch.float64)
        distance = indices.minimum(length - 1 - indices)
        slope = (1 - self.floor) / ramp_width
        return (slope * (length // 2 / factor + 1 - distance) + 1).clamp(self.floor, 1)

    def get_response(self) -> Tensor:
        """Return the frequency response: float64, shape `padded_size`, in FFT order.

        The imaginary part of the filtered signal is discarded, so this is the mask's even part.
        """
        mask = torch.outer(*map(self.get_axis_mask, self.padded_size))
        return (mask + mask.flip(0, 1).roll((1, 1), (0, 1))) / 2

    def apply(self, features: Tensor) -> Tensor:
        """Zero-pad to `padded_size`, multiply the spectrum by the mask, and crop.

        Args:
            features: Floating point, shape (..., H, W), with (H, W) at most `padded_size`.

        Returns:
            A tensor of the same shape and dtype; `features` itself if the mask is all ones.
        """
        height, width = features.shape[-2:]
        matrices = _get_filter_matrices(self, height, width, features.device, features.dtype)
        if matrices is None:
            return features
        left, right = matrices
        return left @ rearrange(features @ right, "... h (part w) -> ... (h part) w", part=2)


@lru_cache(maxsize=_MATRIX_CACHE_SIZE)
def _get_filter_matrices(
    low_pass: LowPassFilter, height: int, width: int, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, Tensor] | None:
    """Return matrices of shapes (H, 2H) and (W, 2W), or None for the identity filter.

    The filter is Re(C_h x C_w^T) for circulant matrices C. As two real products it runs on devices
    with no FFT or complex dtype. On a CPU it takes 0.2 to 0.5 of an FFT's time in bfloat16, and
    0.6 to 2.3 in float32.
    """
    masks = [low_pass.get_axis_mask(length) for length in low_pass.padded_size]
    if all(mask.min() == 1 for mask in masks):
        return None
    real_h, imaginary_h = _build_circulant(masks[0], height)
    real_w, imaginary_w = _build_circulant(masks[1], width)
    left = torch.stack([real_h, -imaginary_h], dim=-1).flatten(1)
    right = torch.cat([real_w, imaginary_w]).T
    return left.to(dtype).to(device), right.to(dtype).contiguous().to(device)


def _build_circulant(mask: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Return the real and imaginary (length, length) corners of the circulant matrix of `mask`."""
    kernel, indices = torch.fft.ifft(mask), torch.arange(length)
    offsets = (indices[:, None] - indices) % len(mask)
    return kernel.real[offsets], kernel.imag[offsets]
