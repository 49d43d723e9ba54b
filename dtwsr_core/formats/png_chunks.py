"""PNG's ancillary chunks."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress

from PIL.PngImagePlugin import PngInfo

SIGNATURE = b"\x89PNG\r\n\x1a\n"
HEADER_BYTES = 33  # the signature and IHDR
CHUNK_HEADER, CRC_BYTES = struct.Struct(">I4s"), 4
XMP_KEYWORD = "XML:com.adobe.xmp"
MAX_TEXT_BYTES = 64 << 20  # of a file's decompressed text


def iterate_chunks(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield the (type, payload) of each chunk of a PNG file, except the pixel data."""
    position = len(SIGNATURE)
    while position + CHUNK_HEADER.size <= len(data):
        length, chunk_type = CHUNK_HEADER.unpack_from(data, position)
        position += CHUNK_HEADER.size
        if chunk_type == b"IEND":
            return
        if chunk_type != b"IDAT":
            yield chunk_type, data[position : position + length]
        position += length + CRC_BYTES


def read_text(data: bytes) -> dict[str, str]:
    """Return a PNG file's tEXt, zTXt and iTXt entries, without damaged ones.

    Raises:
        ValueError: The text exceeds MAX_TEXT_BYTES.
    """
    text, remaining_bytes = {}, MAX_TEXT_BYTES
    for chunk_type, payload in iterate_chunks(data):
        if chunk_type not in (b"tEXt", b"zTXt", b"iTXt"):
            continue
        keyword, _, value = payload.partition(b"\0")
        encoding, is_compressed = "latin-1", False
        if chunk_type == b"zTXt":
            is_compressed, value = True, value[1:]
        elif chunk_type == b"iTXt":  # a flag, a method, a language and a translated keyword
            encoding, is_compressed = "utf-8", value.startswith(b"\1")
            value = value[2:].split(b"\0", 2)[-1]
        with suppress(zlib.error):
            if is_compressed:
                value = zlib.decompressobj().decompress(value, remaining_bytes + 1)
            text[keyword.decode("latin-1")] = value.decode(encoding, "replace")
        if (remaining_bytes := remaining_bytes - len(value)) < 0:
            raise ValueError(f"its text metadata exceeds {MAX_TEXT_BYTES >> 20} MiB")
    return text


def serialize_chunks(chunks: dict[bytes, bytes], text: dict[str, str]) -> bytes:
    """Return `chunks`, then `text` as uncompressed tEXt, or as iTXt if it is not Latin-1."""
    info = PngInfo()
    for chunk_type, payload in chunks.items():
        info.add(chunk_type, payload)
    for keyword, value in text.items():
        info.add_text(keyword, value)
    return b"".join(
        CHUNK_HEADER.pack(len(payload), chunk_type)
        + payload
        + zlib.crc32(chunk_type + payload).to_bytes(CRC_BYTES, "big")
        for chunk_type, payload, *_ in info.chunks
    )
