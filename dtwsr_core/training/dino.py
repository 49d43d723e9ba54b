"""Frozen DINOv2 features (Oquab et al., arXiv 2304.07193), for a discriminator."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from einops import rearrange
from safetensors.torch import load_file
from torch import Tensor, nn

from ..evaluation.pretrained import IMAGENET_MEAN, IMAGENET_STD, fetch_weights

WIDTH, HEAD_COUNT, MLP_WIDTH, PATCH_SIZE = 384, 6, 1536, 14
OUTPUT_BLOCK_INDICES = 1, 3, 5, 7
NORM_EPSILON = 1e-6


class DinoFeatures(nn.Module):
    """The first 8 blocks of `facebook/dinov2-small`. The first use downloads it (88 MB).

    Args:
        image_size: The side of the square images that `forward` will get.
    """

    def __init__(self, image_size: int) -> None:
        super().__init__()
        weights = load_file(fetch_weights("facebook/dinov2-small"))
        self.grid_size = image_size // PATCH_SIZE
        positions = weights["embeddings.position_embeddings"]
        self.class_token = nn.Parameter(weights["embeddings.cls_token"] + positions[:, :1])
        grid = rearrange(positions[:, 1:], "1 (h w) c -> 1 c h w", h=math.isqrt(positions.shape[1]))
        grid = F.interpolate(grid, self.grid_size, mode="bicubic")
        self.positions = nn.Parameter(rearrange(grid, "1 c h w -> 1 (h w) c").contiguous())
        projection = "embeddings.patch_embeddings.projection"
        self.patch_weight = nn.Parameter(weights[f"{projection}.weight"].flatten(1).clone())
        self.patch_bias = nn.Parameter(weights[f"{projection}.bias"].clone())
        self.blocks = nn.ModuleList(
            _load_block(weights, index) for index in range(max(OUTPUT_BLOCK_INDICES) + 1)
        )
        self.mean = nn.Parameter(torch.tensor(IMAGENET_MEAN)[:, None, None])
        self.std = nn.Parameter(torch.tensor(IMAGENET_STD)[:, None, None])
        self.requires_grad_(False)

    def forward(self, images: Tensor) -> list[Tensor]:
        """Map (B, 3, H, W) in 0..1 to normalized maps (B, 384, H // 14, W // 14)."""
        size = self.grid_size * PATCH_SIZE
        images = (images[..., :size, :size] - self.mean) / self.std
        patches = rearrange(
            images, "b c (h p) (w q) -> b (h w) (c p q)", p=PATCH_SIZE, q=PATCH_SIZE
        )
        tokens = F.linear(patches, self.patch_weight, self.patch_bias) + self.positions
        tokens = torch.cat([self.class_token.expand(len(tokens), 1, -1), tokens], dim=1)
        features = []
        for index, block in enumerate(self.blocks):
            tokens = block(tokens)
            if index in OUTPUT_BLOCK_INDICES:
                normalized = F.layer_norm(tokens[:, 1:], (WIDTH,))
                features.append(rearrange(normalized, "b (h w) c -> b c h w", h=self.grid_size))
        return features


def _load_block(weights: dict[str, Tensor], index: int) -> nn.Module:
    """Return one block as torch's encoder layer, with LayerScale folded into the projections."""

    def get_tensor(name: str) -> Tensor:
        return weights[f"encoder.layer.{index}.{name}"]

    state: dict[str, Tensor] = {}
    for kind, scale_shape in ("weight", (-1, 1)), ("bias", (-1,)):
        attention_scale, mlp_scale = (
            get_tensor(f"layer_scale{number}.lambda1").view(scale_shape) for number in (1, 2)
        )
        qkv = [get_tensor(f"attention.attention.{x}.{kind}") for x in ("query", "key", "value")]
        output = get_tensor(f"attention.output.dense.{kind}")
        state |= {
            f"norm1.{kind}": get_tensor(f"norm1.{kind}"),
            f"self_attn.in_proj_{kind}": torch.cat(qkv),
            f"self_attn.out_proj.{kind}": attention_scale * output,
            f"norm2.{kind}": get_tensor(f"norm2.{kind}"),
            f"linear1.{kind}": get_tensor(f"mlp.fc1.{kind}"),
            f"linear2.{kind}": mlp_scale * get_tensor(f"mlp.fc2.{kind}"),
        }
    block = nn.TransformerEncoderLayer(
        WIDTH,
        HEAD_COUNT,
        MLP_WIDTH,
        dropout=0,
        activation="gelu",
        layer_norm_eps=NORM_EPSILON,
        batch_first=True,
        norm_first=True,
    )
    block.load_state_dict(state)
    return block
