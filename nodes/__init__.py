"""The nodes, and the adapters between the cores and ComfyUI."""

from __future__ import annotations

from comfy_api.latest import ComfyExtension, io

from .draft_guide import FouriScaleDraftGuide
from .hires_sampler import FouriScaleHiresSampler
from .mask_preview import LowPassMaskPreview
from .model_patch import FouriScaleModelPatch
from .scheduler import FouriScaleScheduler
from .status import register_status_route
from .upscale import DTWSRUpscale
from .upscale_loader import DTWSRModelLoader
from .upscale_models import register_model_directory
from .window_attention import FouriScaleWindowAttention


class Extension(ComfyExtension):
    async def on_load(self) -> None:
        register_model_directory()
        register_status_route()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [
            FouriScaleModelPatch,
            FouriScaleScheduler,
            FouriScaleDraftGuide,
            FouriScaleHiresSampler,
            FouriScaleWindowAttention,
            LowPassMaskPreview,
            DTWSRUpscale,
            DTWSRModelLoader,
        ]
