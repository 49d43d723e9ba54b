"""Decoding of image files to upright gray or RGB samples at their own depth, with metadata."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pyvips

from ..imaging.image_io import ANIMATION_MESSAGE
from . import png_chunks, tiff_tags
from .color_tags import COLOR_CHUNK_TYPES
from .decode_heif import is_heif, load_heif
from .decode_tiff import load_tiff
from .loaders import LoadedImage, apply_orientation, load_with_pillow, load_with_vips
from .metadata import ImageFile, parse_exif, read_generation_text
from .vips import describe_error, get_field

# Camera raw files are TIFF containers whose first image is only a preview.
RAW_SUFFIXES = {".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".pef", ".raf", ".rw2", ".srw"}
VIPS_SIGNATURES = b"\xff\xd8", b"RIFF", b"GIF8"  # JPEG, WebP and GIF
ICC_COLOR_SPACE = slice(16, 20)


def decode_image(path: Path) -> ImageFile:
    """Decode a still image as a viewer shows it. The content decides the format.

    Raises:
        ValueError: The file is damaged or unsupported. The message names the cause.
        OSError: The file cannot be read.
    """
    if path.suffix.lower() in RAW_SUFFIXES:
        raise ValueError("camera raw files are not supported. Export it as TIFF or JPEG.")
    data = path.read_bytes()
    pyvips.vips_lib.vips_error_clear()  # of earlier files' warnings
    try:
        image, metadata = _load_image(data)
        image = _convert_to_rgb(image, metadata.icc_profile)
        samples = image.numpy().reshape(image.height, image.width, image.bands)
    except MemoryError:
        raise
    except Exception as error:  # each decoder has its own exception types
        raise ValueError(f"cannot decode the image: {describe_error(error)}.") from error
    if metadata.icc_profile[ICC_COLOR_SPACE] != (b"RGB " if image.bands >= 3 else b"GRAY"):
        metadata = replace(metadata, icc_profile=b"")  # it was applied, or was never applicable
    text = read_generation_text(metadata.exif) | metadata.text
    return ImageFile(samples, replace(metadata, text=text))


def read_xmp(path: Path) -> bytes:
    """Return the XMP of a file that `encode_image` wrote, reading only its header.

    The result is empty for a missing or undecodable file.
    """
    with suppress(pyvips.Error):
        source = pyvips.Source.new_from_file(os.fsencode(path))
        return bytes(get_field(pyvips.Image.new_from_source(source, ""), "xmp-data", b""))
    return b""


def _load_image(data: bytes) -> LoadedImage:
    if not data:
        raise ValueError("the file is empty")
    if data.startswith(png_chunks.SIGNATURE):
        return _load_png(data)
    if data.startswith(tiff_tags.SIGNATURES):
        return load_tiff(data)
    if is_heif(data):
        return load_heif(data)
    if not data.startswith(VIPS_SIGNATURES):
        return load_with_pillow(data)
    image, metadata = load_with_vips(data)
    if get_field(image, "n-pages", 1) > 1:
        raise ValueError(ANIMATION_MESSAGE)
    return apply_orientation(image, metadata)


def _load_png(data: bytes) -> LoadedImage:
    chunks, text = dict(png_chunks.iterate_chunks(data)), png_chunks.read_text(data)
    if int.from_bytes(chunks.get(b"acTL", b"")[:4], "big") > 1:
        raise ValueError(ANIMATION_MESSAGE)
    # ImageMagick writes EXIF as text: a name, a length, then hexadecimal digits.
    raw_exif = text.pop("Raw profile type exif", "") or text.pop("Raw profile type APP1", "")
    exif = chunks.get(b"eXIf") or bytes.fromhex("".join(raw_exif.split()[2:]))
    image, metadata = load_with_vips(data, unlimited=True)  # lifts the limit on text
    metadata = replace(
        metadata,
        color_chunks={name: chunks[name] for name in COLOR_CHUNK_TYPES if name in chunks},
        exif=parse_exif(exif),
        xmp=text.pop(png_chunks.XMP_KEYWORD, "").encode(),
        text=text,
    )
    return apply_orientation(image, metadata)


def _convert_to_rgb(image: pyvips.Image, icc_profile: bytes) -> pyvips.Image:
    """Convert CMYK, Lab and XYZ to sRGB, and 32-bit integers to 16 bits."""
    if image.interpretation == "cmyk":
        if image.format not in ("uchar", "ushort"):
            raise ValueError("CMYK must have 8 or 16 bits per sample")
        depth = 8 if image.format == "uchar" else 16
        if icc_profile[ICC_COLOR_SPACE] == b"CMYK":
            return image.icc_transform("srgb", embedded=True, depth=depth, intent="perceptual")
        maximum = 2**depth - 1
        colors = ((maximum - image[:3]) * (maximum - image[3]) / maximum).rint().cast(image.format)
        return colors.bandjoin(image[4]) if image.bands > 4 else colors
    if image.interpretation in ("lab", "labq", "labs"):
        depth = 16 if get_field(image, "bits-per-sample", 8) > 8 else 8
        return image.colourspace("lab").icc_export(output_profile="srgb", depth=depth)
    if image.interpretation == "xyz":
        return image.colourspace("rgb16")
    return (image >> 16).cast("ushort") if image.format == "uint" else image
