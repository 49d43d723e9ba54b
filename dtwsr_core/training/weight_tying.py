"""Ties the patch embeddings and heads across the low-band pixels of a cell.

With dense layers, each position in a cell learns its own function, and perceptual losses turn the
differences into a grid. Tied layers make the path around the transformer blocks shift-equivariant.
Checkpoints hold the equivalent dense weights.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ..config import DTWSRConfig
from ..model.conv_blocks import ENTRY_WEIGHT_GAIN, Stem
from ..model.network import DTWSR, PREDICTOR_FEATURE_SCALE
from ..model.patches import CHANNELS


class TiedTensor(nn.Module):
    """Parametrizes a linear layer's weight or bias by the block that all pixels share.

    Args:
        layouts: For each tensor axis, (pixels, block size): the indices that belong to each pixel.
    """

    def __init__(self, *layouts: Tensor) -> None:
        super().__init__()
        self.pixel_count = len(layouts[0])
        self.first_pixel_indices = [layout[0] for layout in layouts]
        self.rows: Tensor
        self.columns: Tensor
        self.register_buffer("rows", layouts[0].flatten().argsort(), persistent=False)
        self.register_buffer("columns", layouts[-1].flatten().argsort(), persistent=False)

    def forward(self, block: Tensor) -> Tensor:
        if block.ndim == 1:
            return block.repeat(self.pixel_count).index_select(0, self.rows)
        identity = torch.eye(self.pixel_count, device=block.device)
        diagonal = (identity[:, None, :, None] * block[:, None]).flatten(2).flatten(0, 1)
        return diagonal.index_select(0, self.rows).index_select(1, self.columns)

    def right_inverse(self, dense: Tensor) -> Tensor:
        for axis, indices in enumerate(self.first_pixel_indices):
            dense = dense.index_select(axis, indices)
        return dense


class UnitScaleWeight(nn.Module):
    """Parametrizes the denoiser's entry kernel as if its input were the unscaled features.

    Those have about unit variance, so the optimizers' steps have their usual effect.
    """

    def forward(self, weight: Tensor) -> Tensor:
        return weight / PREDICTOR_FEATURE_SCALE

    def right_inverse(self, weight: Tensor) -> Tensor:
        return weight * PREDICTOR_FEATURE_SCALE


@torch.no_grad()
def initialize_for_tying(model: DTWSR) -> None:
    """Rescale a new `model`, so that `tie_weights` leaves default initializations to train."""
    model.denoiser.embed_source.weight.mul_(model.config.patch)  # the fan-in of one pixel
    entry_weight = model.denoiser.stem.get_parameter("entry.weight")
    entry_weight.div_(ENTRY_WEIGHT_GAIN * PREDICTOR_FEATURE_SCALE)


def can_tie_weights(config: DTWSRConfig) -> bool:
    has_linear_path = config.draft_blocks > 0 and config.cell_context and not config.head_width
    return has_linear_path and config.patch > 1 and config.width % config.patch**2 == 0


def tie_weights(model: DTWSR) -> None:
    """Parametrize `model` on the CPU in place, keeping the weights of each cell's first pixel."""
    for layer, name, parametrization in _iterate_tied_tensors(model):
        parametrize.register_parametrization(layer, name, parametrization)
    if isinstance(stem := model.denoiser.stem, Stem):  # a half-scale model has none
        parametrize.register_parametrization(stem.entry, "weight", UnitScaleWeight())


def has_tied_weights(model: DTWSR) -> bool:
    """Return whether `tie_weights` would leave the function of `model` unchanged."""
    return can_tie_weights(model.config) and all(
        torch.equal(tied(tied.right_inverse(getattr(layer, name))), getattr(layer, name))
        for layer, name, tied in _iterate_tied_tensors(model)
    )


def _iterate_tied_tensors(model: DTWSR) -> Iterator[tuple[nn.Module, str, TiedTensor]]:
    config, denoiser = model.config, model.denoiser
    assert model.draft is not None
    patch, pixel_count = config.patch, config.patch**2

    def get_token_layout(width: int, token_count: int = 1) -> Tensor:
        indices = torch.arange(token_count * width)
        return rearrange(indices, "(k n d) -> n (k d)", k=token_count, n=pixel_count)

    def get_band_layout(size: int) -> Tensor:
        indices, pattern = torch.arange(CHANNELS * size**2), "(c p y q x) -> (p q) (c y x)"
        return rearrange(indices, pattern, c=CHANNELS, p=patch, q=patch, y=size // patch)

    bands = [get_band_layout(size) for count, size in config.bands for _ in range(count)]
    spectrum = bands[0]
    for band in bands[1:]:
        spectrum = torch.cat([spectrum, band + spectrum.numel()], dim=1)
    features = get_token_layout(config.stem_width * pixel_count)
    token = get_token_layout(config.width)

    # Each entry is a layer, its output layout and its input layout.
    layers: list[tuple[nn.Module, Tensor, Tensor]] = [
        (model.draft.head, spectrum, features),
        (denoiser.embed_source, get_token_layout(config.width, 1 + len(bands)), features),
    ]
    embeddings = _find_linear_layers(denoiser.embed_bands)
    layers += [(layer, token, band) for layer, band in zip(embeddings, bands, strict=True)]
    for decoder in denoiser.low_decoder, denoiser.high_decoder:
        heads = _find_linear_layers(decoder.heads)
        layers += [(layer, band, token) for layer, band in zip(heads, bands, strict=False)]
    for layer, outputs, inputs in layers:
        yield layer, "weight", TiedTensor(outputs, inputs)
        yield layer, "bias", TiedTensor(outputs)


def _find_linear_layers(module: nn.Module) -> list[nn.Linear]:
    return [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
