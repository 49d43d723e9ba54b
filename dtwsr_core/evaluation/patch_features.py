"""ResNet-50 patch features, on which `dtwsr eval` computes the Frechet distance.

Never use them in a loss: the distance is an independent check only while no model trains on them.
"""

from __future__ import annotations

from safetensors.torch import load_file
from torch import Tensor, nn
from torchvision.models import resnet50
from torchvision.transforms import Normalize

from .pretrained import IMAGENET_MEAN, IMAGENET_STD, fetch_weights


class PatchFeatures(nn.Module):
    """The first use downloads `timm/resnet50.a1_in1k` (100 MB) from Hugging Face."""

    def __init__(self) -> None:
        super().__init__()
        resnet = resnet50()
        resnet.load_state_dict(load_file(fetch_weights("timm/resnet50.a1_in1k")))
        self.layers = nn.Sequential(
            Normalize(IMAGENET_MEAN, IMAGENET_STD),
            resnet.conv1,
            resnet.bn1,
            resnet.relu,
            resnet.maxpool,
            resnet.layer1,
            resnet.layer2,
            nn.AvgPool2d(2),
        )
        self.eval().requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        """Map (B, 3, H, W) in 0..1, on any device, to (N, 512): one row per 16x16 pixels."""
        features: Tensor = self.layers(images.to(next(self.parameters()).device))
        return features.movedim(1, -1).flatten(0, -2)
