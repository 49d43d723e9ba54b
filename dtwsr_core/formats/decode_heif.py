"""AVIF and HEIC. Their decoders apply the container's rotation, which overrides EXIF's."""

from __future__ import annotations

import struct
from dataclasses import replace

import numpy as np
import pyvips

from ..imaging.image_io import ANIMATION_MESSAGE
from .color_tags import convert_cicp_to_chunks
from .loaders import LoadedImage, load_with_pillow, load_with_vips, parse_info, validate_size
from .vips import convert_to_vips

HEIC_BRANDS = b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx"
AV1_HIGH_BIT_DEPTH, AV1_MONOCHROME = 0x40, 0x10  # in the third byte of av1C
NCLX = struct.Struct(">HH")  # the CICP primaries and transfer function
MAXIMA = {"uchar": 255, "ushort": 65535}
LIMITED_RANGE_BLACK, LIMITED_RANGE_EXTENT = 16 / 256, 219 / 256


def is_heif(data: bytes) -> bool:
    return data[4:8] == b"ftyp"


def load_heif(data: bytes) -> LoadedImage:
    brands = data[: int.from_bytes(data[:4], "big")]
    header = _read_meta_box(data)
    nclx = _find_box(header, b"colrnclx", NCLX.size)
    if any(brand in brands for brand in HEIC_BRANDS):
        image, metadata = _load_heic(data)
    elif b"avis" in brands:
        raise ValueError(ANIMATION_MESSAGE)
    else:
        image, metadata = _load_avif(data, header)
    if nclx and not metadata.icc_profile:
        metadata = replace(metadata, color_chunks=convert_cicp_to_chunks(*NCLX.unpack(nclx)))
    return image, metadata


def _read_meta_box(data: bytes) -> bytes:
    """Return the top-level box that describes the images."""
    position = 0
    while size := int.from_bytes(data[position : position + 4], "big"):
        if data[position + 4 : position + 8] == b"meta":
            return data[position : position + size]
        if size == 1:  # a 64-bit size follows the type
            size = max(int.from_bytes(data[position + 8 : position + 16], "big"), 1)
        position += size
    return b""


def _find_box(header: bytes, box_type: bytes, length: int) -> bytes:
    """Return the start of the first such box's payload. Encoders put the primary image's first."""
    return header.partition(box_type)[2][:length]


def _load_avif(data: bytes, header: bytes) -> LoadedImage:
    """Prefer Pillow's libavif, which browsers use too, unless it would lose depth or a crop."""
    flags = int.from_bytes(_find_box(header, b"av1C", 3)[2:], "big")
    if not flags & AV1_HIGH_BIT_DEPTH and b"clap" not in header:
        return load_with_pillow(data)
    image, metadata = load_with_vips(data)
    image = _expand_to_16_bits(image, image.get("bits-per-sample"))
    if flags & AV1_MONOCHROME:
        # libheif never expands limited-range gray. libavif's 8-bit result tells the range.
        image, reference = image.copy_memory(), load_with_pillow(data)[0][0]
        image = min(
            image,
            _expand_limited_range(image),
            key=lambda x: abs(_measure_contrast(x[0]) - _measure_contrast(reference)),
        )
    return image, metadata


def _load_heic(data: bytes) -> LoadedImage:
    try:
        import pillow_heif
    except ModuleNotFoundError:
        raise ValueError('HEIC needs a decoder; run pip install ".[heic]"') from None
    file = pillow_heif.open_heif(data, convert_hdr_to_8bit=False, hdr_to_16bit=True)
    validate_size(*file.size)
    image = _expand_to_16_bits(convert_to_vips(np.array(file)), file.info["bit_depth"])
    return image, parse_info(file.info)


def _expand_to_16_bits(image: pyvips.Image, bits: int) -> pyvips.Image:
    """Replicate the high bits of left-shifted samples, so that the maximum is 65535."""
    return image | (image >> bits) if 8 < bits < 16 else image


def _expand_limited_range(image: pyvips.Image) -> pyvips.Image:
    black = LIMITED_RANGE_BLACK * MAXIMA[image.format]
    colors = ((image[:3] - black) / LIMITED_RANGE_EXTENT).rint().cast(image.format)
    return colors.bandjoin(image[3]) if image.bands > 3 else colors


def _measure_contrast(image: pyvips.Image) -> float:
    return float(image.deviate() / MAXIMA[image.format])
