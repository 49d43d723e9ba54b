"""Print tables of time, FLOPs and peak memory, or of the toy model's layout scores."""

from __future__ import annotations

import argparse
import platform
from importlib import import_module
from pathlib import Path

import torch

from dtwsr_core.inference.command import DTYPES
from testbed.comfyui import import_comfyui, load_node_classes

PARTS = ["fouriscale", "windows", "dtwsr", "layout"]
UNET_CASES = ["sd15:1024", "sd15:2048", "sdxl:2048", "sdxl:4096"]
CASES = [*UNET_CASES, "flux:2048", "flux:4096"]


def parse_size(text: str) -> tuple[int, int]:
    """Parse "WIDTHxHEIGHT", or one number for a square."""
    width, _, height = text.partition("x")
    return int(width), int(height or width)


def main() -> None:
    cuda = torch.cuda.is_available()
    parser = argparse.ArgumentParser("python scripts/run.py benchmarks", description=__doc__)
    parser.add_argument(
        "parts",
        nargs="*",
        default=PARTS[:-1],
        help=f"any of {', '.join(PARTS)}; default: all but {PARTS[-1]}",
    )
    parser.add_argument("--precision", choices=DTYPES, default="fp16" if cuda else "fp32")
    parser.add_argument(
        "--cases", nargs="+", choices=CASES, default=CASES, help="cases whose FLOPs are counted"
    )
    parser.add_argument(
        "--timed",
        nargs="*",
        choices=CASES,
        default=UNET_CASES if cuda else CASES[:1],
        help="cases to time",
    )
    parser.add_argument("--methods", nargs="+", help="methods to time; default: all")
    parser.add_argument(
        "--sides",
        type=parse_size,
        nargs="+",
        default=[(128, 128), (512, 512)],
        help="DTWSR input sizes in pixels, such as 128 or 200x232",
    )
    parser.add_argument("--scale", type=int, choices=[2, 4], default=4, help="upscaling factor")
    parser.add_argument(
        "--peers", type=Path, nargs="+", default=[], help="baseline models that spandrel loads"
    )
    parser.add_argument(
        "--checkpoint", type=Path, help="also render a same-seed comparison grid with this"
    )
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"unknown parts: {', '.join(unknown)}")
    args.dtype = DTYPES[args.precision]

    import_comfyui(gpu=cuda)
    load_node_classes()
    device = torch.cuda.get_device_name() if cuda else f"{platform.machine()} CPU"
    print(
        f"{device}, {torch.get_num_threads()} threads, torch {torch.__version__}, {args.precision}"
    )
    with torch.inference_mode():
        for part in [*args.parts, "comparison_grid"] if args.checkpoint else args.parts:
            import_module(f".{part}", __package__).run_benchmark(args)


if __name__ == "__main__":
    main()
