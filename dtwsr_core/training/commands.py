"""The `dtwsr train` and `dtwsr tiles` subcommands."""

from __future__ import annotations

import argparse
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from ..checkpoint import resolve_model_path
from ..config import PRESETS
from .execution import Backend
from .loop import RunOptions, train_models
from .overrides import FINE_TUNE, WIDE, resolve_settings
from .recipe import RECIPES
from .tiles import write_tiles

CUDA_WORKER_COUNT = 4


def _run_train(args: argparse.Namespace) -> int:
    is_cuda = args.device.type == "cuda"
    can_compile = is_cuda and find_spec("triton") is not None  # torch for Windows has no Triton
    default_worker_count = CUDA_WORKER_COUNT if is_cuda else 0
    options = RunOptions(
        image_directory=args.images,
        output_directory=args.output,
        backend=Backend(
            args.device,
            bf16=is_cuda if args.precision is None else args.precision == "bf16",
            compile=can_compile if args.compile is None else args.compile,
        ),
        steps=args.steps,
        minutes=args.minutes,
        init=args.init,
        seed=args.seed,
        workers=default_worker_count if args.workers is None else args.workers,
        save_minutes=args.save_minutes,
    )
    settings = resolve_settings(args.output, args.preset, args.init, args.recipe, dict(args.set))
    try:
        train_models(settings, options)
    except torch.OutOfMemoryError as error:
        raise ValueError(
            f"{args.device} ran out of memory. Lower batch or view with --set."
        ) from error
    return 0


def _run_tiles(args: argparse.Namespace) -> int:
    count = write_tiles(args.images, args.output, args.size, args.shorter_side)
    print(f"Wrote {count} tiles to {args.output}.")
    return 0


def parse_override(text: str) -> tuple[str, str]:
    name, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"{text} is not NAME=VALUE")
    return name, value


def add_training_commands(commands: Any, device_parser: argparse.ArgumentParser) -> None:
    train = commands.add_parser("train", parents=[device_parser], help="train or fine-tune a model")
    train.set_defaults(run=_run_train)
    train.add_argument("images", type=Path, help="a directory of sharp images")
    train.add_argument("-o", "--output", type=Path, required=True, help="a run here is resumed")
    budget = train.add_mutually_exclusive_group(required=True)
    budget.add_argument("--steps", type=int, help="iterations, over all phases")
    budget.add_argument("--minutes", type=float, help="training time, over all phases")
    train.add_argument("--preset", choices=[WIDE, *PRESETS], help="default: that of --init")
    train.add_argument("--init", type=resolve_model_path, help="dtwsr-2x, dtwsr-4x or a checkpoint")
    train.add_argument(
        "--recipe",
        choices=[WIDE, FINE_TUNE, *RECIPES],
        help="default: the preset's, or fine-tune without a preset",
    )
    train.add_argument(
        "--set",
        type=parse_override,
        nargs="+",
        action="extend",
        default=[],
        metavar="[PHASE.]NAME=VALUE",
        help="override settings; see docs/training-settings.md",
    )
    train.add_argument("--precision", choices=["fp32", "bf16"], help="default: bf16 on CUDA")
    train.add_argument(
        "--compile",
        action=argparse.BooleanOptionalAction,
        help="use torch.compile and CUDA graphs; default: on CUDA with Triton",
    )
    train.add_argument(
        "--workers",
        type=int,
        help="loader processes, for images that do not fit on the device; default: 4 on CUDA",
    )
    train.add_argument("--save-minutes", type=float, default=5.0, help="time between saves")
    train.add_argument("--seed", type=int, help="default: the stored run's, or 0")

    tiles = commands.add_parser("tiles", help="cut large images into training tiles")
    tiles.set_defaults(run=_run_tiles)
    tiles.add_argument("images", type=Path, help="a directory of images")
    tiles.add_argument("-o", "--output", type=Path, required=True, help="a new or empty directory")
    tiles.add_argument("--size", type=int, default=384, help="side of a tile; default: 384")
    tiles.add_argument(
        "--shorter-side",
        type=int,
        default=1024,
        help="downscale larger images to this first; 0 does not; default: 1024",
    )
