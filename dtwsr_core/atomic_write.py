"""Atomic file replacement: after a crash, the path holds the old content or the new content."""

from __future__ import annotations

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block exits without an exception.

    Missing parent directories are created. The temporary file is removed on failure.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    # A digest, because `path.name` may already be as long as the file system allows.
    digest = hashlib.blake2s(os.fsencode(path.name), digest_size=8).hexdigest()
    temporary_path = path.with_name(f".{digest}.partial")
    try:
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def require_writable(path: Path) -> None:
    """Raise OSError unless `atomic_write(path)` can create its file. Nothing is left behind."""
    directory = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    try:
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise OSError(f"Cannot write to {directory}: {error.strerror}.") from error
    if path.is_dir():
        raise OSError(f"Cannot write {path}: it is a directory.")
