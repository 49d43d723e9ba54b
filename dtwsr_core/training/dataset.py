"""The image files of a run, and their transfer to the device: all at once, or batch by batch."""

from __future__ import annotations

import hashlib
import itertools
import logging
import math
import random
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ..imaging.image_io import from_pillow, read_rgb, to_pillow
from .pairs import ImagePool

MIN_VALIDATION_STRIDE = 16
MAX_VALIDATION_IMAGES = 32
MAX_HOST_POOL_BYTES = 2 << 30
MAX_CUDA_POOL_FRACTION = 0.25  # of the total memory; free memory would vary between resumes
DIGEST_PREFIX_BYTES = 1 << 20
DECODE_CHUNK_SIZE = 64  # bounds the decoded images in flight
MAX_READ_ATTEMPTS = 100

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImageSet:
    """The usable images of a directory."""

    training_paths: list[Path]
    validation_paths: list[Path]
    training_pixel_count: int
    side: int  # of a target
    resize_whole: bool  # whether each image is resized to `side` instead of cropped

    def read_image(self, path: Path) -> Tensor | None:
        """Return uint8 (3, H, W), or None with a warning: a damaged file must not end a run."""
        try:
            image = read_rgb(path)
        except ValueError as error:
            logger.warning("%s It is skipped.", error)
            return None
        if not self.resize_whole:
            return image
        return from_pillow(to_pillow(image).resize((self.side,) * 2, Image.Resampling.BICUBIC))

    def iterate_images(self, paths: list[Path]) -> Iterator[Tensor]:
        """Yield the readable images of `paths` in order, decoding in threads."""
        with ThreadPoolExecutor(torch.get_num_threads()) as executor:
            for start in range(0, len(paths), DECODE_CHUNK_SIZE):
                images = executor.map(self.read_image, paths[start : start + DECODE_CHUNK_SIZE])
                yield from (image for image in images if image is not None)

    def can_stay_on(self, device: torch.device) -> bool:
        limit: float = MAX_HOST_POOL_BYTES
        if device.type == "cuda":
            limit = MAX_CUDA_POOL_FRACTION * torch.cuda.get_device_properties(device).total_memory
        return 3 * self.training_pixel_count <= limit


def split_train_validation(paths: list[Path], side: int, resize_whole: bool) -> ImageSet:
    """Select the `paths` that hold a target of `side` pixels, and hold some out for validation.

    Raises:
        ValueError: Fewer than 2 images are usable.
    """
    min_side = 1 if resize_whole else side
    sizes = {path: size for path in paths if min(size := _read_size(path)) >= min_side}
    if len(sizes) < 2:
        raise ValueError(
            f"Found {len(sizes)} readable images of {min_side}x{min_side} or more; training needs "
            "at least 2. Add larger images, or lower `view`."
        )
    if skipped_count := len(paths) - len(sizes):
        logger.warning("Skipped %d images: unreadable or under %d px.", skipped_count, min_side)
    stride = max(MIN_VALIDATION_STRIDE, math.ceil(len(sizes) / MAX_VALIDATION_IMAGES))
    validation_paths = list(sizes)[::stride]
    for path in validation_paths:
        del sizes[path]
    pixel_count = len(sizes) * side**2 if resize_whole else sum(map(math.prod, sizes.values()))
    return ImageSet(list(sizes), validation_paths, pixel_count, side, resize_whole)


def _read_size(path: Path) -> tuple[int, int]:
    try:
        with Image.open(path) as image:
            return image.size
    except (OSError, ValueError, Image.DecompressionBombError):
        return 0, 0


def compute_files_digest(paths: Iterable[Path], prefix_bytes: int = DIGEST_PREFIX_BYTES) -> str:
    """Hash the size and first bytes (-1: all) of each file. Moving the files changes nothing."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            digest.update(b"%d:" % path.stat().st_size + file.read(prefix_bytes))
    return digest.hexdigest()


def load_image_pool(images: ImageSet, device: torch.device) -> ImagePool:
    """Decode all training images into one buffer on `device`."""
    pixels = torch.empty(images.training_pixel_count, 3, dtype=torch.uint8, device=device)
    offsets, sizes = [0], []
    for image in images.iterate_images(images.training_paths):
        sizes.append(image.shape[1:])
        offsets.append(offsets[-1] + image[0].numel())
        pixels[offsets[-2] : offsets[-1]] = image.to(device).flatten(1).T
    if not sizes:
        raise ValueError("No training image can be read: see the warnings above.")
    return ImagePool(pixels, torch.tensor(offsets[:-1]).to(device), torch.tensor(sizes).to(device))


class RegionDataset(Dataset[tuple[Tensor, Tensor]]):
    """Item n is the `pixels` and `sizes` of iteration n's pool. It depends on n and `seed` only."""

    def __init__(self, images: ImageSet, batch_size: int, region_size: int, seed: str) -> None:
        self.images, self.seed = images, seed
        self.batch_size, self.region_size = batch_size, region_size

    def __getitem__(self, iteration: int) -> tuple[Tensor, Tensor]:
        rng = random.Random(f"{self.seed}/{iteration}")
        regions = [self._sample_region(rng) for _ in range(self.batch_size)]
        pixels = torch.zeros(self.batch_size, self.region_size**2, 3, dtype=torch.uint8)
        for slot, region in zip(pixels, regions, strict=True):
            slot[: region[0].numel()] = region.flatten(1).T
        return pixels.flatten(0, 1), torch.tensor([region.shape[1:] for region in regions])

    def _sample_region(self, rng: random.Random) -> Tensor:
        for _ in range(MAX_READ_ATTEMPTS):
            image = self.images.read_image(rng.choice(self.images.training_paths))
            if image is not None:
                size = self.region_size
                top, left = (rng.randint(0, max(length - size, 0)) for length in image.shape[1:])
                return image[:, top : top + size, left : left + size].clone()
        raise ValueError("No training image can be read: see the warnings above.")


class ImageStream:
    """A `pool` of one batch that loader processes refill, for images that exceed the device."""

    def __init__(
        self, dataset: RegionDataset, device: torch.device, first_iteration: int, worker_count: int
    ) -> None:
        count, slot_size = dataset.batch_size, dataset.region_size**2
        self.pool = ImagePool(
            torch.empty(count * slot_size, 3, dtype=torch.uint8, device=device),
            torch.arange(count, device=device) * slot_size,
            torch.empty(count, 2, dtype=torch.int64, device=device),
            is_batch=True,
        )
        self.is_pinned = device.type == "cuda"
        loader = DataLoader(
            dataset,
            batch_size=None,
            sampler=itertools.count(first_iteration),
            num_workers=worker_count,
            pin_memory=self.is_pinned,
        )
        self.batches = iter(loader)

    def load_next_batch(self) -> None:
        pixels, sizes = next(self.batches)
        self.pool.pixels.copy_(pixels, non_blocking=self.is_pinned)
        self.pool.sizes.copy_(sizes, non_blocking=self.is_pinned)
