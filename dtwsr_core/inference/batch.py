"""Runs the jobs of `dtwsr upscale`. Decoding, upscaling and encoding overlap."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from tqdm import tqdm

from ..atomic_write import require_writable
from ..formats.decode import decode_image
from ..formats.encode import (
    adapt_to_format,
    encode_image,
    get_sample_maximum,
    validate_metadata_size,
)
from ..formats.metadata import ImageFile, Metadata
from ..formats.output_formats import OutputFormat
from ..formats.provenance import Provenance, add_provenance, compute_digest, read_provenance
from ..model.network import DTWSR
from .compute import FLOAT_BYTES, Compute
from .jobs import Job
from .memory import (
    estimate_ram_bytes,
    get_available_ram_bytes,
    is_out_of_memory,
    require_ram,
)
from .pipeline import Wrap, iterate_upscaled_blocks
from .sampler import ProgressCallback
from .scaling import get_output_size, resolve_scale
from .transfer import copy_blocks

BAR_FORMAT = "{l_bar}{bar}| {elapsed}<{remaining}"


@dataclass(frozen=True, kw_only=True)
class BatchSettings:
    """The arguments of `upscale`, and how the results are written."""

    models: Sequence[DTWSR]
    scale: float
    width: int
    height: int
    detail: float
    seed: int
    wrap: Wrap
    compute: Compute
    output_format: OutputFormat
    quality: int | None
    keep_metadata: bool
    overwrite: bool
    digest: str  # of everything that affects an output


class _PreparedImage(NamedTuple):
    source: ImageFile  # with the output's metadata
    scale: float
    output_dtype: np.dtype[Any]
    ram_bytes: int


def run_jobs(jobs: Sequence[Job], settings: BatchSettings) -> int:
    """Run every job and return the failure count. A failure is printed, and the batch continues."""
    source_paths = {job.source.resolve() for job in jobs}
    failed_jobs = []

    def report_failure(job: Job, error: Exception) -> None:
        if is_out_of_memory(error):
            error = ValueError("out of memory. Lower the scale, or close other programs.")
        elif not isinstance(error, ValueError | OSError):
            raise error
        failed_jobs.append(job)
        tqdm.write(f"dtwsr: {job.source}: {error}", file=sys.stderr)

    def write_output(job: Job, output: ImageFile) -> None:
        try:
            encode_image(output, job.target, settings.output_format, settings.quality)
            tqdm.write(f"{job.source} -> {job.target}")
        except Exception as error:
            report_failure(job, error)

    with (
        tqdm(total=len(jobs), bar_format=BAR_FORMAT, disable=None, leave=False) as bar,
        ThreadPoolExecutor(2) as executor,  # the next job's decoder, and the previous one's encoder
    ):
        next_read = executor.submit(_prepare_image, jobs[0], settings, source_paths)
        write: Future[None] = executor.submit(lambda: None)
        for index, job in enumerate(jobs):

            def report_progress(fraction: float, index: int = index) -> None:
                bar.update(index + fraction - bar.n)

            read = next_read
            wait([read])
            if index + 1 < len(jobs):
                next_read = executor.submit(_prepare_image, jobs[index + 1], settings, source_paths)
            try:
                if prepared := read.result():
                    if prepared.ram_bytes > get_available_ram_bytes():
                        write.result()  # frees the previous output
                        require_ram(prepared.ram_bytes)
                    output = _upscale_image(prepared, settings, report_progress)
                    write.result()
                    write = executor.submit(write_output, job, output)
                    del output
                else:
                    tqdm.write(f"{job.target} is up to date.")
            except Exception as error:
                report_failure(job, error)
        write.result()
    return len(failed_jobs)


def _prepare_image(
    job: Job, settings: BatchSettings, source_paths: set[Path]
) -> _PreparedImage | None:
    """Decode the source and check that its output can be written. None means it already is."""
    if job.target.resolve() in source_paths:
        raise ValueError(f"{job.target} is an input. Choose another output path.")
    if not job.source.is_file():
        raise ValueError("it is a broken link, or not a regular file.")
    provenance = Provenance(compute_digest(job.source.read_bytes()), settings.digest)
    if job.target.exists() and not settings.overwrite:
        if (existing := read_provenance(job.target)) == provenance:
            return None
        is_same_source = existing and existing.source_digest == provenance.source_digest
        cause = "was made with other settings" if is_same_source else "is not from this input"
        raise ValueError(f"{job.target} exists and {cause}. Use --overwrite or another -o.")
    require_writable(job.target)

    samples, metadata = decode_image(job.source)
    if not settings.keep_metadata:
        metadata = Metadata(metadata.icc_profile, metadata.color_chunks, metadata.dpi)
    scale = resolve_scale(samples.shape[:2], settings.scale, settings.width, settings.height)
    height, width = get_output_size(samples.shape[:2], scale)
    (samples, metadata), dtype = adapt_to_format(
        ImageFile(samples, metadata), (height, width), settings.output_format
    )
    metadata = add_provenance(metadata, provenance)
    validate_metadata_size(metadata, settings.output_format)

    shape = 1, samples.shape[2], *samples.shape[:2]
    ram_bytes = estimate_ram_bytes(
        shape, scale, settings.models, dtype.itemsize, settings.detail, settings.compute
    )
    ram_bytes += samples.size * FLOAT_BYTES
    ram_bytes += height * width * settings.output_format.encoder_bytes_per_pixel
    return _PreparedImage(ImageFile(samples, metadata), scale, dtype, ram_bytes)


def _upscale_image(
    prepared: _PreparedImage, settings: BatchSettings, progress: ProgressCallback
) -> ImageFile:
    """Quantize each block on the model's device, so that the output never exists as floats."""
    samples, metadata = prepared.source
    inputs = np.divide(samples, get_sample_maximum(samples.dtype), dtype=np.float32)
    size = get_output_size(samples.shape[:2], prepared.scale)
    output: NDArray[Any] = np.empty((*size, samples.shape[2]), prepared.output_dtype)
    output_view, maximum = _view_as_batch(output), get_sample_maximum(output.dtype)
    blocks = iterate_upscaled_blocks(
        _view_as_batch(inputs),
        prepared.scale,
        settings.models,
        detail=settings.detail,
        seed=settings.seed,
        wrap=settings.wrap,
        compute=settings.compute,
        progress=progress,
    )
    if not output_view.is_floating_point():
        blocks = ((index, (x * maximum).round_().clamp_(0, maximum)) for index, x in blocks)
    copy_blocks((output_view[index], block) for index, block in blocks)
    return ImageFile(output, metadata)


def _view_as_batch(samples: NDArray[Any]) -> torch.Tensor:
    """View (H, W, C) as (1, C, H, W)."""
    return torch.from_numpy(samples).movedim(-1, 0)[None]
