"""The two sources of pixels: libvips, and Pillow for the codecs that libvips's wheels lack."""

from __future__ import annotations

import io
from dataclasses import replace
from typing import Any

import pyvips
from PIL import Image, UnidentifiedImageError

from ..imaging.image_io import decode_with_pillow
from .metadata import DEFAULT_DPI, Metadata, get_exif_dpi, get_orientation, parse_exif
from .vips import MILLIMETERS_PER_INCH, convert_to_vips, get_field

LoadedImage = tuple[pyvips.Image, Metadata]

MAX_INPUT_PIXELS = 1 << 28  # 16384 x 16384
PILLOW_FORMATS = "AVIF", "BMP", "DIB", "ICO", "PCX", "PPM", "PSD", "QOI", "TGA", "TIFF"
UNSET_RESOLUTION = 1.0  # libvips's default, in pixels per millimeter
MAX_DPI = 65535
TRANSPOSING_ORIENTATIONS = 5, 6, 7, 8
NON_IDENTITY_ORIENTATIONS = 2, 3, 4, *TRANSPOSING_ORIENTATIONS


def validate_size(width: int, height: int) -> None:
    if width * height > MAX_INPUT_PIXELS:
        raise ValueError(f"{width}x{height} exceeds the limit of {MAX_INPUT_PIXELS:,} pixels")


def load_with_vips(data: bytes, **options: Any) -> LoadedImage:
    """Read the header. The pixels are decoded on first use, and EXIF orientation is not applied."""
    image = pyvips.Image.new_from_buffer(data, "", fail_on="error", access="sequential", **options)
    validate_size(image.width, image.height)
    info = {
        "icc_profile": get_field(image, "icc-profile-data", b""),
        "exif": get_field(image, "exif-data", b""),
        "xmp": get_field(image, "xmp-data", b""),
    }
    if image.xres != UNSET_RESOLUTION:
        info["dpi"] = image.xres * MILLIMETERS_PER_INCH, image.yres * MILLIMETERS_PER_INCH
    return image, parse_info(info)


def load_with_pillow(data: bytes, page_index: int = 0) -> LoadedImage:
    """Decode an upright image."""
    available = set(Image.registered_extensions().values())  # AVIF requires Pillow 11.3
    try:
        file = Image.open(io.BytesIO(data), formats=[x for x in PILLOW_FORMATS if x in available])
    except UnidentifiedImageError:
        raise ValueError("its format or variant is not supported; save it as PNG") from None
    if page_index:
        file.seek(page_index)
    if file.format == "PPM" and file.mode == "RGB" and file.tile[0][0] == "ppm":
        raise ValueError("PPM is supported only at 8 bits; save it as PNG")
    samples, info = decode_with_pillow(file)
    return convert_to_vips(samples), parse_info(info)


def parse_info(info: dict[Any, Any]) -> Metadata:
    """Return the metadata in a dictionary with the keys of Pillow's `Image.info`."""
    exif = parse_exif(info.get("exif") or b"")
    x_dpi, y_dpi = (round(float(dpi), 1) for dpi in info.get("dpi") or get_exif_dpi(exif))
    return Metadata(
        icc_profile=info.get("icc_profile") or b"",
        dpi=(x_dpi, y_dpi) if 0 < x_dpi <= MAX_DPI and 0 < y_dpi <= MAX_DPI else DEFAULT_DPI,
        exif=exif,
        xmp=(info.get("xmp") or b"").rstrip(b"\0"),
    )


def apply_orientation(image: pyvips.Image, metadata: Metadata) -> LoadedImage:
    orientation = get_orientation(metadata.exif, metadata.xmp)
    if orientation not in NON_IDENTITY_ORIENTATIONS:
        return image, metadata
    image = image.copy_memory().copy()  # rotation needs random access
    image.set_type(pyvips.GValue.gint_type, "orientation", orientation)
    if orientation in TRANSPOSING_ORIENTATIONS:
        metadata = replace(metadata, dpi=metadata.dpi[::-1])
    return image.autorot(), metadata
