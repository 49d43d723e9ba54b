"""Sampling the toy models through ComfyUI's nodes. Import this module after `import_comfyui`."""

from __future__ import annotations

from functools import cache
from statistics import fmean
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from comfy.controlnet import load_controlnet
from comfy.sd import load_checkpoint_guess_config
from torch import Tensor

from ..comfyui import TOY_WEIGHTS, execute_node, load_node_classes
from ..tiny_models import TOY_CONTEXT, make_prompt_embedding
from .data import (
    NATIVE_IMAGE_SIZE,
    NATIVE_LATENT_SIZE,
    SHAPES,
    compute_iou,
    detect_objects,
    get_object_masks,
)
from .vae import build_vae

SAMPLER_INPUTS = {"steps": 12, "cfg": 3.0, "sampler_name": "euler_ancestral", "scheduler": "simple"}
NATIVE_SIZE_INPUTS = {"native_width": NATIVE_IMAGE_SIZE, "native_height": NATIVE_IMAGE_SIZE}
MIN_KEPT_IOU = 0.75


@cache
def load_model() -> Any:
    """Return the toy UNet as a MODEL."""
    load_node_classes()
    return load_checkpoint_guess_config(str(TOY_WEIGHTS / "toy_unet.safetensors"), False, False)[0]


def apply_patch(mode: str = "faithful", **inputs: Any) -> Any:
    """Return the toy UNet with FouriScaleModelPatch applied."""
    inputs = NATIVE_SIZE_INPUTS | inputs
    return execute_node("FouriScaleModelPatch", model=load_model(), mode=mode, **inputs)


def get_prompted_shapes(count: int) -> list[str]:
    """Return the prompt of each item in a batch of `count`. The prompts cycle through `SHAPES`."""
    return [SHAPES[index % len(SHAPES)] for index in range(count)]


def make_empty_latents(count: int, scale: int) -> Tensor:
    return torch.zeros(count, 4, NATIVE_LATENT_SIZE * scale, NATIVE_LATENT_SIZE * scale)


def encode_prompts(count: int) -> tuple[Any, Any]:
    """Return the positive and negative CONDITIONING for a batch of `count`."""
    embeddings = [make_prompt_embedding(shape, TOY_CONTEXT) for shape in get_prompted_shapes(count)]
    return [[torch.cat(embeddings), {}]], [[make_prompt_embedding("", TOY_CONTEXT), {}]]


def sample_latents(
    model: Any, latents: Tensor, hints: Tensor | None = None, strength: float = 1.0, **inputs: Any
) -> Tensor:
    """Run KSampler with the prompts of `get_prompted_shapes`.

    Args:
        model: A toy MODEL.
        latents: (B, 4, H, W) initial latents. Each item gets independent noise.
        hints: (B, 8H, 8W) silhouettes in 0..1 for the toy ControlNet, or None for no ControlNet.
        strength: The ControlNet's strength.
        **inputs: KSampler inputs that override `SAMPLER_INPUTS`.

    Returns:
        The sampled latents (B, 4, H, W).
    """
    positive, negative = encode_prompts(len(latents))
    if hints is not None:
        positive, negative = execute_node(
            "ControlNetApplyAdvanced",
            positive=positive,
            negative=negative,
            control_net=load_controlnet(str(TOY_WEIGHTS / "toy_controlnet.safetensors")),
            strength=strength,
            image=hints[..., None].expand(-1, -1, -1, 3),
        )
    with torch.inference_mode():
        result = execute_node(
            "KSampler",
            model=model,
            positive=positive,
            negative=negative,
            latent_image={"samples": latents},
            **SAMPLER_INPUTS | inputs,
        )
    return torch.as_tensor(result["samples"])


def run_cascade(model: Any, drafts: Tensor, scale: float, **inputs: Any) -> Tensor:
    """Run FouriScaleHiresSampler on `drafts`, with the toy's cfg and native size.

    The node's defaults apply to all other inputs that `inputs` does not set.
    """
    positive, negative = encode_prompts(len(drafts))
    result = execute_node(
        "FouriScaleHiresSampler",
        model=execute_node("FouriScaleWindowAttention", model=model, **NATIVE_SIZE_INPUTS),
        positive=positive,
        negative=negative,
        vae=build_vae(),
        latent={"samples": drafts},
        scale=scale,
        **{"cfg": SAMPLER_INPUTS["cfg"]} | inputs,
    )
    return torch.as_tensor(result["samples"])


class SampleCounts(NamedTuple):
    single_object: int
    correct_shape: int  # a single object, with the prompted shape


def count_correct_samples(latents: Tensor) -> SampleCounts:
    """Score square latents (B, 4, H, H) against the prompts of `get_prompted_shapes`."""
    pairs = zip(map(detect_objects, latents), get_prompted_shapes(len(latents)), strict=True)
    matches = [
        detection.shape == shape for detection, shape in pairs if detection.object_count == 1
    ]
    return SampleCounts(len(matches), matches.count(True))


class DraftScores(NamedTuple):
    kept_object: int  # as many objects as in the draft, at an IoU of `MIN_KEPT_IOU` or more
    kept_shape: int  # of those, the ones whose largest object has the shape of the draft's
    mean_iou: float


def compare_with_drafts(results: Tensor, drafts: Tensor) -> DraftScores:
    """Score square latents (B, 4, H, H) against their drafts, upscaled bicubically."""
    upscaled = F.interpolate(drafts, results.shape[-2:], mode="bicubic")
    ious = list(map(compute_iou, get_object_masks(results), get_object_masks(upscaled)))
    detections = zip(map(detect_objects, results), map(detect_objects, upscaled), ious, strict=True)
    shape_matches = [
        result.shape == draft.shape
        for result, draft, iou in detections
        if result.object_count == draft.object_count and iou >= MIN_KEPT_IOU
    ]
    return DraftScores(len(shape_matches), shape_matches.count(True), fmean(ious))
