"""Model files with seeded weights, for the stock loaders. Call `import_comfyui` first."""

from __future__ import annotations

import copy
import re
from pathlib import Path
from typing import Any

import comfy.ops
import torch
from comfy.cldm.cldm import ControlNet
from comfy.ldm.flux.controlnet import ControlNetFlux
from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel
from comfy.ldm.wan.vae import WanVAE
from comfy.t2i_adapter.adapter import Adapter
from comfy.taesd.taesd import TAESD
from safetensors.torch import save_file
from torch import Tensor

from .seeded_tensors import make_normal, make_weights
from .tiny_transformers import FILE_FAMILIES, build_model, make_marker
from .topologies import NARROW, TINY_TRANSFORMERS, get_controlnet_arguments

# ComfyUI detects SD2.1-v by the standard deviation of this tensor.
V_PREDICTION_KEY = "model.diffusion_model.output_blocks.11.1.transformer_blocks.0.norm1.bias"
SELF_ATTENTION_KEY = re.compile(r"\.(attn1|img_attn|txt_attn)\.")
LORA_RANK = 2
LORA_UP_SCALE = 0.2


def build_unet(family: str) -> Any:
    """Return the diffusion network of a UNet or transformer family, on the meta device."""
    if family in TINY_TRANSFORMERS:
        return build_model(family, "meta").diffusion_model
    return UNetModel(**copy.deepcopy(NARROW[family]), device="meta")


def make_checkpoint(family: str) -> dict[str, Tensor]:
    return make_weights(build_unet(family), "model.diffusion_model.") | make_weights(
        TAESD(), "first_stage_model."
    )


def make_lora(family: str) -> dict[str, Tensor]:
    """Return a LoRA for the 3x3 convolutions and the self-attention projections."""
    tensors: dict[str, Tensor] = {}
    for name, weight in build_unet(family).state_dict().items():
        if weight.shape[2:] == (3, 3) or (SELF_ATTENTION_KEY.search(name) and weight.ndim == 2):
            key = "diffusion_model." + name.removesuffix(".weight")
            fan_in, unit_kernel = weight[0].numel(), [1] * (weight.ndim - 2)
            down = make_normal(f"{key}.down", (LORA_RANK, *weight.shape[1:])) / fan_in**0.5
            up = LORA_UP_SCALE * make_normal(f"{key}.up", (len(weight), LORA_RANK, *unit_kernel))
            tensors |= {f"{key}.lora_down.weight": down, f"{key}.lora_up.weight": up}
    return tensors


def make_controlnet(family: str) -> dict[str, Tensor]:
    return make_weights(ControlNet(**get_controlnet_arguments(copy.deepcopy(NARROW[family]))))


def make_t2i_adapter() -> dict[str, Tensor]:
    return make_weights(
        Adapter([32, 64, 128, 128], 2, 192, ksize=1, sk=True, use_conv=False, xl=False)
    )


def make_flux_controlnet() -> dict[str, Tensor]:
    """Return a ControlNet in XLabs' format, which is detected by norm weights named `scale`."""
    _, config = TINY_TRANSFORMERS["flux"]
    network = ControlNetFlux(**config, operations=comfy.ops.disable_weight_init, device="meta")
    return make_marker("flux") | {
        name.replace("_norm.weight", "_norm.scale"): tensor
        for name, tensor in make_weights(network).items()
    }


def make_wan_vae() -> dict[str, Tensor]:
    """Return a Wan 2.1 VAE. ComfyUI reads `dim` from the file and assumes the other arguments."""
    return make_weights(WanVAE(dim=4, z_dim=16, temperal_downsample=[False, True, True]))


def write_models(models_directory: Path) -> None:
    """Write the tiny models, VAEs, LoRAs and ControlNets into a ComfyUI `models` directory."""
    files = {f"checkpoints/{family}": make_checkpoint(family) for family in NARROW}
    sd21 = files["checkpoints/sd21"]
    files["checkpoints/sd21"] = sd21 | {V_PREDICTION_KEY: torch.zeros(32)}
    files["checkpoints/sd21_v"] = sd21 | {V_PREDICTION_KEY: torch.linspace(-0.3, 0.3, 32)}
    for family in "sd15", "sdxl":
        files[f"loras/{family}"] = make_lora(family)
        files[f"controlnet/{family}"] = make_controlnet(family)
    files["controlnet/t2i"] = make_t2i_adapter()
    for family in FILE_FAMILIES:
        files[f"diffusion_models/{family}"] = make_weights(build_unet(family)) | make_marker(family)
    files["loras/flux"] = make_lora("flux")
    files["controlnet/flux"] = make_flux_controlnet()
    files["vae/flux"] = make_weights(TAESD(latent_channels=16))
    files["vae/wan"] = make_wan_vae()
    for name, tensors in files.items():
        path = models_directory / f"{name}.safetensors"
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file(tensors, path)
