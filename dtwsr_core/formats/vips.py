"""Settings and helpers for libvips."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyvips
from numpy.typing import NDArray

MILLIMETERS_PER_INCH = 25.4

pyvips.cache_set_max(0)  # the operation cache would keep finished images in memory


def convert_to_vips(samples: NDArray[Any]) -> pyvips.Image:
    """Wrap (H, W) or (H, W, C) gray or RGB samples. A contiguous array is not copied."""
    samples = np.ascontiguousarray(np.atleast_3d(samples))
    gray, color = ("grey16", "rgb16") if samples.dtype == np.uint16 else ("b-w", "srgb")
    return pyvips.Image.new_from_array(
        samples, interpretation=color if samples.shape[2] >= 3 else gray
    )


def get_field(image: pyvips.Image, name: str, default: Any) -> Any:
    return image.get(name) if image.get_typeof(name) else default


def describe_error(error: Exception) -> str:
    """Return the cause of a codec's error in one line."""
    message = (error.detail or error.message) if isinstance(error, pyvips.Error) else str(error)
    return "; ".join(dict.fromkeys(message.strip().splitlines()[-2:])).rstrip(".") or repr(error)
