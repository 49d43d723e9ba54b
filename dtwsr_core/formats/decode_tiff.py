"""TIFF: page selection, extra samples, and bit depths that are not whole bytes."""

from __future__ import annotations

import struct
from dataclasses import replace

import numpy as np
from PIL.ExifTags import Base
from PIL.TiffTags import LONG, SHORT

from .loaders import LoadedImage, apply_orientation, load_with_pillow, load_with_vips
from .tiff_tags import (
    BYTE_ORDERS,
    Field,
    Ifd,
    get_number,
    iterate_ifds,
    make_field,
    serialize_ifd,
)
from .vips import convert_to_vips

WHITE_IS_ZERO, BLACK_IS_ZERO, RGB, LOG_LUV = 0, 1, 2, 32845  # PhotometricInterpretation
SIGNED_INTEGER = 2  # SampleFormat
SEPARATE_PLANES = 2  # PlanarConfiguration
UNSPECIFIED_DATA = 0  # ExtraSamples
THUMBNAIL_OR_MASK = 0b101  # NewSubfileType
MAX_UNFLAGGED_THUMBNAIL_SIDE = 256
# Old-style JPEG, LZMA and Zstandard, which libvips's wheels lack.
PILLOW_COMPRESSIONS = 6, 34925, 50000


def load_tiff(data: bytes) -> LoadedImage:
    page_index, tags = _select_page(data)
    bits = get_number(tags, Base.BitsPerSample, 1)
    sample_count = get_number(tags, Base.SamplesPerPixel, 1)
    photometric = get_number(tags, Base.PhotometricInterpretation)
    if get_number(tags, Base.SampleFormat) == SIGNED_INTEGER and photometric != LOG_LUV:
        raise ValueError("signed samples have no defined range; save it with unsigned samples")
    is_planar = get_number(tags, Base.PlanarConfiguration) == SEPARATE_PLANES
    is_planar_gray_alpha = is_planar and sample_count == 2  # libvips interleaves it wrongly
    if is_planar_gray_alpha or get_number(tags, Base.Compression) in PILLOW_COMPRESSIONS:
        if bits > 8 and sample_count > 1:
            raise ValueError(f"this layout is not supported at {bits} bits; use interleaved LZW")
        image, metadata = load_with_pillow(data, page_index)
        return image, replace(metadata, exif=tags)

    if bits in (8, 16, 32) or (bits in (1, 2, 4) and sample_count == 1):
        image, metadata = load_with_vips(data, page=page_index)
    elif bits < 16 and photometric <= RGB and Base.StripOffsets in tags:
        image, metadata = _load_packed_samples(data, tags, sample_count if is_planar else 1)
    else:
        raise ValueError(f"{bits}-bit samples are not supported; save it with 8 or 16 bits")
    color_count = 4 if image.interpretation == "cmyk" else 3 if image.bands >= 3 else 1
    has_alpha = min(sample_count, image.bands) > color_count
    if has_alpha and get_number(tags, Base.ExtraSamples, 1) != UNSPECIFIED_DATA:
        return apply_orientation(image[: color_count + 1], replace(metadata, exif=tags))
    return apply_orientation(image[:color_count], replace(metadata, exif=tags))


def _select_page(data: bytes) -> tuple[int, Ifd]:
    """Return the index and the tags of the only IFD that is not a thumbnail or a mask."""
    ifds = list(iterate_ifds(data))
    if not ifds:
        raise ValueError("its TIFF directory is truncated")
    sides = [max(get_number(x, Base.ImageWidth), get_number(x, Base.ImageLength)) for x in ifds]
    max_thumbnail_side = min(MAX_UNFLAGGED_THUMBNAIL_SIDE, max(sides) // 2)
    pages = [
        (index, ifd)
        for index, (ifd, side) in enumerate(zip(ifds, sides, strict=True))
        if side > max_thumbnail_side
        and not get_number(ifd, Base.NewSubfileType) & THUMBNAIL_OR_MASK
    ]
    if len(pages) > 1:
        raise ValueError(f"it has {len(pages)} pages; save each as a separate file")
    return pages[0] if pages else (0, ifds[0])


def _load_packed_samples(data: bytes, tags: Ifd, plane_count: int) -> LoadedImage:
    """Load 10-bit, 12-bit and similar samples as 16 bits.

    libvips cannot unpack them, so it decompresses each plane under an IFD that declares the packed
    rows as 8-bit gray.
    """
    width, order = get_number(tags, Base.ImageWidth), BYTE_ORDERS[data[:2]]
    bits = get_number(tags, Base.BitsPerSample)
    row_length = width * get_number(tags, Base.SamplesPerPixel, 1) // plane_count
    byte_tags = tags | {
        Base.ImageWidth: make_field(LONG, [(row_length * bits + 7) // 8]),
        Base.BitsPerSample: make_field(SHORT, [8]),
        Base.SamplesPerPixel: make_field(SHORT, [1]),
        Base.PhotometricInterpretation: make_field(SHORT, [BLACK_IS_ZERO]),
    }
    byte_tags.pop(Base.ExtraSamples, None)
    offset = len(data) + len(data) % 2
    header = data[:2] + struct.pack(f"{order}HI", 42, offset)
    body = header + data[len(header) :].ljust(offset - len(header), b"\0")
    first_bytes, skipped_bits = np.divmod(np.arange(row_length, dtype=np.uint32) * bits, 8)
    planes, maximum = [], 2**bits - 1
    for index in range(plane_count):
        for tag in Base.StripOffsets, Base.StripByteCounts:
            if isinstance(field := tags.get(tag), Field):
                byte_tags[tag] = Field(LONG, np.split(field.values, plane_count)[index])
        image, metadata = load_with_vips(body + serialize_ifd(byte_tags, offset, order))
        rows = np.pad(image.numpy().reshape(image.height, -1), ((0, 0), (0, 2)))
        # A sample lies within three consecutive bytes, most significant bit first.
        words = sum(rows[:, first_bytes + i].astype(np.uint32) << 8 * (2 - i) for i in range(3))
        values = words >> (24 - bits - skipped_bits) & maximum
        planes.append((values * 65535 // maximum).astype(np.uint16).reshape(len(rows), width, -1))
    samples = np.concatenate(planes, axis=2)
    if get_number(tags, Base.PhotometricInterpretation) == WHITE_IS_ZERO:
        samples[..., 0] = ~samples[..., 0]
    return convert_to_vips(samples), metadata
