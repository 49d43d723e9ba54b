"""Fakes that use the same ComfyUI hooks as popular third-party packs."""

from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import torch
import torch.nn.functional as F
from comfy.ldm.modules.attention import BasicTransformerBlock, optimized_attention
from comfy.patcher_extension import WrappersMP
from comfy.utils import repeat_to_batch_size
from einops import rearrange

from testbed.seeded_tensors import make_normal


def _get_left_half_mask(extra):
    height, width = extra["activations_shape"][-2:]
    return (torch.arange(width) < width / 2).repeat(height)[:, None]


def apply_ip_adapter(model):
    """Replace cross-attention, and select each chunk's image embedding by `cond_or_uncond`."""

    def compute_attention(q, k, v, extra):
        chunk_size = len(q) // len(extra["cond_or_uncond"])
        embeddings = [
            make_normal(f"image {cond_index}", (1, 4, k.shape[-1]))
            for cond_index in extra["cond_or_uncond"]
        ]
        image = torch.cat(embeddings).repeat_interleave(chunk_size, dim=0)
        added = optimized_attention(q, image, image, extra["n_heads"])
        return optimized_attention(q, k, v, extra["n_heads"]) + added * _get_left_half_mask(extra)

    model = model.clone()
    blocks = [("input", i) for i in (1, 2, 4, 5, 7, 8)] + [("output", i) for i in range(3, 12)]
    for block in [*blocks, ("middle", 0)]:
        model.set_model_attn2_replace(compute_attention, *block)
    return model


def apply_regional_prompt(model):
    """Attention Couple: repeat positive chunks for a second prompt, and merge them by a mask."""

    def split_regions(q, k, v, extra):
        cond_indices = extra["cond_or_uncond"]
        queries, contexts = [], []
        for cond_index, query, context in zip(
            cond_indices, q.chunk(len(cond_indices)), k.chunk(len(cond_indices)), strict=True
        ):
            queries += [query] * (2 - cond_index)
            contexts += [context, make_normal("region", context.shape)][: 2 - cond_index]
        return torch.cat(queries), torch.cat(contexts), torch.cat(contexts)

    def merge_regions(out, extra):
        cond_indices = extra["cond_or_uncond"]
        chunks = iter(out.chunk(sum(2 - cond_index for cond_index in cond_indices)))
        return torch.cat(
            [
                next(chunks)
                if cond_index
                else next(chunks).where(_get_left_half_mask(extra), next(chunks))
                for cond_index in cond_indices
            ]
        )

    model = model.clone()
    model.set_model_attn2_patch(split_regions)
    model.set_model_attn2_output_patch(merge_regions)
    return model


