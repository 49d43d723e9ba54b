"""Enlarging a latent in pixel space: decode, upscale, encode."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from comfy.model_management import get_total_memory
from torch import Tensor

from ..cores import dtwsr, fouriscale
from ..latents import VIDEO_NDIM
from ..upscale import upscale_image
from .progress import SectionedProgressBar

# In pixels. These are the defaults of ComfyUI's tiled VAE nodes.
VAE_TILE_SIZE = 512
VAE_TILE_OVERLAP = 64
MAX_UNTILED_MEMORY_FRACTION = 0.8
# The relative lengths of the progress bar's sections.
DECODE_WEIGHT, UPSCALE_WEIGHT, ENCODE_WEIGHT = 1, 2, 2
WRAP_MODES: dict[tuple[bool, ...], dtwsr.Wrap] = {
    (False, False): False,
    (False, True): "x",
    (True, False): "y",
    (True, True): True,
}


def validate_vae(vae: Any, samples: Tensor) -> None:
    """Raise ValueError unless `vae` can decode `samples` and encode the result to that format."""
    if vae is None or vae.first_stage_model is None:
        raise ValueError("vae is empty: the checkpoint has no VAE. Connect a Load VAE node.")
    if (vae.latent_channels, vae.latent_dim + 2) != (samples.shape[1], samples.ndim):
        raise ValueError(
            f"vae is for {vae.latent_dim + 2}-D latents with {vae.latent_channels} channels, but "
            f"latent has shape {tuple(samples.shape)}. Connect this model's VAE."
        )
    encode_factor = vae.spacial_compression_encode()
    decode_factor = vae.spacial_compression_decode()
    if encode_factor != decode_factor:
        raise ValueError(
            f"vae encodes at 1/{encode_factor} scale but decodes at {decode_factor}x, "
            "like Stable Cascade's stage C. Enlarge a latent that decodes to the finished image."
        )


@dataclass(frozen=True)
class PixelUpscaler:
    vae: Any
    upscale_model: Any | None  # None selects the bundled DTWSR
    seed: int

    def upscale_latent(self, samples: Tensor, size: fouriscale.Size) -> Tensor:
        """Return the encoding of the upscaled images of `samples`.

        Args:
            samples: (B, C, [T,] h, w) in the VAE's scale.
            size: The result's (H, W) in latent pixels.

        Returns:
            (B, C, [T,] H, W), with the device and dtype of `samples`.

        Raises:
            ValueError: The VAE's encoding has another shape, or is not finite.
        """
        bar = SectionedProgressBar(len(samples) * (DECODE_WEIGHT + UPSCALE_WEIGHT + ENCODE_WEIGHT))
        # A video VAE would encode a batch of images as the frames of one video.
        items = [self._upscale_item(item, size, bar) for item in samples.split(1)]
        return torch.cat(items).to(samples)

    def _upscale_item(
        self, samples: Tensor, size: fouriscale.Size, bar: SectionedProgressBar
    ) -> Tensor:
        vae_scale_factor = self.vae.spacial_compression_encode()
        image_size = size[0] * vae_scale_factor, size[1] * vae_scale_factor
        with bar.run_section(DECODE_WEIGHT):
            frames = self._decode_frames(samples)
        with bar.run_section(UPSCALE_WEIGHT):
            frames = _resize_frames(self._upscale_frames(frames), image_size)
        with bar.run_section(ENCODE_WEIGHT):
            encoded = self._encode_frames(frames)
        if encoded.shape != (expected_shape := (*samples.shape[:-2], *size)):
            raise ValueError(
                f"vae encoded the upscaled image to shape {tuple(encoded.shape)}; expected "
                f"{expected_shape}. Connect this model's VAE."
            )
        if not encoded.isfinite().all():
            raise ValueError(
                "vae produced NaN or infinite values. Start ComfyUI with --bf16-vae or --fp32-vae."
            )
        return encoded

    def _decode_frames(self, samples: Tensor) -> Tensor:
        """Return the IMAGE (T, H, W, C) of one batch item."""
        vae = self.vae
        if self._fits_in_memory(vae.memory_used_decode(samples.shape, vae.vae_dtype)):
            images: Tensor = vae.decode(samples)
        else:
            vae_scale_factor = vae.spacial_compression_decode()
            tile_size = VAE_TILE_SIZE // vae_scale_factor
            overlap = VAE_TILE_OVERLAP // vae_scale_factor
            images = vae.decode_tiled(samples, tile_size, tile_size, overlap)
        return images[0] if images.ndim == VIDEO_NDIM else images

    def _upscale_frames(self, frames: Tensor) -> Tensor:
        if self.upscale_model is None:
            # ComfyUI's Seamless Tiling node, newer than 0.30.0, sets this attribute to (y, x).
            wrap = WRAP_MODES[tuple(getattr(self.vae, "seamless_tiling", (False, False)))]
            return upscale_image(frames, fouriscale.MAX_STAGE_SCALE, seed=self.seed, wrap=wrap)
        # Imported here because the module registers architectures with spandrel.
        from comfy_extras.nodes_upscale_model import ImageUpscaleWithModel

        upscaled: Tensor = ImageUpscaleWithModel.execute(self.upscale_model, frames)[0]
        return upscaled

    def _encode_frames(self, frames: Tensor) -> Tensor:
        vae = self.vae
        is_video = vae.latent_dim + 2 == VIDEO_NDIM
        shape = (frames.movedim(-1, 0)[None] if is_video else frames.movedim(-1, 1)).shape
        if self._fits_in_memory(vae.memory_used_encode(shape, vae.vae_dtype)):
            encoded: Tensor = vae.encode(frames)
        else:
            encoded = vae.encode_tiled(frames, VAE_TILE_SIZE, VAE_TILE_SIZE, VAE_TILE_OVERLAP)
        return encoded

    def _fits_in_memory(self, byte_count: float) -> bool:
        """ComfyUI retries in tiles after an out-of-memory error, which a CPU never raises."""
        return bool(byte_count <= MAX_UNTILED_MEMORY_FRACTION * get_total_memory(self.vae.device))


def _resize_frames(frames: Tensor, size: fouriscale.Size) -> Tensor:
    if frames.shape[1:3] == size:
        return frames
    planes = fouriscale.resize_planes(frames.movedim(-1, 1).float(), size, "bicubic", True)
    return planes.clamp_(0, 1).movedim(1, -1)
