"""Full-width models with random weights, and single steps of them through ComfyUI's sampler."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import comfy.model_management
import comfy.ops
import comfy.supported_models
import torch
from comfy.model_patcher import ModelPatcher
from torch import Tensor

from testbed.comfyui import execute_node
from testbed.seeded_tensors import make_normal
from testbed.tiny_models import CLIP_TOKEN_COUNT, POOLED_DIM
from testbed.topologies import FULL_WIDTH

from .measure import measure_flops_and_memory, measure_seconds
from .methods import apply_method, make_reference

STEP_COUNT = 50
DEEP_SHRINK_END = 0.35  # the default end_percent of PatchModelAddDownscale
PHASE_MARGIN = 0.01  # how far after the start of a phase its step is measured, in progress
UNLIMITED_MEMORY_BYTES = 1e15  # makes ComfyUI put all conditionings in one batch
NATIVE_SIDES = {"sd15": 512, "sdxl": 1024, "flux": 1024}
CONFIG_CLASS_NAMES = {"sd15": "SD15", "sdxl": "SDXL", "flux": "Flux"}
FLUX_TEXT_TOKEN_COUNT = 512
CFG_SCALE = 7.0
WEIGHT_BOUND = 0.02


def is_unet_case(name: str) -> bool:
    return not name.startswith("flux")


def build_random_model(family: str, dtype: torch.dtype, device: torch.device) -> Any:
    """Return a full-width ComfyUI `BaseModel` with uniform random weights."""
    config_class = getattr(comfy.supported_models, CONFIG_CLASS_NAMES[family])
    config = config_class(copy.deepcopy(FULL_WIDTH[family]))
    config.set_inference_dtype(dtype, None)
    model = config.get_model({}, device=device)
    for parameter in model.diffusion_model.parameters():
        parameter.uniform_(-WEIGHT_BOUND, WEIGHT_BOUND)
    return model


@contextmanager
def use_meta_device(model: Any) -> Iterator[None]:
    """Run the network on the meta device: the same operators and shapes, with no arithmetic."""
    forward = model.diffusion_model.forward

    def forward_on_meta(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        def move_to_meta(value: Any) -> Any:
            return value.to("meta") if isinstance(value, Tensor) else value

        meta_kwargs = {name: move_to_meta(value) for name, value in kwargs.items()}
        forward(*map(move_to_meta, (x, *args)), **meta_kwargs)
        return torch.zeros_like(x)

    def are_equal(first: Tensor, second: Tensor) -> bool:
        """With real values, chunks are equal before cross-attention unless the model takes `y`."""
        return not model.adm_channels if first.is_meta else first.equal(second)

    def compute_attention(*args: Any, **_: Any) -> Tensor:
        """Use the fused kernel. The meta device would otherwise allocate the full score matrix."""
        return torch.as_tensor(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*args)[0])

    with (
        patch.object(model.diffusion_model, "forward", forward_on_meta),
        patch.object(comfy.ops, "scaled_dot_product_attention", compute_attention),
        patch.object(comfy.model_management, "load_models_gpu"),
        patch.object(torch, "equal", are_equal),
    ):
        yield


class BenchmarkCase:
    """A model and a square image size, given as "family:side" with the side in pixels."""

    def __init__(self, name: str, dtype: torch.dtype, device: torch.device) -> None:
        family, side = name.split(":")
        self.side, self.native_side = int(side), NATIVE_SIDES[family]
        model = build_random_model(family, dtype, device)
        load_device = torch.device("cpu") if device.type == "meta" else device
        self.patcher = ModelPatcher(model, load_device, load_device)
        if is_unet_case(name):
            self.cfg = CFG_SCALE
            context_shape = 1, CLIP_TOKEN_COUNT, FULL_WIDTH[family]["context_dim"]
        else:
            self.cfg = 1.0  # guidance is distilled
            context_shape = 1, FLUX_TEXT_TOKEN_COUNT, FULL_WIDTH[family]["context_in_dim"]
        self.conditioning = {
            role: [
                [make_normal(role, context_shape), {"pooled_output": torch.zeros(1, POOLED_DIM)}]
            ]
            for role in ("positive", "negative")
        }
        self.reference = make_reference(
            self.side, self.native_side, family == "sdxl", self.conditioning["negative"][0][0]
        )

    def get_phases(self, method: str) -> list[tuple[float, float]]:
        """Return (progress, step count) for each range of steps that have the same cost."""
        boundaries = {"plain": [], "deep-shrink": [DEEP_SHRINK_END]}.get(
            method, [self.reference.end]
        )
        spans = zip([0, *boundaries], [*boundaries, 1], strict=True)
        return [(start + PHASE_MARGIN, STEP_COUNT * (stop - start)) for start, stop in spans]

    def run_step(self, method: str, progress: float, side: int | None = None) -> None:
        """Run one sampler step at `progress` in [0, 1]. `side` replaces the case's image size."""
        side = side or self.side
        sigma = self.patcher.model.model_sampling.percent_to_sigma(progress)
        with (
            apply_method(method, self.patcher, self.reference) as model,
            patch.object(ModelPatcher, "get_free_memory", return_value=UNLIMITED_MEMORY_BYTES),
        ):
            execute_node(
                "SamplerCustom",
                model=model,
                cfg=self.cfg,
                sampler=execute_node("KSamplerSelect", sampler_name="euler"),
                sigmas=torch.tensor([sigma, 0]),
                latent_image=execute_node("EmptyLatentImage", width=side, height=side),
                **self.conditioning,
            )

    def count_step(self, method: str, progress: float, side: int | None = None) -> tuple[int, int]:
        """Return the FLOPs and the peak tensor bytes of `run_step` on the meta device."""
        with use_meta_device(self.patcher.model):
            return measure_flops_and_memory(partial(self.run_step, method, progress, side))

    def count_run(self, method: str) -> tuple[float, int]:
        """Return the FLOPs and the peak tensor bytes of `STEP_COUNT` steps on the meta device."""
        total_flops, peak_bytes = 0.0, 0
        for progress, step_count in self.get_phases(method):
            flops, size = self.count_step(method, progress)
            total_flops, peak_bytes = total_flops + flops * step_count, max(peak_bytes, size)
        return total_flops, peak_bytes

    def time_run(self, method: str) -> float:
        """Return the seconds of `STEP_COUNT` steps, extrapolated from one step of each phase."""
        return sum(
            measure_seconds(partial(self.run_step, method, progress)) * step_count
            for progress, step_count in self.get_phases(method)
        )
