"""The sampling methods that the benchmarks compare."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from testbed.comfyui import execute_node
from testbed.reference import ReferenceFouriScale

AUTHORS = "authors"
METHODS = (AUTHORS, "faithful", "fast", "plain", "deep-shrink")
# The paper's schedules, as (end of full dilation, end of dilation) in sampling progress.
SHORT_SCHEDULE = 0.2, 0.6
LONG_SCHEDULE = 0.4, 0.7
MAX_SHORT_SCHEDULE_SCALE = 2.5


@contextmanager
def apply_method(method: str, model: Any, reference: ReferenceFouriScale) -> Iterator[Any]:
    """Yield `model` patched for `method`, at the sizes and the schedule of `reference`."""
    if method == AUTHORS:
        with reference.patch_model(model) as patched:
            yield patched
    elif method == "deep-shrink":
        yield execute_node(
            "PatchModelAddDownscale", model=model, downscale_factor=float(reference.scale)
        )
    elif method == "plain":
        yield model
    elif method == "windows":
        yield execute_node("FouriScaleWindowAttention", model=model)
    else:
        native = {"native_height": reference.native[0], "native_width": reference.native[1]}
        yield execute_node("FouriScaleModelPatch", model=model, mode=method, **native)


def make_reference(side: int, native: int, sdxl: bool, negative: Any) -> ReferenceFouriScale:
    """Return the reference implementation with the paper's schedule. Sizes are in pixels."""
    timing = LONG_SCHEDULE if sdxl or side > MAX_SHORT_SCHEDULE_SCALE * native else SHORT_SCHEDULE
    return ReferenceFouriScale((side, side), (native, native), negative, *timing, sdxl=sdxl)
