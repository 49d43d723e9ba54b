"""Builders for image files that Pillow cannot write, and a runner for the command."""

import struct
import zlib

import numpy as np

from dtwsr_core.cli import main


def run_dtwsr(*arguments):
    return main([str(argument) for argument in arguments])


def run_upscale(*arguments):
    """Run the quickest upscale, at 2x unless `arguments` has another scale."""
    return run_dtwsr("upscale", "--scale", 2, "--detail", 0, *arguments)


def pack_png_chunk(chunk_type, payload):
    body = chunk_type + payload
    return struct.pack(">I", len(payload)) + body + struct.pack(">I", zlib.crc32(body))


def build_png_16_bit(samples):
    height, width, channels = samples.shape
    color_type = {1: 0, 2: 4, 3: 2, 4: 6}[channels]
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
    return (
        b"\x89PNG\r\n\x1a\n"
        + pack_png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 16, color_type, 0, 0, 0))
        + pack_png_chunk(b"IDAT", zlib.compress(rows))
        + pack_png_chunk(b"IEND", b"")
    )


def build_tiff(*pages):
    """Return a big-endian TIFF of pages (samples (H, W, C), bits, {tag: value})."""
    data, pointer_offset = bytearray(b"MM\0*\0\0\0\0"), 4
    for samples, bits, extra_tags in pages:
        height, width, channels = samples.shape
        sample_bits = (samples[..., None] >> np.arange(bits)[::-1] & 1).reshape(height, -1)
        strip = np.packbits(sample_bits, axis=1).tobytes()
        tags = {256: width, 257: height, 258: bits, 259: 1, 262: 2 if channels >= 3 else 1}
        tags |= {273: len(data), 277: channels, 278: height, 279: len(strip)} | extra_tags
        data += strip + bytes(len(strip) % 2)
        struct.pack_into(">I", data, pointer_offset, len(data))
        data += struct.pack(">H", len(tags))
        data += b"".join(struct.pack(">HHII", tag, 4, 1, tags[tag]) for tag in sorted(tags))
        pointer_offset = len(data)
        data += bytes(4)
    return bytes(data)
