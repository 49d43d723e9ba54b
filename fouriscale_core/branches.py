"""The batch layout of the guidance branches, and key subsampling for self-attention."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from .presets import Size


@dataclass(frozen=True)
class BranchLayout:
    """A batch of equal-sized chunks, one for each prompt.

    The caller's chunks come first. A negative chunk is the uncond branch (strong variant), and a
    positive chunk is the detail branch (mild variant). With `guided`, one structure chunk (strong
    variant) is appended for each positive chunk. It supplies the self-attention queries and keys
    of its detail chunk, and its output is discarded.

    Attributes:
        positive: For each of the caller's chunks, whether its prompt is positive.
        guided: Whether structure chunks are appended.
    """

    positive: tuple[bool, ...]
    guided: bool

    @property
    def guided_chunk_indices(self) -> list[int]:
        """The indices of the caller's chunks that have a structure chunk."""
        return [index for index, positive in enumerate(self.positive) if positive and self.guided]

    @property
    def mild_flags(self) -> list[bool]:
        """For each chunk, structure chunks included, whether it uses the mild variant."""
        return [*self.positive, *(False for _ in self.guided_chunk_indices)]

    @property
    def chunk_count(self) -> int:
        """The number of chunks, structure chunks included."""
        return len(self.mild_flags)

    def get_guided_chunks(self, batch: Tensor) -> list[Tensor]:
        """Return views of the chunks of the caller's `batch` that have a structure chunk."""
        chunks = batch.chunk(len(self.positive))
        return [chunks[index] for index in self.guided_chunk_indices]

    def append_structure_chunks(self, batch: Tensor) -> Tensor:
        """Append a copy of each guided chunk of the caller's `batch` along dimension 0."""
        return torch.cat([batch, *self.get_guided_chunks(batch)])

    def drop_structure_chunks(self, batch: Tensor) -> Tensor:
        """Return a view of the caller's chunks of `batch`, which has `chunk_count` chunks."""
        return batch[: len(batch) // self.chunk_count * len(self.positive)]

    def substitute_structure_chunks(self, batch: Tensor) -> Tensor:
        """Return a copy of `batch` with each detail chunk replaced by its structure chunk."""
        chunks = list(batch.chunk(self.chunk_count))
        structure_chunks = chunks[len(self.positive) :]
        for index, chunk in zip(self.guided_chunk_indices, structure_chunks, strict=True):
            chunks[index] = chunk
        return torch.cat(chunks)


def subsample_tokens(tokens: Tensor, size: Size, scale: int) -> Tensor:
    """Keep every `scale`-th token along each axis, which gives the token count of training.

    Args:
        tokens: Shape (B, N * H * W, C): N grids, each in row-major order.
        size: (H, W).
        scale: The stride, 1 or more.

    Returns:
        Shape (B, N * ceil(H / scale) * ceil(W / scale), C).
    """
    return torch.unflatten(tokens, 1, (-1, *size))[:, :, ::scale, ::scale].flatten(1, 3)
