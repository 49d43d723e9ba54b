"""The query blocks of a token grid, and the window of keys that each block attends to.

This is the neighborhood patch attention of ScaleDiff (Koh et al., 2025), extended to any grid size.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from itertools import groupby, product
from typing import NamedTuple

from .presets import Size

Position = tuple[int, int]  # (y, x) in tokens


class Block(NamedTuple):
    """The top left corners of a block of queries and of its window."""

    corner: Position
    window_corner: Position


class _Span(NamedTuple):
    """One axis of a block."""

    start: int
    length: int
    window_start: int


@dataclass(frozen=True)
class WindowGrid:
    """A token grid, divided into disjoint blocks whose sides are half of `native_size`.

    Each block is centered in its window, except where the window would leave the grid. Adjacent
    blocks with the same window are merged, so an axis at or below native size has one block.

    Attributes:
        size: The grid's (height, width) in tokens.
        native_size: The (height, width) in tokens that the layer was trained at.
        phase: The shift of the block boundaries towards the origin, in [0, 1) block sides.
    """

    size: Size
    native_size: Size
    phase: tuple[float, float] = (0.0, 0.0)

    def __post_init__(self) -> None:
        if min(*self.size, *self.native_size) < 1:
            raise ValueError(
                f"size={self.size} and native_size={self.native_size} must be positive."
            )
        if not all(0 <= fraction < 1 for fraction in self.phase):
            raise ValueError(f"phase={self.phase} must be in [0, 1).")

    @property
    def window_size(self) -> Size:
        return min(self.size[0], self.native_size[0]), min(self.size[1], self.native_size[1])

    def group_blocks(self) -> dict[Size, list[Block]]:
        """Return the blocks by size. Only border blocks differ, so there are at most nine sizes."""
        row_spans, column_spans = map(_split_axis, self.size, self.window_size, self.phase)
        groups = defaultdict(list)
        for row, column in product(row_spans, column_spans):
            block = Block((row.start, column.start), (row.window_start, column.window_start))
            groups[row.length, column.length].append(block)
        return dict(groups)


def _split_axis(length: int, window_length: int, phase: float) -> list[_Span]:
    block_length, margin = max(1, window_length // 2), window_length // 4

    def get_window_start(block_start: int) -> int:
        return min(max(block_start - margin, 0), length - window_length)

    block_starts = range(-int(phase * block_length), length, block_length)
    spans = []
    for window_start, group in groupby(block_starts, get_window_start):
        starts = list(group)
        start, stop = max(starts[0], 0), min(starts[-1] + block_length, length)
        spans.append(_Span(start, stop - start, window_start))
    return spans
