"""Baseline JPEG compression and decompression of image batches, on any device."""

from __future__ import annotations

import io

import torch
import torch.nn.functional as F
from einops import rearrange
from PIL import Image
from torch import Tensor

BLOCK_SIZE = 8
MACROBLOCK_SIZE = 16  # with 4:2:0 chroma subsampling
LEVEL_SHIFT = 128
RGB_TO_YCBCR = (0.299, 0.587, 0.114), (-0.168736, -0.331264, 0.5), (0.5, -0.418688, -0.081312)


class JpegSimulator:
    """Reproduces libjpeg's quantization, without the lossless entropy coding."""

    def __init__(self, device: torch.device) -> None:
        tables = [_read_quantization_tables(quality) for quality in range(1, 101)]
        self.tables = torch.tensor(tables, dtype=torch.float32, device=device)
        indices = torch.arange(BLOCK_SIZE)
        dct = 0.5 * torch.cos((indices + 0.5) * indices[:, None] * torch.pi / BLOCK_SIZE)
        dct[0] *= 0.5**0.5
        self.dct = torch.kron(dct, dct).to(device)  # acts on flattened blocks
        self.to_ycbcr = torch.tensor(RGB_TO_YCBCR, device=device)
        self.to_rgb = torch.tensor(RGB_TO_YCBCR).inverse().to(device)

    def compress_images(
        self, images: Tensor, quality: Tensor, is_subsampled: Tensor, offsets: Tensor
    ) -> Tensor:
        """Return `images` (B, 3, H, W) in 0..1 after a JPEG round trip, not clamped or rounded.

        Args:
            images: The images.
            quality: Integers (B,) from 1 to 100.
            is_subsampled: Booleans (B,): 4:2:0 chroma instead of 4:4:4.
            offsets: Integers (2, B) below 16: each image's row and column in its first macroblock.
        """
        sizes, planes = images.shape[-2:], 255 * images - LEVEL_SHIFT
        for axis, size, offset in zip((2, 3), sizes, offsets, strict=True):
            padded_size = (size + 2 * (MACROBLOCK_SIZE - 1)) // MACROBLOCK_SIZE * MACROBLOCK_SIZE
            planes = _shift_axis(planes, axis, -offset, padded_size)
        luma, chroma = _convert_colors(self.to_ycbcr, planes).round().split([1, 2], dim=1)
        luma_table, chroma_table = self.tables[quality - 1].unbind(1)
        subsampled = self._quantize_blocks(F.avg_pool2d(chroma, 2), chroma_table)
        subsampled = F.interpolate(subsampled, scale_factor=2, mode="bilinear")
        chroma = self._quantize_blocks(chroma, chroma_table)
        chroma = subsampled.where(is_subsampled.view(-1, 1, 1, 1), chroma)
        planes = torch.cat([self._quantize_blocks(luma, luma_table), chroma], dim=1)
        for axis, size, offset in zip((2, 3), sizes, offsets, strict=True):
            planes = _shift_axis(planes, axis, offset, size)
        return (_convert_colors(self.to_rgb, planes) + LEVEL_SHIFT) / 255

    def _quantize_blocks(self, planes: Tensor, tables: Tensor) -> Tensor:
        blocks = rearrange(planes, "b c (h p) (w q) -> b c h w (p q)", p=BLOCK_SIZE, q=BLOCK_SIZE)
        tables = rearrange(tables, "b n -> b 1 1 1 n")
        blocks = ((blocks @ self.dct.T / tables).round() * tables) @ self.dct
        return rearrange(blocks, "b c h w (p q) -> b c (h p) (w q)", p=BLOCK_SIZE)


def _read_quantization_tables(quality: int) -> list[list[int]]:
    """Return libjpeg's luma and chroma tables, in row-major order."""
    file = io.BytesIO()
    Image.new("RGB", (1, 1)).save(file, "JPEG", quality=quality)
    return list(Image.open(file).quantization.values())  # type: ignore[attr-defined]


def _convert_colors(matrix: Tensor, planes: Tensor) -> Tensor:
    return torch.einsum("ij,bjhw->bihw", matrix, planes)


def _shift_axis(planes: Tensor, axis: int, starts: Tensor, size: int) -> Tensor:
    """Return `size` samples from each image's start on `axis`, replicating the borders."""
    indices = starts[:, None] + torch.arange(size, device=planes.device)
    indices = indices.clamp(0, planes.shape[axis] - 1)[:, None, None].movedim(-1, axis)
    shape = (*planes.shape[:axis], size, *planes.shape[axis + 1 :])
    return planes.gather(axis, indices.expand(shape))
