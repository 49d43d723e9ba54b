"""The FouriScaleWindowAttention node."""

from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from .common import CATEGORY
from .native_size import make_native_size_inputs, resolve_native_size
from .sampling.token_layouts import get_window_family
from .sampling.window_patch import add_window_attention
from .status import StatusReporter


class FouriScaleWindowAttention(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="FouriScaleWindowAttention",
            display_name="FouriScale Window Attention",
            category=CATEGORY,
            description="Limits self-attention to windows of the model's training size, so that "
            "the cost of a step is linear in the image's area. For a second pass over a large "
            "image, with SD1.5, SD2.1, SDXL, Flux, Qwen-Image, Z-Image, Wan and others.",
            search_aliases=["scalediff", "neighborhood attention", "local attention", "hires"],
            inputs=[
                io.Model.Input(
                    "model", tooltip="A UNet or a supported transformer, with any LoRAs."
                ),
                *make_native_size_inputs(),
            ],
            outputs=[
                io.Model.Output(tooltip="For any sampler. At native size it changes nothing.")
            ],
        )

    @classmethod
    def execute(cls, model: Any, native_width: int, native_height: int) -> io.NodeOutput:
        default_size = get_window_family(model.model).native_size
        native_size = resolve_native_size(native_width, native_height, default_size)
        status = StatusReporter.for_current_node()
        return io.NodeOutput(add_window_attention(model, status, native_size))
