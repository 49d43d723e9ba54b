"""Adapting the first pass's CONDITIONING to a larger latent."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from comfy.ldm.flux.controlnet import ControlNetFlux
from torch import Tensor

from ..cores import fouriscale
from ..sampling.topology import iterate_control_networks

Conditioning = list[list[Any]]

FLUX_PATCH_SIZE = 2
# Edit nodes round a reference's sides to multiples of 16 or 32 pixels.
ASPECT_RATIO_TOLERANCE = 0.03
# Video conditioning that the model adds to its tokens one by one, and that ComfyUI does not resize.
FIXED_SIZE_KEYS = (
    "camera_conditions",
    "control_video",
    "keyframe_idxs",
    "minimax_keyframes",
    "pose_video_latent",
    "time_dim_concat",
    "vace_frames",
)


def validate_conditioning(conditioning: Conditioning, size: Sequence[int], input_name: str) -> None:
    """Raise ValueError if `conditioning` cannot be used after enlarging the latent to `size`."""
    networks = iterate_control_networks([[options for _, options in conditioning]])
    # ComfyUI pads a Flux ControlNet's hint to whole patches only if the hint is a latent.
    if any(side % FLUX_PATCH_SIZE for side in size) and any(
        isinstance(network, ControlNetFlux) and not network.latent_input for network in networks
    ):
        height, width = (fouriscale.VAE_SCALE_FACTOR * side for side in size)
        raise ValueError(
            f"{input_name} has an XLabs or MistoLine ControlNet, which needs sides that are "
            f"multiples of 16, but the result would be {width}x{height}. Change scale."
        )
    for _, options in conditioning:
        for key in FIXED_SIZE_KEYS:
            if options.get(key) is not None:
                raise ValueError(
                    f"{input_name} contains {key}, which fits only the first pass's size. Connect "
                    "the text encoder's output instead."
                )


def scale_conditioning(
    conditioning: Conditioning,
    source_shape: Sequence[int],
    size: Sequence[int],
    enlarge_latent: Callable[[Tensor], Tensor],
) -> Conditioning:
    """Return a copy that refers to the same parts of the image after its latent is enlarged.

    ComfyUI itself resizes percentage areas, masks and ControlNet hints. This scales absolute areas
    and GLIGEN boxes. It also enlarges reference latents with the image's aspect ratio: an edit
    model copies from them by position, and would draw a smaller one into each attention window.

    Args:
        source_shape: The latent's shape (B, C, [T,] h, w) before it is enlarged.
        size: Its (H, W) afterwards.
        enlarge_latent: Enlarges a latent of the same format to `size`.
    """
    source_height, source_width = source_shape[-2:]
    y_scale, x_scale = size[0] / source_height, size[1] / source_width

    def is_aligned(reference: Tensor) -> bool:
        return (
            reference.ndim == len(source_shape)
            and reference.shape[1] == source_shape[1]
            and math.isclose(
                reference.shape[-1] / reference.shape[-2],
                source_width / source_height,
                rel_tol=ASPECT_RATIO_TOLERANCE,
            )
        )

    def scale_box(height: int, width: int, y: int, x: int) -> tuple[int, int, int, int]:
        # Both edges are rounded, so that adjacent boxes stay adjacent.
        top, bottom = round(y * y_scale), round((y + height) * y_scale)
        left, right = round(x * x_scale), round((x + width) * x_scale)
        return bottom - top, right - left, top, left

    def scale_options(options: dict[str, Any]) -> dict[str, Any]:
        scaled = dict(options)
        if (area := options.get("area")) and area[0] != "percentage":
            scaled["area"] = scale_box(*area)
        if gligen := options.get("gligen"):
            kind, model, boxes = gligen
            scaled["gligen"] = kind, model, [(text, *scale_box(*box)) for text, *box in boxes]
        if references := options.get("reference_latents"):
            scaled["reference_latents"] = [
                enlarge_latent(reference) if is_aligned(reference) else reference
                for reference in references
            ]
        return scaled

    return [[embedding, scale_options(options)] for embedding, options in conditioning]


def set_default_image_size(conditioning: Conditioning, size: Sequence[int]) -> Conditioning:
    """Return a copy with SDXL's size conditioning at `size` (H, W), unless the user has set it."""
    defaults = {"height": size[0], "width": size[1]}
    return [[embedding, defaults | options] for embedding, options in conditioning]
