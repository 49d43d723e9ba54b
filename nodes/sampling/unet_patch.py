"""FouriScale for one model call. Every module override is removed when the call returns."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from comfy.ldm.modules.attention import SpatialTransformer
from torch import Tensor

from ..cores import fouriscale
from .batches import ModelCall
from .override import wrap_forward
from .run_plan import RunPlan, Size
from .structure_branch import needs_separate_pass, run_joint_pass, run_separate_passes
from .topology import (
    ConvLayer,
    detect_circular_padding,
    get_transformer_blocks,
    is_seamless,
    iterate_convolutions,
    iterate_layers,
)
from .window_layers import patch_unet_layers

Forward = Callable[..., Tensor]


@dataclass(frozen=True)
class UNetCallPatch:
    """The patch at one `dilation`. At dilation 1, only `fast`'s attention remains."""

    plan: RunPlan
    dilation: float

    def run_unet(self, unet: Any, call: ModelCall, positive: tuple[bool, ...]) -> Tensor:
        """Execute `call`, given for each of its chunks whether the prompt is positive."""
        layout = fouriscale.BranchLayout(positive, guided=not self.plan.settings.fast)
        run_pass = partial(self._run_pass, unet)
        with ExitStack() as stack:
            if self.plan.settings.fast:
                self._patch_attention(stack, unet)
            # An attention override may compute a different function for each prompt.
            if "optimized_attention_override" not in call.options:
                deduplicate = partial(_deduplicate_chunks, len(call.latent) // len(positive))
                stack.enter_context(
                    wrap_forward(get_transformer_blocks(unet)[0].attn1, deduplicate)
                )
            if not layout.guided_chunk_indices:
                return run_pass(call, layout.mild_flags)
            if needs_separate_pass(unet, call.options):
                return run_separate_passes(run_pass, call, layout, unet)
            return run_joint_pass(run_pass, call, layout, unet, self.plan.settings.blocks)

    def patch_controlnet(self, stack: ExitStack, network: Any) -> None:
        """Give every row the strong variant, or `fast`'s attention, until `stack` closes."""
        if self.dilation > 1:
            self._patch_convolutions(stack, network, mild_flags=[False], chunk_size=1)
        else:
            self._patch_attention(stack, network)

    def _run_pass(self, unet: Any, call: ModelCall, mild_flags: list[bool]) -> Tensor:
        with ExitStack() as stack:
            if self.dilation > 1:
                chunk_size = len(call.latent) // len(mild_flags)
                self._patch_convolutions(stack, unet, mild_flags, chunk_size)
            return call.execute()

    def _patch_convolutions(
        self, stack: ExitStack, network: Any, mild_flags: list[bool], chunk_size: int
    ) -> None:
        """Patch `network` for a batch of `len(mild_flags)` chunks, or for a prefix of them."""
        settings = self.plan.settings
        for conv in iterate_convolutions(network, settings.blocks, settings.family):
            wrapper = partial(self._convolve_chunks, conv, mild_flags, chunk_size)
            stack.enter_context(wrap_forward(conv.module, wrapper))

    def _convolve_chunks(
        self,
        conv: ConvLayer,
        mild_flags: list[bool],
        chunk_size: int,
        forward: Forward,
        features: Tensor,
    ) -> Tensor:
        geometry, circular_axes = self.plan.geometry, detect_circular_padding(conv.module)
        # A circular axis is already periodic. Zero padding would create a seam.
        height, width = (
            side if circular else max(side, padded_side)
            for side, padded_side, circular in zip(
                features.shape[-2:], geometry.padded(conv.level), circular_axes, strict=True
            )
        )
        padded_size = (height, width) if conv.filtered else None
        variants = [
            fouriscale.Variant.of(geometry.family, self.dilation, padded_size, conv.stride, mild)
            for mild in mild_flags[: len(features) // chunk_size]
        ]
        return fouriscale.convolve_rows(forward, features, variants, conv.stride, circular_axes)

    def _patch_attention(self, stack: ExitStack, network: Any) -> None:
        # Windows stop at the image's edges, which would leave a seam in a seamless texture.
        if self.dilation == 1 and not is_seamless(network):
            patch_unet_layers(stack, network, self.plan.settings.family.native_sizes[0])
            return
        for module, _, _ in iterate_layers(network):
            if isinstance(module, SpatialTransformer):
                stack.enter_context(wrap_forward(module, partial(self._run_transformer, module)))

    def _run_transformer(
        self, module: Any, forward: Forward, x: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        """Read the grid size from `x`, since not every caller gives `attn1` the options."""
        wrapper = partial(self._attend_to_native_grid, (x.shape[-2], x.shape[-1]))
        with ExitStack() as stack:
            for block in module.transformer_blocks:
                stack.enter_context(wrap_forward(block.attn1, wrapper))
            return forward(x, *args, **kwargs)

    def _attend_to_native_grid(
        self,
        size: Size,
        forward: Forward,
        queries: Tensor,
        context: Tensor | None = None,
        value: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        subsample = partial(fouriscale.subsample_tokens, size=size, scale=self.plan.geometry.scale)
        context = queries if context is None else context
        # Reference images append whole grids. Token merging and window partitioning leave none.
        is_grid = context.shape[1] % math.prod(size) == 0
        if is_grid and (value is None or value.shape == context.shape):
            context, value = subsample(context), None if value is None else subsample(value)
        return forward(queries, context=context, value=value, **kwargs)


def _deduplicate_chunks(chunk_size: int, forward: Forward, tokens: Tensor, **kwargs: Any) -> Tensor:
    """Call `forward` on one chunk if all are equal, as they can be before any cross-attention."""
    batches = {name: value for name, value in kwargs.items() if isinstance(value, Tensor)}
    are_chunks_equal = (
        len(tokens) > chunk_size
        and len(tokens) % chunk_size == 0
        and all(
            len(batch) == len(tokens) and torch.equal(batch[:-chunk_size], batch[chunk_size:])
            for batch in (tokens, *batches.values())
        )
    )
    if not are_chunks_equal:
        return forward(tokens, **kwargs)
    kwargs |= {name: batch[:chunk_size] for name, batch in batches.items()}
    return forward(tokens[:chunk_size], **kwargs).repeat(len(tokens) // chunk_size, 1, 1)
