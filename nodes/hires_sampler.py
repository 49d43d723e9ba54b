"""The FouriScaleHiresSampler node: a cascade that enlarges a finished latent."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import comfy.samplers
from comfy.model_base import SDXL, SDXLRefiner
from comfy.model_sampling import CONST
from comfy_api.latest import io
from torch import Tensor

from .cascade.conditioning import Conditioning, set_default_image_size, validate_conditioning
from .cascade.pixel_upscaler import PixelUpscaler, validate_vae
from .cascade.stages import Cascade
from .common import CATEGORY, MAX_SEED
from .cores import fouriscale
from .latents import get_visual_samples
from .sampling.token_layouts import find_window_family
from .sampling.window_patch import add_window_attention, get_window_patch
from .sampling.wrappers import get_patch_settings
from .status import StatusReporter

DEFAULT_STEPS = 20
DEFAULT_DENOISE = 0.4
MAX_SCALE = 8.0
MAX_IMAGE_SIDE = 16384  # ComfyUI's MAX_RESOLUTION


class FouriScaleHiresSampler(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="FouriScaleHiresSampler",
            display_name="FouriScale Hires Sampler",
            category=CATEGORY,
            description="Enlarges a finished latent from any model and adds detail, in stages of "
            "at most 2x. It keeps the composition, and its cost grows with the image's area.",
            search_aliases=["hires fix", "second pass", "4k", "upscale latent", "scalediff"],
            inputs=[
                io.Model.Input("model", tooltip="Any image or video model, with any patches."),
                io.Conditioning.Input("positive", tooltip="Usually the first pass's."),
                io.Conditioning.Input("negative", tooltip="Usually the first pass's."),
                io.Vae.Input("vae", tooltip="The model's VAE."),
                io.Latent.Input(
                    "latent", tooltip="A finished image: the output of a sampler or of VAE Encode."
                ),
                io.Float.Input(
                    "scale",
                    default=2.0,
                    min=1.0,
                    max=MAX_SCALE,
                    step=0.05,
                    round=0.001,
                    tooltip="The factor for the width and the height. Up to 2 takes one stage, "
                    "up to 4 two, and up to 8 three.",
                ),
                io.Int.Input(
                    "seed",
                    default=0,
                    min=0,
                    max=MAX_SEED,
                    control_after_generate=True,
                    tooltip="Seeds the sampler's noise and DTWSR's.",
                ),
                io.Int.Input(
                    "steps",
                    default=DEFAULT_STEPS,
                    min=1,
                    max=10000,
                    tooltip="The number of steps in each stage. About denoise times the first "
                    "pass's steps is enough.",
                ),
                io.Float.Input(
                    "cfg",
                    default=7.0,
                    min=0.0,
                    max=100.0,
                    step=0.1,
                    round=0.01,
                    tooltip="Use the first pass's value: 1 for Flux and for distilled models.",
                ),
                io.Combo.Input(
                    "sampler_name",
                    options=comfy.samplers.KSampler.SAMPLERS,
                    default="euler",
                    tooltip="As in KSampler.",
                ),
                io.Combo.Input(
                    "scheduler",
                    options=comfy.samplers.KSampler.SCHEDULERS,
                    default="simple",
                    tooltip="As in KSampler. It also determines how much noise denoise adds.",
                ),
                io.Float.Input(
                    "denoise",
                    default=DEFAULT_DENOISE,
                    min=0.0,
                    max=1.0,
                    step=0.01,
                    tooltip="How much each stage redraws: 0.4 for SDXL and 0.6 for Flux in the "
                    "paper. Higher values add detail and can repeat objects. 0 only upscales.",
                ),
                io.UpscaleModel.Input(
                    "upscale_model",
                    optional=True,
                    tooltip="Upscales the image before each stage. Default: the bundled DTWSR.",
                ),
                io.Float.Input(
                    "guide_strength",
                    default=1.0,
                    min=0.0,
                    max=1.0,
                    step=0.05,
                    optional=True,
                    advanced=True,
                    tooltip="Scales the guide that keeps the composition and the colors. "
                    "0 disables it.",
                ),
            ],
            outputs=[io.Latent.Output(tooltip="The enlarged latent, for VAE Decode (Tiled).")],
        )

    @classmethod
    def execute(
        cls,
        model: Any,
        positive: Conditioning,
        negative: Conditioning,
        vae: Any,
        latent: dict[str, Any],
        scale: float,
        seed: int,
        steps: int,
        cfg: float,
        sampler_name: str,
        scheduler: str,
        denoise: float,
        upscale_model: Any | None = None,
        guide_strength: float = 1.0,
    ) -> io.NodeOutput:
        samples = _get_finished_samples(latent, model)
        validate_vae(vae, samples)
        vae_scale_factor = vae.spacial_compression_encode()
        source_size = samples.shape[-2], samples.shape[-1]
        sizes = fouriscale.get_stage_sizes(source_size, scale)
        max_side = _get_max_image_side(model, vae_scale_factor)
        if max(sizes[-1]) * vae_scale_factor > max_side:
            raise ValueError(
                f"scale {scale:g} gives {_format_size(sizes[-1], vae_scale_factor)} pixels, but "
                f"this model's limit is {max_side} a side. Lower scale."
            )
        if sizes[-1] != source_size:
            validate_conditioning(positive, sizes[-1], "positive")
            validate_conditioning(negative, sizes[-1], "negative")

        status = StatusReporter.for_current_node()
        status.report(_format_plan([source_size, *sizes], vae_scale_factor, upscale_model))
        model = _add_default_windows(model, status)
        if conditioning_size := _get_conditioning_size(model, sizes[-1]):
            positive = set_default_image_size(positive, conditioning_size)
            negative = set_default_image_size(negative, conditioning_size)
        guidance = fouriscale.CascadeGuidance(
            is_flow=isinstance(model.get_model_object("model_sampling"), CONST),
            is_sdxl=isinstance(model.model, SDXL | SDXLRefiner),
            vae_scale_factor=vae_scale_factor,
        )
        sampler = comfy.samplers.KSampler(
            model, steps, model.load_device, sampler_name, scheduler, denoise
        )
        cascade = Cascade(
            model=model,
            upscaler=PixelUpscaler(vae, upscale_model, seed),
            guidance=guidance,
            guide_strength=guide_strength,
            sigmas=sampler.sigmas,
            seed=seed,
            cfg=cfg,
            sampler_name=sampler_name,
            scheduler=scheduler,
            noise_mask=latent.get("noise_mask"),
            batch_indices=latent.get("batch_index"),
        )
        samples = cascade.run_stages(samples, positive, negative, sizes)
        return io.NodeOutput(latent | {"samples": samples})


def _get_finished_samples(latent: dict[str, Any], model: Any) -> Tensor:
    if latent["samples"].is_nested:
        raise ValueError(
            "latent has several streams, such as video and audio. Enlarge its video separately, "
            "and refine it with FouriScale Draft Guide and a sampler."
        )
    if not latent["samples"].any():
        raise ValueError(
            "latent is empty. This node enlarges a finished image: sample at the model's native "
            "size with KSampler first, and connect its output."
        )
    return get_visual_samples(latent, model, "latent")


def _get_max_image_side(model: Any, vae_scale_factor: int) -> int:
    """SD3 and SD3.5 crop their position embeddings from a table of a fixed size."""
    config = model.model.model_config.unet_config
    if table_side := config.get("pos_embed_max_size"):
        return int(table_side * config["patch_size"] * vae_scale_factor)
    return MAX_IMAGE_SIDE


def _add_default_windows(model: Any, status: StatusReporter) -> Any:
    """Return `model` with window attention, unless it has it already or cannot have it."""
    if get_window_patch(model):
        return model
    if find_window_family(model.model) is None:
        status.report(
            f"{type(model.model.model_config).__name__}: full attention, as its token layout is "
            "not known. Attention's cost grows with the square of the area."
        )
        return model
    patch_settings = get_patch_settings(model)
    native_size = patch_settings.family.native_sizes[0] if patch_settings else None
    return add_window_attention(model, status, native_size)


def _get_conditioning_size(model: Any, latent_size: fouriscale.Size) -> fouriscale.Size | None:
    """Return SDXL's training size with the image's aspect ratio, or None for other models."""
    window_patch = get_window_patch(model)
    family = fouriscale.FAMILIES.get(window_patch.family.name) if window_patch else None
    if not (window_patch and family and family.size_conditioned):
        return None
    if window_patch.family.native_size != family.native_sizes[0]:
        family = replace(family, native_sizes=(window_patch.family.native_size,))
    height, width = (fouriscale.VAE_SCALE_FACTOR * side for side in latent_size)
    return fouriscale.Plan(family, (height, width)).conditioning_size


def _format_size(size: fouriscale.Size, vae_scale_factor: int) -> str:
    return f"{size[1] * vae_scale_factor}x{size[0] * vae_scale_factor}"


def _format_plan(sizes: list[fouriscale.Size], vae_scale_factor: int, upscale_model: Any) -> str:
    source, *targets = (_format_size(size, vae_scale_factor) for size in sizes)
    if targets[-1] == source:
        return f"{source}, not enlarged"
    upscaler = "DTWSR" if upscale_model is None else "upscale_model"
    return f"{source} to {', then '.join(targets)}, upscaled with {upscaler}"
