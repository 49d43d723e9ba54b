"""The model families that window attention supports, and the token order of each transformer."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, repeat
from operator import attrgetter
from typing import Any

from comfy import supported_models
from torch import Tensor, nn

from ..cores import fouriscale
from .topology import detect_model_family

Size = tuple[int, int]


def count_cells(shape: Sequence[int], cell_size: int) -> Size:
    """Return the rows and columns of square cells that cover the last two axes of `shape`."""
    return math.ceil(shape[-2] / cell_size), math.ceil(shape[-1] / cell_size)


@dataclass(frozen=True)
class AttentionCall:
    """What is known of one self-attention call."""

    network: Any
    latent_shape: Sequence[int]
    inputs: dict[str, Any]  # the network's keyword arguments
    options: dict[str, Any]  # the layer's transformer_options
    grid: fouriscale.WindowGrid
    key_count: int

    @property
    def frame_length(self) -> int:
        return math.prod(self.grid.size)

    def get_frame_starts(self, start: int, stop: int) -> tuple[int, ...]:
        return tuple(range(start, stop, self.frame_length))


def _append_references(
    layout: fouriscale.TokenLayout,
    call: AttentionCall,
    references: list[tuple[Tensor | None, int]],
    offset: tuple[int, int, int] = (0, 0, 0),
    aligned: bool = True,
) -> fouriscale.TokenLayout:
    """Add the (latent, token count) pairs that end the sequence.

    With `aligned`, a reference of the image's size is cropped like the image, because an edit model
    copies from it position by position. Every window sees the whole of any other reference.
    """
    start = call.key_count - sum(token_count for _, token_count in references)
    for latent, token_count in references:
        if (
            aligned
            and latent is not None
            and tuple(latent.shape[-2:]) == tuple(call.latent_shape[-2:])
        ):
            frame_starts = call.get_frame_starts(start, start + token_count)
            layout = replace(layout, frame_starts=(*layout.frame_starts, *frame_starts))
        else:
            tokens = fouriscale.SharedTokens(range(start, start + token_count), offset)
            layout = replace(layout, references=(*layout.references, tokens))
        start += token_count
    return layout


def _describe_joint_sequence(
    call: AttentionCall,
    frame_count: int = 1,
    text_offset: tuple[int, int, int] = (0, 0, 0),
    reference_offset: tuple[int, int, int] = (0, 0, 0),
    aligned: bool = True,
) -> fouriscale.TokenLayout:
    """Text, image, reference images."""
    token_counts = call.options.get("reference_image_num_tokens", [])
    # A wrapper inside the network can add references whose latents are not among `call.inputs`.
    latents = chain(call.inputs.get("ref_latents") or [], repeat(None))
    references = list(zip(latents, token_counts, strict=False))
    image_stop = call.key_count - sum(token_counts)
    image_start = image_stop - frame_count * call.frame_length
    layout = fouriscale.TokenLayout(
        call.get_frame_starts(image_start, image_stop),
        fouriscale.SharedTokens(range(image_start), text_offset),
    )
    return _append_references(layout, call, references, reference_offset, aligned)


def _describe_flux(call: AttentionCall) -> fouriscale.TokenLayout:
    if call.inputs.get("ref_latents_method") != "uxo":
        return _describe_joint_sequence(call)
    # This method positions the references after the image's bottom right corner.
    (height, width), (window_height, window_width) = call.grid.size, call.grid.window_size
    offset = 0, window_height - height, window_width - width
    return _describe_joint_sequence(call, reference_offset=offset, aligned=False)


def _describe_qwen_image(call: AttentionCall) -> fouriscale.TokenLayout:
    """Images are centered on position 0. Text starts at half the longer side, on all three axes."""
    (height, width), (window_height, window_width) = call.grid.size, call.grid.window_size
    y, x = window_height // 2 - height // 2, window_width // 2 - width // 2
    text_shift = max(window_height, window_width) // 2 - max(height, width) // 2
    text_offset = text_shift, text_shift + y, text_shift + x
    return _describe_joint_sequence(call, call.latent_shape[2], text_offset, (0, y, x))


def _describe_lumina2(call: AttentionCall) -> fouriscale.TokenLayout:
    """Text (except in the noise refiner), image, and Z-Image's identical padding tokens."""
    multiple = call.network.pad_tokens_multiple or 1
    padding_start = call.key_count - -call.frame_length % multiple
    image_start = padding_start - call.frame_length
    # A window gets as many padding tokens as an image of its size, if the image has that many.
    # With a side of 1024 pixels, it needs none.
    padding = range(padding_start, call.key_count)[: -math.prod(call.grid.window_size) % multiple]
    text = fouriscale.SharedTokens(range(image_start))
    return fouriscale.TokenLayout((image_start,), text, (fouriscale.SharedTokens(padding),))


def _describe_video(call: AttentionCall) -> fouriscale.TokenLayout:
    """Frames, then Wan's in-context references. Text enters through cross-attention."""
    references = [
        (
            latent,
            latent.shape[2] * math.prod(count_cells(latent.shape, call.network.patch_size[-1])),
        )
        for latent in call.inputs.get("context_latents") or []
    ]
    image_stop = call.key_count - sum(token_count for _, token_count in references)
    layout = fouriscale.TokenLayout(call.get_frame_starts(0, image_stop))
    return _append_references(layout, call, references)


