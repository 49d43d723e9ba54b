"""The native_width and native_height inputs of the MODEL patches."""

from __future__ import annotations

from comfy_api.latest import io

MIN_NATIVE_SIDE = 64
MAX_NATIVE_SIDE = 4096


def make_native_size_inputs() -> list[io.Input]:
    return [
        io.Int.Input(
            f"native_{side}",
            default=0,
            min=0,
            max=MAX_NATIVE_SIDE,
            step=8,
            tooltip=f"The {side} that the model was trained at, not the image's. Leave it at "
            "0 (from the model) unless yours is a fine-tune at another size.",
        )
        for side in ("width", "height")
    ]


def resolve_native_size(
    native_width: int, native_height: int, default_size: tuple[int, int]
) -> tuple[int, int]:
    """Return (height, width) in pixels, with the side of `default_size` for an input that is 0.

    Raises:
        ValueError: A side is below `MIN_NATIVE_SIDE`.
    """
    native_size = native_height or default_size[0], native_width or default_size[1]
    if min(native_size) < MIN_NATIVE_SIDE:
        raise ValueError(
            f"native_width is {native_width} and native_height is {native_height}. Each "
            f"must be {MIN_NATIVE_SIDE} or more pixels, or 0 to use the model's value."
        )
    return native_size
