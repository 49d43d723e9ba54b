"""Labeled image grids for the demo and the benchmarks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from PIL import Image, ImageDraw, ImageFont

GAP, LABEL_HEIGHT, LABEL_TOP, FONT_SIZE = 6, 28, 5, 16  # In pixels.


def render_image_grid(columns: Mapping[str, Sequence[Image.Image]]) -> Image.Image:
    """Return an RGB grid with one labeled column for each entry of `columns`.

    Every cell has the size of the largest image. Smaller images are aligned to its top left.
    """
    images = [image for column in columns.values() for image in column]
    cell_width = max(image.width for image in images) + GAP
    cell_height = max(image.height for image in images) + GAP
    row_count = max(map(len, columns.values()))
    size = len(columns) * cell_width + GAP, row_count * cell_height + LABEL_HEIGHT
    grid = Image.new("RGB", size, "white")
    draw, font = ImageDraw.Draw(grid), ImageFont.load_default(FONT_SIZE)
    for column_index, (label, column) in enumerate(columns.items()):
        left = GAP + column_index * cell_width
        draw.text((left, LABEL_TOP), label, "black", font)
        for row_index, image in enumerate(column):
            grid.paste(image, (left, LABEL_HEIGHT + row_index * cell_height))
    return grid
