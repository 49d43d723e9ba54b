"""The `dtwsr eval` subcommand."""

from __future__ import annotations

import argparse
from functools import partial

from ..inference.command import get_model_paths, load_models
from ..inference.pipeline import upscale
from .evaluate import (
    evaluate_methods,
    format_score_table,
    load_spandrel_method,
    make_bicubic_method,
)


def run_eval(args: argparse.Namespace) -> int:
    """Print a score table for each of `args.directories` and return the exit status."""
    models = load_models(get_model_paths(args.model, args.scale), args.device)
    methods = {"bicubic": make_bicubic_method(args.scale)}
    for detail in args.detail:
        methods[f"DTWSR detail {detail:g}"] = partial(
            upscale, scale=args.scale, models=models, detail=detail
        )
    for path in args.peers:
        methods[path.stem] = load_spandrel_method(path, args.scale, args.device)
    compute_lpips = patch_features = None
    if args.lpips:
        # These require torchvision, which is optional.
        from .lpips import LPIPS
        from .patch_features import PatchFeatures

        compute_lpips = LPIPS().to(args.device).compute_scores
        patch_features = PatchFeatures().to(args.device)
    for directory in args.directories:
        scores = evaluate_methods(
            directory, args.scale, methods, args.jpeg, compute_lpips, patch_features
        )
        print(f"{directory}, {args.scale}x\n{format_score_table(scores)}\n", flush=True)
    return 0
