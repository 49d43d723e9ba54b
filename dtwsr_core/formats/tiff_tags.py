"""TIFF image file directories (IFDs), which also hold EXIF. Tags keep their types and values."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL.ExifTags import IFD
from PIL.TiffTags import ASCII, LONG, RATIONAL, SIGNED_RATIONAL

SIGNATURES = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"  # classic TIFF, then BigTIFF
BYTE_ORDERS = {b"II": "<", b"MM": ">"}
# NumPy's type code for each TIFF field type. A rational is a pair of values.
TYPE_CODES = dict(enumerate(["u1", "u1", "u2", "u4", "u4", "i1", "u1", "i2", "i4", "i4", "f4"], 1))
TYPE_CODES |= {12: "f8", 13: "u4", 16: "u8", 17: "i8", 18: "u8"}
# The IFDs that each IFD may point to. None is the top level.
CHILD_IFDS: dict[int | None, tuple[int, ...]] = {
    None: (IFD.Exif, IFD.GPSInfo),
    IFD.Exif: (IFD.Interop,),
}
ENTRY_BYTES, INLINE_BYTES = 12, 4  # in classic TIFF


class Field(NamedTuple):
    type: int
    values: NDArray[Any]


Ifd = dict[int, "Field | Ifd"]


def make_field(field_type: int, values: bytes | list[int]) -> Field:
    """Return a field of numbers or bytes. ASCII gets its terminating NUL."""
    terminator = [0] if field_type == ASCII else []
    return Field(field_type, np.array([*values, *terminator], TYPE_CODES[field_type]))


def get_number(ifd: Ifd, tag: int, default: int = 0) -> int:
    """Return the first value of `tag`."""
    field = ifd.get(tag)
    return int(field.values[0]) if isinstance(field, Field) and len(field.values) else default


def get_bytes(ifd: Ifd, tag: int) -> bytes:
    field = ifd.get(tag)
    return field.values.tobytes() if isinstance(field, Field) else b""


def get_child_ifd(ifd: Ifd, tag: int) -> Ifd:
    child = ifd.get(tag)
    return child if isinstance(child, dict) else {}


def iterate_ifds(data: Any) -> Iterator[Ifd]:
    """Yield the top-level IFDs in a bytes-like TIFF file or EXIF block, up to any damaged one."""
    if data[:4] not in SIGNATURES:
        return
    reader, visited = _IfdReader(data), {0}
    with suppress(struct.error, OverflowError):
        offset = reader.read_first_offset()
        while offset not in visited:
            visited.add(offset)
            ifd, offset = reader.read_ifd(offset, None)
            yield ifd


class _IfdReader:
    def __init__(self, data: Any) -> None:
        self.data, self.order = data, BYTE_ORDERS[data[:2]]
        count_code, offset_code = "QQ" if b"+" in data[2:4] else "HI"
        self.count = struct.Struct(self.order + count_code)
        self.offset = struct.Struct(self.order + offset_code)
        self.entry = struct.Struct(f"{self.order}HH{offset_code}{offset_code}")

    def read_first_offset(self) -> int:
        return int(self.offset.unpack_from(self.data, self.offset.size)[0])

    def read_ifd(self, position: int, pointer_tag: int | None) -> tuple[Ifd, int]:
        """Return the IFD at `position` without its damaged entries, and the next IFD's offset."""
        ifd: Ifd = {}
        [entry_count] = self.count.unpack_from(self.data, position)
        position += self.count.size
        for _ in range(entry_count):
            tag, field_type, count, offset = self.entry.unpack_from(self.data, position)
            position += self.entry.size
            with suppress(KeyError, IndexError, OverflowError, ValueError, struct.error):
                dtype = np.dtype(self.order + TYPE_CODES[field_type])
                count *= _count_components(field_type)
                if (size := count * dtype.itemsize) <= self.offset.size:
                    offset = position - self.offset.size
                values = np.frombuffer(self.data[offset : offset + size], dtype, count)
                is_pointer = tag in CHILD_IFDS.get(pointer_tag, ())
                ifd[tag] = (
                    self.read_ifd(int(values[0]), tag)[0]
                    if is_pointer
                    else Field(field_type, values)
                )
        next_offset = self.data[position : position + self.offset.size]
        return ifd, self.offset.unpack(next_offset.ljust(self.offset.size, b"\0"))[0]


def serialize_ifd(ifd: Ifd, offset: int, order: str) -> bytes:
    """Return `ifd` as classic TIFF for the even file position `offset`, in byte `order` (<, >)."""
    entries, values = [struct.pack(f"{order}H", len(ifd))], bytearray()
    values_offset = offset + len(entries[0]) + ENTRY_BYTES * len(ifd) + INLINE_BYTES
    for tag, field in sorted(ifd.items()):
        position = values_offset + len(values)
        if isinstance(field, dict):
            values += serialize_ifd(field, position, order)
            field = make_field(LONG, [position])
        payload = field.values.astype(order + TYPE_CODES[field.type]).tobytes()
        if len(payload) > INLINE_BYTES:
            values += payload + bytes(len(payload) % 2)
            payload = struct.pack(f"{order}I", position)
        count = len(field.values) // _count_components(field.type)
        entries.append(struct.pack(f"{order}HHI4s", tag, field.type, count, payload))
    return b"".join([*entries, bytes(INLINE_BYTES), values])


def serialize_exif(ifd: Ifd) -> bytes:
    """Return `ifd` as a big-endian EXIF block."""
    header = b"MM\0*\0\0\0\x08"
    return header + serialize_ifd(ifd, len(header), ">")


def _count_components(field_type: int) -> int:
    return 2 if field_type in (RATIONAL, SIGNED_RATIONAL) else 1
