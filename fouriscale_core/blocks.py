"""The paper's UNet block names: down blocks DB0.., the middle block MB, up blocks UB0..."""

from __future__ import annotations

import re

_UNPATCHED_DOWN_BLOCKS = ("DB0", "DB1")


def parse_blocks(text: str, available: list[str]) -> list[str]:
    """Parse a list of block names.

    Args:
        text: Names in any case, separated by whitespace, commas or semicolons. If it has none, the
            paper's selection is used: all blocks except DB0, DB1 and the last up block.
        available: The model's block names, in execution order.

    Returns:
        The selected names, in the order of `available`.

    Raises:
        ValueError: A name is not in `available`.
    """
    names = re.findall(r"[^\s,;\[\]\"']+", text.upper())
    if not names:
        return [name for name in available[:-1] if name not in _UNPATCHED_DOWN_BLOCKS]
    if unknown := [name for name in names if name not in available]:
        raise ValueError(
            f"blocks contains {', '.join(unknown)}, which this model does not have. Choose from "
            f"{', '.join(available)}, or leave it empty for the paper's selection."
        )
    return [name for name in available if name in names]
