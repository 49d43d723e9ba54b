"""The effect's strength as a function of sampling progress, which runs from 0 to 1."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

MEASURES = ("noise_level", "steps")
CURVES = ("linear", "cosine")
_INTEGER_TOLERANCE = 1e-6


def round_if_near_integer(value: float) -> float:
    """Remove floating-point error from an integer value, so that `ceil` and `int` are exact."""
    return round(value) if abs(value - round(value)) < _INTEGER_TOLERANCE else value


@dataclass(frozen=True)
class Schedule:
    """Full strength until `hold_until`, then a fade to zero at `end_at`.

    Attributes:
        hold_until: The progress at which the fade starts, from 0 to `end_at`.
        end_at: The progress at which the strength reaches 0; above 0 and at most 1.
        measure: One of `MEASURES`; see `get_progress`.
        curve: One of `CURVES`, the shape of the fade.
        early_guidance: The cfg multiplier before `hold_until`.

    Raises:
        ValueError: `hold_until`, `end_at`, `measure` or `curve` is out of range.
    """

    hold_until: float = 0.4
    end_at: float = 0.7
    measure: str = "noise_level"
    curve: str = "linear"
    early_guidance: float = 1.0

    def __post_init__(self) -> None:
        if not 0 < self.end_at <= 1:
            raise ValueError(f"end_at is {self.end_at:g}. It must be above 0 and at most 1.")
        if not 0 <= self.hold_until <= self.end_at:
            raise ValueError(
                f"hold_until is {self.hold_until:g}. It must be from 0 to end_at ({self.end_at:g})."
            )
        for name, choices in ("measure", MEASURES), ("curve", CURVES):
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"{name} is {value!r}. It must be one of {', '.join(choices)}.")

    def get_progress(
        self, sigma: float, sampler_sigmas: Sequence[float], training_sigmas: Sequence[float]
    ) -> float:
        """Return the relative index of `sigma`, from 0 to 1, in a descending list of sigmas.

        The list is `sampler_sigmas` if `measure` is "steps", and `training_sigmas` otherwise.
        """
        sigmas = sampler_sigmas if self.measure == "steps" else training_sigmas
        return float(np.interp(sigma, sigmas[::-1], np.linspace(1, 0, len(sigmas))))

    def is_full_strength(self, progress: float) -> bool:
        """Return whether `progress` is before `hold_until`."""
        return round_if_near_integer(progress - self.hold_until) < 0

    def get_strength(self, progress: float) -> float:
        """Return 1 before `hold_until`, 0 from `end_at` on, and the fade curve between them."""
        if self.is_full_strength(progress):
            return 1.0
        if round_if_near_integer(progress - self.end_at) >= 0:
            return 0.0
        remaining = (self.end_at - progress) / (self.end_at - self.hold_until)
        return round_if_near_integer(
            remaining if self.curve == "linear" else (1 - math.cos(math.pi * remaining)) / 2
        )

    def dilation(self, scale: int, progress: float) -> float:
        """Return the unrounded dilation, which falls from `scale` to 1 with the strength."""
        return round_if_near_integer(1 + (scale - 1) * self.get_strength(progress))
