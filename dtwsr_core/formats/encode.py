"""Encoding of samples and metadata as PNG, JPEG, WebP or TIFF."""

from __future__ import annotations

import mmap
import os
import shutil
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyvips
from numpy.typing import NDArray
from PIL.PngImagePlugin import iTXt

from ..atomic_write import atomic_write
from . import png_chunks
from .color_tags import resolve_icc_profile
from .metadata import EXIF_PREFIX, ImageFile, Metadata, add_generation_text, build_exif, build_xmp
from .output_formats import OutputFormat
from .tiff_tags import BYTE_ORDERS, iterate_ifds, serialize_exif, serialize_ifd
from .vips import MILLIMETERS_PER_INCH, convert_to_vips, describe_error

DEFAULT_JPEG_QUALITY = 95
JPEG_SOI_BYTES, JPEG_APP0, JPEG_APP1 = 2, 0xFFE0, 0xFFE1
MAX_JPEG_EXIF_BYTES, MAX_JPEG_XMP_BYTES = 65533 - len(EXIF_PREFIX), 60000
MAX_TIFF_BYTES = 4_000_000_000  # classic TIFF has 32-bit offsets
WEBP_FLAGS_OFFSET, WEBP_EXIF_FLAG = 20, 0x08
KEPT_FIELDS = pyvips.enums.ForeignKeep.ICC | pyvips.enums.ForeignKeep.XMP


def adapt_to_format(
    source: ImageFile, size: tuple[int, int], output_format: OutputFormat
) -> tuple[ImageFile, np.dtype[Any]]:
    """Return `source` with the channels and the metadata of its output, and the output's dtype.

    Args:
        source: The image before upscaling.
        size: The output's (H, W).
        output_format: The format that `encode_image` will write.

    Raises:
        ValueError: The format cannot store the output. The message names an alternative.
    """
    samples, metadata = source
    name, (height, width) = output_format.name, size
    if max(size) > output_format.max_side:
        raise ValueError(
            f"{width}x{height} exceeds the limit of {output_format.max_side} pixels per side for "
            f"{name}. Use --format png."
        )
    dtype = min(samples.dtype, np.dtype(output_format.deepest_dtype), key=lambda x: x.itemsize)
    if samples.dtype.kind == "f" and dtype.kind != "f" and (samples.min() < 0 or samples.max() > 1):
        raise ValueError(f"{name} cannot store its values outside 0..1. Use --format tiff.")
    if name == "tiff" and height * width * samples.shape[2] * dtype.itemsize > MAX_TIFF_BYTES:
        raise ValueError("the output exceeds TIFF's limit of 4 GB. Use --format png.")
    if name == "jpeg" and samples.shape[2] in (2, 4):
        if (samples[..., -1] != get_sample_maximum(samples.dtype)).any():
            raise ValueError("jpeg cannot store its transparency. Use --format png, webp or tiff.")
        samples = samples[..., :-1]

    exif, text = build_exif(metadata, width, height), metadata.text
    if name == "png":
        xmp = build_xmp(metadata.xmp, {})
        adapted = Metadata(
            metadata.icc_profile, metadata.color_chunks, metadata.dpi, exif, xmp, text
        )
        return ImageFile(samples, adapted), dtype
    is_gray = samples.shape[2] < 3
    profile = resolve_icc_profile(metadata.color_chunks, metadata.icc_profile, is_gray)
    if name == "webp" and is_gray:  # WebP is always RGB, which a gray profile cannot describe
        samples, profile = _convert_gray_to_srgb(samples, profile), b""
    exif, text = add_generation_text(exif, text)
    adapted = Metadata(profile, dpi=metadata.dpi, exif=exif, xmp=build_xmp(metadata.xmp, text))
    return ImageFile(samples, adapted), dtype


def validate_metadata_size(metadata: Metadata, output_format: OutputFormat) -> None:
    """Raise ValueError if `metadata` exceeds what `output_format` can store."""
    if output_format.name == "jpeg" and (
        len(serialize_exif(metadata.exif)) > MAX_JPEG_EXIF_BYTES
        or len(metadata.xmp) > MAX_JPEG_XMP_BYTES
    ):
        raise ValueError(
            "its metadata, such as a workflow, exceeds JPEG's limit of 64 KB. Use --format png, "
            "webp or tiff, or --no-metadata."
        )


def get_sample_maximum(dtype: np.dtype[Any]) -> int:
    """Return the sample value of white."""
    return 1 if dtype.kind == "f" else int(np.iinfo(dtype).max)


