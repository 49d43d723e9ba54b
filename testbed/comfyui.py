"""Import the ComfyUI at `COMFYUI_DIR` into this process, load the pack, and execute nodes."""

from __future__ import annotations

import asyncio
import os
import sys
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
TOY_WEIGHTS = Path(__file__).parent / "weights"
STOCK_EXTRAS = (
    "custom_sampler freelunch pag sag model_advanced model_downscale upscale_model lora_debug "
    "nag context_windows multigpu easycache tomesd rope flux perpneg"
)


def get_comfyui_directory() -> Path:
    """Return the resolved `COMFYUI_DIR`. Raises RuntimeError if the variable is not set."""
    if "COMFYUI_DIR" not in os.environ:
        raise RuntimeError("COMFYUI_DIR is not set. Run this through `python scripts/run.py`.")
    return Path(os.environ["COMFYUI_DIR"]).resolve()


def import_comfyui(base_directory: Path | None = None, gpu: bool = False) -> None:
    """Make `comfy` importable. Call this before importing any module that imports `comfy`.

    Args:
        base_directory: The parent of ComfyUI's `models`, `input` and `output` directories.
        gpu: Whether ComfyUI may use a GPU.
    """
    # Index 0, so that `import nodes` resolves to ComfyUI's module instead of this pack's package.
    sys.path.insert(0, str(get_comfyui_directory()))
    arguments = import_module("comfy.cli_args").args
    arguments.cpu = not gpu
    arguments.use_pytorch_cross_attention = True  # ComfyUI's default on GPUs
    arguments.base_directory = str(base_directory) if base_directory else None
    import_module("comfy.utils").PROGRESS_BAR_ENABLED = False  # type: ignore[attr-defined]


@cache
def load_node_classes() -> dict[str, Any]:
    """Load the stock nodes, this pack and the testbed, and return the node classes by id."""
    comfyui_nodes: Any = import_module("nodes")
    extra_paths = [
        get_comfyui_directory() / "comfy_extras" / f"nodes_{name}.py"
        for name in STOCK_EXTRAS.split()
    ]
    for path in *extra_paths, ROOT, ROOT / "testbed":
        if not asyncio.run(comfyui_nodes.load_custom_node(str(path))):
            raise RuntimeError(f"ComfyUI could not load {path}")
    return dict(comfyui_nodes.NODE_CLASS_MAPPINGS)


def execute_node(node_id: str, /, **inputs: Any) -> Any:
    """Execute a node, with widget defaults for the required inputs that are not in `inputs`.

    Returns:
        The output if the node has exactly one, otherwise the tuple of outputs.
    """
    node = load_node_classes()[node_id]
    for name, (input_type, *rest) in node.INPUT_TYPES().get("required", {}).items():
        options = rest[0] if rest else {}
        choices = input_type if isinstance(input_type, list | tuple) else options.get("options")
        if "default" in options:
            inputs.setdefault(name, options["default"])
        elif choices:
            inputs.setdefault(name, choices[0])
    if hasattr(node, "PREPARE_CLASS_CLONE"):
        node = node.PREPARE_CLASS_CLONE(None)
    result = getattr(node(), node.FUNCTION)(**inputs)
    outputs = getattr(result, "args", result)
    return outputs[0] if len(outputs) == 1 else outputs
