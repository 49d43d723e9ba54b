"""A VAE for the toy latents, with no weights. Import this module after `import_comfyui`."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from comfy.sd import VAE
from torch import Tensor, nn

from .data import BACKGROUND_COLOR, OBJECT_COLOR, VAE_SCALE_FACTOR


class ToyAutoencoder(nn.Module):
    """Converts between latents (B, 4, h, w) and images (B, 3, 8h, 8w) in -1..1."""

    def decode(self, latents: Tensor) -> Tensor:
        return torch.as_tensor(
            F.interpolate(latents[:, :3], scale_factor=VAE_SCALE_FACTOR, mode="bicubic")
        )

    def encode(self, images: Tensor) -> Tensor:
        # Sampling each cell's center inverts `decode` more closely than averaging the cell.
        colors = F.interpolate(images, scale_factor=1 / VAE_SCALE_FACTOR, mode="bilinear")
        # The textures are gray, so red minus blue depends only on the object's coverage.
        low, high = (red - blue for red, _, blue in (BACKGROUND_COLOR, OBJECT_COLOR))
        coverage = ((colors[:, :1] - colors[:, 2:] - low) / (high - low)).clamp(0, 1)
        return torch.cat([colors, 2 * coverage - 1], dim=1)


def build_vae() -> Any:
    """Return a ComfyUI VAE that runs `ToyAutoencoder`."""
    vae = VAE({"pixel_space_vae": torch.ones(())})
    vae.first_stage_model = ToyAutoencoder()
    vae.latent_channels = 4
    vae.downscale_ratio = vae.upscale_ratio = VAE_SCALE_FACTOR
    return vae
