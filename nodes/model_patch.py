"""The FouriScaleModelPatch node."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from comfy_api.latest import io

from .common import CATEGORY, SCHEDULE_INPUT
from .cores import fouriscale
from .native_size import make_native_size_inputs, resolve_native_size
from .sampling.run_plan import PatchSettings
from .sampling.topology import detect_model_family, get_block_names
from .sampling.wrappers import add_patch
from .status import StatusReporter


class FouriScaleModelPatch(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="FouriScaleModelPatch",
            display_name="FouriScale Model Patch",
            category=CATEGORY,
            description="Lets SD1.5, SD2.1 and SDXL sample far above their training size without "
            "repeated objects. Put it before the sampler, and set the size on the latent.",
            search_aliases=["high resolution", "hires", "4k", "deep shrink", "duplicate heads"],
            inputs=[
                io.Model.Input("model", tooltip="An SD1.5, SD2.1 or SDXL model, with any LoRAs."),
                io.Combo.Input(
                    "mode",
                    options=["faithful", "fast"],
                    tooltip="faithful: the paper's method, a little slower than plain sampling. "
                    "fast: an approximation of it, quicker than plain sampling.",
                ),
                *make_native_size_inputs(),
                SCHEDULE_INPUT,
                io.String.Input(
                    "blocks",
                    default="",
                    optional=True,
                    advanced=True,
                    tooltip="The blocks to patch, by the paper's names, such as 'DB2, MB, UB0'. "
                    "Empty: the paper's selection for the model.",
                ),
                io.Float.Input(
                    "mask_floor",
                    default=-1.0,
                    min=-1.0,
                    max=1.0,
                    step=0.05,
                    optional=True,
                    advanced=True,
                    tooltip="The filter's gain at the highest frequencies, 0 to 1. Below 0 "
                    "selects the paper's value: 0 for SD1.5 and SD2.1 and 0.6 for SDXL.",
                ),
                io.Float.Input(
                    "start_above",
                    default=fouriscale.START_ABOVE,
                    min=1.0,
                    max=64.0,
                    step=0.05,
                    optional=True,
                    advanced=True,
                    tooltip="The patch is off for images up to this many times the native area.",
                ),
                io.Boolean.Input(
                    "patch_controlnet",
                    default=True,
                    optional=True,
                    advanced=True,
                    tooltip="Also dilate and filter the convolutions of ControlNets.",
                ),
            ],
            outputs=[
                io.Model.Output(tooltip="For any sampler. At native size it changes nothing.")
            ],
        )

    @classmethod
    def execute(
        cls,
        model: Any,
        mode: str,
        native_width: int,
        native_height: int,
        schedule: fouriscale.Schedule | None = None,
        blocks: str = "",
        mask_floor: float = -1.0,
        start_above: float = fouriscale.START_ABOVE,
        patch_controlnet: bool = True,
    ) -> io.NodeOutput:
        family = detect_model_family(model.model)
        if native_width or native_height:
            native_size = resolve_native_size(native_width, native_height, family.native_sizes[0])
            family = replace(family, native_sizes=(native_size,))
        if mask_floor >= 0:
            family = replace(family, floor=mask_floor)
        settings = PatchSettings(
            family=family,
            blocks=fouriscale.parse_blocks(blocks, get_block_names(model.model.diffusion_model)),
            fast=mode == "fast",
            schedule=schedule,
            start_above=start_above,
            patch_controlnet=patch_controlnet,
            status=StatusReporter.for_current_node(),
        )
        return io.NodeOutput(add_patch(model, settings))
