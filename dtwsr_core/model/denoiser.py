"""The transformer that denoises a packed spectrum.

Tokens are (B, rows, columns, token types, width). The timestep embedding is (B, 1, 1, 1, width).
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..config import DTWSRConfig
from ..diffusion import get_alpha_bar
from .attention import GlobalAttention, WindowAttention, get_attention_rules
from .conv_blocks import Stem, zero_init
from .embeddings import get_position_embedding, get_sinusoidal_embedding
from .patches import CHANNELS, patchify, split_by_level
from .row_bands import apply_in_row_bands

TIME_EMBEDDING_WIDTH = 256
TIME_EMBEDDING_RANGE = 1000  # timesteps are rescaled to 0..1000, as in DiT
NORM_EPSILON = 1e-6


class Denoiser(nn.Module):
    """The paper's two decoders, LEDec and HDDec, with their input embeddings."""

    def __init__(self, config: DTWSRConfig) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.band_counts = [count for count, _ in config.bands]
        in_channels = config.stem_width if config.draft_blocks else CHANNELS
        self.stem = (
            Stem(in_channels, config.stem_width, config.stem_blocks)
            if config.stem_width
            else nn.Identity()
        )
        tokens_per_cell = 1 + sum(self.band_counts) if config.cell_context else 1
        self.embed_source = nn.Linear(
            (config.stem_width or CHANNELS) * config.patch**2, tokens_per_cell * width
        )
        self.embed_bands = nn.ModuleList(
            BandLinear(count if config.cell_context else 1, CHANNELS * patch_size**2, width)
            for count, patch_size in config.bands
        )
        self.embed_time = nn.Sequential(
            nn.Linear(TIME_EMBEDDING_WIDTH, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU()
        )
        self.low_decoder = Decoder(config, config.low_blocks, config.bands[:1])
        self.high_decoder = Decoder(config, config.high_blocks, config.bands)

    def embed_condition(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Embed an image or `BasePredictor` features, (B, C, h, w) at the low band's size.

        Returns:
            The condition tokens and the stem's features. Each cell holds the input token, then an
            offset for each sub-band's token.
        """
        config, features = self.config, self.stem(inputs)
        tokens: Tensor = self.embed_source(patchify(features, config.patch))
        tokens = tokens.unflatten(-1, (-1, config.width))
        if not config.cell_context:
            tokens = F.pad(tokens, (0, 0, 0, sum(self.band_counts)))
        if not config.window:
            rows, columns = tokens.shape[1:3]
            tokens = tokens + get_position_embedding(rows, columns, config, tokens.device)
        return tokens, features

    def forward(self, noisy: Tensor, timestep: Tensor, condition_tokens: Tensor) -> Tensor:
        """Map a noisy packed spectrum at `timestep` (B,) to a float32 packed spectrum."""
        config, timestep = self.config, timestep.view(-1, 1, 1, 1)
        time = self.embed_time(
            get_sinusoidal_embedding(
                timestep * TIME_EMBEDDING_RANGE / config.steps, TIME_EMBEDDING_WIDTH
            )
        )
        if config.cell_context:
            noisy = noisy * get_alpha_bar(timestep, config.steps).sqrt()
        source, *offsets = condition_tokens.split([1, *self.band_counts], dim=-2)
        levels = zip(self.embed_bands, split_by_level(noisy, config), offsets, strict=True)
        low, *high = [embed(patches) + offset for embed, patches, offset in levels]

        low, [low_band] = self.low_decoder(torch.cat([source, low], -2), time)
        _, [low_residual, *high_bands] = self.high_decoder(
            torch.cat([source, *high, low], -2), time
        )
        return torch.cat([low_band + low_residual, *high_bands], dim=-1).float()


class Decoder(nn.Module):
    """Transformer blocks over [input, high bands, low band], then a head for each sub-band."""

    def __init__(self, config: DTWSRConfig, block_count: int, bands: list[tuple[int, int]]) -> None:
        super().__init__()
        self.high_band_counts = [count for count, _ in bands[1:]]
        self.has_output_norm = config.head_width > 0
        self.blocks = nn.ModuleList(
            TransformerBlock(config, sum(self.high_band_counts), shifted=index % 2 == 1)
            for index in range(block_count)
        )
        self.modulation = zero_init(nn.Linear(config.width, 2 * config.width))
        self.heads = nn.ModuleList(_build_head(config, *band) for band in bands)

    def forward(self, tokens: Tensor, time: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the low band's tokens, and each level's patches with the low band first."""
        for block in self.blocks:
            tokens = block(tokens, time)
        _, *high, low = tokens.split([1, *self.high_band_counts, 1], dim=-2)
        shift, scale = self.modulation(time).chunk(2, dim=-1)
        modulate = _normalize_and_modulate if self.has_output_norm else _modulate_tokens
        patches = [
            head(modulate(group, shift, scale)).flatten(-2)
            for head, group in zip(self.heads, [low, *high], strict=True)
        ]
        return low, patches


class TransformerBlock(nn.Module):
    """A DiT block with AdaLN-Zero, which is initially the identity."""

    def __init__(self, config: DTWSRConfig, high_band_count: int, shifted: bool) -> None:
        super().__init__()
        width, rules = config.width, get_attention_rules(high_band_count)
        self.attention = (
            WindowAttention(width, config.heads, rules, config.window, shifted)
            if config.window
            else GlobalAttention(width, config.heads, rules)
        )
        self.mlp = nn.Sequential(
            nn.Linear(width, config.mlp_ratio * width),
            nn.GELU(),
            nn.Linear(config.mlp_ratio * width, width),
        )
        self.modulation = zero_init(nn.Linear(width, 6 * width))

    def forward(self, tokens: Tensor, time: Tensor) -> Tensor:
        run_branches = partial(self._run_branches, self.modulation(time).chunk(6, dim=-1))
        if not isinstance(self.attention, WindowAttention):
            return run_branches(tokens)
        size = self.attention.window_size
        halo = size if self.attention.shift else 0
        return apply_in_row_bands(
            run_branches, tokens, dim=1, halo=halo, working_bytes=tokens.nbytes, alignment=size
        )

    def _run_branches(self, modulation: Sequence[Tensor], tokens: Tensor) -> Tensor:
        branches = (self.attention, modulation[:3]), (self.mlp, modulation[3:])
        for layer, (shift, scale, gate) in branches:
            tokens = tokens.addcmul(layer(_normalize_and_modulate(tokens, shift, scale)), gate)
        return tokens


class BandLinear(nn.Module):
    """One linear layer for each token type. With `band_count` 1, all types share the layer."""

    def __init__(self, band_count: int, in_features: int, out_features: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(in_features, out_features) for _ in range(band_count))

    def forward(self, tokens: Tensor) -> Tensor:
        if len(self.layers) == 1:
            shared: Tensor = self.layers[0](tokens)
            return shared
        bands = zip(self.layers, tokens.flatten(0, -3).unbind(-2), strict=True)
        results = torch.stack([layer(band) for layer, band in bands], dim=-2)
        return torch.unflatten(results, 0, tokens.shape[:-2])


def _modulate_tokens(tokens: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return shift.addcmul(tokens, 1 + scale)


def _normalize_and_modulate(tokens: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return _modulate_tokens(F.layer_norm(tokens, tokens.shape[-1:], eps=NORM_EPSILON), shift, scale)


def _build_head(config: DTWSRConfig, band_count: int, patch_size: int) -> nn.Module:
    in_features = config.head_width or config.width
    output = zero_init(BandLinear(band_count, in_features, CHANNELS * patch_size**2))
    if not config.head_width:
        return output
    return nn.Sequential(BandLinear(band_count, config.width, config.head_width), nn.GELU(), output)
