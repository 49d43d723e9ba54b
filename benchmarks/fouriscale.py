"""FouriScale against the reference implementation, on full-width UNets with random weights."""

from __future__ import annotations

from argparse import Namespace

import comfy.model_management
import torch

from .measure import print_header, print_row
from .methods import AUTHORS, METHODS
from .sampling_case import PHASE_MARGIN, STEP_COUNT, BenchmarkCase, is_unet_case


def run_benchmark(args: Namespace) -> None:
    print_header(
        "case",
        "method",
        f"TFLOP, {STEP_COUNT} steps",
        "FLOP reduction",
        "peak GB",
        "seconds",
        "speedup",
    )
    for name in filter(is_unet_case, args.cases):
        meta_case = BenchmarkCase(name, args.dtype, torch.device("meta"))
        timed_case = None
        if name in args.timed:
            timed_case = BenchmarkCase(name, args.dtype, comfy.model_management.get_torch_device())
            if torch.cuda.is_available():
                for method in METHODS:
                    timed_case.run_step(method, PHASE_MARGIN)  # warm-up: kernels load on first use
        flops, seconds = {}, {}
        for method in METHODS:
            flops[method], peak_bytes = meta_case.count_run(method)
            timing: list[object] = ["", ""]
            if timed_case and method in (AUTHORS, *(args.methods or METHODS)):
                seconds[method] = timed_case.time_run(method)
                timing = [seconds[method], seconds[AUTHORS] / seconds[method]]
            reduction = flops[AUTHORS] / flops[method]
            print_row(name, method, flops[method] / 1e12, reduction, peak_bytes / 1e9, *timing)
