"""Selection of the input files of `dtwsr upscale`, and of an output path for each."""

from __future__ import annotations

import os
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from ..formats.decode import RAW_SUFFIXES
from ..formats.output_formats import OUTPUT_FORMATS, OutputFormat, find_output_format
from ..formats.provenance import compute_digest, read_provenance
from ..imaging.image_io import SUFFIXES, find_image_files

# A directory's files with these suffixes are either upscaled or reported as failures.
IMAGE_SUFFIXES = {
    *SUFFIXES,
    *RAW_SUFFIXES,
    *(".apng", ".avifs", ".dds", ".dib", ".dpx", ".exr", ".hdr", ".heic", ".heif", ".hif", ".ico"),
    *(".j2k", ".jp2", ".jpe", ".jxl", ".jxr", ".kra", ".mpo", ".pam", ".pbm", ".pcx", ".pfm"),
    *(".pgm", ".pnm", ".ppm", ".psb", ".psd", ".qoi", ".sgi", ".svg", ".xcf"),
}


class Job(NamedTuple):
    source: Path
    target: Path


def plan_jobs(
    sources: list[Path], output: Path, format_name: str | None
) -> tuple[list[Job], OutputFormat]:
    """Return the jobs and their output format.

    Args:
        sources: Image files, and directories that are searched recursively.
        output: A directory or, for one source file, a path with an image suffix.
        format_name: A key of OUTPUT_FORMATS. The default is the suffix of `output`, or PNG.

    Raises:
        ValueError: A source is missing, or the outputs cannot be named.
    """
    if missing := [str(source) for source in sources if not source.exists()]:
        raise ValueError(f"No such file or directory: {', '.join(missing)}.")
    if output.suffix.lower() not in IMAGE_SUFFIXES or output.is_dir():
        output_format = OUTPUT_FORMATS[format_name or "png"]
        names = _find_inputs(sources, output)
        return _name_outputs(names, output, output_format.suffixes[0]), output_format
    if len(sources) > 1 or sources[0].is_dir():
        raise ValueError(f"{output} can hold only one image; give a directory.")
    if not (suffix_format := find_output_format(output.suffix)):
        raise ValueError(f"Cannot write {output.suffix} files. Use {', '.join(OUTPUT_FORMATS)}.")
    if format_name not in (None, suffix_format.name):
        raise ValueError(f"--format {format_name} contradicts the suffix of {output}.")
    return [Job(sources[0], output)], suffix_format


def _find_inputs(sources: list[Path], output_directory: Path) -> dict[Path, Path]:
    """Map each input to its path relative to the output directory. Earlier outputs are left out."""
    names, source_digests = {}, {}
    output_directory = output_directory.resolve()
    for source in sources:
        resolved = source.resolve()
        if not source.is_dir():
            names[source] = Path(source.name)
            # A shell pattern such as *.* also matches an earlier in-place run's outputs.
            if resolved.parent == output_directory and (provenance := read_provenance(source)):
                source_digests[source] = provenance.source_digest
            continue
        is_outside_output = not resolved.is_relative_to(output_directory)
        for path in find_image_files(source, IMAGE_SUFFIXES):
            if is_outside_output and path.resolve().is_relative_to(output_directory):
                continue
            if provenance := read_provenance(path):
                if resolved == output_directory:
                    continue
                source_digests[path] = provenance.source_digest
            names[path] = path.relative_to(source)
    if source_digests:
        readable = (path for path in names if os.access(path, os.R_OK))
        input_digests = {compute_digest(path.read_bytes()) for path in readable}
        for path, source_digest in source_digests.items():
            if source_digest in input_digests:
                print(f"{path} is skipped: it is an upscaled copy of another input.")
                del names[path]
    if not names:
        raise ValueError(f"Every image is an earlier output in {output_directory}. Use another -o.")
    return names


def _name_outputs(names: dict[Path, Path], output_directory: Path, suffix: str) -> list[Job]:
    # If a.jpg and a.tif would both become a.png, each keeps its own suffix too.
    stem_counts = Counter(str(name.with_suffix("")).casefold() for name in names.values())
    jobs: dict[str, Job] = {}
    for source, name in names.items():
        stem = name.with_suffix("")
        is_unique = stem_counts[str(stem).casefold()] == 1
        job = Job(source, output_directory / f"{stem if is_unique else name}{suffix}")
        # File systems may ignore case.
        if (other := jobs.setdefault(str(job.target).casefold(), job)) is not job:
            raise ValueError(
                f"{other.source} and {source} would both be written to {job.target}. Upscale "
                "their parent directory, or use separate output directories."
            )
    return list(jobs.values())
