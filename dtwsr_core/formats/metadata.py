"""An image's metadata in one form for all formats, and its mapping to and from EXIF and XMP."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from xml.sax.saxutils import escape

from numpy.typing import NDArray
from PIL.ExifTags import IFD, TAGS, Base
from PIL.TiffTags import ASCII, LONG, RATIONAL, SHORT, UNDEFINED

from .tiff_tags import Field, Ifd, get_bytes, get_child_ifd, get_number, iterate_ifds, make_field

EXIF_PREFIX = b"Exif\0\0"
DEFAULT_DPI = 72.0, 72.0
RESOLUTION_DENOMINATOR, RESOLUTION_UNIT_INCH, RESOLUTION_UNIT_CM = 100, 2, 3
CM_PER_INCH = 2.54

# In WebP, ComfyUI stores "key:JSON" in these EXIF tags. A1111 stores `parameters` in UserComment.
COMFYUI_KEYS, A1111_KEY = ("prompt", "workflow"), "parameters"
COMFYUI_TAGS = Base.Model, Base.Make, Base.ImageDescription, Base.DocumentName, Base.PageName
COMMENT_ENCODINGS = {b"UNICODE\0": "utf-16-be", b"ASCII\0\0\0": "utf-8"}

# The top-level tags that describe the image, as opposed to the layout of a file's pixels.
DESCRIPTIVE_TAGS = {
    *COMFYUI_TAGS,
    *(Base.Orientation, Base.Software, Base.DateTime, Base.Artist, Base.HostComputer),
    *(Base.Rating, Base.RatingPercent, *(tag for tag in TAGS if tag >= Base.Copyright)),
} - {Base.InterColorProfile, Base.ImageResources}

XMP_NAMESPACE = "urn:dtwsr:xmp:1"
EMPTY_XMP = (
    b'<x:xmpmeta xmlns:x="adobe:ns:meta/">'
    b'<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#"></rdf:RDF></x:xmpmeta>'
)
XMP_END = b"</rdf:RDF>"
XMP_ORIENTATION = re.compile(rb"""(tiff:Orientation(?:=["']|>))([1-8])""")


@dataclass(frozen=True)
class Metadata:
    icc_profile: bytes = b""
    color_chunks: dict[bytes, bytes] = field(default_factory=dict)  # see color_tags.py
    dpi: tuple[float, float] = DEFAULT_DPI  # horizontal, vertical
    exif: Ifd = field(default_factory=dict)
    xmp: bytes = b""
    text: dict[str, str] = field(default_factory=dict)  # PNG's keywords


class ImageFile(NamedTuple):
    # (H, W, C) uint8, uint16 or float32. C is 1 (gray), 2 (gray, alpha), 3 (RGB) or 4 (RGBA).
    samples: NDArray[Any]
    metadata: Metadata


def parse_exif(data: bytes) -> Ifd:
    """Return the first IFD of an EXIF block. The second one is a thumbnail."""
    return next(iterate_ifds(data.removeprefix(EXIF_PREFIX)), {})


def get_orientation(exif: Ifd, xmp: bytes) -> int:
    """Return the EXIF orientation, or else the XMP one, or else 1."""
    match = XMP_ORIENTATION.search(xmp)
    return get_number(exif, Base.Orientation, int(match[2]) if match else 1)


def get_exif_dpi(exif: Ifd) -> tuple[float, float]:
    """Return the horizontal and the vertical resolution, or DEFAULT_DPI if they are missing."""
    is_metric = get_number(exif, Base.ResolutionUnit) == RESOLUTION_UNIT_CM
    dpi = []
    for tag in Base.XResolution, Base.YResolution:
        ratio = exif.get(tag)
        if not (isinstance(ratio, Field) and len(ratio.values) == 2 and ratio.values.all()):
            return DEFAULT_DPI
        dpi.append(ratio.values[0] / ratio.values[1] * (CM_PER_INCH if is_metric else 1))
    return dpi[0], dpi[1]


def read_generation_text(exif: Ifd) -> dict[str, str]:
    """Return ComfyUI's and A1111's entries in `exif`, under their PNG keywords."""
    text = {}
    for tag in COMFYUI_TAGS:
        key, _, value = get_bytes(exif, tag).rstrip(b"\0").decode(errors="replace").partition(":")
        if key.lower() in COMFYUI_KEYS and value.lstrip().startswith("{"):
            text[key.lower()] = value
    comment = get_bytes(get_child_ifd(exif, IFD.Exif), Base.UserComment)
    for prefix, encoding in COMMENT_ENCODINGS.items():
        value = comment.removeprefix(prefix).decode(encoding, "replace")
        if comment.startswith(prefix) and "Steps: " in value:
            text[A1111_KEY] = value.rstrip("\0")
    return text


def add_generation_text(exif: Ifd, text: dict[str, str]) -> tuple[Ifd, dict[str, str]]:
    """Return `exif` with the entries of `text` that it can hold, and the remaining entries."""
    exif, stored = dict(exif), read_generation_text(exif)
    remaining = {key: value for key, value in text.items() if stored.get(key) != value}
    free_tags = (tag for tag in COMFYUI_TAGS if tag not in exif)
    for key in COMFYUI_KEYS:
        if key in remaining and (tag := next(free_tags, None)):
            exif[tag] = make_field(ASCII, f"{key}:{remaining.pop(key)}".encode())
    photo_ifd = get_child_ifd(exif, IFD.Exif)
    if A1111_KEY in remaining and Base.UserComment not in photo_ifd:
        prefix, encoding = next(iter(COMMENT_ENCODINGS.items()))
        comment = make_field(UNDEFINED, prefix + remaining.pop(A1111_KEY).encode(encoding))
        exif[IFD.Exif] = photo_ifd | {Base.UserComment: comment}
    return exif, remaining


def build_exif(metadata: Metadata, width: int, height: int) -> Ifd:
    """Return the EXIF of an upright output of this size, or nothing if there is nothing to say."""
    exif = {tag: value for tag, value in metadata.exif.items() if tag in DESCRIPTIVE_TAGS}
    if Base.Orientation in exif:
        exif[Base.Orientation] = make_field(SHORT, [1])
    if photo_ifd := get_child_ifd(exif, IFD.Exif):
        sizes = {Base.ExifImageWidth: width, Base.ExifImageHeight: height}
        exif[IFD.Exif] = photo_ifd | {tag: make_field(LONG, [size]) for tag, size in sizes.items()}
    if exif or metadata.dpi != DEFAULT_DPI:
        exif[Base.ResolutionUnit] = make_field(SHORT, [RESOLUTION_UNIT_INCH])
        for tag, dpi in zip((Base.XResolution, Base.YResolution), metadata.dpi, strict=True):
            numerator = round(dpi * RESOLUTION_DENOMINATOR)
            exif[tag] = make_field(RATIONAL, [numerator, RESOLUTION_DENOMINATOR])
    return exif


def build_xmp(xmp: bytes, text: dict[str, str]) -> bytes:
    """Return `xmp` with the orientation reset, and with `text` as a JSON property."""
    xmp = XMP_ORIENTATION.sub(rb"\g<1>1", xmp)
    return set_xmp_property(xmp, "Text", json.dumps(text)) if text else xmp


def get_xmp_property(xmp: bytes, name: str) -> str:
    """Return the still XML-escaped value that `set_xmp_property` stored, or an empty string."""
    match = re.search(f"<dtwsr:{name}>([^<]*)<".encode(), xmp)
    return match[1].decode(errors="replace") if match else ""


def set_xmp_property(xmp: bytes, name: str, value: str) -> bytes:
    """Return `xmp`, which may be empty, with the property `dtwsr:name` set to `value`."""
    xmp = re.sub(f"<dtwsr:{name}>[^<]*</dtwsr:{name}>".encode(), b"", xmp)
    description = (
        f'<rdf:Description rdf:about="" xmlns:dtwsr="{XMP_NAMESPACE}">'
        f"<dtwsr:{name}>{escape(value)}</dtwsr:{name}></rdf:Description>"
    )
    head, end, tail = (xmp if XMP_END in xmp else EMPTY_XMP).rpartition(XMP_END)
    return head + description.encode() + end + tail