def apply_attention_override(model):
    """Override every attention call, and treat cond and uncond differently."""

    def compute_attention(original, q, *args, **kwargs):
        cond_indices = torch.tensor(kwargs["transformer_options"]["cond_or_uncond"])
        gain = (1.5 - cond_indices).repeat_interleave(len(q) // len(cond_indices))[:, None, None]
        return original(q * gain, *args, **kwargs)

    model = model.clone()
    model.model_options["transformer_options"]["optimized_attention_override"] = compute_attention
    return model


@contextmanager
def patch_seamless(unet, wrap):
    """Replace each `_conv_forward`, with the padding fixed at 1."""

    def convolve_circular(conv, x, weight, bias):
        for circular, padding in zip(wrap, [(0, 0, 1, 1), (1, 1, 0, 0)], strict=True):
            x = F.pad(x, padding, "circular" if circular else "constant")
        return F.conv2d(x, weight, bias, conv.stride, 0, conv.dilation)

    with ExitStack() as stack:
        for conv in unet.modules():
            if getattr(conv, "kernel_size", None) == (3, 3):
                stack.enter_context(
                    patch.object(conv, "_conv_forward", partial(convolve_circular, conv))
                )
        yield


def apply_tiling(model, tile_size, *, order="n b", wrap_unet=False, control=None):
    """TiledDiffusion: call the model once on a stack of tiles, and leave the options unchanged.

    Args:
        tile_size: (H, W) in pixels. It divides the image's size.
        order: "n b" stacks whole batches, as TiledDiffusion does. "b n" enlarges each chunk.
        wrap_unet: Tile in a DIFFUSION_MODEL wrapper instead of the model function wrapper.
        control: A ControlNet to run on the tiles instead of the whole latent.
    """
    sizes = {"h": tile_size[0] // 8, "w": tile_size[1] // 8}
    image_pattern = "b c (y h) (x w)"
    tile_pattern = f"({order.replace('n', 'y x')}) c h w"

    def run_on_tiles(function, x, *inputs):
        counts = {"y": x.shape[-2] // sizes["h"], "x": x.shape[-1] // sizes["w"]}

        def repeat_for_tiles(batch):
            if not isinstance(batch, torch.Tensor):
                return batch
            copies = torch.stack([batch] * (counts["y"] * counts["x"]))
            return rearrange(copies, f"n b ... -> ({order}) ...")

        tiles = rearrange(x, f"{image_pattern} -> {tile_pattern}", **sizes)
        output = function(tiles, *map(repeat_for_tiles, inputs))
        return rearrange(output, f"{tile_pattern} -> {image_pattern}", **counts)

    def wrap_model_function(apply_model, call):
        def apply_to_tiles(tiles, timestep, *values):
            conds = dict(zip(call["c"], values, strict=True))
            if control:
                arguments = len(call["cond_or_uncond"]), conds["transformer_options"]
                conds["control"] = type(control).get_control(
                    control, tiles, timestep, conds, *arguments
                )
            return apply_model(tiles, timestep, **conds)

        return run_on_tiles(apply_to_tiles, call["input"], call["timestep"], *call["c"].values())

    model = model.clone()
    if control:
        control.get_control = lambda *_: control
    if wrap_unet:
        model.add_wrapper(WrappersMP.DIFFUSION_MODEL, run_on_tiles)
    else:
        model.set_model_unet_function_wrapper(wrap_model_function)
    return model


def apply_sliding_windows(model, length):
    """AnimateDiff-Evolved: from inside the run, split the frames and copy the cond dicts."""

    def calc_windows(executor, model, conds, x, sigma, options):
        outputs = [
            executor(
                model,
                [group and [dict(cond) for cond in group] for group in conds],
                *window,
                options,
            )
            for window in zip(x.split(length), sigma.split(length), strict=True)
        ]
        return [torch.cat(windows) for windows in zip(*outputs, strict=True)]

    def wrap_outer_sample(executor, *args, **kwargs):
        wrappers = executor.class_obj.model_options["transformer_options"]["wrappers"]
        wrappers.setdefault(WrappersMP.CALC_COND_BATCH, {})["windows"] = [calc_windows]
        return executor(*args, **kwargs)

    model = model.clone()
    model.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, "windows", wrap_outer_sample)
    return model


def apply_reference_control(model, reference_type, row_count=None, replace_blocks=True):
    """Advanced-ControlNet's Reference: an extra UNet pass fills banks, which the real pass reads.

    Args:
        reference_type: "attn" appends the reference's keys. "adain" takes over its channel means.
        row_count: The fixed batch size of the reference and of its mask. Default: the call's.
        replace_blocks: Replace each block's forward, as the pack does in both modes.
    """
    unet, banks, state = model.model.diffusion_model, {}, {}

    def exchange(key, value):
        """Store `value` in the reference pass, and return the stored one in the real pass."""
        if state["is_writing"]:
            banks[key] = value
            return None
        return banks.pop(key) * torch.ones(row_count or len(value), *[1] * (value.ndim - 1))

    def run_block(block, x, context, transformer_options):
        queries = keys = values = block.norm1(x)
        bank = exchange(block, queries) if reference_type == "attn" else None
        for attention_patch in transformer_options.get("patches", {}).get("attn1_patch", []):
            queries, keys, values = attention_patch(queries, keys, values, transformer_options)
        if bank is not None:
            keys, values = torch.cat([keys, bank], 1), torch.cat([values, bank], 1)
        x = x + block.attn1(queries, context=keys, value=values)
        x = x + block.attn2(block.norm2(x), context=context, value=None)
        return x + block.ff(block.norm3(x))

    def match_means(features, options):
        means = features.mean((2, 3), keepdim=True)
        bank = exchange(options["block"], means)
        return features if bank is None else features - means + bank

    def run_reference_pass(executor, x, *args, **kwargs):
        reference = make_normal("reference", (1, *x.shape[1:]))
        state["is_writing"] = True
        executor(repeat_to_batch_size(reference, row_count or len(x)), *args, **kwargs)
        state["is_writing"] = False
        return executor(x, *args, **kwargs)

    def replace_forwards(executor, *args, **kwargs):
        with ExitStack() as stack:
            for block in unet.modules():
                if isinstance(block, BasicTransformerBlock):
                    stack.enter_context(patch.object(block, "forward", run_block.__get__(block)))
            return executor(*args, **kwargs)

    model = model.clone()
    model.add_wrapper(WrappersMP.DIFFUSION_MODEL, run_reference_pass)
    if replace_blocks:
        model.add_wrapper(WrappersMP.OUTER_SAMPLE, replace_forwards)
    if reference_type == "adain":
        model.set_model_input_block_patch(match_means)
    return model
