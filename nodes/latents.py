"""Reading a LATENT input and validating it against a MODEL."""

from __future__ import annotations

from typing import Any

from comfy import latent_formats
from torch import Tensor

IMAGE_NDIM = 4
VIDEO_NDIM = 5


def get_visual_samples(latent: dict[str, Any], model: Any, input_name: str) -> Tensor:
    """Return the image or video in a LATENT, as float32 (B, C, H, W) or (B, C, T, H, W).

    Of a latent with video and audio streams, this is the video. For a model with a frame axis,
    a 4-D latent becomes one frame, as in KSampler.

    Raises:
        ValueError: `model` does not generate images or video, or the latent has another format
            or is not finite. The message refers to the latent as `input_name`.
    """
    latent_format = model.get_model_object("latent_format")
    if latent_format.latent_dimensions == 1 or isinstance(latent_format, latent_formats.ACEAudio):
        raise ValueError(
            f"model generates {type(latent_format).__name__} latents, which are not images or "
            "video. Connect an image or video model."
        )
    if isinstance(latent_format, latent_formats.MiniMaxH3Video):
        latent_format = latent_formats.MiniMaxH3Video  # Its subclass counts the audio's channels.
    channels, ndim = latent_format.latent_channels, latent_format.latent_dimensions + 2

    samples: Tensor = latent["samples"]
    if samples.is_nested:
        samples = samples.unbind()[0]
    if samples.ndim not in (IMAGE_NDIM, ndim) or samples.shape[1] != channels:
        frames = "frames, " if ndim == VIDEO_NDIM else ""
        raise ValueError(
            f"{input_name} has shape {tuple(samples.shape)}, but model expects (batch, "
            f"{channels}, {frames}height, width). Encode it with this model's VAE."
        )
    if not samples.isfinite().all():
        raise ValueError(
            f"{input_name} contains NaN or infinite values. The sampler or VAE that produced it "
            "overflowed; run that model in bf16 or fp32."
        )
    return samples.float() if samples.ndim == ndim else samples.float().unsqueeze(2)
