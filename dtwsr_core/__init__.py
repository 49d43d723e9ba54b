"""DTWSR: image super-resolution by few-step diffusion on a wavelet spectrum."""

from .checkpoint import BUNDLED, CheckpointError, load_model, save_model
from .config import PRESETS, DTWSRConfig
from .inference.compute import Compute
from .inference.memory import estimate_ram_bytes, get_available_ram_bytes, require_ram
from .inference.pipeline import (
    DEFAULT_DETAIL,
    Wrap,
    iterate_upscaled_blocks,
    load_bundled,
    upscale,
    validate_images,
)
from .inference.scaling import get_output_size, plan_passes, resolve_scale
from .inference.transfer import copy_blocks
from .model.network import DTWSR

__all__ = [
    "BUNDLED",
    "DEFAULT_DETAIL",
    "DTWSR",
    "PRESETS",
    "CheckpointError",
    "Compute",
    "DTWSRConfig",
    "Wrap",
    "copy_blocks",
    "estimate_ram_bytes",
    "get_available_ram_bytes",
    "get_output_size",
    "iterate_upscaled_blocks",
    "load_bundled",
    "load_model",
    "plan_passes",
    "require_ram",
    "resolve_scale",
    "save_model",
    "upscale",
    "validate_images",
]
