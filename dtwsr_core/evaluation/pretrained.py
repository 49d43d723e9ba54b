"""Pretrained ImageNet networks from Hugging Face, for the perceptual metrics."""

from __future__ import annotations

from huggingface_hub import hf_hub_download

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def fetch_weights(repository: str) -> str:
    """Return the local path of a repository's weights, downloading them on first use."""
    return hf_hub_download(repository, "model.safetensors")
