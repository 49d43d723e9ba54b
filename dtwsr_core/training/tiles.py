"""Cuts large images into tiles, which decode faster and fit on a GPU in greater variety."""

from __future__ import annotations

import logging
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from PIL import Image, ImageFilter, ImageOps, ImageStat
from tqdm import tqdm

from ..atomic_write import atomic_write
from ..imaging.image_io import find_image_files, read_rgb, to_pillow
from .run_directory import is_run_sample

MIN_TILE_SIZE = 16
MIN_EDGE_STRENGTH = 1.0  # mean response of an edge filter, in 8-bit levels

logger = logging.getLogger(__name__)


def write_tiles(source: Path, output_directory: Path, tile_size: int, shorter_side: int) -> int:
    """Write the textured tiles of each image under `source` as PNG files, and return their count.

    Args:
        source: A directory of images. Its subdirectories are mirrored.
        output_directory: A new or empty directory.
        tile_size: The side of a tile, in pixels.
        shorter_side: Larger images are first downscaled to this shorter side, which removes much of
            their noise, blur and JPEG artifacts. 0 keeps their size.

    Raises:
        ValueError: A size is invalid, `output_directory` is not empty, or no image gives a tile.
    """
    if tile_size < MIN_TILE_SIZE or (shorter_side and shorter_side < tile_size):
        raise ValueError(
            f"--size={tile_size} must be {MIN_TILE_SIZE} or more, and "
            f"--shorter-side={shorter_side} must be 0 or at least --size."
        )
    paths = [path for path in find_image_files(source) if not is_run_sample(path)]
    output_directory.mkdir(parents=True, exist_ok=True)
    if any(output_directory.iterdir()):
        raise ValueError(f"{output_directory} is not empty. Choose another output directory.")

    def write_image_tiles(path: Path) -> int:
        try:
            image = to_pillow(read_rgb(path))
        except ValueError as error:
            logger.warning("%s It is skipped.", error)
            return 0
        if not (tiles := _cut_tiles(image, tile_size, shorter_side)):
            logger.warning("%s is flat or under %d px. It is skipped.", path, tile_size)
        for index, tile in enumerate(tiles):
            # The source's suffix stays in the name, so that a.jpg and a.png do not collide.
            tile_path = output_directory / f"{path.relative_to(source)}.{index}.png"
            with atomic_write(tile_path) as temporary_path:
                tile.save(temporary_path, "PNG", compress_level=1)
        return len(tiles)

    with ThreadPoolExecutor(torch.get_num_threads()) as executor:
        count: int = sum(tqdm(executor.map(write_image_tiles, paths), total=len(paths)))
    if not count:
        raise ValueError(f"No image in {source} gives a tile: see the warnings above.")
    return count


def _cut_tiles(image: Image.Image, tile_size: int, shorter_side: int) -> list[Image.Image]:
    if 0 < shorter_side < min(image.size):
        width, height = (round(side * shorter_side / min(image.size)) for side in image.size)
        image = image.resize((width, height), Image.Resampling.LANCZOS)
    if min(image.size) < tile_size:
        return []
    lefts, tops = (_get_tile_starts(length, tile_size) for length in image.size)
    tiles = [image.crop((x, y, x + tile_size, y + tile_size)) for y in tops for x in lefts]
    return [tile for tile in tiles if _compute_edge_strength(tile) >= MIN_EDGE_STRENGTH]


def _get_tile_starts(length: int, tile_size: int) -> list[int]:
    """Return evenly spaced starts. A remainder of over half a tile adds an overlapping tile."""
    count = math.ceil(length / tile_size - 0.5)
    return torch.linspace(0, length - tile_size, count).round().long().tolist()


def _compute_edge_strength(tile: Image.Image) -> float:
    edges = tile.convert("L").filter(ImageFilter.FIND_EDGES)
    return ImageStat.Stat(ImageOps.crop(edges, 1)).mean[0]  # the filter copies the border
