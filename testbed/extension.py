"""The testbed node pack: registers the tiny model configs and the nodes that they need."""

from __future__ import annotations

from typing import Any

import comfy.sd
import comfy.supported_models
import torch.nn.functional as F
from comfy_api.latest import ComfyExtension, io

from .tiny_models import MODEL_CONFIGS, TOY_CONTEXT, make_clip_target
from .tiny_transformers import TRANSFORMER_CONFIGS
from .toy.vae import build_vae


class ToyDecode(io.ComfyNode):
    """Decodes a toy latent, whose first three channels are RGB in [-1, 1], at 8x its size."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            "ToyDecode", inputs=[io.Latent.Input("samples")], outputs=[io.Image.Output()]
        )

    @classmethod
    def execute(cls, samples: dict[str, Any]) -> io.NodeOutput:
        colors = F.interpolate(samples["samples"][:, :3], scale_factor=8, mode="bicubic")
        return io.NodeOutput((colors / 2 + 0.5).clamp(0, 1).movedim(1, -1))


class ToyVAELoader(io.ComfyNode):
    """Outputs the VAE of the toy models."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema("ToyVAELoader", outputs=[io.Vae.Output()])

    @classmethod
    def execute(cls) -> io.NodeOutput:
        return io.NodeOutput(build_vae())


class TinyCLIPLoader(io.ComfyNode):
    """Outputs the text encoder of the tiny transformers."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema("TinyCLIPLoader", outputs=[io.Clip.Output()])

    @classmethod
    def execute(cls) -> io.NodeOutput:
        return io.NodeOutput(comfy.sd.CLIP(make_clip_target(TOY_CONTEXT)))


class TestbedExtension(ComfyExtension):
    async def on_load(self) -> None:
        comfy.supported_models.models.extend(MODEL_CONFIGS)
        # First, because the stock configs of these families match any width.
        comfy.supported_models.models[:0] = TRANSFORMER_CONFIGS

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [TinyCLIPLoader, ToyDecode, ToyVAELoader]
