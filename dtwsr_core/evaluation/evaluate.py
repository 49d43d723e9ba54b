"""Scoring of upscaling methods on a directory of ground-truth images."""

from __future__ import annotations

import io
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import fmean

import torch
from PIL import Image
from torch import Tensor

from ..imaging.color import quantize_8bit
from ..imaging.image_io import find_image_files, from_pillow, read_rgb, to_pillow, to_uint8
from ..imaging.resize import resize_with_padding
from .metrics import (
    FeatureMoments,
    compute_frechet_distance,
    compute_lr_consistency_error,
    compute_psnr,
    compute_ssim,
)

# Maps (1, 3, H, W) floats in 0..1 on the CPU to (1, 3, H * scale, W * scale) on the CPU.
Method = Callable[[Tensor], Tensor]
MIN_SCORED_SIZE = 16  # pixels per side: SSIM's window and VGG16's four poolings must fit


def make_bicubic_method(scale: int) -> Method:
    return lambda inputs: resize_with_padding(
        inputs, inputs.shape[-2] * scale, inputs.shape[-1] * scale
    )


def load_spandrel_method(path: Path, scale: int, device: torch.device) -> Method:
    """Load a baseline model with spandrel.

    Raises:
        ValueError: `path` is not a safetensors file of an image model with this `scale`.
    """
    import spandrel

    if path.suffix.lower() != ".safetensors":
        raise ValueError(
            f"{path} is not a .safetensors file, and pickles are never loaded. Convert it."
        )
    try:
        model = spandrel.ModelLoader(device).load_from_file(path).eval()
    except Exception as error:
        raise ValueError(f"spandrel cannot load {path}: {error!r}. Check the file.") from error
    if not isinstance(model, spandrel.ImageModelDescriptor) or model.scale != scale:
        raise ValueError(f"{path} is a {model.scale}x model; run it with --scale {model.scale}.")
    return lambda inputs: model(inputs.to(device)).cpu()


def make_pair(path: Path, scale: int, jpeg_quality: int | None) -> tuple[Tensor, Tensor]:
    """Return the (input, target) pair for an image file, each (1, 3, H, W) in 0..1.

    The target is the image cropped to a multiple of `scale`. The input is the target downscaled
    by bicubic interpolation, quantized to 8 bits and, if `jpeg_quality` is set, JPEG-compressed.

    Raises:
        ValueError: The file is unreadable or too small to score.
    """
    image = read_rgb(path)[None] / 255
    height, width = (side // scale for side in image.shape[-2:])
    if (min(height, width) - 2) * scale < MIN_SCORED_SIZE:
        raise ValueError(f"{path} is too small to score at {scale}x. Remove it from the directory.")
    target = image[..., : height * scale, : width * scale]
    inputs = quantize_8bit(resize_with_padding(target, height, width))
    if jpeg_quality:
        file = io.BytesIO()
        to_pillow(to_uint8(inputs[0])).save(file, "JPEG", quality=jpeg_quality)
        inputs = from_pillow(Image.open(file))[None] / 255
    return inputs, target


@torch.no_grad()
def evaluate_methods(
    directory: Path,
    scale: int,
    methods: Mapping[str, Method],
    jpeg_quality: int | None = None,
    compute_lpips: Callable[[list[Tensor], Tensor], list[float]] | None = None,
    extract_patch_features: Callable[[Tensor], Tensor] | None = None,
) -> dict[str, dict[str, float]]:
    """Return `{method name: {metric name: mean over the images in directory}}`.

    PSNR and SSIM are computed on luma, without `scale` pixels at each border. The Frechet
    distance is not a mean: it compares all the outputs' patch features with all the targets'.
    """
    scores: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in methods}
    target_moments, output_moments = FeatureMoments(), {name: FeatureMoments() for name in methods}
    interior = ..., slice(scale, -scale), slice(scale, -scale)
    for path in find_image_files(directory):
        inputs, target = make_pair(path, scale, jpeg_quality)
        outputs = [quantize_8bit(method(inputs)) for method in methods.values()]
        lpips_scores = compute_lpips(outputs, target) if compute_lpips else []
        if extract_patch_features:
            target_moments.add_features(extract_patch_features(target))
            for moments, output in zip(output_moments.values(), outputs, strict=True):
                moments.add_features(extract_patch_features(output))
        for index, (name, output) in enumerate(zip(methods, outputs, strict=True)):
            scores[name]["PSNR"].append(compute_psnr(output[interior], target[interior]))
            scores[name]["SSIM"].append(compute_ssim(output[interior], target[interior]))
            if lpips_scores:
                scores[name]["LPIPS"].append(lpips_scores[index])
            scores[name]["input error"].append(compute_lr_consistency_error(output, inputs))
    if extract_patch_features:
        for name, moments in output_moments.items():
            scores[name]["Frechet"].append(compute_frechet_distance(moments, target_moments))
    return {
        name: {metric: fmean(values) for metric, values in metrics.items()}
        for name, metrics in scores.items()
    }


def format_score_table(scores: Mapping[str, Mapping[str, float]]) -> str:
    """Format the result of `evaluate_methods` with one row per method."""
    name_width = max(map(len, scores))
    lines = [" " * name_width + "".join(f"{metric:>13}" for metric in next(iter(scores.values())))]
    for name, metrics in scores.items():
        lines.append(name.ljust(name_width) + "".join(f"{x:13.3f}" for x in metrics.values()))
    return "\n".join(lines)
