"""Estimates of a job's memory, the RAM that is available, and out-of-memory errors."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

import psutil
import torch

from ..model.network import DTWSR
from .compute import FLOAT_BYTES, Compute, TensorCounts, select_tile_limits
from .scaling import get_output_size, select_passes

MAX_PIXELS = 1 << 30  # of one image at the models' native scale: 32768 x 32768

# Fitted to the peak resident memory of CPU inference, which includes heap fragmentation.
CPU_FIXED_BYTES = 60_000_000
CPU_FIRST_STEP_COUNTS = TensorCounts(features=9, images=5.5, tokens=0, luma_features=0)
CPU_ALL_STEPS_COUNTS = CPU_FIRST_STEP_COUNTS._replace(tokens=4.7, luma_features=1.2)
ALPHA_INPUT_COPIES = 4  # the temporaries that separate the hidden pixels

PROCESS_CGROUPS, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller: the limit's file, the usage's file, and the memory.stat key of reclaimable cache.
CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),  # cgroup v2
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),  # v1
}

# Only CUDA and XPU raise torch.OutOfMemoryError. Other allocators raise a plain RuntimeError.
OUT_OF_MEMORY_MESSAGES = (
    "out of memory",  # MPS, and the CUDA runtime
    "can't allocate memory",  # CPU on Linux and macOS
    "not enough memory",  # CPU on Windows
    "not enough gpu video memory",  # DirectML
    "alloc_failed",  # cuBLAS and cuDNN
    "bad_alloc",  # C++ with GCC and Clang
    "bad allocation",  # C++ with MSVC
)


def is_out_of_memory(error: Exception) -> bool:
    """Return whether `error` reports a failed allocation, on any device."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    message = str(error).lower()
    return isinstance(error, RuntimeError) and any(x in message for x in OUT_OF_MEMORY_MESSAGES)


def estimate_ram_bytes(
    shape: Sequence[int],
    scale: float,
    models: Sequence[DTWSR],
    sample_bytes: int,
    detail: float,
    compute: Compute,
) -> int:
    """Return the peak RAM that a job allocates, beyond its input and its models.

    Args:
        shape: The input's (B, C, H, W).
        scale: A result of `resolve_scale`.
        models: The models, on the device that will run them.
        sample_bytes: The size of an output sample; 0 if the output is not in RAM.
        detail: As for `upscale`.
        compute: As for `upscale`.

    Raises:
        ValueError: One image would exceed `MAX_PIXELS`.
    """
    count, channels, height, width = shape
    passes = select_passes(scale, models)
    factors = [model.config.scale for model in passes]
    if (pixels := height * width * math.prod(factors) ** 2) > MAX_PIXELS:
        raise ValueError(
            f"{width}x{height} at {math.prod(factors)}x is {pixels / 1e6:,.0f} megapixels, and the "
            f"limit is {MAX_PIXELS / 1e6:,.0f}. Lower the scale, or upscale the image in parts."
        )
    total = count * channels * math.prod(get_output_size((height, width), scale)) * sample_bytes
    if not passes or not passes[-1].bank.is_cpu:
        return total

    config, last_input_pixels = passes[-1].config, pixels // factors[-1] ** 2
    counts = CPU_ALL_STEPS_COUNTS if detail or not config.draft_blocks else CPU_FIRST_STEP_COUNTS
    batch_pixels = min(select_tile_limits(passes, compute).batch_pixels, count * last_input_pixels)
    total += CPU_FIXED_BYTES + batch_pixels * counts.get_bytes_per_pixel(config)
    if len(passes) > 1:
        total += FLOAT_BYTES * channels * last_input_pixels
    if channels not in (1, 3):
        total += FLOAT_BYTES * channels * height * width * ALPHA_INPUT_COPIES
    return total


def require_ram(byte_count: int) -> None:
    """Raise ValueError if less than `byte_count` bytes of RAM are available."""
    if byte_count > (available := get_available_ram_bytes()):
        raise ValueError(
            f"The job needs {byte_count / 1e9:,.1f} GB of RAM, and {available / 1e9:,.1f} GB is "
            "available. Lower the scale, or upscale fewer images at once."
        )


def get_available_ram_bytes() -> int:
    """Return the RAM that this process can allocate without swapping or exceeding a cgroup."""
    return max(min([int(psutil.virtual_memory().available), *_iterate_cgroup_headrooms()]), 0)


def _iterate_cgroup_headrooms() -> Iterator[int]:
    """Yield limit minus usage for this process's cgroup and each ancestor that has a limit."""
    if not PROCESS_CGROUPS.exists():
        return
    for line in PROCESS_CGROUPS.read_text().splitlines():
        _, controller, name = line.split(":", 2)
        if controller not in CGROUP_FILES:
            continue
        limit_file, usage_file, cache_key = CGROUP_FILES[controller]
        group = PurePosixPath(name.lstrip("/"))
        for ancestor in group, *group.parents:
            directory = CGROUP_ROOT / controller / ancestor
            try:
                limit = int((directory / limit_file).read_text())
                usage = int((directory / usage_file).read_text())
                rows = (directory / "memory.stat").read_text().splitlines()
            except (OSError, ValueError):  # not mounted in this container, or the limit is "max"
                continue
            yield limit - usage + int(dict(map(str.split, rows)).get(cache_key, 0))
