"""FouriScale (Huang et al., ECCV 2024): sampling above the training size. Sizes are (H, W)."""

from .blocks import parse_blocks
from .branches import BranchLayout, subsample_tokens
from .cascade import MAX_STAGE_SCALE, CascadeGuidance, get_stage_sizes
from .conv import Variant, convolve_dilated, convolve_rows
from .latent_guidance import LowPass, apply_spectral_low_pass, blend_low_frequencies, resize_planes
from .lowpass import LowPassFilter
from .plan import START_ABOVE, VAE_SCALE_FACTOR, Plan
from .presets import FAMILIES, Family, Size
from .schedule import CURVES, MEASURES, Schedule
from .window_attention import SharedTokens, TokenLayout, WindowAttention
from .windows import WindowGrid

__all__ = [
    "CURVES",
    "FAMILIES",
    "MAX_STAGE_SCALE",
    "MEASURES",
    "START_ABOVE",
    "VAE_SCALE_FACTOR",
    "BranchLayout",
    "CascadeGuidance",
    "Family",
    "LowPass",
    "LowPassFilter",
    "Plan",
    "Schedule",
    "SharedTokens",
    "Size",
    "TokenLayout",
    "Variant",
    "WindowAttention",
    "WindowGrid",
    "apply_spectral_low_pass",
    "blend_low_frequencies",
    "convolve_dilated",
    "convolve_rows",
    "get_stage_sizes",
    "parse_blocks",
    "resize_planes",
    "subsample_tokens",
]
