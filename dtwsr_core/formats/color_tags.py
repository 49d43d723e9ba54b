"""Color spaces that a file declares without an ICC profile: gamma, chromaticities and CICP.

They are held as PNG chunks, and become an equivalent ICC profile for the other formats.
"""

from __future__ import annotations

import struct
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]
ToneCurve = Callable[[Vector], Vector]  # from encoded values to linear light, both in 0..1

COLOR_CHUNK_TYPES = b"cICP", b"mDCV", b"cLLI", b"sRGB", b"gAMA", b"cHRM"
PNG_FIXED_POINT_ONE, ICC_FIXED_POINT_ONE = 100_000, 65536
SRGB_GAMMA, SRGB_TOLERANCE = 1 / 2.2, 0.002


def _decode_srgb(values: Vector) -> Vector:
    return np.where(values <= 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)


# Code points of ITU-T H.273. Chromaticities are the (x, y) of white, red, green and blue.
BT709, UNSPECIFIED, SRGB_TRANSFER = 1, 2, 13
D65 = 0.3127, 0.3290
PRIMARIES = {
    BT709: (*D65, 0.64, 0.33, 0.30, 0.60, 0.15, 0.06),
    5: (*D65, 0.64, 0.33, 0.29, 0.60, 0.15, 0.06),  # BT.601, 625 lines
    6: (*D65, 0.63, 0.34, 0.31, 0.595, 0.155, 0.07),  # BT.601, 525 lines
    9: (*D65, 0.708, 0.292, 0.170, 0.797, 0.131, 0.046),  # BT.2020
    11: (0.314, 0.351, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),  # DCI-P3
    12: (*D65, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),  # Display P3
}
# Browsers show still images that have the BT.709, BT.601 or BT.2020 transfer function as sRGB.
SRGB_TRANSFERS = BT709, UNSPECIFIED, 6, SRGB_TRANSFER, 14, 15
TONE_CURVES: dict[int, ToneCurve] = dict.fromkeys(SRGB_TRANSFERS, _decode_srgb)
TONE_CURVES |= {4: lambda values: values**2.2, 5: lambda values: values**2.8, 8: np.positive}

D50_XYZ = np.array([0.9642, 1.0, 0.8249])  # the white of ICC's connection space
BRADFORD = np.array(
    [[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]]
)
TONE_CURVE_LENGTH, ICC_HEADER_BYTES, ICC_TAG_ENTRY_BYTES = 1024, 128, 12


def convert_cicp_to_chunks(primaries: int, transfer: int) -> dict[bytes, bytes]:
    """Return a cICP chunk for full-range RGB samples, or nothing if the code points mean sRGB."""
    primaries = BT709 if primaries == UNSPECIFIED else primaries
    transfer = SRGB_TRANSFER if transfer in SRGB_TRANSFERS else transfer
    if (primaries, transfer) == (BT709, SRGB_TRANSFER):
        return {}
    return {b"cICP": bytes([primaries, transfer, 0, 1])}


def resolve_icc_profile(chunks: dict[bytes, bytes], profile: bytes, is_gray: bool) -> bytes:
    """Return one ICC profile for `chunks` and `profile`, by PNG's order of precedence.

    An empty result means sRGB.

    Raises:
        ValueError: No matrix profile describes the color space, as with PQ and HLG.
    """
    if b"cICP" in chunks:
        primaries, transfer, _, is_full_range = chunks[b"cICP"]
        if primaries not in PRIMARIES or transfer not in TONE_CURVES or not is_full_range:
            raise ValueError(
                f"only PNG can store its color space (CICP primaries {primaries}, transfer "
                f"{transfer}, such as HDR). Use --format png."
            )
        return _build_icc_profile(PRIMARIES[primaries], TONE_CURVES[transfer], is_gray)
    if profile or b"sRGB" in chunks:
        return profile
    [gamma] = _read_fixed_point(chunks, b"gAMA", (SRGB_GAMMA,))
    chromaticities = _read_fixed_point(chunks, b"cHRM", PRIMARIES[BT709])
    if np.allclose([gamma, *chromaticities], [SRGB_GAMMA, *PRIMARIES[BT709]], atol=SRGB_TOLERANCE):
        return b""
    return _build_icc_profile(chromaticities, lambda values: values ** (1 / gamma), is_gray)


def _read_fixed_point(
    chunks: dict[bytes, bytes], chunk_type: bytes, default: tuple[float, ...]
) -> tuple[float, ...]:
    payload, layout = chunks.get(chunk_type, b""), struct.Struct(f">{len(default)}I")
    if len(payload) != layout.size or not any(payload):
        return default
    return tuple(value / PNG_FIXED_POINT_ONE for value in layout.unpack(payload))


def _build_icc_profile(
    chromaticities: tuple[float, ...], tone_curve: ToneCurve, is_gray: bool
) -> bytes:
    """Return an ICC version 2 display profile with a tone curve and, for color, a matrix."""
    table = (tone_curve(np.linspace(0, 1, TONE_CURVE_LENGTH)) * 65535).round().astype(">u2")
    curve = struct.pack(">4s4xI", b"curv", len(table)) + table.tobytes()
    description = b"Source color space\0"
    tags = {
        b"desc": struct.pack(">4s4xI100s", b"desc", len(description), description),
        b"cprt": struct.pack(">4s4x16s", b"text", b"No copyright"),
        b"wtpt": _serialize_xyz(D50_XYZ),
    }
    if is_gray:
        tags[b"kTRC"] = curve
    else:
        for name, xyz in zip((b"r", b"g", b"b"), _compute_colorants(chromaticities).T, strict=True):
            tags |= {name + b"XYZ": _serialize_xyz(xyz), name + b"TRC": curve}
    tag_table = struct.pack(">I", len(tags))
    offset = ICC_HEADER_BYTES + len(tag_table) + ICC_TAG_ENTRY_BYTES * len(tags)
    for name, payload in tags.items():
        tag_table += struct.pack(">4sII", name, offset, len(payload))
        offset += len(payload)
    # The size, the version, the class, the color spaces, the signature and the illuminant.
    fields = offset, 2, b"mntr", b"GRAY" if is_gray else b"RGB ", b"XYZ ", b"acsp"
    header = struct.pack(">I4xB3x4s4s4s12x4s28x12s", *fields, tags[b"wtpt"][8:])
    return b"".join([header.ljust(ICC_HEADER_BYTES, b"\0"), tag_table, *tags.values()])


def _compute_colorants(chromaticities: tuple[float, ...]) -> Vector:
    """Return the matrix from linear RGB to XYZ, adapted to D50."""
    x, y = np.reshape(chromaticities, (4, 2)).T
    xyz = np.stack([x, y, 1 - x - y])
    white, primaries = xyz[:, 0] / y[0], xyz[:, 1:]
    to_xyz = primaries * np.linalg.solve(primaries, white)
    cone_gains = (BRADFORD @ D50_XYZ) / (BRADFORD @ white)
    return np.linalg.solve(BRADFORD, cone_gains[:, None] * BRADFORD @ to_xyz).astype(np.float64)


def _serialize_xyz(xyz: Vector) -> bytes:
    return b"XYZ \0\0\0\0" + (xyz * ICC_FIXED_POINT_ONE).round().astype(">i4").tobytes()
