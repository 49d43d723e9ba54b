"""The DTWSR network's hyperparameters, and the named presets."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

_POSITIVE_FIELDS = ("scale", "levels", "patch", "steps", "width", "heads", "mlp_ratio", "view")
_WIDTH_MULTIPLE = 8  # the position embedding holds a sine and a cosine for each of 4 coordinates


@dataclass(frozen=True)
class DTWSRConfig:
    """Hyperparameters of a `DTWSR`. The defaults are the paper's general 4x model.

    The field names are keys in every checkpoint. `model/network.py` has a table of how the optional
    parts combine.

    Raises:
        ValueError: A field is out of range, or two fields are incompatible.
    """

    scale: int = 4  # upscaling factor
    wavelet: str = "haar"  # name of an orthogonal PyWavelets wavelet
    levels: int = 2  # wavelet decomposition levels
    patch: int = 4  # patch size in the low band
    steps: int = 4  # diffusion timesteps
    width: int = 512  # hidden size of the transformer
    heads: int = 8  # attention head count
    mlp_ratio: int = 4  # MLP hidden size divided by `width`
    low_blocks: int = 8  # transformer blocks in the low-frequency decoder (LEDec)
    high_blocks: int = 14  # transformer blocks in the high-frequency decoder (HDDec)
    head_width: int = 512  # hidden size of the output heads; 0 selects linear heads without a norm
    view: int = 40  # size of the training crops, in input pixels

    # Additions for small models. 0 or False disables each.
    stem_width: int = 0  # channels of the convolutions that embed the input
    stem_blocks: int = 0  # residual blocks in the denoiser's stem
    # Give each sub-band its own patch embedding, add a projection of the cell's input to each
    # token, and multiply the noisy spectrum by sqrt(alpha_bar).
    cell_context: bool = False
    # Size of the shifted attention windows, in cells. Windows replace the position embedding with a
    # learned bias, so the model accepts tiles of any size instead of only `view`.
    window: int = 0
    # Diffuse (image - bicubic) * residual_gain. With 0, diffuse (image - 0.5) * 2.
    residual_gain: float = 0.0
    # Residual blocks in `BasePredictor`, a CNN that replaces the denoiser at the first timestep.
    # The later timesteps add to its prediction, so training them cannot lower its fidelity.
    draft_blocks: int = 0
    # Index of the first `BasePredictor` block that the later timesteps rerun with `WeightDeltas`.
    # 0 disables the deltas; it does not mean all blocks.
    redraft_after: int = 0
    # Subtract the 3x3-cell median from the denoiser's output. This removes patterns that repeat in
    # every cell, which LPIPS rewards as texture but which are visible as scan lines.
    descreen: bool = False
    retouch_blocks: int = 0  # residual blocks in `PixelRefiner`, which runs at timestep 1
    # Sample only the first and the last timestep. This suits a model whose last timestep depends on
    # the noisy spectrum too weakly for the timesteps in between to change the result.
    skip_middle_steps: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            minimum = 1 if name in _POSITIVE_FIELDS else 0
            if not isinstance(value, str) and not minimum <= value < math.inf:
                raise ValueError(f"{name} is {value}; it must be {minimum} or more.")
        if 2**self.levels > self.scale:
            raise ValueError(
                f"levels={self.levels} requires scale >= {2**self.levels}, got "
                f"scale={self.scale}. Use fewer levels."
            )
        if self.width % math.lcm(_WIDTH_MULTIPLE, self.heads):
            raise ValueError(
                f"width={self.width} must be a multiple of {_WIDTH_MULTIPLE} and of "
                f"heads={self.heads}."
            )
        if self.draft_blocks and not self.stem_width:
            raise ValueError(
                f"draft_blocks={self.draft_blocks} requires stem_width > 0, got "
                f"stem_width={self.stem_width}."
            )
        if self.view % self.input_multiple:
            raise ValueError(
                f"view={self.view} must be a multiple of {self.input_multiple} for this model."
            )

    @property
    def cell_size(self) -> int:
        """Side of the square of output pixels that each token describes."""
        return self.patch << self.levels

    @property
    def input_multiple(self) -> int:
        """Input sides must be multiples of this, so that they hold whole cells and windows."""
        return math.lcm(self.cell_size * max(self.window, 1), self.scale) // self.scale

    @property
    def delta_block_indices(self) -> range:
        """Indices of the `BasePredictor` blocks that the later timesteps rerun."""
        return range(self.redraft_after or self.draft_blocks, self.draft_blocks)

    @property
    def timesteps(self) -> list[int]:
        """The timesteps that the sampler runs, in order."""
        descending = range(self.steps, 0, -1)
        return [t for t in descending if t in (self.steps, 1) or not self.skip_middle_steps]

    @property
    def bands(self) -> list[tuple[int, int]]:
        """(sub-band count, patch size) of the low band, then of each level from coarse to fine."""
        return [(1, self.patch)] + [(3, self.patch << level) for level in range(self.levels)]

    def halve_scale(self) -> DTWSRConfig:
        """Return this config at half the scale, with one level and one HDDec block fewer."""
        high_blocks = max(self.high_blocks - 1, 0)
        return replace(self, scale=self.scale // 2, levels=self.levels - 1, high_blocks=high_blocks)


_FACE = DTWSRConfig(scale=8, levels=3, patch=2, low_blocks=6, high_blocks=16, view=16)
_SMALL = DTWSRConfig(
    patch=2,
    width=64,
    heads=2,
    mlp_ratio=2,
    low_blocks=1,
    high_blocks=2,
    head_width=0,
    view=32,
    stem_width=64,
    stem_blocks=8,
    cell_context=True,
    window=2,
    residual_gain=4.0,
    draft_blocks=18,
    descreen=True,
    retouch_blocks=2,
)
_WIDE = replace(
    _SMALL,
    steps=2,
    width=128,
    heads=4,
    high_blocks=4,
    view=60,
    stem_width=128,
    stem_blocks=10,
    draft_blocks=12,
    descreen=False,
    retouch_blocks=0,
)

PRESETS = {
    "general-4x": DTWSRConfig(),
    "face-8x": _FACE,
    "face-16x": replace(_FACE, scale=16),
    "small-4x": replace(_SMALL, redraft_after=4),
    "small-2x": replace(_SMALL, scale=2, levels=1, view=48),
    "wide-4x": _WIDE,
    "wide-2x": _WIDE.halve_scale(),
}
