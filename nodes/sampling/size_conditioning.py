"""SDXL's size conditioning, for the conds that set none of their own."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .run_plan import RunPlan, Size

Conds = dict[str, list[dict[str, Any]]]


class SizeConditioning:
    """ComfyUI encodes sizes once, into the vector `y`, before any tile size is known."""

    def __init__(self, model: Any, conds: Conds, image_plan: RunPlan) -> None:
        """`model` is a `BaseModel`, and `conds` are the guider's before ComfyUI processes them."""
        self._model, self._conds, self._image_plan = model, conds, image_plan
        self._vectors: dict[Size | None, Tensor] = {}

    @property
    def has_unsized_cond(self) -> bool:
        return any(
            not {"height", "width"} <= cond.keys()
            for group in self._conds.values()
            for cond in group
        )

    def get_image_conds(self) -> Conds:
        """Return copies of the conds, with the size conditioning of the whole image's plan."""
        return self._add_size(self._image_plan.conditioning_size)

    def adapt_batch(self, plan: RunPlan, seed: int | None, batch: Tensor) -> Tensor:
        """If `batch` is `y` and `plan` is a tile's, return `y` for that plan. Else return `batch`.

        Rows are matched by value, because a ControlNet is not told which cond each belongs to.
        """
        image_size = self._image_plan.conditioning_size
        if plan.conditioning_size == image_size:
            return batch
        image_vectors = self._encode_vectors(image_size, seed)
        if batch.shape[1:] != image_vectors.shape[1:]:
            return batch
        found, indices = (batch[:, None] == image_vectors.to(batch)).all(2).max(1)
        tile_vectors = self._encode_vectors(plan.conditioning_size, seed).to(batch)
        return tile_vectors[indices].where(found[:, None], batch)

    def _add_size(self, size: Size | None) -> Conds:
        defaults = {"height": size[0], "width": size[1]} if size else {}
        return {name: [defaults | cond for cond in group] for name, group in self._conds.items()}

    def _encode_vectors(self, size: Size | None, seed: int | None) -> Tensor:
        """Return every cond's `y`, shape (rows, channels). With no `size`, it is ComfyUI's own."""
        if size not in self._vectors:
            defaults = {"device": self._model.device, "seed": seed}
            self._vectors[size] = torch.cat(
                [
                    self._model.encode_adm(**defaults | {"prompt_type": name} | cond).cpu()
                    for name, group in self._add_size(
                        size or self._image_plan.geometry.size
                    ).items()
                    for cond in group
                ]
            )
        return self._vectors[size]
