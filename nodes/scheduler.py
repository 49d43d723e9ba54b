"""The FouriScaleScheduler node."""

from __future__ import annotations

from comfy_api.latest import io

from .common import CATEGORY, SCHEDULE, make_progress_input
from .cores import fouriscale


class FouriScaleScheduler(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="FouriScaleScheduler",
            display_name="FouriScale Scheduler (not a sampler scheduler)",
            category=CATEGORY,
            description="Optional: sets when FouriScale's effect fades. It does not replace the "
            "sampler's scheduler, and makes no sigmas.",
            inputs=[
                make_progress_input(
                    "hold_until",
                    0.4,
                    "The progress at which the effect starts to fade. Raise it if objects repeat.",
                ),
                make_progress_input(
                    "end_at",
                    0.7,
                    "The progress at which the effect ends. Lower it if detail is soft.",
                ),
                io.Combo.Input(
                    "measure",
                    options=list(fouriscale.MEASURES),
                    tooltip="noise_level: 0 is pure noise and 1 is clean, whatever the scheduler "
                    "or denoise. steps: the fraction of this sampler's steps, as in the paper.",
                ),
                io.Combo.Input(
                    "curve",
                    options=list(fouriscale.CURVES),
                    advanced=True,
                    tooltip="The shape of the fade. The paper's is linear.",
                ),
                io.Float.Input(
                    "early_guidance",
                    default=1.0,
                    min=0.1,
                    max=5.0,
                    step=0.1,
                    advanced=True,
                    tooltip="Multiplies cfg while the effect is full. The authors offer 2.4 for "
                    "SDXL, against blur. It does nothing at cfg 1.",
                ),
            ],
            outputs=[
                SCHEDULE.Output(
                    tooltip="For the Model Patch. It does not replace the sampler's scheduler."
                )
            ],
        )

    @classmethod
    def execute(
        cls, hold_until: float, end_at: float, measure: str, curve: str, early_guidance: float
    ) -> io.NodeOutput:
        return io.NodeOutput(
            fouriscale.Schedule(hold_until, end_at, measure, curve, early_guidance)
        )
