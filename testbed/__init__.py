"""A real ComfyUI with small models, for the tests, the benchmarks and the demo.

This directory is also a node pack. It is never installed with the product.
"""

from __future__ import annotations

from typing import Any


async def comfy_entrypoint() -> Any:
    from .extension import TestbedExtension

    return TestbedExtension()
