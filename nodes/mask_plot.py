"""Renders the image of the LowPassMaskPreview node."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont, ImageOps
from torch import Tensor

from .cores import fouriscale

FEATURE_LEVEL = 1  # The finest filtered feature maps have 1 / 2**FEATURE_LEVEL of the latent size.
SCHEDULE_SAMPLE_COUNT = 300
MAX_GRID_INTERVALS = 5

# Layout, in pixels. The node shows the image at about 3/4 of its size, so the fonts are large.
PANEL_SIZE, GAP, CAPTION_HEIGHT, LINE_HEIGHT = 300, 16, 34, 34
WIDE_PANEL_SIZE = 3 * PANEL_SIZE + 2 * GAP, 220
TITLE_FONT_SIZE, CAPTION_FONT_SIZE, AXIS_FONT_SIZE = 28, 22, 20
PLOT_LEFT, PLOT_TOP, PLOT_RIGHT, PLOT_BOTTOM = 42, 44, 24, 38  # Margins.
LEGEND_TOP, LEGEND_SPACING = 8, 90
TICK_OFFSET = 8
LINE_WIDTHS = {"strong": 5, "mild": 2}  # Both curves stay visible where they coincide.

BACKGROUND_COLOR, PANEL_COLOR, GRID_COLOR = "#202124", "#2d2f33", "#4a4d52"
TEXT_COLOR, SUBTITLE_COLOR = "#e8eaed", "#b0b4ba"
MASK_COLORS = {"strong": "#ffa94d", "mild": "#66b3ff"}

Panel = tuple[str, Image.Image]  # (caption, image)


def render_mask_preview(
    plan: fouriscale.Plan, schedule: fouriscale.Schedule, progress: float, image: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Render the masks, their profiles and the dilation schedule as one labeled grid.

    Args:
        plan: The model family and the image size.
        schedule: The dilation schedule.
        progress: The sampling progress in [0, 1] at which the masks are computed.
        image: Optional (B, H, W, C) in [0, 1]. Adds a row with `image[0]` after each filter.

    Returns:
        The grid, float32 (H, W, 3) in [0, 1], and the frequency response of the strong mask,
        float32 (h, w) in [0, 1] with frequency 0 at the center.
    """
    padded_size = plan.padded(FEATURE_LEVEL)

    def get_conv_settings(name: str, progress: float) -> fouriscale.Variant:
        dilation = schedule.dilation(plan.scale, progress)
        return fouriscale.Variant.of(plan.family, dilation, padded_size, 1, mild=name == "mild")

    masks = {name: mask for name in MASK_COLORS if (mask := get_conv_settings(name, progress).mask)}
    responses = {
        name: torch.fft.fftshift(mask.get_response()).float() for name, mask in masks.items()
    }
    profiles = {name: gains[padded_size[0] // 2].tolist() for name, gains in responses.items()}
    positions = [index / (SCHEDULE_SAMPLE_COUNT - 1) for index in range(SCHEDULE_SAMPLE_COUNT)]
    dilations = {
        name: [get_conv_settings(name, position).dilation for position in positions]
        for name in MASK_COLORS
    }
    panels = [
        (f"{name.capitalize()} mask", _render_tensor(response[None]))
        for name, response in responses.items()
    ]
    gain_plot = _plot_curves(profiles, (PANEL_SIZE, PANEL_SIZE), 1, ("-0.5", "0", "0.5"))
    schedule_plot = _plot_curves(
        dilations, WIDE_PANEL_SIZE, plan.scale, ("0", "0.5", "1"), marker_x=progress
    )
    schedule_caption = (
        f"Dilation by progress: full effect until {schedule.hold_until:g}, "
        f"none from {schedule.end_at:g}"
    )
    rows = [[*panels, ("Gain by frequency", gain_plot)], [(schedule_caption, schedule_plot)]]
    if image is not None:
        rows.append(_render_filtered_images(image, plan.size, masks))
    subtitle = f"Masks at progress {progress:.2f}. White passes; frequency 0 is at the center."
    grid = _compose_grid(_format_title(plan), subtitle, rows)
    return torch.from_numpy(np.array(grid)) / 255, responses["strong"]


def _format_title(plan: fouriscale.Plan) -> str:
    (height, width), (native_height, native_width) = plan.size, plan.native_size
    title = f"{plan.family.name}, {width}x{height}: "
    title += f"{plan.scale}x native ({native_width}x{native_height})"
    if plan.area_ratio <= fouriscale.START_ABOVE:
        title += ", off by default"
    return title


def _render_filtered_images(
    image: Tensor, image_size: tuple[int, int], masks: Mapping[str, fouriscale.LowPassFilter]
) -> list[Panel]:
    """Resize `image[0]` to the feature map size, and show it before and after each mask."""
    stride = fouriscale.VAE_SCALE_FACTOR * 2**FEATURE_LEVEL
    height, width = (math.ceil(side / stride) for side in image_size)
    pixels = image[:1, ..., :3].movedim(-1, 1).float().cpu()
    features = F.interpolate(pixels, (height, width), mode="area")[0]
    mean = features.mean((1, 2), keepdim=True)  # The UNet normalizes features before the filter.
    return [(f"Image as {width}x{height} features", _render_tensor(features))] + [
        (f"After the {name} mask", _render_tensor(mask.apply(features - mean) + mean))
        for name, mask in masks.items()
    ]


def _render_tensor(pixels: Tensor) -> Image.Image:
    """Fit `pixels`, (1 or 3, H, W) in [0, 1], into a square panel."""
    rgb = (pixels.clamp(0, 1) * 255).round().byte().expand(3, -1, -1).movedim(0, -1)
    image = Image.fromarray(rgb.contiguous().numpy())
    return ImageOps.pad(image, (PANEL_SIZE, PANEL_SIZE), Image.Resampling.NEAREST, PANEL_COLOR)


def _plot_curves(
    curves: Mapping[str, Sequence[float]],
    size: tuple[int, int],
    y_max: int,
    x_labels: tuple[str, str, str],
    marker_x: float | None = None,
) -> Image.Image:
    """Plot each curve over x in [0, 1], with an optional vertical line at `marker_x`."""
    image = Image.new("RGB", size, PANEL_COLOR)
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(AXIS_FONT_SIZE)
    right, bottom = image.width - PLOT_RIGHT, image.height - PLOT_BOTTOM

    def to_pixel(x: float, y: float) -> tuple[float, float]:
        return PLOT_LEFT + x * (right - PLOT_LEFT), bottom - y / y_max * (bottom - PLOT_TOP)

    for y in range(0, y_max + 1, math.ceil(y_max / MAX_GRID_INTERVALS)):
        _, top = to_pixel(0, y)
        draw.line([(PLOT_LEFT, top), (right, top)], GRID_COLOR)
        draw.text((PLOT_LEFT - TICK_OFFSET, top), str(y), TEXT_COLOR, font, anchor="rm")
    for x, label in zip((0, 0.5, 1), x_labels, strict=True):
        left, _ = to_pixel(x, 0)
        draw.text((left, bottom + TICK_OFFSET), label, TEXT_COLOR, font, anchor="ma")
    if marker_x is not None:
        draw.line([to_pixel(marker_x, 0), to_pixel(marker_x, y_max)], TEXT_COLOR)
    for curve_index, (name, values) in enumerate(curves.items()):
        points = [to_pixel(index / (len(values) - 1), y) for index, y in enumerate(values)]
        draw.line(points, MASK_COLORS[name], LINE_WIDTHS[name])
        legend_left = PLOT_LEFT + LEGEND_SPACING * curve_index
        draw.text((legend_left, LEGEND_TOP), name, MASK_COLORS[name], font)
    return image


def _compose_grid(title: str, subtitle: str, rows: list[list[Panel]]) -> Image.Image:
    row_heights = [CAPTION_HEIGHT + panels[0][1].height + GAP for panels in rows]
    top = 2 * (GAP + LINE_HEIGHT)
    size = WIDE_PANEL_SIZE[0] + 2 * GAP, top + sum(row_heights)
    grid = Image.new("RGB", size, BACKGROUND_COLOR)
    draw, font = ImageDraw.Draw(grid), ImageFont.load_default(CAPTION_FONT_SIZE)
    draw.text((GAP, GAP), title, TEXT_COLOR, ImageFont.load_default(TITLE_FONT_SIZE))
    draw.text((GAP, GAP + LINE_HEIGHT), subtitle, SUBTITLE_COLOR, font)
    for panels, row_height in zip(rows, row_heights, strict=True):
        for column, (caption, panel) in enumerate(panels):
            left = GAP + column * (PANEL_SIZE + GAP)
            draw.text((left, top), caption, TEXT_COLOR, font)
            grid.paste(panel, (left, top + CAPTION_HEIGHT))
        top += row_height
    return grid
