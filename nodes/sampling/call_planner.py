"""Selects the plan for a model call, whose input is the whole latent, a cond's area or a tile."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any
from uuid import UUID

from torch import Tensor

from .run_plan import RunPlan, Size


class CallPlanner:
    """Tiling wrappers do not announce themselves, so tiles are detected from the calls' sizes.

    Attributes:
        image_plan: The plan for the whole latent.
        tile_plan: The plan for the first tile, or None while there has been none.
        used_plans: Every plan that has been returned, by latent size.
    """

    def __init__(self, image_plan: RunPlan) -> None:
        self.image_plan = image_plan
        self.tile_plan: RunPlan | None = None
        self.used_plans: dict[Size, RunPlan] = {}
        self._area_sizes: dict[UUID, Size] = {}

    @property
    def main_plan(self) -> RunPlan:
        """The plan for everything that has no tile size of its own: areas, ControlNets and cfg."""
        return self.tile_plan or self.image_plan

    def register_areas(self, conds: Iterable[dict[str, Any]]) -> None:
        """Record the size of ComfyUI's crop for each of the processed `conds` with an area."""
        image_height, image_width = self.image_plan.latent_size
        for cond in conds:
            if (area := cond.get("area")) is not None:
                height, width = area[:2]
                top, left = area[len(area) // 2 :][:2]
                size = min(height, image_height - top), min(width, image_width - left)
                self._area_sizes[cond["uuid"]] = size

    def select_unet_plan(self, x: Tensor, uuids: Sequence[UUID]) -> RunPlan:
        size = x.shape[-2], x.shape[-1]
        if size == self.image_plan.latent_size:
            return self._record_use(self.image_plan)
        if size == self._area_sizes.get(uuids[0]):
            return self._record_use(self.main_plan)
        return self._select_tile_plan(size)

    def select_controlnet_plan(self, x: Tensor) -> RunPlan:
        """A ControlNet gets no uuids, and some tiling wrappers run it on the whole latent."""
        size = x.shape[-2], x.shape[-1]
        if size == self.image_plan.latent_size or size in self._area_sizes.values():
            return self._record_use(self.main_plan)
        return self._select_tile_plan(size)

    def _select_tile_plan(self, size: Size) -> RunPlan:
        plan = self.used_plans.get(size) or replace(self.image_plan, latent_size=size)
        self.tile_plan = self.tile_plan or plan
        return self._record_use(plan)

    def _record_use(self, plan: RunPlan) -> RunPlan:
        self.used_plans[plan.latent_size] = plan
        return plan
