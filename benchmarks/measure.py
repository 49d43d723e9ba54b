"""Measure the time, peak memory and FLOPs of a call, and print Markdown tables."""

from __future__ import annotations

import math
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode


def measure_seconds(call: Callable[[], object]) -> float:
    """Return the wall-clock duration of `call`, including the CUDA kernels that it queues."""

    def get_time() -> float:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()

    start_time = get_time()
    call()
    return get_time() - start_time


class PeakMemoryTracker(TorchDispatchMode):
    """Tracks the peak bytes of tensors allocated inside the context, on any device."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.live_bytes: dict[int, int] = {}
        self.peak_bytes = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        input_ids = {
            id(t.untyped_storage()) for t in tree_leaves(args) if isinstance(t, torch.Tensor)
        }
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                storage = tensor.untyped_storage()
                if id(storage) not in input_ids and id(storage) not in self.live_bytes:
                    self.live_bytes[id(storage)] = storage.nbytes()
                    weakref.finalize(storage, self.live_bytes.pop, id(storage))
                    self.peak_bytes = max(self.peak_bytes, sum(self.live_bytes.values()))
        return result


def measure_flops_and_memory(call: Callable[[], object]) -> tuple[int, int]:
    """Return the FLOPs of `call` and its peak tensor bytes.

    FLOPs cover matrix products, convolutions and attention. Tensors allocated before the call, such
    as weights, are excluded from the peak.
    """

    def count_attention_flops(query: list[int], key: list[int], *_: object, **__: object) -> int:
        return 4 * math.prod(query) * key[-2]

    cpu_mapping = {
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: count_attention_flops
    }
    with (
        FlopCounterMode(display=False, custom_mapping=cpu_mapping) as flop_counter,
        PeakMemoryTracker() as memory,
    ):
        call()
    return flop_counter.get_total_flops(), memory.peak_bytes


def _format_cell(cell: object) -> str:
    """Format floats with three significant digits, or with no decimals from 1000 up."""
    if not isinstance(cell, float):
        return str(cell)
    return f"{cell:.3g}" if cell < 1000 else f"{cell:.0f}"


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(_format_cell, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print("|---" * len(cells) + "|")
