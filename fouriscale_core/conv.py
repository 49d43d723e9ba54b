"""The low-pass filtered, dilated 3x3 convolution."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from .lowpass import LowPassFilter
from .presets import Family, Size
from .schedule import round_if_near_integer

Convolution = Callable[[Tensor], Tensor]
CircularAxes = tuple[bool, bool]  # whether the height and the width are padded circularly


@dataclass(frozen=True)
class Variant:
    """The dilation and the input filter of one convolution, for one branch at one step."""

    dilation: int
    mask: LowPassFilter | None

    @classmethod
    def of(
        cls, family: Family, dilation: float, padded_size: Size | None, stride: int, mild: bool
    ) -> Variant:
        """Derive a variant from the schedule's dilation.

        Args:
            family: Supplies the mask floor and the mild variant's dilation divisor.
            dilation: From `Schedule.dilation`, 1 or more. It need not be an integer.
            padded_size: From `Plan.padded`. With None, the input is not filtered.
            stride: The convolution's stride.
            mild: True for the detail branch, False for the uncond and structure branches.
        """
        mask = None
        if padded_size is not None:
            mask = LowPassFilter(padded_size, max(dilation / stride, 1), family.floor, mild)
        if mild:
            dilation = max(dilation / family.mild_divisor, 1)
        return cls(math.ceil(round_if_near_integer(dilation)), mask)


def convolve_rows(
    layer: Convolution,
    features: Tensor,
    variants: Sequence[Variant],
    stride: int = 1,
    wrap: CircularAxes = (False, False),
) -> Tensor:
    """Filter and convolve a batch of equal-sized chunks, each with its own variant.

    Args:
        layer: A 3x3 convolution with padding 1 and dilation 1.
        features: Floating point, shape (B, C, H, W). B is a multiple of `len(variants)`.
        variants: One for each chunk.
        stride: The stride of `layer`, 1 or 2.
        wrap: The axes that `layer` pads circularly.

    Returns:
        Shape (B, C_out, ceil(H / stride), ceil(W / stride)).
    """
    filtered_chunks = [
        (variant.dilation, variant.mask.apply(chunk) if variant.mask else chunk)
        for variant, chunk in zip(variants, features.chunk(len(variants)), strict=True)
    ]
    # Adjacent chunks with equal dilation share a call, because `layer` may load and patch its
    # weights on every call.
    results = [
        convolve_dilated(layer, _join_chunks([chunk for _, chunk in group]), dilation, stride, wrap)
        for dilation, group in groupby(filtered_chunks, key=lambda pair: pair[0])
    ]
    return _join_chunks(results)


def convolve_dilated(
    layer: Convolution,
    features: Tensor,
    dilation: int,
    stride: int = 1,
    wrap: CircularAxes = (False, False),
) -> Tensor:
    """Compute the output that `layer` would have with `dilation` as its dilation and padding.

    A dilated convolution equals the undilated one on each of `dilation ** 2` interleaved
    sub-lattices of the input. `layer` is called on those, so its weight casts, adapters and
    quantization still apply.

    Args:
        layer: A 3x3 convolution with padding 1 and dilation 1.
        features: Shape (B, C, H, W).
        dilation: 1 or more.
        stride: The stride of `layer`, 1 or 2.
        wrap: The axes that `layer` pads circularly.

    Returns:
        Shape (B, C_out, ceil(H / stride), ceil(W / stride)).
    """
    if dilation == 1:
        return layer(features)
    output_size = [math.ceil(side / stride) for side in features.shape[-2:]]
    # The layer's padding is wrong for a sub-lattice if the axis is circular or strided. Such a
    # sub-lattice starts one output earlier, and that output is cropped.
    borders = [1 if circular or stride > 1 else 0 for circular in wrap]
    for dim, output_length, border, circular in zip(
        (2, 3), output_size, borders, wrap, strict=True
    ):
        lattice_length = stride * (math.ceil(output_length / dilation) + border)
        if circular:
            lattice_length += 1  # the right neighbor of the last output
        span = dilation * (lattice_length - 1) + 1
        start = -dilation * stride * border
        stop = start + span + stride * (dilation - 1)
        features = _slice_with_padding(features, dim, start, stop, circular)
        # `dim` now indexes the `dilation` sub-lattices, and a new last dimension their elements.
        features = features.unfold(dim, span, stride)[..., ::dilation]
    lattices = layer(rearrange(features, "b c p q h w -> (b p q) c h w"))
    lattices = lattices[..., borders[0] :, borders[1] :]
    interleaved = rearrange(lattices, "(b p q) c h w -> b c (h p) (w q)", p=dilation, q=dilation)
    return interleaved[..., : output_size[0], : output_size[1]].contiguous()


def _slice_with_padding(
    features: Tensor, dim: int, start: int, stop: int, circular: bool
) -> Tensor:
    """Return indices `start:stop` of `dim`. Out-of-range indices wrap around or give zeros."""
    length = features.shape[dim]
    if circular:
        indices = torch.arange(start, stop, device=features.device) % length
        return features.index_select(dim, indices)
    if (start, stop) == (0, length):
        return features
    return F.pad(features, (0, 0) * (features.ndim - 1 - dim) + (-start, stop - length))


def _join_chunks(chunks: list[Tensor]) -> Tensor:
    """Concatenate along dimension 0, without copying a single chunk."""
    return chunks[0] if len(chunks) == 1 else torch.cat(chunks)