def encode_image(
    image_file: ImageFile, path: Path, output_format: OutputFormat, quality: int | None = None
) -> None:
    """Write `image_file` atomically. Its metadata must come from `adapt_to_format`.

    `quality` is from 1 to 100. Without it, JPEG uses 95 and WebP is lossless.

    Raises:
        OSError: The file cannot be written.
    """
    samples, metadata = image_file
    x_resolution, y_resolution = (dpi / MILLIMETERS_PER_INCH for dpi in metadata.dpi)
    image = convert_to_vips(samples).copy(xres=x_resolution, yres=y_resolution)
    for name, value in ("icc-profile-data", metadata.icc_profile), ("xmp-data", metadata.xmp):
        if value:
            image.set_type(pyvips.GValue.blob_type, name, value)
    with atomic_write(path) as temporary_path:
        try:
            WRITERS[output_format.name](image, metadata, temporary_path, quality)
        except pyvips.Error as error:
            raise OSError(f"cannot write {path}: {describe_error(error)}.") from error


def _convert_gray_to_srgb(samples: NDArray[Any], profile: bytes) -> NDArray[Any]:
    if not profile:
        return samples
    image = convert_to_vips(samples).copy()
    image.set_type(pyvips.GValue.blob_type, "icc-profile-data", profile)
    converted = image.icc_transform("srgb", embedded=True, depth=16).numpy()
    return np.reshape(converted, (*samples.shape[:2], -1))


def _write_png(image: pyvips.Image, metadata: Metadata, path: Path, quality: int | None) -> None:
    keep = pyvips.enums.ForeignKeep.ICC
    image.pngsave(os.fsencode(path), compression=1, filter="sub", keep=keep)
    chunks, text = dict(metadata.color_chunks), dict(metadata.text)
    if metadata.exif:
        chunks[b"eXIf"] = serialize_exif(metadata.exif)
    if metadata.xmp:
        text = {png_chunks.XMP_KEYWORD: iTXt(metadata.xmp.decode(errors="replace"), "", ""), **text}
    _insert_bytes(path, png_chunks.HEADER_BYTES, png_chunks.serialize_chunks(chunks, text))


def _write_jpeg(image: pyvips.Image, metadata: Metadata, path: Path, quality: int | None) -> None:
    image.jpegsave(os.fsencode(path), Q=quality or DEFAULT_JPEG_QUALITY, keep=KEPT_FIELDS)
    # libvips writes no JFIF header. This one is version 1.2, in dots per inch, with no thumbnail.
    segments = {JPEG_APP0: struct.pack(">5s3B2H2x", b"JFIF", 1, 2, 1, *map(round, metadata.dpi))}
    if metadata.exif:
        segments[JPEG_APP1] = EXIF_PREFIX + serialize_exif(metadata.exif)
    header = b"".join(struct.pack(">2H", marker, len(x) + 2) + x for marker, x in segments.items())
    _insert_bytes(path, JPEG_SOI_BYTES, header)


def _write_webp(image: pyvips.Image, metadata: Metadata, path: Path, quality: int | None) -> None:
    options = {"Q": quality, "smart_subsample": True} if quality else {"lossless": True, "Q": 25}
    image.webpsave(os.fsencode(path), exact=True, effort=2, keep=KEPT_FIELDS, **options)
    if not metadata.exif:
        return
    payload = serialize_exif(metadata.exif)  # of even length, as RIFF requires
    with path.open("r+b") as file:
        header = bytearray(file.read(WEBP_FLAGS_OFFSET + 1))
        file.seek(0, os.SEEK_END)
        file.write(struct.pack("<4sI", b"EXIF", len(payload)) + payload)
        struct.pack_into("<I", header, 4, file.tell() - 8)
        header[WEBP_FLAGS_OFFSET] |= WEBP_EXIF_FLAG
        file.seek(0)
        file.write(header)


def _write_tiff(image: pyvips.Image, metadata: Metadata, path: Path, quality: int | None) -> None:
    predictor = "float" if image.format == "float" else "horizontal"
    options = {"compression": "deflate", "level": 1, "predictor": predictor, "resunit": "inch"}
    image.tiffsave(os.fsencode(path), keep=KEPT_FIELDS, **options)
    # Append a copy of the IFD that includes the EXIF tags, and point the header to it.
    with path.open("r+b") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            order, tags = BYTE_ORDERS[data[:2]], next(iterate_ifds(data))
            offset = len(data) + len(data) % 2
        file.seek(offset)
        file.write(serialize_ifd(metadata.exif | tags, offset, order))
        file.seek(4)
        file.write(struct.pack(f"{order}I", offset))


def _insert_bytes(path: Path, offset: int, data: bytes) -> None:
    with atomic_write(path) as copy_path, path.open("rb") as file, copy_path.open("wb") as copy:
        copy.write(file.read(offset) + data)
        shutil.copyfileobj(file, copy)


WRITERS: dict[str, Callable[[pyvips.Image, Metadata, Path, int | None], None]] = {
    "png": _write_png,
    "jpeg": _write_jpeg,
    "webp": _write_webp,
    "tiff": _write_tiff,
}
