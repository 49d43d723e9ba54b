"""The settings of one training phase, and the named recipes."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple, get_type_hints


class Range(NamedTuple):
    """The inclusive bounds of a field, or of each element of a tuple field."""

    minimum: float
    maximum: float = math.inf

    def __str__(self) -> str:
        if self.maximum == math.inf:
            return f"{self.minimum} or more"
        return f"from {self.minimum} to {self.maximum}"


Fraction = Annotated[float, Range(0, 1)]
NonNegative = Annotated[float, Range(0)]
PositiveInteger = Annotated[int, Range(1)]
DISCRIMINATOR_KINDS = "pair", "features", "dino"


@dataclass(frozen=True)
class Recipe:
    """The data, losses and optimizers of one phase. The defaults are the paper's.

    Stored runs and checkpoints may lack a field, so a new field must be off at its default. Each
    field's comment is its entry in docs/training-settings.md.

    Raises:
        ValueError: A field is out of range.
    """

    # Resize each image to the crop size instead of cropping it, and flip it only horizontally, as
    # for aligned faces.
    whole_pictures: bool = False
    shrink_share: Fraction = 0.0  # probability of downscaling a target to 3/4, which sharpens it
    zoom_share: Fraction = 0.0  # probability of upscaling a target by 4/3, which softens it
    recolour_share: Fraction = 0.0  # probability of shuffling the channels, or of a gray copy
    sharp_share: Fraction = 0.0  # probability of a downscaling kernel sharper than bicubic
    # Probability of a blurring or haloing kernel, with faint noise. It overrides `sharp_share`.
    soft_share: Fraction = 0.0
    noise_share: Fraction = 0.0  # probability of Gaussian noise of 1 to 7 levels in the input
    jpeg_share: Fraction = 0.0  # probability of compressing the input at a quality of 28 to 96

    # Relative frequency of the timesteps 1, 2, ... `steps`. With `draft_blocks`, the last number
    # trains the base predictor and the others the denoiser; a part whose numbers are 0 is frozen.
    step_shares: Annotated[tuple[float, ...], Range(0)] = (1, 1, 1, 1)
    pixel_weight: NonNegative = 0.5  # L1 loss on pixels
    spectrum_weight: NonNegative = 0.5  # L1 loss on the wavelet spectrum
    rms_weight: NonNegative = 0.0  # each image's RMS luma error, which PSNR measures
    chroma_weight: NonNegative = 0.0  # L1 loss on chroma, which JPEG smears across edges
    drift_weight: NonNegative = 0.0  # L1 loss on 8x8 block means, which prevents color drift
    screen_weight: NonNegative = 0.0  # RMS of the error common to all cells, seen as scan lines
    amplitude_weight: NonNegative = 0.0  # L1 loss on local amplitude spectra
    perceptual_weight: NonNegative = 0.0  # LPIPS
    adversarial_start: NonNegative = 0.15  # weight of the adversarial loss at the phase's start
    adversarial_end: NonNegative = 0.02  # the same at its end
    # The discriminator: `pair` is the paper's, on (x_{t-1}, x_t); `features` reads VGG16's
    # features; `dino` is two, on pixels and on DINOv2's features.
    critic: str = "pair"
    critic_width: PositiveInteger = 64  # channels of the discriminator's first layer

    batch: PositiveInteger = 32  # batch size of each process
    rate: NonNegative = 3e-4  # AdamW's learning rate
    muon_rate: NonNegative = 0.0  # Muon's learning rate for hidden matrices; 0 leaves them to AdamW
    critic_rate: NonNegative = 3e-5  # the discriminator's learning rate
    betas: Annotated[tuple[float, ...], Range(0, 0.9999)] = (0.5, 0.9)  # AdamW's two decay rates
    # Iterations of linear warmup, which ends after a tenth of the phase at the latest. Above 0, the
    # adversarial weight also rises over that tenth.
    warmup_steps: Annotated[int, Range(0)] = 0
    decay_share: Fraction = 0.0  # last fraction of the phase, over which the rates fall to 0
    ema: Fraction = 0.0  # decay of the moving average that is saved; 0 saves the last weights

    def __post_init__(self) -> None:
        for name, bounds in get_field_ranges().items():
            value = getattr(self, name)
            numbers = value if isinstance(value, tuple) else [value]
            if not all(math.isfinite(x) and bounds.minimum <= x <= bounds.maximum for x in numbers):
                raise ValueError(f"{name} is {value}; it must be finite and {bounds}.")
        if len(self.betas) != 2:
            raise ValueError(f"betas is {self.betas}; it needs 2 numbers, as in betas=0.9,0.99.")
        if not any(self.step_shares):
            raise ValueError(f"step_shares is {self.step_shares}; one number must be above 0.")
        if self.critic not in DISCRIMINATOR_KINDS:
            kinds = ", ".join(DISCRIMINATOR_KINDS)
            raise ValueError(f"critic is {self.critic!r}; it must be one of {kinds}.")
        if not (any(self.loss_weights.values()) or self.discriminator_kind):
            raise ValueError("Every loss weight is 0. Set at least one, such as pixel_weight.")

    @property
    def loss_weights(self) -> dict[str, float]:
        """The constant loss weights, by log key."""
        return {
            "pixel": self.pixel_weight,
            "spectrum": self.spectrum_weight,
            "rms": self.rms_weight,
            "chroma": self.chroma_weight,
            "drift": self.drift_weight,
            "screen": self.screen_weight,
            "amplitude": self.amplitude_weight,
            "lpips": self.perceptual_weight,
        }

    @property
    def discriminator_kind(self) -> str | None:
        """`critic`, or None without an adversarial loss."""
        return self.critic if self.adversarial_start or self.adversarial_end else None

    @property
    def needs_vgg(self) -> bool:
        return self.perceptual_weight > 0 or self.discriminator_kind == "features"

    @property
    def has_crop_losses(self) -> bool:
        """Whether a loss reads randomly offset crops of the results."""
        return self.needs_vgg or self.amplitude_weight > 0 or self.discriminator_kind == "dino"

    @property
    def trained_timesteps(self) -> tuple[int, ...]:
        return tuple(timestep for timestep, share in enumerate(self.step_shares, 1) if share)

    @property
    def trains_first_step(self) -> bool:
        return self.step_shares[-1] > 0

    @property
    def trains_later_steps(self) -> bool:
        return any(self.step_shares[:-1])


def get_field_ranges() -> dict[str, Range]:
    """Return the bounds of the numeric fields of `Recipe`."""
    hints = get_type_hints(Recipe, include_extras=True).items()
    return {name: hint.__metadata__[0] for name, hint in hints if hasattr(hint, "__metadata__")}


def parse_recipe(stored: dict[str, Any]) -> Recipe:
    """Build a `Recipe` from its JSON form, migrating the fields of releases up to 0.6."""
    values: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in stored.items()
    }
    if "luma_weight" in values:
        values["rms_weight"] = values.get("rms_weight", 0) + values.pop("luma_weight")
        values["betas"] = values["betas"][:2]
    if stage_weights := values.pop("depth_weights", None):
        values["perceptual_weight"] *= sum(stage_weights) / len(stage_weights)
    removed = "rotate", "busiest_of", "lost_grain", "texture_steps", "diffuse_draft", "soft_gates"
    return Recipe(**{name: value for name, value in values.items() if name not in removed})


def fit_timesteps(recipe: Recipe, step_count: int) -> Recipe:
    """Return `recipe` for a model with `step_count` timesteps, keeping the shares of both ends."""
    *later, first = recipe.step_shares
    if len(recipe.step_shares) == step_count:
        return recipe
    if step_count == 1:
        return replace(recipe, step_shares=(1,))
    later += (later[-1:] or [first]) * step_count
    return replace(recipe, step_shares=(*later[: step_count - 1], first))


class Phase(NamedTuple):
    """One part of a run, with its fraction of the budget."""

    name: str
    recipe: Recipe
    budget_fraction: float = 1.0


_FAITHFUL = Recipe(
    zoom_share=0.2,
    recolour_share=0.4,
    sharp_share=0.2,
    jpeg_share=0.25,
    step_shares=(0, 0, 0, 1),
    pixel_weight=0.4,
    spectrum_weight=0.0,
    rms_weight=0.7,
    adversarial_start=0.0,
    adversarial_end=0.0,
    batch=8,
    rate=1e-3,
    muon_rate=1e-3,
    betas=(0.9, 0.99),
    warmup_steps=50,
    decay_share=0.8,
    ema=0.995,
)
_TEXTURE = replace(
    _FAITHFUL,
    zoom_share=0.0,
    recolour_share=0.0,
    sharp_share=0.15,
    soft_share=0.1,
    jpeg_share=0.35,
    step_shares=(18, 1, 1, 0),
    pixel_weight=0.15,
    rms_weight=0.0,
    chroma_weight=5.0,
    screen_weight=4.0,
    amplitude_weight=30.0,
    perceptual_weight=4.5,
    adversarial_start=0.05,
    adversarial_end=0.05,
    critic="features",
    batch=4,
    rate=7e-4,
    muon_rate=1.5e-3,
    critic_rate=3e-4,
    ema=0.998,
)
_PREDICTOR = replace(
    _FAITHFUL,
    shrink_share=0.3,
    zoom_share=0.15,
    recolour_share=0.3,
    step_shares=(0, 1),
    pixel_weight=0.5,
    rms_weight=0.6,
    batch=40,
    rate=6e-4,
    muon_rate=6e-4,
    warmup_steps=300,
    ema=0.0,
)
_DENOISER = replace(
    _PREDICTOR,
    shrink_share=0.4,
    zoom_share=0.0,
    recolour_share=0.12,
    sharp_share=0.36,
    soft_share=0.53,
    noise_share=0.12,
    jpeg_share=0.4,
    step_shares=(1, 0),
    batch=16,
    rate=5e-4,
    muon_rate=4.5e-4,
    decay_share=0.6,
)
_ADVERSARIAL = replace(
    _DENOISER,
    pixel_weight=0.4,
    rms_weight=0.0,
    drift_weight=0.5,
    perceptual_weight=1.0,
    adversarial_start=0.07,
    adversarial_end=0.07,
    critic="dino",
    rate=2e-4,
    muon_rate=1.8e-4,
    critic_rate=3e-4,
    decay_share=0.5,
    ema=0.998,
)

RECIPES = {
    "predictor": _PREDICTOR,
    "denoiser": _DENOISER,
    "adversarial": _ADVERSARIAL,
    "faithful": _FAITHFUL,
    "texture": _TEXTURE,
    "paper": Recipe(),
    "paper-faces": Recipe(whole_pictures=True),
}
WIDE_PHASES = (
    Phase("predictor", _PREDICTOR, 0.25),
    Phase("denoiser", _DENOISER, 0.07),
    Phase("adversarial", _ADVERSARIAL, 0.68),
)
