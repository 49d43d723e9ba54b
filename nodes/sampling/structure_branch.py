"""Runs the structure branch: as extra rows of ComfyUI's batch, or as a model pass of its own.

Extra rows are cheaper. A pass of its own gives other nodes' patches exactly the batch that they
expect, once with the structure branch in the positive chunks and once with the detail branch.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import takewhile
from typing import Any
from uuid import uuid5

import torch
from comfy.ldm.modules.attention import SpatialTransformer
from torch import Tensor

from ..cores import fouriscale
from .batches import ModelCall, Options, map_batches
from .override import wrap_forward
from .topology import get_transformer_blocks, iterate_layers

# Executes a call with patched convolutions, given for each chunk whether it uses the mild variant.
RunPass = Callable[[ModelCall, list[bool]], Tensor]
# Transformer options with one item per chunk. Other packs divide the batch by their length.
PER_CHUNK_OPTIONS = ("cond_or_uncond", "uuids")


def has_replaced_blocks(unet: Any) -> bool:
    """Return whether another pack runs the transformer blocks, as reference-only control does."""
    return any(
        getattr(block.forward, "__func__", None) is not type(block).forward
        for block in get_transformer_blocks(unet)
    )


def needs_separate_pass(unet: Any, options: Options) -> bool:
    """Return whether another node's patch may depend on the number or the order of the chunks.

    NAG's output patch changes only the first positive chunk. GLIGEN's middle patch, LLLite's input
    patches and reference-only control hold tensors of ComfyUI's batch size. Pairs of an input and
    an output patch (token merging, Attention Couple) derive their layout from their arguments.
    """
    patches = options.get("patches", {})
    has_unpaired_patch = any(
        len(patches.get(f"{name}_patch", ())) != len(patches.get(f"{name}_output_patch", ()))
        for name in ("attn1", "attn2")
    )
    return has_unpaired_patch or bool(patches.get("middle_patch")) or has_replaced_blocks(unet)


def run_separate_passes(
    run_pass: RunPass, call: ModelCall, layout: fouriscale.BranchLayout, unet: Any
) -> Tensor:
    """Record the structure branch's self-attention inputs in one pass, and use them in a second."""
    # A layer runs more than once in a pass if a wrapper adds a reference pass.
    recorded: dict[Any, deque[Tensor]] = defaultdict(deque)

    def record_queries(queries: Tensor, keys: Tensor, values: Tensor, extra: Options) -> Any:
        structure = torch.cat(layout.get_guided_chunks(queries))
        recorded[extra["block"], extra["block_index"]].append(structure)
        return queries, keys, values

    def inject_queries(queries: Tensor, keys: Tensor, values: Tensor, extra: Options) -> Any:
        if not (queue := recorded[extra["block"], extra["block_index"]]):
            return queries, keys, values  # a step cache skipped this layer in the first pass
        substituted = layout.substitute_structure_chunks(torch.cat([queries, queue.popleft()]))
        substituted = layout.drop_structure_chunks(substituted)
        return substituted, substituted, values

    # The UNet pops the ControlNet residuals from their lists, so the first pass gets new lists.
    structure_call = _prepend_attention_patch(call.map_inputs(lambda batch: batch), record_queries)
    if has_replaced_blocks(unet):
        # Reference banks and step caches keep their state by uuid.
        uuids = [uuid5(uuid, "structure") for uuid in call.options["uuids"]]
        structure_call = structure_call.update_options({"uuids": uuids})
    run_pass(structure_call, [False] * len(layout.positive))
    return run_pass(_prepend_attention_patch(call, inject_queries), list(layout.positive))


def run_joint_pass(
    run_pass: RunPass,
    call: ModelCall,
    layout: fouriscale.BranchLayout,
    unet: Any,
    patched_blocks: list[str],
) -> Tensor:
    """Append the structure chunks to the batch, and return the output without them."""

    def inject_queries(queries: Tensor, keys: Tensor, values: Tensor, extra: Options) -> Any:
        if len(extra["cond_or_uncond"]) < layout.chunk_count:
            return queries, keys, values
        substituted = layout.substitute_structure_chunks(queries)
        return substituted, substituted, values

    options = call.options
    lists = {
        name: options[name] + [options[name][index] for index in layout.guided_chunk_indices]
        for name in PER_CHUNK_OPTIONS
    }
    call = call.map_inputs(layout.append_structure_chunks).update_options(lists)
    skip = partial(_skip_structure_chunks, layout, len(call.latent), options)
    with ExitStack() as stack:
        for module in _find_skippable_modules(unet, patched_blocks):
            stack.enter_context(wrap_forward(module, skip))
        output = run_pass(_prepend_attention_patch(call, inject_queries), layout.mild_flags)
    return layout.drop_structure_chunks(output)


def _prepend_attention_patch(call: ModelCall, patch: Callable[..., Any]) -> ModelCall:
    """The first patch gets queries and keys as one tensor, and the others get its output."""
    patches = call.options.get("patches", {})
    patches = patches | {"attn1_patch": [patch, *patches.get("attn1_patch", [])]}
    return call.update_options({"patches": patches})


def _find_skippable_modules(unet: Any, patched_blocks: list[str]) -> list[Any]:
    """Return the modules that can skip the structure chunks.

    Before the first of `patched_blocks`, a structure chunk equals its detail chunk. After the last
    self-attention layer has received its queries and keys, the structure output is unused.
    """
    layers, last_block = list(iterate_layers(unet)), get_transformer_blocks(unet)[-1]
    head = takewhile(lambda layer: layer.block not in patched_blocks, layers)
    tail = takewhile(
        lambda layer: not isinstance(layer.module, SpatialTransformer), reversed(layers)
    )
    modules = dict.fromkeys(layer.module for layer in (*head, *tail))
    return [*modules, last_block.attn1, last_block.attn2, last_block.ff, unet.out]


def _skip_structure_chunks(
    layout: fouriscale.BranchLayout,
    row_count: int,
    original_options: Options,
    forward: Callable[..., Tensor],
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Call `forward` without the structure chunks, and fill them with the detail outputs."""
    if len(args[0]) != row_count:
        return forward(*args, **kwargs)

    def trim_argument(value: Any) -> Any:
        if isinstance(value, dict):  # transformer_options
            return value | {name: original_options[name] for name in PER_CHUNK_OPTIONS}
        return map_batches(layout.drop_structure_chunks, row_count, value)

    kwargs = {name: trim_argument(value) for name, value in kwargs.items()}
    return layout.append_structure_chunks(forward(*map(trim_argument, args), **kwargs))
