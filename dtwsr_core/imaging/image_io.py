"""Image file discovery, and 8-bit RGB I/O through Pillow for training and evaluation."""

from __future__ import annotations

import io
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageCms, ImageOps
from PIL.ExifTags import Base
from PIL.TiffImagePlugin import TiffImageFile
from torch import Tensor

from ..atomic_write import atomic_write

SUFFIXES = frozenset(".avif .bmp .gif .jfif .jpeg .jpg .png .tga .tif .tiff .webp".split())  # noqa: SIM905
ANIMATED_FORMATS = "AVIF", "GIF", "PNG", "WEBP"
ANIMATION_MESSAGE = "it is an animation; save each frame as a separate file"
TIFF_WHITE_IS_ZERO = 0
MAX_UINT8, MAX_UINT16 = 255, 65535
STRIP_HEIGHT = 256


def find_image_files(directory: Path, suffixes: Collection[str] = SUFFIXES) -> list[Path]:
    """Return the sorted files under `directory` that have one of the lowercase `suffixes`.

    Linked directories are followed. Hidden files and directories are left out.

    Raises:
        ValueError: There is no such file.
    """
    files = _iterate_files(directory, frozenset()) if directory.is_dir() else []
    paths = sorted(path for path in files if path.suffix.lower() in suffixes)
    if not paths:
        raise ValueError(f"No images in {directory}. Expected {', '.join(sorted(SUFFIXES))} files.")
    return paths


def _iterate_files(directory: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    if (resolved := directory.resolve()) in ancestors:  # a link cycle
        return
    for path in directory.iterdir():
        if path.name.startswith("."):
            continue
        if path.is_dir():
            yield from _iterate_files(path, ancestors | {resolved})
        else:
            yield path


def decode_with_pillow(file: Image.Image) -> tuple[NDArray[Any], dict[Any, Any]]:
    """Return upright (H, W, C) uint8 or uint16 samples with 1 to 4 channels, and Pillow's `info`.

    Raises:
        ValueError: `file` is an animation, or has 32-bit samples.
    """
    if file.format in ANIMATED_FORMATS and getattr(file, "n_frames", 1) > 1:
        raise ValueError(ANIMATION_MESSAGE)
    if file.mode in ("I", "F"):
        raise ValueError("its sample type is not supported; save it as an 8-bit or 16-bit PNG")
    tags: Any = file.tag_v2 if isinstance(file, TiffImageFile) else {}
    image = ImageOps.exif_transpose(file)
    info = dict(image.info)
    if image.mode.startswith("I;16"):  # Pillow leaves these samples as the file stores them
        [bits] = tags.get(Base.BitsPerSample, [16])
        gray = (np.asarray(image) * (MAX_UINT16 / (2**bits - 1))).round().astype(np.uint16)
        is_inverted = tags.get(Base.PhotometricInterpretation) == TIFF_WHITE_IS_ZERO
        return np.atleast_3d(MAX_UINT16 - gray if is_inverted else gray), info
    if image.mode == "CMYK" and (profile := info.pop("icc_profile", None)):
        profiles = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
        image = ImageCms.buildTransform(*profiles, "CMYK", "RGB").apply(image)
    if image.mode == "La":  # premultiplied
        image = image.convert("LA")
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    image = image.convert(f"{mode}A" if image.has_transparency_data else mode)
    return np.atleast_3d(np.array(image)), info


def read_rgb(path: Path) -> Tensor:
    """Return uint8 (3, H, W) pixels, upright and with any transparency composited over white.

    Raises:
        ValueError: The file is unreadable, damaged or unsupported.
    """
    try:
        with Image.open(path) as file:
            samples, _ = decode_with_pillow(file)
    except Exception as error:  # each decoder has its own exception types
        raise ValueError(f"Cannot read {path} as an image: {error}.") from error
    pixels = torch.from_numpy(samples).movedim(-1, 0)
    if pixels.dtype == torch.uint8 and len(pixels) in (1, 3):
        return pixels.expand(3, -1, -1)
    pixels = pixels.float() / np.iinfo(samples.dtype).max
    if len(pixels) in (2, 4):
        pixels = torch.ones(()).lerp(pixels[:-1], pixels[-1:])
    return to_uint8(pixels).expand(3, -1, -1)


def write_png(pixels: Tensor, path: Path) -> None:
    """Write floats (C, H, W) in 0..1 atomically as an 8-bit PNG. C is 1 to 4."""
    with atomic_write(path) as temporary_path:
        to_pillow(to_uint8(pixels)).save(temporary_path, "PNG", compress_level=1)


def to_uint8(pixels: Tensor) -> Tensor:
    """Convert floats in 0..1 to uint8, in strips to avoid a full-size float copy."""
    strips = pixels.split(STRIP_HEIGHT, dim=-2)
    return torch.cat([(x * MAX_UINT8).round_().clamp_(0, MAX_UINT8).byte() for x in strips], -2)


def to_pillow(pixels: Tensor) -> Image.Image:
    """Convert uint8 (C, H, W) on the CPU to a Pillow image."""
    return Image.fromarray(pixels.movedim(0, -1).squeeze(-1).contiguous().numpy())


def from_pillow(image: Image.Image) -> Tensor:
    """Convert an 8-bit Pillow image to uint8 (C, H, W)."""
    return torch.from_numpy(np.atleast_3d(np.array(image))).movedim(-1, 0)
