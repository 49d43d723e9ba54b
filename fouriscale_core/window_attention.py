"""Self-attention in which each block of image tokens attends to one native-size window.

Shapes: B batch, Q query tokens, K key tokens, H heads, D head channels, N blocks in one batch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .presets import Size
from .windows import Block, Position, WindowGrid

GATHERED_KEY_FRACTION = 0.5

# (queries, keys, values, mask) -> outputs, with the shapes of `WindowAttention.__call__`.
AttentionFunction = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
# Position shifts (N, 3) as (frame, y, x) -> the rotary embedding's matrices (N, D / 2, 2, 2).
RotationFunction = Callable[[Tensor], Tensor]


class SharedTokens(NamedTuple):
    """Consecutive tokens that every window contains.

    In a window with its corner at (y, x), their positions are shifted by (0, y, x) + `offset`.
    Relative to the window, they then lie where they lie in an image of the window's size.
    """

    indices: range
    offset: tuple[int, int, int] = (0, 0, 0)


NO_TOKENS = SharedTokens(range(0))


@dataclass(frozen=True)
class TokenLayout:
    """The parts of a layer's key sequence. The queries are that sequence, or a prefix of it.

    Queries that are in neither a frame nor `text` attend to all keys. Their count does not depend
    on the grid's size, so the cost stays linear in its area.

    Attributes:
        frame_starts: The first index of each row-major grid of tokens: the image, video frames,
            and reference images of the same size. A window has the same position in all of them.
        text: Attends within every window. Its outputs are averaged, weighted by block area.
        references: Further keys for every window.
    """

    frame_starts: tuple[int, ...] = (0,)
    text: SharedTokens = NO_TOKENS
    references: tuple[SharedTokens, ...] = ()


@dataclass(frozen=True)
class _BlockBatch:
    query_indices: Tensor  # (N, text tokens + block tokens)
    key_indices: Tensor  # (N, text tokens + reference tokens + window tokens)
    rotations: list[tuple[slice, Tensor]]  # for each `SharedTokens`, text first
    area_fraction: float  # of one block in the grid


class WindowAttention:
    """The gather indices for one grid and layout. All layers of a model call can share them.

    Blocks of equal size run in batches. A batch gathers a fixed fraction of the layer's keys, so
    the batch count does not grow with the grid, and a layer needs little more memory than with
    full attention.
    """

    def __init__(
        self,
        grid: WindowGrid,
        layout: TokenLayout,
        query_count: int,
        device: torch.device,
        get_rotations: RotationFunction | None = None,
    ) -> None:
        """`get_rotations` is None for a model that has no rotary position embedding."""
        self._grid, self._layout, self._device = grid, layout, device
        self._get_rotations = get_rotations
        self._shared = [layout.text, *layout.references]
        self._text_count = len(layout.text.indices)
        self._query_frame_starts = [start for start in layout.frame_starts if start < query_count]
        self._batches = list(self._iterate_batches())

        is_global = torch.ones(query_count, dtype=torch.bool)
        is_global[layout.text.indices.start : layout.text.indices.stop] = False
        for start in self._query_frame_starts:
            is_global[start : start + math.prod(grid.size)] = False
        self._global_query_indices = is_global.nonzero().flatten().to(device)

    def __call__(
        self,
        attend: AttentionFunction,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Tensor | None = None,
    ) -> Tensor:
        """Return the attention outputs, with the shape and dtype of `queries`.

        Args:
            attend: Computes full attention. It is called once for each batch of blocks.
            queries: (B, Q, H, D), after the rotary embedding.
            keys: (B, K, H, D), after the rotary embedding. H may be a divisor of the queries' H.
            values: Same shape as `keys`.
            mask: Boolean or additive, four-dimensional, and broadcastable to (B, H, Q, K).
        """
        outputs = queries.new_empty(queries.shape)
        text = self._layout.text.indices
        text_outputs = torch.zeros_like(outputs[:, text.start : text.stop], dtype=torch.float32)
        for batch in self._batches:
            results = attend(
                _gather_tokens(queries, batch.query_indices, batch.rotations[:1]),
                _gather_tokens(keys, batch.key_indices, batch.rotations),
                _gather_tokens(values, batch.key_indices, []),
                None if mask is None else _gather_mask(mask, batch, len(queries)),
            ).unflatten(0, (len(queries), -1))
            text_results = results[:, :, : self._text_count].sum(1, dtype=torch.float32)
            text_outputs.add_(text_results, alpha=batch.area_fraction)
            block_results = results[:, :, self._text_count :].to(outputs.dtype)
            outputs[:, batch.query_indices[:, self._text_count :]] = block_results
            del results, block_results  # before the next batch is gathered
        outputs[:, text.start : text.stop] = text_outputs
        if len(indices := self._global_query_indices):
            if mask is not None and mask.shape[2] > 1:
                mask = mask[:, :, indices]
            outputs[:, indices] = attend(queries[:, indices], keys, values, mask).to(outputs.dtype)
        return outputs

    def _iterate_batches(self) -> Iterator[_BlockBatch]:
        grid, frame_count = self._grid, len(self._layout.frame_starts)
        shared_count = sum(len(tokens.indices) for tokens in self._shared)
        key_count, window_key_count = (
            shared_count + frame_count * math.prod(size) for size in (grid.size, grid.window_size)
        )
        max_block_count = math.ceil(GATHERED_KEY_FRACTION * key_count / window_key_count)
        for block_size, blocks in grid.group_blocks().items():
            for start in range(0, len(blocks), max_block_count):
                yield self._make_batch(block_size, blocks[start : start + max_block_count])

    def _make_batch(self, block_size: Size, blocks: list[Block]) -> _BlockBatch:
        corners, window_corners = zip(*blocks, strict=True)
        return _BlockBatch(
            self._make_indices(self._shared[:1], self._query_frame_starts, corners, block_size),
            self._make_indices(
                self._shared, self._layout.frame_starts, window_corners, self._grid.window_size
            ),
            self._make_rotations(window_corners),
            math.prod(block_size) / math.prod(self._grid.size),
        )

    def _make_indices(
        self,
        shared: list[SharedTokens],
        frame_starts: Sequence[int],
        corners: Sequence[Position],
        size: Size,
    ) -> Tensor:
        """Return a row for each corner: `shared`, then a rectangle of `size` in every frame."""
        width = self._grid.size[1]
        rectangle = torch.arange(size[0])[:, None] * width + torch.arange(size[1])
        cuboid = torch.tensor(frame_starts)[:, None, None] + rectangle
        corner_indices = torch.tensor([[y * width + x] for y, x in corners])
        shared_indices = [
            torch.arange(tokens.indices.start, tokens.indices.stop).expand(len(corners), -1)
            for tokens in shared
        ]
        return torch.cat([*shared_indices, corner_indices + cuboid.flatten()], 1).to(self._device)

    def _make_rotations(self, window_corners: Sequence[Position]) -> list[tuple[slice, Tensor]]:
        if self._get_rotations is None:
            return []
        corner_shifts = torch.tensor([(0.0, y, x) for y, x in window_corners])
        rotations, start = [], 0
        for indices, offset in self._shared:
            matrices = self._get_rotations(corner_shifts + torch.tensor(offset))
            rotations.append((slice(start, start + len(indices)), matrices.to(self._device)))
            start += len(indices)
        return rotations


def _gather_tokens(
    tokens: Tensor, indices: Tensor, rotations: list[tuple[slice, Tensor]]
) -> Tensor:
    """Return (B * N, L, H, D) for `indices` (N, L), with each slice of L rotated."""
    gathered: Tensor = tokens.index_select(1, indices.flatten()).unflatten(1, indices.shape)
    for span, matrices in rotations:
        pairs = gathered[:, :, span].unflatten(-1, (-1, 1, 2))  # (B, N, span, H, D / 2, 1, 2)
        matrices = matrices[:, None, None]
        rotated = torch.addcmul(matrices[..., 0] * pairs[..., 0], matrices[..., 1], pairs[..., 1])
        gathered[:, :, span] = rotated.flatten(-2)
    return gathered.flatten(0, 1)


def _gather_mask(mask: Tensor, batch: _BlockBatch, batch_size: int) -> Tensor:
    """Return the mask of each block. Its head and query axes stay 1 where they are 1."""
    rows, columns = batch.query_indices[:, :, None], batch.key_indices[:, None, :]
    if mask.shape[2] == 1:
        rows = torch.zeros_like(rows[:, :1])
    if mask.shape[3] == 1:
        columns = torch.zeros_like(columns)
    gathered = mask[:, :, rows, columns].movedim(2, 1)  # (B or 1, N, H or 1, rows, columns)
    return gathered.expand(batch_size, -1, -1, -1, -1).flatten(0, 1)
