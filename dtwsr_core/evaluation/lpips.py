"""LPIPS (Zhang et al., arXiv 1801.03924) on VGG16, as a metric and as a loss."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn
from torchvision.models.vgg import cfgs, make_layers

from .pretrained import IMAGENET_MEAN, IMAGENET_STD, fetch_weights

STAGE_BOUNDS = 0, 4, 9, 16, 23, 30  # indices into VGG16's layers
STAGE_COUNT = len(STAGE_BOUNDS) - 1
NORM_EPSILON = 1e-8
# The authors' channel weights, converted from their pickle.
HEADS_PATH = Path(__file__).parents[1] / "weights" / "lpips-heads.safetensors"


class LPIPS(nn.Module):
    """The first use downloads `timm/vgg16.tv_in1k` (530 MB) from Hugging Face."""

    def __init__(self) -> None:
        super().__init__()
        layers = make_layers(cfgs["D"])
        with safe_open(fetch_weights("timm/vgg16.tv_in1k"), "pt") as file:
            layers.load_state_dict(
                {name: file.get_tensor(f"features.{name}") for name in layers.state_dict()}
            )
        self.stages = nn.ModuleList(layers[start:stop] for start, stop in pairwise(STAGE_BOUNDS))
        heads = load_file(HEADS_PATH)
        self.heads = nn.ParameterList(heads[str(index)] for index in range(STAGE_COUNT))
        self.mean = nn.Parameter(torch.tensor(IMAGENET_MEAN)[:, None, None])
        self.std = nn.Parameter(torch.tensor(IMAGENET_STD)[:, None, None])
        self.requires_grad_(False)

    def extract_features(self, images: Tensor, stage_count: int = STAGE_COUNT) -> list[Tensor]:
        """Map (B, 3, H, W) in 0..1 to unit-norm features (B, h, w, C) of the first stages."""
        hidden = (images - self.mean) / self.std
        hidden = hidden.contiguous(memory_format=torch.channels_last)
        features = []
        for index in range(stage_count):
            hidden = self.stages[index](hidden)
            vectors = hidden.movedim(1, -1)
            squared_norms = vectors.square().sum(-1, keepdim=True)
            features.append(vectors * (squared_norms + NORM_EPSILON).rsqrt())
        return features

    def compute_stage_distances(self, first: list[Tensor], second: list[Tensor]) -> Tensor:
        """Return the batch mean of each stage's LPIPS term, shape (stage_count,)."""
        distances = [
            ((first_stage - second_stage).square().mean((1, 2)) * head).sum(-1)
            for first_stage, second_stage, head in zip(first, second, self.heads, strict=False)
        ]
        return torch.stack(distances).mean(1)

    def compute_scores(self, outputs: Iterable[Tensor], target: Tensor) -> list[float]:
        """Return the LPIPS from `target` of each output. All are (B, 3, H, W), on any device."""
        target_features = self.extract_features(target.to(self.mean.device))
        scores = []
        for output in outputs:
            features = self.extract_features(output.to(self.mean.device))
            scores.append(float(self.compute_stage_distances(features, target_features).sum()))
        return scores
