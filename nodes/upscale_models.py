"""Discovery of DTWSR model files, and their loading through ComfyUI's model management."""

from __future__ import annotations

from functools import lru_cache
from pathlib import Path
from typing import Any

import folder_paths
import torch
from comfy import model_management
from comfy.model_patcher import ModelPatcher

from .cores import dtwsr

MODEL_DIRECTORY_NAME = "dtwsr"
AUTO = "auto"


def register_model_directory() -> None:
    """Add `models/dtwsr` to ComfyUI's model paths."""
    folder_paths.add_model_folder_path(
        MODEL_DIRECTORY_NAME, str(Path(folder_paths.models_dir, MODEL_DIRECTORY_NAME))
    )


def find_model_files() -> dict[str, Path]:
    """Return the paths by name. A user's file overrides a bundled one of the same name."""
    names = folder_paths.get_filename_list(MODEL_DIRECTORY_NAME)
    return {path.name: path for path in dtwsr.BUNDLED.values()} | {
        name: Path(path)
        for name in names
        if name.lower().endswith(".safetensors")
        and (path := folder_paths.get_full_path(MODEL_DIRECTORY_NAME, name))
    }


def get_model_fingerprint(model_name: str | None) -> int:
    """Return a value that changes when the file is rewritten, as it is during training."""
    path = find_model_files().get(model_name or AUTO)
    return _get_modified_time(path) if path else 0


def resolve_model_file(model_name: str) -> Path:
    """Return the path of `model_name`. Raises CheckpointError if there is no such file."""
    if path := find_model_files().get(model_name):
        return path
    raise dtwsr.CheckpointError(
        f"{model_name} is not in models/{MODEL_DIRECTORY_NAME}. Put the file there, or choose a "
        "bundled model."
    )


def load_patcher(path: Path) -> Any:
    """Load the model at `path` into a new ModelPatcher."""
    return ModelPatcher(
        dtwsr.load_model(path),
        model_management.get_torch_device(),
        model_management.unet_offload_device(),
    )


def get_cached_patchers(model_name: str, scale: float) -> list[Any]:
    """Return a ModelPatcher for `model_name`, or for each bundled model that `scale` needs."""
    if model_name == AUTO:
        scales = set(dtwsr.plan_passes(max(scale, 1), dtwsr.BUNDLED))
        paths = [dtwsr.BUNDLED[each] for each in scales]
    else:
        paths = [resolve_model_file(model_name)]
    return [_load_cached_patcher(path, _get_modified_time(path)) for path in paths]


def select_compute(device: torch.device, tile: int = 0) -> dtwsr.Compute:
    """Return ComfyUI's precision for `device`, and half of the device's free memory."""
    use_fp16 = device.type == "cuda" and model_management.should_use_fp16(device)
    memory = int(model_management.get_free_memory(device) / 2)
    return dtwsr.Compute(torch.float16 if use_fp16 else torch.float32, tile, memory)


def _get_modified_time(path: Path) -> int:
    return path.stat().st_mtime_ns if path.exists() else 0


@lru_cache(maxsize=2)
def _load_cached_patcher(path: Path, modified_time: int) -> Any:
    return load_patcher(path)
