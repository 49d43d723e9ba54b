"""The record, in each output's XMP, of the input and the settings that produced it."""

from __future__ import annotations

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from .decode import read_xmp
from .metadata import Metadata, get_xmp_property, set_xmp_property
from .output_formats import find_output_format

PROPERTY_NAME = "Provenance"
DIGEST_LENGTH = 32  # hexadecimal digits


class Provenance(NamedTuple):
    source_digest: str
    settings_digest: str


def compute_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:DIGEST_LENGTH]


def add_provenance(metadata: Metadata, provenance: Provenance) -> Metadata:
    return replace(
        metadata, xmp=set_xmp_property(metadata.xmp, PROPERTY_NAME, "-".join(provenance))
    )


def read_provenance(path: Path) -> Provenance | None:
    """Return the record in `path`, or None if the file is not an output of `dtwsr upscale`."""
    if not (find_output_format(path.suffix) and path.is_file()):
        return None
    source_digest, _, settings_digest = get_xmp_property(read_xmp(path), PROPERTY_NAME).partition(
        "-"
    )
    return Provenance(source_digest, settings_digest) if settings_digest else None
