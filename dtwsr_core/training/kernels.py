"""Separable resampling kernels, as matrices that act on one image axis."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ..imaging.resize import evaluate_cubic_kernel

KERNEL_RADIUS = 4  # input pixels
GROUP_SIZE = 64
# Indices into the result of `build_downscaling_matrices`.
BICUBIC_INDEX, SHARP_START, SOFT_START = 0, 1, 1 + GROUP_SIZE
SHAPE_PERIOD = 4  # soft kernels this many indices apart have the same shape
HALO_PERIOD = 16
LANCZOS_RADIUS = 3


def build_lanczos_matrix(output_size: int, input_size: int, stride: float) -> Tensor:
    """Return the (output_size, input_size) matrix that samples around the center every `stride`."""
    centers = (torch.arange(output_size) - (output_size - 1) / 2) * stride + (input_size - 1) / 2
    weights = _evaluate_lanczos((torch.arange(input_size) - centers[:, None]) / max(stride, 1))
    return weights / weights.sum(1, keepdim=True)


def build_downscaling_matrices(output_size: int, scale: int) -> Tensor:
    """Return the bicubic matrix, then the sharp ones, then the soft ones by increasing blur.

    A model that has seen only bicubic inputs inverts bicubic's blur on every image, which puts
    halos around edges that were already sharp.

    Returns:
        (kernels, output_size, (output_size + 2 * KERNEL_RADIUS) * scale).
    """
    tap_count = (2 * KERNEL_RADIUS + 1) * scale
    x = (torch.arange(tap_count) - (tap_count - 1) / 2) / scale  # in input pixels
    sharp = [_build_sharp_kernel(x, index) for index in range(GROUP_SIZE)]
    soft = [_build_soft_kernel(x, index) for index in range(GROUP_SIZE)]
    taps = torch.stack([evaluate_cubic_kernel(x), *sharp, *soft])
    taps /= taps.sum(1, keepdim=True)
    impulses = torch.eye((output_size + 2 * KERNEL_RADIUS) * scale)
    return F.conv1d(impulses[:, None], taps[:, None], stride=scale).movedim(0, -1).contiguous()


def _build_sharp_kernel(x: Tensor, index: int) -> Tensor:
    """Return a box, a Lanczos kernel (half of the indices), or a narrow triangle."""
    triangle_radius = 0.5 + 0.5 * index / GROUP_SIZE
    triangle = (1 - x.abs() / triangle_radius).clamp(min=0)
    shapes = (x.abs() < 0.5).float(), _evaluate_lanczos(x), _evaluate_lanczos(x), triangle
    return shapes[index % len(shapes)]


def _build_soft_kernel(x: Tensor, index: int) -> Tensor:
    """Return the kernel of a sharpened, a previously upscaled or a blurred image."""
    fraction, cubic = index / GROUP_SIZE, evaluate_cubic_kernel(x)
    if index % HALO_PERIOD == 1:  # an unsharp mask
        return cubic.lerp(_blur_kernel(cubic, x, 0.6 + 0.6 * fraction), 0.6 * fraction - 0.8)
    strength = fraction**1.7  # slight blur is the most common
    if index % SHAPE_PERIOD == 0:
        window = torch.cos(x * torch.pi / (2 * KERNEL_RADIUS + 1)) ** 2
        return _evaluate_lanczos(x / (1.1 + 0.8 * strength)) * window
    return _blur_kernel(cubic, x, 0.2 + 0.75 * strength)


def _blur_kernel(kernel: Tensor, x: Tensor, sigma: float) -> Tensor:
    return kernel @ (-0.5 * ((x - x[:, None]) / sigma) ** 2).softmax(1)


def _evaluate_lanczos(x: Tensor) -> Tensor:
    return (x.sinc() * (x / LANCZOS_RADIUS).sinc()).where(x.abs() < LANCZOS_RADIUS, 0)