@dataclass(frozen=True)
class Transformer:
    """How a transformer architecture arranges its tokens."""

    layer_pattern: str  # matches the modules that compute self-attention over the image
    describe_tokens: Callable[[AttentionCall], fouriscale.TokenLayout]
    get_patch_size: Callable[[Any], int] = attrgetter("patch_size")
    embedder_name: str | None = "pe_embedder"  # the attribute that holds the rotary embedding
    reads_rope_options: bool = False  # whether the ScaleROPE node scales its positions

    def find_layers(self, network: nn.Module) -> list[nn.Module]:
        return [
            module
            for name, module in network.named_modules()
            # torch.compile moves the compiled module to the attribute _orig_mod.
            if re.fullmatch(self.layer_pattern, name.replace("_orig_mod.", ""))
        ]


@dataclass(frozen=True)
class WindowFamily:
    name: str
    native_size: Size  # in pixels
    transformer: Transformer | None = None  # None for a UNet


_CHROMA = Transformer(r"(double|single)_blocks\.\d+", _describe_joint_sequence)
_FLUX = replace(_CHROMA, describe_tokens=_describe_flux, reads_rope_options=True)
_QWEN_IMAGE = Transformer(r"transformer_blocks\.\d+\.attn", _describe_qwen_image)
_KREA2 = Transformer(r"blocks\.\d+\.attn", _describe_joint_sequence, attrgetter("patch"))
_LUMINA2 = Transformer(
    r"(layers|noise_refiner)\.\d+\.attention",
    _describe_lumina2,
    embedder_name="rope_embedder",
    reads_rope_options=True,
)
_WAN = Transformer(
    r"(vace_)?blocks\.\d+\.self_attn",
    _describe_video,
    lambda network: network.patch_size[-1],
    embedder_name="rope_embedder",
    reads_rope_options=True,
)
_ANIMA = Transformer(
    r"blocks\.\d+\.self_attn", _describe_video, attrgetter("patch_spatial"), embedder_name=None
)

_ONE_MEGAPIXEL = 1024, 1024
# By class name in `comfy.supported_models`. Its subclasses are not included implicitly, because
# many of them have another token order (Flux3, WAN22_S2V).
_TRANSFORMER_FAMILIES = {
    class_name: family
    for class_names, family in {
        "Flux FluxInpaint FluxSchnell": WindowFamily("Flux", _ONE_MEGAPIXEL, _FLUX),
        "Flux2": WindowFamily("Flux2", _ONE_MEGAPIXEL, _FLUX),
        "Chroma": WindowFamily("Chroma", _ONE_MEGAPIXEL, _CHROMA),
        "QwenImage": WindowFamily("Qwen-Image", (1328, 1328), _QWEN_IMAGE),
        "Krea2": WindowFamily("Krea2", _ONE_MEGAPIXEL, _KREA2),
        "Lumina2": WindowFamily("Lumina2", _ONE_MEGAPIXEL, _LUMINA2),
        "ZImage": WindowFamily("Z-Image", _ONE_MEGAPIXEL, _LUMINA2),
        "Anima": WindowFamily("Anima", _ONE_MEGAPIXEL, _ANIMA),
        # The square with the area of 1280x720.
        "WAN21_T2V WAN21_I2V WAN21_FunControl2V WAN21_Camera WAN21_Vace WAN22_T2V WAN22_Camera": (
            WindowFamily("Wan", (960, 960), _WAN)
        ),
    }.items()
    for class_name in class_names.split()
}


def find_window_family(model: Any) -> WindowFamily | None:
    """Return the family of a ComfyUI `BaseModel`, or None if its token layout is not known."""
    # Loaders from other packs subclass the stock configs.
    stock_names = (
        config_class.__name__
        for config_class in type(model.model_config).__mro__
        if config_class.__module__ == supported_models.__name__
    )
    family = _TRANSFORMER_FAMILIES.get(next(stock_names, ""))
    if family and family.transformer:
        # A loader can also replace the network with a fused implementation that has no such layers.
        return family if family.transformer.find_layers(model.diffusion_model) else None
    try:
        unet_family = detect_model_family(model)
    except ValueError:
        return None
    return WindowFamily(unet_family.name, unet_family.native_sizes[0])


def get_window_family(model: Any) -> WindowFamily:
    """Like `find_window_family`, but raise ValueError if the token layout is not known."""
    if family := find_window_family(model):
        return family
    transformer_names = dict.fromkeys(family.name for family in _TRANSFORMER_FAMILIES.values())
    raise ValueError(
        f"Window Attention does not know the token layout of {type(model.model_config).__name__} "
        f"({type(model.diffusion_model).__name__}). It supports "
        f"{', '.join([*fouriscale.FAMILIES, *transformer_names])}. Bypass the node; FouriScale "
        "Hires Sampler works without it."
    )
