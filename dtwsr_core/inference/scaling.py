"""The scale factor, the output size and the model passes of a job."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ..model.network import DTWSR

MAX_SCALE = 16


def resolve_scale(size: Sequence[int], scale: float, width: int = 0, height: int = 0) -> float:
    """Return the factor that fits an image of `size` (H, W) inside `width` x `height`.

    A bound of 0 is ignored, and if both are 0 the result is `scale`. The result is below 1 if the
    image exceeds a bound.

    Raises:
        ValueError: A bound is negative, `scale` is outside 1..16, or the factor exceeds 16.
    """
    if width < 0 or height < 0:
        raise ValueError(f"width={width} and height={height} must be 0 or more.")
    factors = [bound / side for bound, side in zip((height, width), size, strict=True) if bound]
    if not factors:
        _validate_scale(scale)
        return scale
    if min(factors) > MAX_SCALE:
        raise ValueError(
            f"width={width} and height={height} require a scale of {min(factors):.3g} for a "
            f"{size[1]}x{size[0]} image, and the limit is {MAX_SCALE}. Choose a smaller size."
        )
    return min(factors)


def get_output_size(size: Sequence[int], scale: float) -> tuple[int, int]:
    """Return (H, W) times `scale`, rounded, and at least 1."""
    height, width = (max(round(side * scale), 1) for side in size)
    return height, width


def plan_passes(scale: float, available: Iterable[int]) -> list[int]:
    """Return the native scales to apply in order, so that their product is at least `scale`.

    The largest of `available` comes last, after the smallest that make up the remainder.

    Raises:
        ValueError: `scale` is outside 1..16.
    """
    _validate_scale(scale)
    scales = sorted(available)
    if sufficient := [each for each in scales if each >= scale]:
        return sufficient[:1]
    return [*plan_passes(scale / scales[-1], scales), scales[-1]]


def select_passes(scale: float, models: Sequence[DTWSR]) -> list[DTWSR]:
    """Return the models to run in order. A `scale` below 1 needs none."""
    by_scale = {model.config.scale: model for model in models}
    return [by_scale[each] for each in plan_passes(scale, by_scale)] if scale >= 1 else []


def _validate_scale(scale: float) -> None:
    if not 1 <= scale <= MAX_SCALE:
        raise ValueError(f"scale is {scale:g}; it must be from 1 to {MAX_SCALE}.")
