"""Layout scores of each method on the toy models: object count, shape and IoU."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import dataclass
from itertools import product
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from testbed.comfyui import execute_node, load_node_classes
from testbed.reference import ReferenceFouriScale
from testbed.tiny_models import TOY_CONTEXT, make_prompt_embedding
from testbed.toy import sampling as toy
from testbed.toy.data import (
    NATIVE_IMAGE_SIZE,
    VAE_SCALE_FACTOR,
    compute_mean_iou,
    detect_objects,
    get_object_masks,
    render_silhouette,
    sample_placements,
)
from testbed.toy.flux import load_flux

from .measure import print_header, print_row
from .methods import apply_method, make_reference

SAMPLE_COUNT = 48
SMALL_SAMPLE_COUNT = 12
STEPS = 8


def make_toy_reference(scale: int) -> ReferenceFouriScale:
    negative = make_prompt_embedding("", TOY_CONTEXT)
    return make_reference(NATIVE_IMAGE_SIZE * scale, NATIVE_IMAGE_SIZE, False, negative)


def print_method_table() -> None:
    print_header("scale", "method", f"one object, of {SAMPLE_COUNT}", "and the correct shape")
    for scale, method in product((2, 3, 4), ("faithful", "fast", "deep-shrink")):
        latents = toy.make_empty_latents(SAMPLE_COUNT, scale)
        with apply_method(method, toy.load_model(), make_toy_reference(scale)) as model:
            results = toy.sample_latents(model, latents, steps=STEPS)
        print_row(scale, method, *toy.count_correct_samples(results))


@dataclass
class AblatedFouriScale(ReferenceFouriScale):
    """Independent dilation and filter cutoff, with the strong filter on both branches."""

    initial_dilation: int = 1
    initial_downscale_factor: int = 1  # 1 disables the filter

    def apply_model(self, apply: Any, call: dict[str, Any]) -> Tensor:
        self.set_noise_level(call["timestep"])
        self.fade_weight = (self.step_dilation - 1) / (self.scale - 1)
        self.step_dilation = 1 + (self.initial_dilation - 1) * self.fade_weight
        self.mild_rows = [False] * len(call["input"])
        return torch.as_tensor(apply(call["input"], call["timestep"], **call["c"]))

    def apply_low_pass(self, x: Tensor, level: int, factor: float, mild: bool) -> Tensor:
        if self.initial_downscale_factor == 1:
            return x
        faded_factor = 1 + (self.initial_downscale_factor - 1) * self.fade_weight
        ablated_factor = max(factor / self.step_dilation * faded_factor, 1)
        return super().apply_low_pass(x, level, ablated_factor, mild)


def print_ablation_table(scale: int = 3) -> None:
    """Repeat the supplement's Table 4: vary the dilation with no filter, then the mask size."""
    print_header(
        f"dilation, at {scale}x",
        "mask",
        f"one object, of {SMALL_SAMPLE_COUNT}",
        "and the correct shape",
        "area fraction",
    )
    base, latents = make_toy_reference(scale), toy.make_empty_latents(SMALL_SAMPLE_COUNT, scale)
    for dilation, downscale_factor in (1, 1), (2, 1), (3, 1), (5, 1), (3, 2), (3, 3), (3, 5):
        ablated = AblatedFouriScale(
            base.size,
            base.native,
            base.negative,
            base.hold,
            base.end,
            initial_dilation=dilation,
            initial_downscale_factor=downscale_factor,
        )
        with ablated.patch_model(toy.load_model()) as model:
            results = toy.sample_latents(model, latents, steps=STEPS)
        print_row(
            dilation,
            f"1/{downscale_factor}" if downscale_factor > 1 else "none",
            *toy.count_correct_samples(results),
            fmean(detect_objects(result).area_fraction for result in results),
        )


def print_controlnet_table() -> None:
    print_header("scale", "strength", "IoU with the hint: ControlNet patched", "unpatched")
    centers, areas = sample_placements(SMALL_SAMPLE_COUNT, torch.Generator().manual_seed(0))
    shapes = toy.get_prompted_shapes(SMALL_SAMPLE_COUNT)
    for scale, strength in product((2, 3), (1.0, 0.25)):
        hints = torch.cat(
            [
                render_silhouette(shape, NATIVE_IMAGE_SIZE * scale, center[None], area[None])
                for shape, center, area in zip(shapes, centers, areas, strict=True)
            ]
        )
        expected_masks = F.avg_pool2d(hints, VAE_SCALE_FACTOR) > 0.5
        latents, ious = toy.make_empty_latents(SMALL_SAMPLE_COUNT, scale), []
        for patch_controlnet in True, False:
            model = toy.apply_patch(patch_controlnet=patch_controlnet)
            results = toy.sample_latents(model, latents, hints, strength, steps=STEPS)
            ious.append(compute_mean_iou(get_object_masks(results), expected_masks))
        print_row(scale, strength, *ious)


def print_draft_guide_table() -> None:
    print_header("scale", "IoU with the draft at denoise 0.8: guided", "unguided")
    drafts = toy.sample_latents(toy.load_model(), toy.make_empty_latents(SMALL_SAMPLE_COUNT, 1))
    unguided = toy.apply_patch()
    guided = execute_node("FouriScaleDraftGuide", model=unguided, draft={"samples": drafts})
    for scale in 2, 3:
        upscaled = F.interpolate(drafts, scale_factor=scale, mode="bicubic")
        results = [
            toy.sample_latents(model, upscaled, seed=1, denoise=0.8, steps=STEPS)
            for model in (guided, unguided)
        ]
        print_row(scale, *(toy.compare_with_drafts(each, drafts).mean_iou for each in results))


def print_cascade_table() -> None:
    """Compare the cascade with KSampler passes over the upscaled latent, at equal settings."""
    print_header(
        "model",
        "scale",
        "method",
        f"draft's object kept, of {SAMPLE_COUNT}",
        "and its shape",
        "IoU with the draft",
    )
    defaults = load_node_classes()["FouriScaleHiresSampler"].INPUT_TYPES()["required"]
    shared_inputs = {"seed": 1, "steps": STEPS} | {
        name: defaults[name][1]["default"] for name in ("sampler_name", "scheduler", "denoise")
    }
    for name, model, cfg in ("UNet", toy.load_model(), 3.0), ("Flux", load_flux(), 1.0):
        inputs: dict[str, Any] = shared_inputs | {"cfg": cfg}
        drafts = toy.sample_latents(model, toy.make_empty_latents(SAMPLE_COUNT, 1))
        cascaded = staged = drafts
        for scale in 2, 4:
            cascaded = toy.run_cascade(model, cascaded, 2, **inputs)  # 4x is two stages of 2x.
            print_row(name, scale, "cascade", *toy.compare_with_drafts(cascaded, drafts))
            staged = run_plain_pass(model, staged, 2, inputs)
            print_row(name, scale, "plain, in stages", *toy.compare_with_drafts(staged, drafts))
        direct = run_plain_pass(model, drafts, 4, inputs)
        print_row(name, 4, "plain, in one pass", *toy.compare_with_drafts(direct, drafts))


def run_plain_pass(model: Any, latents: Tensor, scale: int, inputs: dict[str, Any]) -> Tensor:
    upscaled = F.interpolate(latents, scale_factor=scale, mode="bicubic")
    return toy.sample_latents(model, upscaled, **inputs)


def run_benchmark(args: Namespace) -> None:
    toy.load_model().model.diffusion_model.to(args.dtype).dtype = args.dtype
    print_controlnet_table()
    print_draft_guide_table()
    print_cascade_table()
    print_method_table()
    print_ablation_table()
