"""Tiny diffusion transformers of each family, with seeded weights. Call `import_comfyui` first."""

from __future__ import annotations

from typing import Any

import comfy.supported_models as stock
import torch
from comfy.model_patcher import ModelPatcher
from torch import Tensor

from .seeded_tensors import make_normal, make_parameter
from .tiny_models import POOLED_DIM, TOY_CONTEXT, make_prompt_embedding
from .topologies import TINY_TRANSFORMERS

# The families that `write_models` saves for the stock loaders.
FILE_FAMILIES = "flux", "qwen_image", "z_image"


def build_model(family: str, device: str = "cpu", **config_overrides: Any) -> Any:
    """Return a ComfyUI `BaseModel` of `family` with uninitialized float32 weights."""
    class_name, unet_config = TINY_TRANSFORMERS[family]
    config = getattr(stock, class_name)(unet_config | config_overrides)
    config.set_inference_dtype(torch.float32, None)
    model = config.get_model({}, "", device=torch.device(device))
    if family == "anima":
        del model.diffusion_model.llm_adapter  # 135M parameters that only read T5 token ids
    return model


def build_transformer(family: str, **config_overrides: Any) -> Any:
    """Return a MODEL of `family`, a key of `TINY_TRANSFORMERS`."""
    model = build_model(family, **config_overrides)
    for name, parameter in model.diffusion_model.named_parameters():
        parameter.data = make_parameter(name, parameter.shape)
    return ModelPatcher(model, torch.device("cpu"), torch.device("cpu"))


def make_conditioning(family: str, text: str) -> list[list[Any]]:
    """Return the CONDITIONING of `text`. It equals TinyCLIPLoader's for `FILE_FAMILIES`."""
    embedding = make_prompt_embedding(text, TOY_CONTEXT)
    # Krea2 reads the concatenated outputs of several text encoder layers.
    layer_count = TINY_TRANSFORMERS[family][1].get("txtlayers", 1)
    pooled = make_normal(f"{text}_pooled", (1, POOLED_DIM))
    return [[embedding.repeat(1, 1, layer_count), {"pooled_output": pooled}]]


def make_marker(family: str) -> dict[str, Tensor]:
    """Return the state dict entry that selects the tiny config of `family` in the stock loaders."""
    return {f"__tiny_{family}__": torch.zeros(1)}


def _make_config_class(family: str) -> type:
    """The stock loaders assume full-width models, so this config overrides what they detect."""
    class_name, unet_config = TINY_TRANSFORMERS[family]
    attributes = {
        "unet_config": {"image_model": unet_config["image_model"]},
        "unet_extra_config": unet_config,
        "required_keys": make_marker(family),
    }
    return type(class_name, (getattr(stock, class_name),), attributes)


TRANSFORMER_CONFIGS = [_make_config_class(family) for family in FILE_FAMILIES]
