"""Window attention against plain steps, and the whole cascade against one-pass sampling."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise
from typing import NamedTuple

import comfy.model_management
import torch
from comfy.ldm.modules.diffusionmodules.model import Decoder, Encoder

from fouriscale_core import VAE_SCALE_FACTOR, get_stage_sizes
from testbed.comfyui import execute_node
from testbed.seeded_tensors import make_normal

from .measure import measure_flops_and_memory, measure_seconds, print_header, print_row
from .methods import AUTHORS
from .sampling_case import STEP_COUNT, BenchmarkCase, is_unet_case


class StepCounts(NamedTuple):
    first_pass: int
    stage: int


# ScaleDiff's settings. A UNet's stage has FouriScaleHiresSampler's default step count.
UNET_STEP_COUNTS = StepCounts(STEP_COUNT, 20)
FLUX_STEP_COUNTS = StepCounts(30, 18)
PROGRESS = 0.7  # of the measured step; it only affects the offset of a transformer's blocks
DTWSR_SAMPLE_SIDE = 128
VAE_ARGUMENTS = {
    "ch": 128,
    "ch_mult": [1, 2, 4, 4],
    "num_res_blocks": 2,
    "attn_resolutions": [],
    "in_channels": 3,
    "out_ch": 3,
    "resolution": 256,
}


@dataclass(frozen=True)
class StepCosts:
    area_ratio: float  # of the case's image to the native one
    native_flops: int
    plain_flops: int
    plain_peak_bytes: int
    windowed_flops: int
    windowed_peak_bytes: int

    @property
    def flops_per_pixel_ratio(self) -> float:
        """The FLOPs for each pixel with windows, over those at native size."""
        return self.windowed_flops / (self.native_flops * self.area_ratio)


def count_steps(case: BenchmarkCase) -> StepCosts:
    return StepCosts(
        (case.side / case.native_side) ** 2,
        case.count_step("plain", PROGRESS, case.native_side)[0],
        *case.count_step("plain", PROGRESS),
        *case.count_step("windows", PROGRESS),
    )


def get_stage_sides(case: BenchmarkCase) -> list[int]:
    """Return the image's side after each stage of FouriScaleHiresSampler, in pixels."""
    latent_side = case.native_side // VAE_SCALE_FACTOR
    sizes = get_stage_sizes((latent_side, latent_side), case.side / case.native_side)
    return [height * VAE_SCALE_FACTOR for height, _ in sizes]


def count_cascade(case: BenchmarkCase, costs: StepCosts, step_counts: StepCounts) -> int:
    """Return the diffusion model's FLOPs for the first pass and all stages."""
    *earlier_sides, _ = get_stage_sides(case)
    earlier_flops = sum(case.count_step("windows", PROGRESS, side)[0] for side in earlier_sides)
    stage_flops = step_counts.stage * (earlier_flops + costs.windowed_flops)
    return step_counts.first_pass * costs.native_flops + stage_flops


def count_vae(case: BenchmarkCase) -> int:
    """Return the FLOPs of untiled decoding before each stage's upscaler and encoding after it."""
    channel_count = case.patcher.model.latent_format.latent_channels

    def run_vae() -> None:
        with torch.device("meta"):
            decoder = Decoder(**VAE_ARGUMENTS, z_channels=channel_count)
            encoder = Encoder(**VAE_ARGUMENTS, z_channels=channel_count)
            for source_side, side in pairwise([case.native_side, *get_stage_sides(case)]):
                decoder(torch.empty(1, channel_count, *[source_side // VAE_SCALE_FACTOR] * 2))
                encoder(torch.empty(1, 3, side, side))

    return measure_flops_and_memory(run_vae)[0]


@cache
def count_dtwsr_per_pixel() -> float:
    """Return the FLOPs of a 2x upscale for each input pixel, without the overlap of tiles."""
    image = make_normal("image", (1, DTWSR_SAMPLE_SIDE, DTWSR_SAMPLE_SIDE, 3)).sigmoid()
    flops, _ = measure_flops_and_memory(
        partial(execute_node, "DTWSRUpscale", image=image, scale=2.0)
    )
    return flops / DTWSR_SAMPLE_SIDE**2


def time_steps(name: str, dtype: torch.dtype) -> list[float]:
    """Return the seconds of a plain step, those of a windowed step, and their ratio."""
    case = BenchmarkCase(name, dtype, comfy.model_management.get_torch_device())
    steps = [partial(case.run_step, method, PROGRESS) for method in ("plain", "windows")]
    if torch.cuda.is_available():
        for step in steps:
            step()  # warm-up: kernels load on first use
    plain_seconds, windowed_seconds = map(measure_seconds, steps)
    return [plain_seconds, windowed_seconds, plain_seconds / windowed_seconds]


def run_benchmark(args: Namespace) -> None:
    cases = {name: BenchmarkCase(name, args.dtype, torch.device("meta")) for name in args.cases}
    step_costs = {}
    print_header(
        "one step",
        *(f"TFLOP, {method}" for method in ("native", "plain", "windows")),
        "FLOPs per pixel over native",
        *(
            f"{unit}, {method}"
            for unit in ("peak GB", "seconds")
            for method in ("plain", "windows")
        ),
        "speedup",
    )
    for name, case in cases.items():
        costs = step_costs[name] = count_steps(case)
        print_row(
            name,
            *(
                flops / 1e12
                for flops in (costs.native_flops, costs.plain_flops, costs.windowed_flops)
            ),
            costs.flops_per_pixel_ratio,
            costs.plain_peak_bytes / 1e9,
            costs.windowed_peak_bytes / 1e9,
            *(time_steps(name, args.dtype) if name in args.timed else ["", "", ""]),
        )

    print_header(
        "whole image",
        "one-pass method",
        "its TFLOP",
        "cascade's TFLOP",
        "FLOP reduction",
        "VAE's TFLOP",
        "DTWSR's TFLOP",
    )
    for name, case in cases.items():
        if is_unet_case(name):
            step_counts, baseline = UNET_STEP_COUNTS, AUTHORS
            baseline_flops, _ = case.count_run(AUTHORS)
        else:
            step_counts, baseline = FLUX_STEP_COUNTS, "plain"
            baseline_flops = step_counts.first_pass * step_costs[name].plain_flops
        cascade_flops = count_cascade(case, step_costs[name], step_counts)
        source_sides = [case.native_side, *get_stage_sides(case)[:-1]]
        print_row(
            name,
            baseline,
            baseline_flops / 1e12,
            cascade_flops / 1e12,
            baseline_flops / cascade_flops,
            count_vae(case) / 1e12,
            count_dtwsr_per_pixel() * sum(side**2 for side in source_sides) / 1e12,
        )
