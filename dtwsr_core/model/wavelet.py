"""The orthogonal 2D wavelet transform, with periodic borders as in PyWavelets' `periodization`."""

from __future__ import annotations

import torch
from einops import rearrange
from torch import Tensor


def get_filter_bank(name: str) -> Tensor:
    """Return a wavelet's low-pass and high-pass filters, (2, taps).

    Checkpoints store the filters, so only a new model needs PyWavelets.

    Raises:
        ValueError: `name` is not an orthogonal discrete wavelet.
    """
    import pywt

    if name not in pywt.wavelist(kind="discrete") or not pywt.Wavelet(name).orthogonal:
        raise ValueError(
            f"{name!r} is not an orthogonal PyWavelets wavelet. Try haar, db2, sym4 or coif1."
        )
    wavelet = pywt.Wavelet(name)
    return torch.tensor([wavelet.rec_lo, wavelet.rec_hi], device="cpu")


def compute_dwt2(images: Tensor, bank: Tensor, levels: int) -> list[Tensor]:
    """Decompose `images` (B, C, H, W), whose sides are multiples of `2**levels`.

    Returns:
        The low band (B, 1, C, h, w), then each level's high bands (B, 3, C, h, w), coarse to fine.
    """
    low, bands = images, []
    for _ in range(levels):
        halves = _analyze_axis(low, bank, -1)
        low, *high = [band for half in halves for band in _analyze_axis(half, bank, -2)]
        bands.append(torch.stack(high, dim=1))
    return [rearrange(low, "b c h w -> b 1 c h w"), *reversed(bands)]


def compute_idwt2(bands: list[Tensor], bank: Tensor) -> Tensor:
    """Invert `compute_dwt2`."""
    low = bands[0][:, 0]
    for high in bands[1:]:
        horizontal, vertical, diagonal = high.unbind(1)
        low_half = _synthesize_axis(low, horizontal, bank, -2)
        high_half = _synthesize_axis(vertical, diagonal, bank, -2)
        low = _synthesize_axis(low_half, high_half, bank, -1)
    return low


def _get_polyphase_taps(bank: Tensor) -> list[tuple[int, int, Tensor]]:
    """Return (offset in sample pairs, phase, [low-pass, high-pass] weights) for each tap."""
    first = 1 - bank.shape[1] // 2
    return [(*divmod(first + tap, 2), weights) for tap, weights in enumerate(bank.T)]


def _roll_signal(signal: Tensor, shift: int, dim: int) -> Tensor:
    return signal.roll(shift, dim) if shift else signal  # `roll` copies even for a shift of 0


def _analyze_axis(signal: Tensor, bank: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    phases = signal.unflatten(dim, (-1, 2)).unbind(dim)
    low = high = signal.new_zeros(())
    for offset, phase, weights in _get_polyphase_taps(bank):
        samples = _roll_signal(phases[phase], -offset, dim)
        low, high = low.addcmul(samples, weights[0]), high.addcmul(samples, weights[1])
    return low, high


def _synthesize_axis(low: Tensor, high: Tensor, bank: Tensor, dim: int) -> Tensor:
    terms: tuple[list[Tensor], list[Tensor]] = ([], [])
    for offset, phase, weights in _get_polyphase_taps(bank):
        term = (low * weights[0]).addcmul(high, weights[1])
        terms[phase].append(_roll_signal(term, offset, dim))
    phases = [sum(rest, first) for first, *rest in terms]
    return torch.stack(phases, dim).flatten(dim - 1, dim)
