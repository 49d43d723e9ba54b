"""DTWSR through each interface, beside other upscalers through ComfyUI's stock node."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path

import comfy.model_management
import folder_paths
import torch
from skimage import data
from torch import Tensor

from dtwsr_core import DEFAULT_DETAIL, DTWSR, PRESETS, Compute, load_bundled, upscale
from dtwsr_core.imaging.image_io import write_png
from dtwsr_core.imaging.resize import resize_bicubic
from testbed.comfyui import ROOT, execute_node

from .measure import measure_flops_and_memory, measure_seconds, print_header, print_row

MIN_TIMED_SECONDS = 4.0
FRAME_COUNTS, FRAME_SIDE = (1, 30, 300), 32

Call = Callable[[], object]


def run_benchmark(args: Namespace) -> None:
    """Print the tables for still images, video frames and the paper's model."""
    device = comfy.model_management.get_torch_device()
    report_images(args, device)
    report_frames(args.scale)
    report_paper_model(args.dtype, device)


def report_images(args: Namespace, device: torch.device) -> None:
    """Time each interface at each size. FLOPs and memory are counted at the first size only."""
    columns = "seconds", "s/MP", "speed over the first", "GFLOP", "peak MB"
    print_header("input", f"{args.scale}x by", *columns)
    for size in args.sides:
        images, times = load_photograph(*size), list[float]()
        label, megapixels = f"{size[0]}x{size[1]}", args.scale**2 * size[0] * size[1] / 1e6
        with tempfile.TemporaryDirectory() as directory:
            calls = build_calls(images, args.scale, args.peers, device)
            commands = build_commands(images, args.scale, Path(directory))
            for name, call in (calls | commands).items():
                times.append(seconds := measure_best_seconds(call))
                counts: list[object] = ["", ""]
                if size == args.sides[0] and name in calls:
                    flops, peak_bytes = measure_flops_and_memory(call)
                    counts = [flops / 1e9, peak_bytes / 1e6]
                print_row(label, name, seconds, seconds / megapixels, times[0] / seconds, *counts)


def report_frames(scale: int) -> None:
    """Time the node on batches of small frames, at the `detail` that suits video."""
    print_header(f"frames of {FRAME_SIDE}x{FRAME_SIDE}", "ms/frame", "peak MB above the output")
    for count in FRAME_COUNTS:
        frames = load_photograph(FRAME_SIDE, FRAME_SIDE).movedim(1, -1).repeat(count, 1, 1, 1)
        call = partial(execute_node, "DTWSRUpscale", image=frames, scale=float(scale), detail=0.0)
        working_bytes = measure_flops_and_memory(call)[1] - frames.nbytes * scale**2
        print_row(count, 1000 * measure_best_seconds(call) / count, working_bytes / 1e6)


def report_paper_model(dtype: torch.dtype, device: torch.device) -> None:
    """Time the paper's output size on a GPU, or one tile on a CPU, against a matrix product."""
    size, side = ((40, 40), 2048) if device.type == "cpu" else ((339, 510), 8192)
    model = DTWSR(PRESETS["general-4x"]).to(device)
    call = partial(upscale, torch.rand(1, 3, *size), 4, [model], detail=1, compute=Compute(dtype))
    flops, seconds = measure_flops_and_memory(call)[0], measure_best_seconds(call)
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    rate, peak_rate = flops / seconds, 2 * side**3 / measure_best_seconds(lambda: matrix @ matrix)
    print_header(
        "the paper's general 4x, output", "seconds", "GFLOP/s", "matrix product's", "fraction"
    )
    label = f"{4 * size[1]}x{4 * size[0]}"
    print_row(label, seconds, rate / 1e9, peak_rate / 1e9, f"{rate / peak_rate:.0%}")


def build_calls(
    images: Tensor, scale: int, baselines: list[Path], device: torch.device
) -> dict[str, Call]:
    """Return the calls that run in this process, by name, with the baselines first."""
    image, models = images.movedim(1, -1), load_bundled(scale, device)
    run_stock_node = partial(execute_node, "ImageUpscaleWithModel", image=image)
    calls: dict[str, Call] = {}
    for path in baselines:
        folder_paths.add_model_folder_path("upscale_models", str(path.absolute().parent))
        baseline = execute_node("UpscaleModelLoader", model_name=path.name)
        calls[f"{path.stem}, stock node"] = partial(run_stock_node, upscale_model=baseline)
    for detail in 0.0, DEFAULT_DETAIL, 1.0:
        calls[f"detail {detail:g}, node"] = partial(
            execute_node, "DTWSRUpscale", image=image, scale=float(scale), detail=detail
        )
    name = f"detail {DEFAULT_DETAIL:g}"
    model = execute_node("DTWSRModelLoader", model_name=f"dtwsr-{scale}x.safetensors")
    calls[f"{name}, loader and stock node"] = partial(run_stock_node, upscale_model=model)
    calls[f"{name}, library"] = partial(upscale, images, scale, models)
    return calls


def build_commands(images: Tensor, scale: int, directory: Path) -> dict[str, Call]:
    """Return a call of the command, whose time includes Python's start and the PNG codec."""
    write_png(images[0], directory / "in.png")
    command = [sys.executable, "-m", "dtwsr_core", "upscale", str(directory / "in.png")]
    command += ["-o", str(directory / "out.png"), "--scale", str(scale), "--overwrite"]
    call = partial(subprocess.run, command, cwd=ROOT, check=True, capture_output=True)
    return {f"detail {DEFAULT_DETAIL:g}, command": call}


def load_photograph(width: int, height: int) -> Tensor:
    """Return a photograph as (1, 3, height, width), in the memory order of ComfyUI's images."""
    photograph = torch.from_numpy(data.rocket()[None]).movedim(-1, 1) / 255
    return resize_bicubic(photograph, height, width).clamp(0, 1)


def measure_best_seconds(call: Call) -> float:
    """Return the shortest time of as many calls as fill `MIN_TIMED_SECONDS`."""
    times = [measure_seconds(call)]
    while sum(times) < MIN_TIMED_SECONDS:
        times.append(measure_seconds(call))
    return min(times)
