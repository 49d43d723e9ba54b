"""A 3x3 convolution with fewer multiplications, for inference on a CPU with few threads.

This is Winograd's F(6, 3) (Lavin and Gray, arXiv 1509.09308) on the vertical axis only: 8 1x3
convolutions of transformed rows give 6 output rows, where the direct method needs 18. Transforming
both axes was slower, because the transforms are limited by memory bandwidth.
"""

from __future__ import annotations

from functools import cache

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

OUTPUT_ROWS, KERNEL_SIZE = 6, 3
INPUT_ROWS = OUTPUT_ROWS + KERNEL_SIZE - 1
POINTS = 1, -1, 2, -2, 0.5, -0.5, 0  # of the polynomial interpolation; the eighth is infinity
MIN_CHANNELS, MIN_PIXELS = 64, 64**2  # below these, the transforms cost more than they save
MAX_THREADS = 4  # more threads speed up the multiplications, but share the memory bandwidth


class Conv3x3(nn.Conv2d):
    """A zero-padded 3x3 convolution that uses `convolve_winograd` where that is faster."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, KERNEL_SIZE, padding=1)

    def forward(self, inputs: Tensor) -> Tensor:
        if (
            inputs.is_cpu
            and inputs.dtype == torch.float32
            and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
            and torch.get_num_threads() <= MAX_THREADS
            and self.in_channels >= MIN_CHANNELS
            and inputs[0, 0].numel() >= MIN_PIXELS
        ):
            return convolve_winograd(inputs, self.weight, self.bias)
        return super().forward(inputs)


def convolve_winograd(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `conv2d(inputs, weight, bias, padding=1)` for float32 CPU tensors, without a graph."""
    input_transform, kernel_transform, output_transform = _compute_transforms()
    batch_size, channels, height, width = inputs.shape
    kernels = torch.einsum("ky,oiyx->koxi", kernel_transform, weight).contiguous()
    kernels = rearrange(kernels, "k o x i -> k o i 1 x")

    # The batch becomes one tall image, with at least one zero row above and below each item.
    padded_height = (height // OUTPUT_ROWS + 1) * OUTPUT_ROWS
    rows = inputs.new_empty(batch_size * padded_height + 2, width, channels)
    items = rows[1:-1].unflatten(0, (batch_size, padded_height))
    rows[0], rows[-1], items[:, height:], items[:, :height] = 0, 0, 0, inputs.movedim(1, -1)
    groups = rows.flatten(1).unfold(0, INPUT_ROWS, OUTPUT_ROWS).mT  # (groups, 8, W * C)

    planes = inputs.new_empty(INPUT_ROWS, 1, len(groups), width, channels)
    target = planes.view(INPUT_ROWS, len(groups), -1).transpose(0, 1)
    torch.bmm(input_transform.expand(len(groups), -1, -1), groups, out=target)
    # The product at the first point has weight 1 in every output row, so it carries the bias.
    products = [
        F.conv2d(plane.movedim(-1, 1), kernel, None if index else bias, padding=(0, 1))
        for index, (plane, kernel) in enumerate(zip(planes, kernels, strict=True))
    ]
    stacked = torch.stack([product[0].movedim(0, -1) for product in products], 1).flatten(2)
    output = torch.bmm(output_transform.expand(len(groups), -1, -1), stacked)
    return output.view(batch_size, padded_height, width, -1)[:, :height].movedim(-1, 1)


@cache
def _compute_transforms() -> tuple[Tensor, Tensor, Tensor]:
    """Return the Toom-Cook matrices of the input (8, 8), kernel (8, 3) and output (6, 8)."""

    def build_vandermonde(size: int) -> Tensor:
        finite = torch.tensor(POINTS, dtype=torch.float64)[:, None] ** torch.arange(size)
        return torch.cat([finite, torch.eye(size, dtype=torch.float64)[-1:]])

    return (
        build_vandermonde(INPUT_ROWS).inverse().T.contiguous().float(),
        build_vandermonde(KERNEL_SIZE).float(),
        build_vandermonde(OUTPUT_ROWS).T.contiguous().float(),
    )
