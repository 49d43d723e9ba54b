"""Residual convolution blocks."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import islice
from typing import TypeVar

import torch
from torch import Tensor, nn

from .winograd import Conv3x3

Layer = TypeVar("Layer", bound=nn.Module)
LayerFn = Callable[[Tensor], Tensor]

# At the default initialization, responses to edges are small beside the later layers' biases.
ENTRY_WEIGHT_GAIN = 4


def zero_init(layer: Layer) -> Layer:
    """Set every parameter of `layer` to 0, and return it."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def build_residual_blocks(width: int, count: int) -> nn.ModuleList:
    """Return `count` residual branches for `run_blocks`. Each initially outputs 0."""
    return nn.ModuleList(
        nn.Sequential(
            Conv3x3(width),
            nn.ReLU(inplace=True),
            zero_init(Conv3x3(width)),
        )
        for _ in range(count)
    )


def run_blocks(blocks: Iterable[LayerFn], features: Tensor) -> Tensor:
    """Apply each residual branch in `blocks` with its skip connection."""
    for block in blocks:
        features = block(features).add_(features)
    return features


class Stem(nn.Module):
    """An entry convolution and residual blocks, all at the resolution of the input."""

    def __init__(self, in_channels: int, width: int, block_count: int) -> None:
        super().__init__()
        self.entry = nn.Conv2d(in_channels, width, 3, padding=1)
        self.entry.weight.data *= ENTRY_WEIGHT_GAIN
        self.blocks = build_residual_blocks(width, block_count)

    def forward(self, inputs: Tensor, depth: int | None = None) -> Tensor:
        """Return features (B, width, H, W) after the first `depth` blocks (default: all)."""
        features = self.entry(inputs.contiguous(memory_format=torch.channels_last))
        return run_blocks(islice(self.blocks, depth), features)
