"""The argument parser and the entry point of the `dtwsr` command."""

from __future__ import annotations

import argparse
import io
import sys
from pathlib import Path

import torch

from .checkpoint import BUNDLED, describe_model, resolve_model_path
from .evaluation.command import run_eval
from .formats.output_formats import OUTPUT_FORMATS, find_output_format
from .inference.command import DTYPES, WRAP_AXES, run_upscale
from .inference.pipeline import DEFAULT_DETAIL
from .training.commands import add_training_commands

DEVICE_TYPES = "cuda", "xpu", "mps", "cpu"  # in order of preference
EXIT_INTERRUPTED = 130


def parse_fraction(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError(f"{text} is not from 0 to 1")
    return float(text)


def parse_size(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text} is not a whole number of pixels")
    return int(text)


def parse_quality(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= 100):
        raise argparse.ArgumentTypeError(f"{text} is not a whole number from 1 to 100")
    return int(text)


def parse_format(text: str) -> str:
    """Accept a format's suffixes too, such as JPG and .tif."""
    output_format = find_output_format(f".{text.removeprefix('.')}")
    return output_format.name if output_format else text


def parse_device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise argparse.ArgumentTypeError(f"{name} cannot be used; try cpu. ({error})") from error


def _add_upscale_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run_upscale)
    parser.add_argument("sources", type=Path, nargs="+", help="image files and directories")
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("upscaled"), help="a directory, or one image file"
    )
    parser.add_argument("--scale", type=float, default=4.0, help="1 to 16; default: 4")
    parser.add_argument(
        "--width", type=parse_size, default=0, help="in output pixels; overrides --scale"
    )
    parser.add_argument(
        "--height", type=parse_size, default=0, help="with --width, the output fits inside both"
    )
    parser.add_argument(
        "--detail", type=parse_fraction, default=DEFAULT_DETAIL, help="0 (highest PSNR) to 1"
    )
    parser.add_argument("--seed", type=int, default=0, help="affects only the finest texture")
    parser.add_argument("--wrap", action="store_true", help="keep a texture tileable")
    parser.add_argument(
        "--wrap-axis",
        choices=WRAP_AXES,
        help="wrap one axis only; horizontal joins the left and right edges of a panorama",
    )
    parser.add_argument(
        "--format",
        type=parse_format,
        choices=OUTPUT_FORMATS,
        help="default: the suffix of --output, or png",
    )
    parser.add_argument(
        "--quality", type=parse_quality, help="1 to 100; default: 95 for jpeg, lossless for webp"
    )
    parser.add_argument(
        "--no-metadata",
        dest="keep_metadata",
        action="store_false",
        help="leave out the input's workflow, text, EXIF and XMP",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace existing outputs")
    parser.add_argument(
        "--tile", type=parse_size, default=0, help="in input pixels; default: automatic"
    )
    parser.add_argument("--precision", choices=DTYPES, help="default: fp16 on CUDA, else fp32")


def _add_eval_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run_eval)
    parser.add_argument("directories", type=Path, nargs="+", help="of ground-truth images")
    parser.add_argument("--scale", type=int, default=4)
    parser.add_argument("--detail", type=parse_fraction, nargs="+", default=[0.0, 1.0])
    parser.add_argument(
        "--peers", type=Path, nargs="+", default=[], help="baseline models that spandrel loads"
    )
    parser.add_argument(
        "--jpeg", type=parse_quality, metavar="QUALITY", help="compress the inputs first"
    )
    parser.add_argument(
        "--no-lpips",
        dest="lpips",
        action="store_false",
        help="skip LPIPS and the Frechet distance, which download their networks on first use",
    )


def _run_info(args: argparse.Namespace) -> int:
    for path in args.models or BUNDLED.values():
        print(describe_model(path))
    return 0


def build_parser() -> argparse.ArgumentParser:
    """Return the parser. Each subcommand sets `run`, which maps the arguments to an exit status."""
    device_parser = argparse.ArgumentParser(add_help=False)
    device_parser.add_argument(
        "--device",
        type=parse_device,
        default=next(name for name in DEVICE_TYPES if getattr(torch, name).is_available()),
        help="cpu, cuda, mps...",
    )
    model_parser = argparse.ArgumentParser(add_help=False, parents=[device_parser])
    model_parser.add_argument(
        "--model", type=resolve_model_path, help="a checkpoint; default: the bundled models"
    )

    parser = argparse.ArgumentParser("dtwsr", description="Upscale images with DTWSR.")
    commands = parser.add_subparsers(required=True)
    _add_upscale_arguments(
        commands.add_parser("upscale", parents=[model_parser], help="upscale files and directories")
    )
    _add_eval_arguments(
        commands.add_parser("eval", parents=[model_parser], help="score models on test images")
    )
    info_parser = commands.add_parser("info", help="describe checkpoints; default: the bundled")
    info_parser.set_defaults(run=_run_info)
    info_parser.add_argument("models", type=resolve_model_path, nargs="*")
    add_training_commands(commands, device_parser)
    return parser


def main(argv: list[str] | None = None) -> int:
    """Run the command and return its exit status. Expected errors are printed to stderr."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may not cover every file name
        sys.stdout.reconfigure(errors="backslashreplace")
    args = build_parser().parse_args(argv)
    try:
        return int(args.run(args))
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except ModuleNotFoundError as error:
        message = f'{error.name} is missing. In the repository, run: pip install ".[train,eval]"'
    except (ValueError, OSError) as error:
        message = str(error)
    print(f"dtwsr: {message}", file=sys.stderr)
    return 1
