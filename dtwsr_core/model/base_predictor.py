"""A CNN that predicts the packed spectrum from the input image alone."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

from torch import Tensor, nn
from torch.func import functional_call

from ..config import DTWSRConfig
from .conv_blocks import LayerFn, Stem, build_residual_blocks, run_blocks, zero_init
from .patches import CHANNELS, patchify


class BasePredictor(nn.Module):
    """Predicts the first estimate, in two parts.

    The trunk (`forward`) is shared by all timesteps. The tail is the blocks in
    `config.delta_block_indices` and the linear head; `WeightDeltas` reruns it.
    """

    def __init__(self, config: DTWSRConfig) -> None:
        super().__init__()
        self.patch_size, self.trunk_depth = config.patch, config.delta_block_indices.start
        self.stem = Stem(CHANNELS, config.stem_width, config.draft_blocks)
        self.head = _build_head(config)

    def forward(self, images: Tensor) -> Tensor:
        """Map images (B, 3, h, w) in -1..1 to trunk features (B, stem_width, h, w)."""
        features: Tensor = self.stem(images, self.trunk_depth)
        return features

    @property
    def tail_blocks(self) -> list[nn.Module]:
        return list(self.stem.blocks)[self.trunk_depth :]

    def predict_spectrum(self, trunk_features: Tensor) -> Tensor:
        """Return the first estimate as a float32 packed spectrum."""
        return self.run_tail(trunk_features, self.tail_blocks, self.head)[0]

    def run_tail(
        self, trunk_features: Tensor, blocks: Iterable[LayerFn], head: LayerFn
    ) -> tuple[Tensor, Tensor]:
        """Return a float32 packed spectrum, and the features that `head` read."""
        features = run_blocks(blocks, trunk_features)
        return head(patchify(features, self.patch_size)).float(), features


class WeightDeltas(nn.Module):
    """Offsets that the later timesteps add to the weights of `BasePredictor`'s tail.

    Unlike a copy of the tail, zero offsets reproduce the predictor and track its further training.
    """

    def __init__(self, config: DTWSRConfig) -> None:
        super().__init__()
        indices = config.delta_block_indices
        blocks = zero_init(build_residual_blocks(config.stem_width, len(indices)))
        # Keyed by block index, so that they load into a model with a lower `redraft_after`.
        self.blocks = nn.ModuleDict(dict(zip(map(str, indices), blocks, strict=True)))
        self.head = _build_head(config)

    def forward(self, trunk_features: Tensor, predictor: BasePredictor) -> tuple[Tensor, Tensor]:
        """Return the result of `predictor.run_tail` with the offset weights."""
        blocks = map(_apply_weight_deltas, predictor.tail_blocks, self.blocks.values())
        head = _apply_weight_deltas(predictor.head, self.head)
        return predictor.run_tail(trunk_features, blocks, head)


def _apply_weight_deltas(layer: nn.Module, deltas: nn.Module) -> LayerFn:
    weights = {
        name: weight.detach() + deltas.get_parameter(name)
        for name, weight in layer.named_parameters()
    }
    return partial(functional_call, deltas, weights)


def _build_head(config: DTWSRConfig) -> nn.Linear:
    return zero_init(nn.Linear(config.stem_width * config.patch**2, CHANNELS * config.cell_size**2))
