"""DTWSRUpscale, and the function that other nodes call to upscale an IMAGE."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from comfy import memory_management, model_management
from comfy.utils import ProgressBar
from comfy_api.latest import io
from torch import Tensor

from .common import MAX_SEED
from .cores import dtwsr
from .upscale_models import (
    AUTO,
    find_model_files,
    get_cached_patchers,
    get_model_fingerprint,
    select_compute,
)

WORKING_MEMORY_BYTES = 2 << 30  # requested from ComfyUI; with less, the tiles get smaller
PROGRESS_TICKS = 1000
MAX_OUTPUT_SIDE = 32768
WRAP_AXES: dict[str, dtwsr.Wrap] = {"off": False, "horizontal": "x", "vertical": "y"}

DETAIL_INPUT = io.Float.Input(
    "detail",
    default=dtwsr.DEFAULT_DETAIL,
    min=0.0,
    max=1.0,
    step=0.05,
    tooltip="0: the first estimate, which is the smoothest, most faithful and fastest. 1: the "
    "last diffusion step's, with the most added texture. Other values blend the two.",
)
SEED_INPUT = io.Int.Input(
    "seed",
    default=0,
    min=0,
    max=MAX_SEED,
    control_after_generate=io.ControlAfterGenerate.fixed,
    tooltip="Changes only the finest texture.",
)


def _make_size_input(name: str, other_name: str) -> io.Input:
    return io.Int.Input(
        name,
        default=0,
        min=0,
        max=MAX_OUTPUT_SIDE,
        optional=True,
        tooltip=f"Output {name} in pixels, instead of scale; 0 is off. The aspect ratio is kept: "
        f"if {other_name} is set too, the image fits inside both.",
    )


class DTWSRUpscale(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DTWSRUpscale",
            display_name="DTWSR Upscale",
            category="image/upscaling",
            description="Upscales an image or video frames with a small, mostly convolutional "
            "diffusion model. The models are bundled, so it needs no loader and no download.",
            search_aliases=["upscale", "super resolution", "enlarge", "esrgan"],
            inputs=[
                io.Image.Input("image", tooltip="RGB, RGBA or gray; one image or a batch."),
                io.Combo.Input(
                    "model_name",
                    options=[AUTO, *find_model_files()],
                    tooltip="auto selects the bundled model for the scale. Your own models go in "
                    "models/dtwsr.",
                ),
                io.Float.Input(
                    "scale",
                    default=2.0,
                    min=1.0,
                    max=8.0,
                    step=0.05,
                    tooltip="2 and 4 are native. Other values run the next larger model and "
                    "downscale the result; above 4 takes two passes.",
                ),
                DETAIL_INPUT,
                SEED_INPUT,
                io.Boolean.Input(
                    "wrap", default=False, tooltip="Keeps a texture seamless on both axes."
                ),
                io.Mask.Input(
                    "mask",
                    optional=True,
                    tooltip="Load Image's transparency, or any mask. It is upscaled to match.",
                ),
                io.Int.Input(
                    "tile",
                    default=0,
                    min=0,
                    max=4096,
                    step=16,
                    optional=True,
                    advanced=True,
                    tooltip="Tile size in input pixels. 0 selects it from the available memory.",
                ),
                _make_size_input("width", "height"),
                _make_size_input("height", "width"),
                io.Combo.Input(
                    "wrap_axis",
                    options=list(WRAP_AXES),
                    default="off",
                    optional=True,
                    tooltip="Keeps only one axis seamless, and overrides wrap. horizontal joins "
                    "the left and right edges, as in a 360-degree panorama.",
                ),
            ],
            outputs=[
                io.Image.Output(tooltip="With the input's channels."),
                io.Mask.Output(tooltip="The upscaled mask, or else the image's transparency."),
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, model_name: str | None = None, **_: Any) -> int:
        return get_model_fingerprint(model_name)

    @classmethod
    def execute(
        cls,
        image: Tensor,
        model_name: str,
        scale: float,
        detail: float,
        seed: int,
        wrap: bool,
        mask: Tensor | None = None,
        tile: int = 0,
        width: int = 0,
        height: int = 0,
        wrap_axis: str = "off",
    ) -> io.NodeOutput:
        dtwsr.validate_images(image)
        if mask is not None:
            mask = mask.reshape(-1, 1, *mask.shape[-2:])
            if len(mask) <= len(image) and not mask.any():  # Load Image's 64x64 zeros mean no mask
                mask = None
        outputs = _upscale_image_and_mask(
            image,
            mask,
            dtwsr.resolve_scale(image.shape[1:3], scale, width, height),
            model_name,
            tile=tile,
            progress=_make_progress_bar(),
            detail=detail,
            seed=seed,
            wrap=WRAP_AXES[wrap_axis] or wrap,
        )
        return io.NodeOutput(*outputs)


def upscale_image(
    image: Tensor,
    scale: float,
    *,
    model_name: str = AUTO,
    detail: float = dtwsr.DEFAULT_DETAIL,
    seed: int = 0,
    wrap: dtwsr.Wrap = False,
    progress: Callable[[float], None] | None = None,
) -> Tensor:
    """Upscale an IMAGE (B, H, W, C) as the node does. Each side becomes round(side * scale).

    `progress` is called with a fraction that rises to 1. The default shows a progress bar.
    """
    progress = progress or _make_progress_bar()
    return _upscale_image_and_mask(
        image,
        None,
        scale,
        model_name,
        tile=0,
        progress=progress,
        detail=detail,
        seed=seed,
        wrap=wrap,
    )[0]


def _upscale_image_and_mask(
    image: Tensor,
    masks: Tensor | None,
    scale: float,
    model_name: str,
    *,
    detail: float,
    seed: int,
    wrap: dtwsr.Wrap,
    tile: int,
    progress: Callable[[float], None],
) -> tuple[Tensor, Tensor]:
    """Return the IMAGE and the MASK, on ComfyUI's intermediate device and in its dtype."""
    patchers = get_cached_patchers(model_name, scale)
    model_management.load_models_gpu(
        patchers, memory_required=WORKING_MEMORY_BYTES, force_full_load=True
    )
    models = [patcher.model for patcher in patchers]
    device, dtype = model_management.intermediate_device(), model_management.intermediate_dtype()
    count, height, width, channels = image.shape
    count = count if masks is None else max(count, len(masks))
    has_mask = masks is not None or channels not in (1, 3)

    shape = count, channels + 1 if has_mask else channels, height, width
    sample_bytes = dtype.itemsize if device.type == "cpu" else 0
    compute = select_compute(patchers[0].load_device, tile)
    _reserve_ram(dtwsr.estimate_ram_bytes(shape, scale, models, sample_bytes, detail, compute))
    mask_shape = count, *dtwsr.get_output_size((height, width), scale)
    output = torch.empty(*mask_shape, channels, device=device, dtype=dtype)
    output_mask = _allocate_zeros(mask_shape, device, dtype)

    def report_progress(fraction: float) -> None:
        model_management.throw_exception_if_processing_interrupted()
        progress(fraction)

    def iterate_copies() -> Iterator[tuple[Tensor, Tensor]]:
        for index, block in dtwsr.iterate_upscaled_blocks(
            image.movedim(-1, 1),
            scale,
            models,
            masks=masks,
            detail=detail,
            seed=seed,
            wrap=wrap,
            compute=compute,
            progress=report_progress,
        ):
            yield output.movedim(-1, 1)[index], block[:, :channels]
            if has_mask:
                yield output_mask[:, None][index], 1 - block[:, -1:]

    dtwsr.copy_blocks(iterate_copies())
    return output, output_mask


def _make_progress_bar() -> Callable[[float], None]:
    bar = ProgressBar(PROGRESS_TICKS)
    return lambda fraction: bar.update_absolute(round(fraction * PROGRESS_TICKS))


def _reserve_ram(byte_count: int) -> None:
    """Make ComfyUI release cached outputs, then pinned weights, until `byte_count` is available."""
    if (shortfall := byte_count - dtwsr.get_available_ram_bytes()) > 0:
        # The target is in ComfyUI's own measure, which in 0.30 ignores container limits.
        available = model_management.get_free_memory(torch.device("cpu"))
        memory_management.extra_ram_release(available + shortfall)
    if (shortfall := byte_count - dtwsr.get_available_ram_bytes()) > 0:
        model_management.free_pins(shortfall)
    dtwsr.require_ram(byte_count)


def _allocate_zeros(shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return zeros that, on the CPU, take no RAM until they are written."""
    if device.type != "cpu":
        return torch.zeros(shape, device=device, dtype=dtype)
    return torch.from_numpy(np.zeros(shape, f"int{8 * dtype.itemsize}")).view(dtype)
