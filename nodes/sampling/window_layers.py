"""Window attention in the self-attention layers of one network, for the duration of one call.

Each layer's `forward` is wrapped to receive an `optimized_attention_override` of its own. Unlike an
override for the whole model, it never sees cross-attention, whose key count can equal the image's,
and it reaches ControlNets, which get no `transformer_options`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from comfy.ldm.modules.attention import SpatialTransformer
from torch import Tensor

from ..cores import fouriscale
from .override import wrap_forward
from .token_layouts import AttentionCall, Size, Transformer, count_cells
from .topology import iterate_layers

OVERRIDE_KEY = "optimized_attention_override"
Forward = Callable[..., Any]
Options = dict[str, Any]
# (transformer_options, query count, key count, device) -> the windows, or None for full attention.
WindowLookup = Callable[[Options, int, int, torch.device], fouriscale.WindowAttention | None]


def patch_unet_layers(stack: ExitStack, network: Any, native_size: Size) -> None:
    """Patch a UNet or its ControlNet until `stack` closes. `native_size` is in pixels."""
    cache: dict[fouriscale.WindowGrid, fouriscale.WindowAttention] = {}

    def get_windows(
        grid: fouriscale.WindowGrid,
        options: Options,
        query_count: int,
        key_count: int,
        device: torch.device,
    ) -> fouriscale.WindowAttention | None:
        # Token merging, subsampled keys and other windows leave no grid.
        if grid.window_size == grid.size or not query_count == key_count == math.prod(grid.size):
            return None
        if grid not in cache:
            layout = fouriscale.TokenLayout()
            cache[grid] = fouriscale.WindowAttention(grid, layout, query_count, device)
        return cache[grid]

    def run_transformer(
        module: Any, level: int, forward: Forward, x: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        native_grid_size = count_cells(native_size, fouriscale.VAE_SCALE_FACTOR * 2**level)
        grid = fouriscale.WindowGrid((x.shape[-2], x.shape[-1]), native_grid_size)
        with ExitStack() as layer_stack:
            for block in module.transformer_blocks:
                wrapper = partial(_run_layer, partial(get_windows, grid))
                layer_stack.enter_context(wrap_forward(block.attn1, wrapper))
            return forward(x, *args, **kwargs)

    for module, _, level in iterate_layers(network):
        if isinstance(module, SpatialTransformer):
            stack.enter_context(wrap_forward(module, partial(run_transformer, module, level)))


def patch_transformer_layers(
    stack: ExitStack,
    network: Any,
    transformer: Transformer,
    latent_shape: Sequence[int],
    native_latent_size: Size,
    phase: tuple[float, float],
    inputs: dict[str, Any],
) -> None:
    """Patch a transformer or its ControlNet until `stack` closes.

    Args:
        latent_shape: The shape of the latent that `network` is about to be called on.
        native_latent_size: The native (height, width) in latent pixels.
        phase: See `WindowGrid`.
        inputs: The keyword arguments of that call.
    """
    if not (layers := transformer.find_layers(network)):
        return
    patch_size = transformer.get_patch_size(network)
    grid = fouriscale.WindowGrid(
        count_cells(latent_shape, patch_size),
        count_cells(native_latent_size, patch_size),
        phase,
    )
    cache: dict[tuple[int, int], fouriscale.WindowAttention] = {}

    def get_rotations(options: Options, shifts: Tensor) -> Tensor:
        if transformer.reads_rope_options and (scales := options.get("rope_options")):
            shifts = shifts * torch.tensor([scales.get(f"scale_{axis}", 1.0) for axis in "tyx"])
        embedder = getattr(network, str(transformer.embedder_name))
        shifts = F.pad(shifts, (0, len(embedder.axes_dim) - shifts.shape[1]))  # Flux2 has 4 axes
        matrices: Tensor = embedder(shifts[None])
        return matrices[0, 0]

    def get_windows(
        options: Options, query_count: int, key_count: int, device: torch.device
    ) -> fouriscale.WindowAttention | None:
        if (query_count, key_count) not in cache:
            call = AttentionCall(network, latent_shape, inputs, options, grid, key_count)
            layout = transformer.describe_tokens(call)
            starts = layout.frame_starts
            # Another patch has merged tokens, or runs its own cross-attention inside the layer.
            if not (
                starts
                and 0 <= starts[0] <= query_count - call.frame_length
                and max(query_count, starts[-1] + call.frame_length) <= key_count
            ):
                return None
            rotate = partial(get_rotations, options) if transformer.embedder_name else None
            cache[query_count, key_count] = fouriscale.WindowAttention(
                grid, layout, query_count, device, rotate
            )
        return cache[query_count, key_count]

    for layer in layers:
        stack.enter_context(wrap_forward(layer, partial(_run_layer, get_windows)))


def call_default_attention(attention: Forward, *args: Any, **kwargs: Any) -> Any:
    """An `optimized_attention_override` that changes nothing."""
    return attention(*args, **kwargs)


def _run_layer(get_windows: WindowLookup, forward: Forward, *args: Any, **kwargs: Any) -> Any:
    options = kwargs.pop("transformer_options", None) or {}
    override = partial(_compute_attention, get_windows, options)
    return forward(*args, transformer_options=options | {OVERRIDE_KEY: override}, **kwargs)


def _compute_attention(
    get_windows: WindowLookup,
    options: Options,
    attention: Forward,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    mask: Tensor | None = None,
    attn_precision: torch.dtype | None = None,
    skip_reshape: bool = False,
    skip_output_reshape: bool = False,
    **kwargs: Any,
) -> Any:
    """The override. From `q` on, the parameters are those of ComfyUI's attention functions.

    Inputs are (B, H, L, D) with `skip_reshape`, and the output with `skip_output_reshape`.
    Otherwise they are (B, L, H * D).
    """
    # An earlier override, such as Sage attention, computes every batch of windows.
    backend = partial(options.get(OVERRIDE_KEY, call_default_attention), attention)
    kwargs |= {"attn_precision": attn_precision, "skip_reshape": skip_reshape}
    token_axis = 2 if skip_reshape else 1
    windows = get_windows(options, q.shape[token_axis], k.shape[token_axis], q.device)
    if windows is None:
        return backend(q, k, v, heads, mask=mask, skip_output_reshape=skip_output_reshape, **kwargs)

    head_size = q.shape[-1] if skip_reshape else q.shape[-1] // heads

    def split_heads(tokens: Tensor) -> Tensor:
        return tokens.transpose(1, 2) if skip_reshape else tokens.unflatten(2, (-1, head_size))

    def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        inputs = (
            tokens.transpose(1, 2) if skip_reshape else tokens.flatten(2)
            for tokens in (queries, keys, values)
        )
        outputs: Tensor = backend(*inputs, heads, mask=mask, **kwargs)
        return outputs.reshape(queries.shape)

    if mask is not None and mask.ndim < 4:  # (Q, K) or (B, Q, K)
        mask = mask.reshape(-1, 1, *mask.shape[-2:])
    outputs = windows(attend, split_heads(q), split_heads(k), split_heads(v), mask)
    return outputs.transpose(1, 2) if skip_output_reshape else outputs.flatten(2)
