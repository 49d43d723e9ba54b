"""Run the nodes in a real ComfyUI server, and write images to output/."""

from __future__ import annotations

import argparse
import json
import tempfile
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image
from safetensors import SafetensorError, safe_open
from skimage import data

from .comfyui import ROOT, TOY_WEIGHTS
from .image_grid import render_image_grid
from .server import Graph, Server, start_server
from .toy.data import NATIVE_IMAGE_SIZE, SHAPES

OUTPUT_DIRECTORY = ROOT / "output"
PROMPT = "a photograph of one red fox sitting in a snowy forest, soft light"
PHOTO_FILE_NAME = "example.png"  # The name that the templates load.
JOB_TIMEOUT_SECONDS = 24 * 3600  # A real checkpoint takes hours on a CPU.
HIRES_DENOISE = 0.4


@dataclass(frozen=True)
class DemoConfig:
    checkpoint: Path
    native_size: int
    scale: int = 2
    prompts: tuple[str, ...] = (PROMPT,)
    steps: int = 30
    cfg: float = 7.0


TOY_CONFIG = DemoConfig(
    TOY_WEIGHTS / "toy_unet.safetensors",
    NATIVE_IMAGE_SIZE,
    scale=3,
    prompts=SHAPES,
    steps=12,
    cfg=3.0,
)


def parse_checkpoint(path: str) -> DemoConfig:
    try:
        with safe_open(path, "pt") as file:
            is_sdxl = any("label_emb" in name for name in file.offset_keys())
    except (OSError, SafetensorError) as error:
        raise argparse.ArgumentTypeError(
            f"{path} is not a .safetensors checkpoint: {error}"
        ) from error
    return DemoConfig(Path(path).absolute(), native_size=1024 if is_sdxl else 512)


def render_sampling_demo(server: Server, config: DemoConfig) -> Image.Image:
    """Return a grid with one row for each prompt and one column for each sampling method."""
    graph = Graph()
    model, clip, vae = graph.add_node("CheckpointLoaderSimple", ckpt_name=config.checkpoint.name)
    if config is TOY_CONFIG:
        vae = graph.add_node("ToyVAELoader")[0]
    native = {"native_width": config.native_size, "native_height": config.native_size}
    patched_model = graph.add_node("FouriScaleModelPatch", model=model, mode="faithful", **native)[
        0
    ]
    windowed_model = graph.add_node("FouriScaleWindowAttention", model=model, **native)[0]
    native_latent, target_latent = (
        graph.add_node("EmptyLatentImage", width=size, height=size, batch_size=1)[0]
        for size in (config.native_size, config.scale * config.native_size)
    )
    for seed, prompt in enumerate(config.prompts):
        inputs = {
            "model": model,
            "positive": graph.add_node("CLIPTextEncode", clip=clip, text=prompt)[0],
            "negative": graph.add_node("CLIPTextEncode", clip=clip, text="")[0],
            "seed": seed,
            "steps": config.steps,
            "cfg": config.cfg,
            "sampler_name": "euler_ancestral",
            "scheduler": "ddim_uniform",
            "denoise": 1.0,
        }
        patch_inputs = inputs | {"model": patched_model}
        hires_inputs = inputs | {
            "model": windowed_model,
            "steps": int(HIRES_DENOISE * config.steps),
            "scheduler": "simple",
            "denoise": HIRES_DENOISE,
        }
        first_pass = graph.add_node("KSampler", latent_image=native_latent, **inputs)
        for latent, *_ in (
            graph.add_node("KSampler", latent_image=target_latent, **inputs),
            graph.add_node("KSampler", latent_image=target_latent, **patch_inputs),
            first_pass,
            graph.add_node(
                "FouriScaleHiresSampler",
                latent=first_pass[0],
                vae=vae,
                scale=config.scale,
                **hires_inputs,
            ),
        ):
            image = graph.add_node("VAEDecode", samples=latent, vae=vae)[0]
            graph.add_node("PreviewImage", images=image)
    images = server.generate_images(graph, JOB_TIMEOUT_SECONDS)
    labels = "Plain", "Model Patch", "Native size", "Then Hires Sampler"
    return render_image_grid({label: images[i :: len(labels)] for i, label in enumerate(labels)})


def render_upscaling_demo(server: Server, photo: Image.Image) -> Image.Image:
    """Return a grid of `photo`, which is the server's `PHOTO_FILE_NAME`, and its 4x upscales."""
    graph = Graph()
    image = graph.add_node("LoadImage", image=PHOTO_FILE_NAME)[0]
    inputs = {"image": image, "model_name": "auto", "scale": 4.0, "seed": 0, "wrap": False}
    for detail in 0.0, 1.0:
        upscaled = graph.add_node("DTWSRUpscale", detail=detail, **inputs)[0]
        graph.add_node("PreviewImage", images=upscaled)
    detail_0, detail_1 = server.generate_images(graph)
    return render_image_grid(
        {
            "Input (photo: SpaceX, public domain)": [photo],
            "Lanczos 4x": [photo.resize(detail_0.size, Image.Resampling.LANCZOS)],
            "DTWSR 4x, detail 0": [detail_0],
            "DTWSR 4x, detail 1": [detail_1],
        }
    )


def render_mask_demo(server: Server) -> Image.Image:
    graph = Graph()
    image = graph.add_node("LoadImage", image=PHOTO_FILE_NAME)[0]
    graph.add_node(
        "LowPassMaskPreview", family="SD1.5", width=2048, height=1368, progress=0.2, image=image
    )
    return server.generate_images(graph)[0]


def save_image(image: Image.Image, name: str) -> None:
    path = OUTPUT_DIRECTORY / f"demo_{name}.png"
    image.save(path)
    print(path, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python scripts/run.py demo", description=__doc__)
    parser.add_argument(
        "checkpoint",
        nargs="?",
        type=parse_checkpoint,
        default=TOY_CONFIG,
        help="SD1.5 or SDXL; default: the toy UNet",
    )
    parser.add_argument("--serve", action="store_true", help="keep the server running")
    args = parser.parse_args()
    config: DemoConfig = args.checkpoint
    # Workflows saved in the browser must persist after the base directory is deleted.
    user_directory = OUTPUT_DIRECTORY / "user"
    user_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as directory:
        base_directory = Path(directory)
        (base_directory / "input").mkdir()
        photo = Image.fromarray(data.rocket()[:424]).resize((320, 212), Image.Resampling.LANCZOS)
        photo.save(base_directory / "input" / PHOTO_FILE_NAME)
        paths_file = base_directory / "paths.yaml"
        paths_file.write_text(json.dumps({"demo": {"checkpoints": str(config.checkpoint.parent)}}))
        options = ["--extra-model-paths-config", str(paths_file)]
        options += ["--output-directory", str(OUTPUT_DIRECTORY)]
        options += ["--user-directory", str(user_directory)]
        if not torch.accelerator.is_available():
            options.append("--cpu")
        print("Starting ComfyUI...", flush=True)
        with start_server(base_directory, *options) as server:
            print(f"Running workflows at {server.url}", flush=True)
            save_image(render_sampling_demo(server, config), "fouriscale")
            save_image(render_upscaling_demo(server, photo), "dtwsr")
            save_image(render_mask_demo(server), "masks")
            if args.serve:
                print(f"Open {server.url}. Ctrl+C stops the server.", flush=True)
                with suppress(KeyboardInterrupt):
                    threading.Event().wait()


if __name__ == "__main__":
    main()
