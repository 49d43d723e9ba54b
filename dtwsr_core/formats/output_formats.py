"""The formats that `dtwsr upscale` writes. This module does not import libvips."""

from __future__ import annotations

from typing import NamedTuple


class OutputFormat(NamedTuple):
    name: str
    suffixes: tuple[str, ...]  # the first is the default
    deepest_dtype: str
    max_side: int = 2**31 - 1
    encoder_bytes_per_pixel: int = 0  # a measured upper bound; 0 for an encoder that streams


OUTPUT_FORMATS = {
    output_format.name: output_format
    for output_format in (
        OutputFormat("png", (".png",), "uint16"),
        OutputFormat("jpeg", (".jpg", ".jpeg", ".jfif"), "uint8", 65500),
        OutputFormat("webp", (".webp",), "uint8", 16383, 40),
        OutputFormat("tiff", (".tif", ".tiff"), "float32"),
    )
}


def find_output_format(suffix: str) -> OutputFormat | None:
    """Return the format that uses a file name `suffix` such as ".JPG"."""
    return next((x for x in OUTPUT_FORMATS.values() if suffix.lower() in x.suffixes), None)
