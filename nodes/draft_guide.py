"""The FouriScaleDraftGuide node: low-frequency guidance toward a draft latent."""

from __future__ import annotations

from functools import partial
from typing import Any

from comfy_api.latest import io

from .common import CATEGORY, get_descending_sigmas, make_progress_input
from .cores import fouriscale
from .latents import get_visual_samples
from .sampling.latent_guide import add_latent_guide


class FouriScaleDraftGuide(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="FouriScaleDraftGuide",
            display_name="FouriScale Draft Guide",
            category=CATEGORY,
            description="Keeps a draft's composition and colors while the sampler redraws the "
            "detail, so that a second pass can use a high denoise.",
            search_aliases=["hires fix", "two stage", "keep composition"],
            inputs=[
                io.Model.Input("model", tooltip="Any image or video model, with any patches."),
                io.Latent.Input(
                    "draft",
                    tooltip="An image or video latent of any size. It is resized to the sampler's.",
                ),
                io.Float.Input(
                    "strength",
                    default=1.0,
                    min=0.0,
                    max=1.0,
                    step=0.05,
                    tooltip="1 replaces the low frequencies with the draft's; 0 disables it.",
                ),
                make_progress_input(
                    "hold_until",
                    0.5,
                    "Full strength until this noise level: 0 is pure noise and 1 is clean.",
                ),
                make_progress_input("end_at", 0.8, "The guide has faded out by this noise level."),
                io.Float.Input(
                    "coarseness",
                    default=4.0,
                    min=1.0,
                    max=32.0,
                    step=0.5,
                    optional=True,
                    advanced=True,
                    tooltip="The guide acts on the frequencies that downscaling the latent by "
                    "this factor would preserve. Lower values keep more of the draft.",
                ),
            ],
            outputs=[io.Model.Output(tooltip="For the second pass's sampler.")],
        )

    @classmethod
    def execute(
        cls,
        model: Any,
        draft: dict[str, Any],
        strength: float,
        hold_until: float,
        end_at: float,
        coarseness: float = 4.0,
    ) -> io.NodeOutput:
        schedule = fouriscale.Schedule(hold_until, end_at)

        def get_weight(sigma: float, model_sampling: Any) -> float:
            training_sigmas = get_descending_sigmas(model_sampling)
            progress = schedule.get_progress(sigma, training_sigmas, training_sigmas)
            return strength * schedule.get_strength(progress)

        reference = get_visual_samples(draft, model, "draft")
        low_pass = partial(fouriscale.apply_spectral_low_pass, downscale_factor=coarseness)
        return io.NodeOutput(add_latent_guide(model, reference, low_pass, get_weight))
