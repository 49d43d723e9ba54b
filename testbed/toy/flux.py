"""The toy flow model with Flux's topology. Import this module after `import_comfyui`."""

from __future__ import annotations

from functools import cache
from typing import Any

import comfy.latent_formats
import comfy.supported_models
import torch
from comfy.model_patcher import ModelPatcher
from safetensors.torch import load_file

from ..comfyui import TOY_WEIGHTS
from ..tiny_models import TOY_CONTEXT

FLUX_CONFIG = {
    "image_model": "flux",
    "in_channels": 4,
    "out_channels": 4,
    "patch_size": 2,
    "hidden_size": 96,
    "num_heads": 3,
    "mlp_ratio": 2.0,
    "depth": 2,
    "depth_single_blocks": 3,
    "axes_dim": [4, 14, 14],
    "theta": 10000,
    "context_in_dim": TOY_CONTEXT,
    "vec_in_dim": None,
    "qkv_bias": True,
    "guidance_embed": False,
    "txt_ids_dims": [],
}


class ToyFlux(comfy.supported_models.Flux):
    latent_format = comfy.latent_formats.LatentFormat


def build_flux_model() -> Any:
    """Return ComfyUI's `BaseModel` for the toy, in float32 with uninitialized weights."""
    config = ToyFlux(FLUX_CONFIG)
    config.set_inference_dtype(torch.float32, None)
    return config.get_model({})


@cache
def load_flux() -> Any:
    """Return the trained toy as a MODEL."""
    model = build_flux_model()
    model.diffusion_model.load_state_dict(load_file(TOY_WEIGHTS / "toy_flux.safetensors"))
    return ModelPatcher(model, torch.device("cpu"), torch.device("cpu"))
