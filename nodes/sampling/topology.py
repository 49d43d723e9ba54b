"""The model family, blocks and convolutions of a UNet or a ControlNet."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from comfy import model_base, supported_models
from comfy.ldm.modules.attention import SpatialTransformer
from comfy.ldm.modules.diffusionmodules.openaimodel import Downsample, ResBlock, Upsample
from torch import nn

from ..cores import fouriscale

# Subclasses of SD2's config that are not text-to-image models.
_UNSUPPORTED_SD2_CONFIGS = (supported_models.SD_X4Upscaler, supported_models.LotusD)


def detect_model_family(model: Any) -> fouriscale.Family:
    """Return the family of a ComfyUI `BaseModel`. Raise ValueError if it is not supported."""
    config = model.model_config
    if isinstance(config, supported_models.SDXL | supported_models.SDXLRefiner):
        return fouriscale.FAMILIES["SDXL"]
    if isinstance(config, supported_models.SD15):
        return fouriscale.FAMILIES["SD1.5"]
    if isinstance(config, supported_models.SD20) and not isinstance(
        config, _UNSUPPORTED_SD2_CONFIGS
    ):
        predicts_v = model.model_type == model_base.ModelType.V_PREDICTION
        return fouriscale.FAMILIES["SD2.1-v" if predicts_v else "SD2.1-base"]
    raise ValueError(
        f"FouriScale works on the UNets of SD1.5, SD2.1 and SDXL, and this model is "
        f"{type(config).__name__}. Bypass the node; for a large image, sample at its native "
        "size and use DTWSR Upscale."
    )


class Layer(NamedTuple):
    module: Any
    block: str  # the paper's block name
    level: int  # the number of downsamplings between the latent and the module's input


def iterate_layers(network: Any) -> Iterator[Layer]:
    """Yield the direct children of the input, middle and output blocks, in execution order."""
    level = 0
    for block in network.input_blocks:
        for module in block:
            yield Layer(module, f"DB{level}", level)
            if isinstance(module, Downsample):
                level += 1
    for module in network.middle_block or ():
        yield Layer(module, "MB", level)
    max_level = level
    for block in getattr(network, "output_blocks", ()):
        for module in block:
            yield Layer(module, f"UB{max_level - level}", level)
            if isinstance(module, Upsample):
                level -= 1


def get_block_names(network: Any) -> list[str]:
    return list(dict.fromkeys(layer.block for layer in iterate_layers(network)))


class ConvLayer(NamedTuple):
    module: nn.Module
    level: int
    stride: int = 1
    filtered: bool = True


def iterate_convolutions(
    network: Any, blocks: list[str], family: fouriscale.Family
) -> Iterator[ConvLayer]:
    """Yield the 3x3 convolutions of `blocks` that FouriScale patches."""
    skips_last_upsampler = (
        not family.patches_last_upsampler and get_block_names(network)[-1] not in blocks
    )
    for module, block, level in iterate_layers(network):
        if block not in blocks:
            continue
        if isinstance(module, ResBlock):
            yield ConvLayer(module.in_layers[-1], level)
            yield ConvLayer(module.out_layers[-1], level)
        elif isinstance(module, Downsample):
            yield ConvLayer(module.op, level, stride=2)
        elif isinstance(module, Upsample) and not (level == 1 and skips_last_upsampler):
            yield ConvLayer(module.conv, level - 1, filtered=False)


def get_transformer_blocks(network: Any) -> list[Any]:
    return [
        block
        for layer in iterate_layers(network)
        if isinstance(layer.module, SpatialTransformer)
        for block in layer.module.transformer_blocks
    ]


def detect_circular_padding(conv: nn.Module) -> tuple[bool, bool]:
    """Return whether `conv` pads its height and its width circularly.

    Each seamless-texture pack stores this differently, so the layer is probed: an impulse in the
    bottom right corner reaches the opposite edge only along a circular axis.
    """
    if not isinstance(conv, nn.Conv2d):
        return False, False
    impulse = torch.zeros(1, 1, 4, 4)
    impulse[..., -1, -1] = 1
    response = conv._conv_forward(impulse, torch.ones(1, 1, 3, 3), None)[0, 0]
    return bool(response[0, -1]), bool(response[-1, 0])


def is_seamless(network: Any) -> bool:
    """Return whether a UNet or its ControlNet pads circularly on either axis."""
    return any(detect_circular_padding(network.input_blocks[0][0]))


def iterate_control_networks(conds: Iterable[Any]) -> Iterator[nn.Module]:
    """Yield each ControlNet network in `conds` once, chained ones and per-device copies included.

    Args:
        conds: Lists of ComfyUI cond dicts. A list may be None.
    """
    networks: dict[nn.Module | None, None] = {}
    for control in (cond.get("control") for group in conds for cond in group or ()):
        while control is not None:
            for instance in control, *getattr(control, "multigpu_clones", {}).values():
                networks[getattr(instance, "control_model", None)] = None
            control = control.previous_controlnet
    return (network for network in networks if network is not None)
