"""The `dtwsr upscale` subcommand."""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from pathlib import Path

import torch

from ..atomic_write import require_writable
from ..checkpoint import BUNDLED, load_model
from ..model.network import DTWSR
from .compute import Compute
from .pipeline import Wrap
from .scaling import plan_passes

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
WRAP_AXES: dict[str, Wrap] = {"horizontal": "x", "vertical": "y"}
# The arguments that affect an output's content, besides the model.
CONTENT_ARGUMENTS = "scale width height detail seed wrap wrap_axis precision quality keep_metadata"


def get_model_paths(model_path: Path | None, scale: float | None) -> list[Path]:
    """Return `model_path`, or else the bundled models that `scale` needs; all if it is None.

    Raises:
        ValueError: `scale` is out of range.
    """
    scales = BUNDLED if scale is None else sorted(set(plan_passes(scale, BUNDLED)))
    return [model_path] if model_path else [BUNDLED[each] for each in scales]


def load_models(paths: Iterable[Path], device: torch.device) -> list[DTWSR]:
    return [load_model(path).to(device) for path in paths]


def run_upscale(args: argparse.Namespace) -> int:
    """Upscale `args.sources` and return the exit status."""
    # These import libvips, which the other subcommands do not need.
    from ..formats.provenance import compute_digest
    from .batch import BatchSettings, run_jobs
    from .jobs import plan_jobs

    jobs, output_format = plan_jobs(args.sources, args.output, args.format)
    if args.quality and output_format.name not in ("jpeg", "webp"):
        raise ValueError(f"--quality applies to jpeg and webp; {output_format.name} is lossless.")
    require_writable(jobs[0].target)
    model_paths = get_model_paths(args.model, None if args.width or args.height else args.scale)
    models = load_models(model_paths, args.device)
    content = [getattr(args, name) for name in CONTENT_ARGUMENTS.split()]
    content += [compute_digest(path.read_bytes()) for path in model_paths]
    settings = BatchSettings(
        models=models,
        scale=args.scale,
        width=args.width,
        height=args.height,
        detail=args.detail,
        seed=args.seed,
        wrap=WRAP_AXES.get(args.wrap_axis, args.wrap),
        compute=Compute(DTYPES.get(args.precision), args.tile),
        output_format=output_format,
        quality=args.quality,
        keep_metadata=args.keep_metadata,
        overwrite=args.overwrite,
        digest=compute_digest(repr(content).encode()),
    )
    return 1 if run_jobs(jobs, settings) else 0
