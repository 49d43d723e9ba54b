"""An image grid of every method on one seed, from a real checkpoint, for visual comparison.

The methods and their settings are those of the Compare template.
"""

from __future__ import annotations

from argparse import Namespace
from typing import Any

import folder_paths
from PIL import Image

from dtwsr_core.imaging.image_io import to_pillow, to_uint8
from testbed.comfyui import execute_node
from testbed.demo import OUTPUT_DIRECTORY, PROMPT
from testbed.image_grid import render_image_grid

SCALE = 2
CFG = 7.0
SAMPLER_NAME = "euler_ancestral"
SCHEDULER = "ddim_uniform"
HIRES_FIX_DENOISE = 0.5  # as in ComfyUI's two-pass example


def sample_methods(model: Any, clip: Any, vae: Any, native: int, steps: int) -> dict[str, Any]:
    """Return each method's LATENT at `SCALE` times `native` pixels. Patches use their defaults."""
    shared_inputs = {
        "positive": execute_node("CLIPTextEncode", clip=clip, text=PROMPT),
        "negative": execute_node("CLIPTextEncode", clip=clip, text=""),
        "cfg": CFG,
        "sampler_name": SAMPLER_NAME,
    }

    def run_ksampler(model: Any, latent: Any, denoise: float = 1.0) -> Any:
        inputs = {"steps": steps, "scheduler": SCHEDULER, "denoise": denoise}
        return execute_node("KSampler", model=model, latent_image=latent, **shared_inputs, **inputs)

    def apply_patch(node_id: str, **inputs: Any) -> Any:
        return execute_node(
            node_id, model=model, native_width=native, native_height=native, **inputs
        )

    empty = execute_node("EmptyLatentImage", width=SCALE * native, height=SCALE * native)
    draft = run_ksampler(model, execute_node("EmptyLatentImage", width=native, height=native))
    upscaled = execute_node("LatentUpscaleBy", samples=draft, scale_by=SCALE)
    return {
        "Plain": run_ksampler(model, empty),
        "Deep Shrink": run_ksampler(execute_node("PatchModelAddDownscale", model=model), empty),
        **{
            f"FouriScale {mode}": run_ksampler(
                apply_patch("FouriScaleModelPatch", mode=mode), empty
            )
            for mode in ("faithful", "fast")
        },
        "Hires fix": run_ksampler(model, upscaled, HIRES_FIX_DENOISE),
        "Hires Sampler": execute_node(
            "FouriScaleHiresSampler",
            model=apply_patch("FouriScaleWindowAttention"),
            vae=vae,
            latent=draft,
            scale=SCALE,
            **shared_inputs,
        ),
    }


def decode_image(vae: Any, latent: Any) -> Image.Image:
    [image] = execute_node("VAEDecodeTiled", vae=vae, samples=latent)
    return to_pillow(to_uint8(image.movedim(-1, 0).cpu()))


def run_benchmark(args: Namespace, steps: int = 30, native: int | None = None) -> None:
    """Save the grid for the SD1.5 or SDXL file `args.checkpoint`, and print its path."""
    folder_paths.add_model_folder_path("checkpoints", str(args.checkpoint.absolute().parent), True)
    model, clip, vae = execute_node("CheckpointLoaderSimple", ckpt_name=args.checkpoint.name)
    is_sdxl = model.model.adm_channels > 0
    latents = sample_methods(model, clip, vae, native or (1024 if is_sdxl else 512), steps)
    columns = {method: [decode_image(vae, latent)] for method, latent in latents.items()}
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    render_image_grid(columns).save(OUTPUT_DIRECTORY / "methods.png")
    print(OUTPUT_DIRECTORY / "methods.png")
