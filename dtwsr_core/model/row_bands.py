"""Evaluation of spatially local layers in bands of rows, for inference on a CPU.

A band's intermediate tensors stay in the cache and in the allocator's heap. Those of a whole tile
are mapped from the operating system at each allocation, which about doubles the layers' time.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

BAND_BYTES = 4 << 20
MIN_BAND_HALOS = 8  # bounds the fraction of rows that are computed twice


def apply_in_row_bands(
    function: Callable[..., Tensor],
    *inputs: Tensor,
    dim: int,
    halo: int,
    working_bytes: int,
    alignment: int = 1,
) -> Tensor:
    """Return `function(*inputs)`, in one call on other devices and during training.

    Args:
        function: Its result and `inputs` have integer multiples of the first input's row count.
        inputs: The tensors to split.
        dim: The row axis of `inputs` and of the result.
        halo: The radius of `function`'s receptive field, in rows of the first input.
        working_bytes: The size of a typical intermediate tensor for the whole of `inputs`.
        alignment: Bands start at multiples of this, and `halo` must be one.
    """
    row_count = inputs[0].shape[dim]
    band_rows = max(row_count * BAND_BYTES / working_bytes, MIN_BAND_HALOS * halo)
    band_rows = math.ceil(band_rows / alignment) * alignment
    if not inputs[0].is_cpu or torch.is_grad_enabled() or row_count <= band_rows + halo:
        return function(*inputs)

    def slice_rows(tensor: Tensor, start: int, stop: int, total: int) -> Tensor:
        factor = tensor.shape[dim] // total
        return tensor.narrow(dim, start * factor, (stop - start) * factor)

    bands = []
    for start in range(0, row_count, band_rows):
        stop = min(start + band_rows, row_count)
        first, last = max(start - halo, 0), min(stop + halo, row_count)
        result = function(*(slice_rows(tensor, first, last, row_count) for tensor in inputs))
        bands.append(slice_rows(result, start - first, stop - first, last - first))
    return torch.cat(bands, dim)
