"""The LowPassMaskPreview node."""

from __future__ import annotations

from comfy_api.latest import io, ui
from torch import Tensor

from .common import CATEGORY, SCHEDULE_INPUT, make_progress_input
from .cores import fouriscale
from .mask_plot import render_mask_preview


class LowPassMaskPreview(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        size_inputs = [
            io.Int.Input(
                name,
                default=2048,
                min=64,
                max=16384,
                step=8,
                tooltip=f"The {name} of the image to be sampled, in pixels.",
            )
            for name in ("width", "height")
        ]
        return io.Schema(
            node_id="LowPassMaskPreview",
            display_name="FouriScale Low-Pass Mask Preview",
            category=CATEGORY,
            description="Plots FouriScale's low-pass masks and dilation schedule for an image "
            "size. Needs no checkpoint.",
            inputs=[
                io.Combo.Input(
                    "family",
                    options=list(fouriscale.FAMILIES),
                    tooltip="The model family. It sets the native size and the mask floor.",
                ),
                *size_inputs,
                make_progress_input(
                    "progress", 0.0, "The sampling progress to plot, from 0 (start) to 1 (end)."
                ),
                SCHEDULE_INPUT,
                io.Image.Input(
                    "image",
                    optional=True,
                    tooltip="Treated as a feature map and shown before and after each filter.",
                ),
            ],
            outputs=[
                io.Image.Output(tooltip="The labeled grid of masks and plots."),
                io.Mask.Output(tooltip="The strong mask, with frequency 0 at the center."),
            ],
            is_output_node=True,
        )

    @classmethod
    def execute(
        cls,
        family: str,
        width: int,
        height: int,
        progress: float,
        schedule: fouriscale.Schedule | None = None,
        image: Tensor | None = None,
    ) -> io.NodeOutput:
        plan = fouriscale.Plan(fouriscale.FAMILIES[family], (height, width))
        preview, strong_mask = render_mask_preview(plan, schedule or plan.schedule, progress, image)
        return io.NodeOutput(
            preview[None], strong_mask[None], ui=ui.PreviewImage(preview[None], cls=cls)
        )
