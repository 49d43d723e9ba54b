"""DTWSRModelLoader: a DTWSR model as an UPSCALE_MODEL."""

from __future__ import annotations

from functools import partial
from typing import Any

import spandrel
from comfy import model_management
from comfy_api.latest import io
from torch import Tensor

from .cores import dtwsr
from .upscale import DETAIL_INPUT, SEED_INPUT
from .upscale_models import (
    find_model_files,
    get_model_fingerprint,
    load_patcher,
    resolve_model_file,
    select_compute,
)

DEFAULT_SCALE = 4


class DTWSRModelLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DTWSRModelLoader",
            display_name="Load DTWSR Model",
            category="model/loaders",
            description="Loads a DTWSR model for any node that takes an upscale model, such as "
            "Upscale Image (using Model), Ultimate SD Upscale and Impact Pack's upscalers.",
            search_aliases=["load upscale model", "upscaler", "super resolution"],
            inputs=[
                io.Combo.Input(
                    "model_name",
                    options=list(find_model_files()),
                    default=dtwsr.BUNDLED[DEFAULT_SCALE].name,
                    tooltip="A bundled model, or a file in models/dtwsr.",
                ),
                DETAIL_INPUT,
                SEED_INPUT,
            ],
            outputs=[io.UpscaleModel.Output(tooltip="Upscales by the model's native scale.")],
        )

    @classmethod
    def fingerprint_inputs(cls, model_name: str | None = None, **_: Any) -> int:
        return get_model_fingerprint(model_name)

    @classmethod
    def execute(cls, model_name: str, detail: float, seed: int) -> io.NodeOutput:
        # Not the patcher that DTWSRUpscale caches: other packs move an UPSCALE_MODEL with `.to()`.
        patcher = load_patcher(resolve_model_file(model_name))
        descriptor = spandrel.ImageModelDescriptor(
            patcher.model,
            patcher.model.state_dict(),
            architecture=DTWSRArchitecture(),
            purpose="SR",
            tags=[],
            supports_half=False,  # the weights stay float32; `_upscale_tile` autocasts
            supports_bfloat16=False,
            scale=patcher.model.config.scale,
            input_channels=3,
            output_channels=3,
            call_fn=partial(_upscale_tile, detail=detail, seed=seed),
        )
        descriptor.patcher = patcher
        return io.NodeOutput(descriptor)


class DTWSRArchitecture(spandrel.Architecture[dtwsr.DTWSR]):
    """Names the architecture in a descriptor. It is not added to spandrel's registry."""

    def __init__(self) -> None:
        super().__init__(id="DTWSR", detect=lambda state_dict: False)

    def load(self, state_dict: Any) -> Any:
        raise spandrel.UnsupportedModelError("A DTWSR state dict needs the config in its file.")


def _upscale_tile(model: dtwsr.DTWSR, images: Tensor, *, detail: float, seed: int) -> Tensor:
    """Upscale (B, 3, H, W) by the native scale. The result has the device and dtype of `images`."""
    model.to(images.device)  # when VRAM is low, ComfyUI 0.30's stock node loads only a part
    scale = model.config.scale
    output = images.new_empty(*images.shape[:2], *dtwsr.get_output_size(images.shape[-2:], scale))
    blocks = dtwsr.iterate_upscaled_blocks(
        images,
        scale,
        [model],
        detail=detail,
        seed=seed,
        compute=select_compute(images.device),
        progress=lambda fraction: model_management.throw_exception_if_processing_interrupted(),
    )
    dtwsr.copy_blocks((output[index], block) for index, block in blocks)
    return output
