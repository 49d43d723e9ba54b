"""Discriminators. Each maps a list of inputs and timesteps to logits that are high if real."""

from __future__ import annotations

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..model.patches import CHANNELS

NEGATIVE_SLOPE = 0.2
SPECTRAL_NORM = 1.2  # offsets the attenuation by each leaky ReLU
LOGIT_CHANNELS = 8  # averaged; a convolution with one output channel is slow on a GPU


class DownBlock(nn.Module):
    """A residual block that halves the resolution, conditioned on the timestep."""

    def __init__(self, in_channels: int, out_channels: int, step_count: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(in_channels, out_channels, 3, padding=1)
        self.time = nn.Embedding(step_count + 1, out_channels)
        self.second = nn.Conv2d(out_channels, out_channels, 3, padding=1)
        self.skip = nn.Conv2d(in_channels, out_channels, 1, bias=False)

    def forward(self, features: Tensor, timestep: Tensor) -> Tensor:
        hidden = self.first(F.leaky_relu(features, NEGATIVE_SLOPE))
        hidden = F.leaky_relu(hidden + self.time(timestep)[..., None, None], NEGATIVE_SLOPE)
        hidden = self.second(F.avg_pool2d(hidden, 2, ceil_mode=True))
        result: Tensor = hidden + self.skip(F.avg_pool2d(features, 2, ceil_mode=True))
        return result / 2**0.5


class PairDiscriminator(nn.Module):
    """The paper's, from DDGAN. Its inputs are x_{t-1} and x_t as images."""

    def __init__(self, step_count: int, width: int) -> None:
        super().__init__()
        widths = [width * factor for factor in (1, 2, 4, 4, 4, 4)]
        self.entry = nn.Conv2d(2 * CHANNELS, width, 1)
        self.blocks = nn.ModuleList(DownBlock(*pair, step_count) for pair in pairwise(widths))
        self.verdict = nn.Linear(widths[-1], 1)  # the logit head; stored runs use this name

    def forward(self, inputs: list[Tensor], timestep: Tensor) -> list[Tensor]:
        features = self.entry(torch.cat(inputs, dim=1))
        for block in self.blocks:
            features = block(features, timestep)
        return [self.verdict(F.leaky_relu(features, NEGATIVE_SLOPE).mean((2, 3)))]


class FeatureDiscriminator(nn.Module):
    """Small heads on LPIPS's features, after Projected GAN (Sauer et al., arXiv 2111.01007).

    LPIPS computes the features anyway, so this one learns within the budget of a CPU.
    """

    STAGE_CHANNELS = {1: 128, 2: 256, 3: 512}  # by index of the VGG16 stage

    def __init__(self, step_count: int, width: int) -> None:
        super().__init__()
        self.entries = nn.ModuleList(
            nn.Linear(channels, width) for channels in self.STAGE_CHANNELS.values()
        )
        self.time = nn.Embedding(step_count + 1, width)
        nn.init.zeros_(self.time.weight)
        self.heads = nn.ModuleList(
            nn.Sequential(
                nn.LeakyReLU(NEGATIVE_SLOPE),
                nn.Conv2d(width, width, 4, stride=2, padding=1),
                nn.LeakyReLU(NEGATIVE_SLOPE),
                nn.Conv2d(width, 1, 3, padding=1),
            )
            for _ in self.STAGE_CHANNELS
        )

    def forward(self, inputs: list[Tensor], timestep: Tensor) -> list[Tensor]:
        time = self.time(timestep)[:, None, None]
        stages = zip(self.STAGE_CHANNELS.items(), self.entries, self.heads, strict=True)
        return [
            head((entry(inputs[stage] * channels**0.5) + time).movedim(-1, 1))
            for (stage, channels), entry, head in stages
        ]


class SpectralConv(nn.Conv2d):
    """A spectrally normalized convolution. Unlike torch's, its `forward` mutates nothing."""

    u: Tensor
    v: Tensor

    def __init__(self, in_channels: int, out_channels: int, size: int, stride: int = 1) -> None:
        super().__init__(in_channels, out_channels, size, stride, (size - 1) // 2)
        assert self.bias is not None
        nn.init.orthogonal_(self.weight)
        nn.init.zeros_(self.bias)
        self.register_buffer("u", torch.randn(out_channels))
        self.register_buffer("v", torch.zeros(self.weight[0].numel()))
        self.run_power_iteration()

    @torch.no_grad()
    def run_power_iteration(self) -> None:
        """Update the estimate of the largest singular vectors. Call it after each update."""
        matrix = self.weight.flatten(1)
        self.v.copy_(F.normalize(self.u @ matrix, dim=0))
        self.u.copy_(F.normalize(matrix @ self.v, dim=0))

    def forward(self, input: Tensor) -> Tensor:
        norm = (self.weight.flatten(1) * self.u[:, None] * self.v).sum()
        weight = self.weight * (SPECTRAL_NORM / norm)
        return F.conv2d(input, weight, self.bias, self.stride, self.padding)


def _build_activated_convs(*layers: SpectralConv) -> nn.Sequential:
    return nn.Sequential(*(x for layer in layers for x in (layer, nn.LeakyReLU(NEGATIVE_SLOPE))))


class PixelDiscriminator(nn.Module):
    """Patch logits at three resolutions, from an image and its amplified high frequencies."""

    HIGH_PASS_GAIN = 12
    LOGIT_GAIN = 2

    def __init__(self, width: int) -> None:
        super().__init__()
        widths = [width * factor for factor in (1, 2, 4, 4)]
        self.entry = _build_activated_convs(
            SpectralConv(2 * CHANNELS * 2**2, width, 3), SpectralConv(width, width, 3)
        )
        self.stages = nn.ModuleList(
            _build_activated_convs(SpectralConv(before, after, 4, 2), SpectralConv(after, after, 3))
            for before, after in pairwise(widths)
        )
        self.heads = nn.ModuleList(SpectralConv(each, LOGIT_CHANNELS, 1) for each in widths[1:])

    def forward(self, inputs: list[Tensor], timestep: Tensor) -> list[Tensor]:
        [images] = inputs
        high_pass = images - F.avg_pool2d(images, 3, 1, 1, count_include_pad=False)
        features = torch.cat([2 * images - 1, self.HIGH_PASS_GAIN * high_pass], dim=1)
        features = F.pixel_unshuffle(features, 2).contiguous(memory_format=torch.channels_last)
        features, logits = self.entry(features), []
        for stage, head in zip(self.stages, self.heads, strict=True):
            features = stage(features)
            logits.append(self.LOGIT_GAIN * head(features).float().mean(1))
        return logits


class DinoDiscriminator(nn.Module):
    """One head of patch logits on each map of `DinoFeatures`."""

    def __init__(self, map_count: int, in_channels: int, width: int) -> None:
        super().__init__()
        hidden = 3 * width
        self.heads = nn.ModuleList(
            _build_activated_convs(
                SpectralConv(in_channels, hidden, 1), SpectralConv(hidden, hidden, 3)
            ).append(SpectralConv(hidden, LOGIT_CHANNELS, 1))
            for _ in range(map_count)
        )

    def forward(self, inputs: list[Tensor], timestep: Tensor) -> list[Tensor]:
        return [head(x).float().mean(1) for head, x in zip(self.heads, inputs, strict=True)]
