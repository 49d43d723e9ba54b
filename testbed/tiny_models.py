"""Model configs that make the stock loaders accept 32-channel UNets of each family."""

from __future__ import annotations

from typing import Any

import comfy.latent_formats
import comfy.model_base
import comfy.supported_models as stock
from comfy.supported_models_base import ClipTarget
from torch import Tensor, nn

from .seeded_tensors import make_normal

MODEL_CHANNELS = 32
TOY_CONTEXT = 32
TOY_TOKEN_COUNT = 4
CLIP_TOKEN_COUNT = 77
POOLED_DIM = 1280


def make_prompt_embedding(text: str, context_dim: int) -> Tensor:
    """Return a (1, token count, `context_dim`) embedding seeded by `text`."""
    token_count = TOY_TOKEN_COUNT if context_dim == TOY_CONTEXT else CLIP_TOKEN_COUNT
    return make_normal(text, (1, token_count, context_dim))


class PassthroughTokenizer:
    """Passes the text to `SeededTextEncoder` unchanged."""

    def __init__(self, **_: Any) -> None:
        pass

    def tokenize_with_weights(self, text: str, *_: Any, **__: Any) -> dict[str, list[str]]:
        return {"l": [text], "g": [text]}


class SeededTextEncoder(nn.Module):
    """Maps each text to a pseudorandom embedding seeded by that text."""

    dtypes = ()

    def __init__(self, context_dim: int, **_: Any) -> None:
        super().__init__()
        self.context_dim = context_dim

    def encode_token_weights(self, tokens: dict[str, list[str]]) -> tuple[Tensor, Tensor]:
        [text] = tokens["l"]
        pooled = make_normal(f"{text}_pooled", (1, POOLED_DIM))
        return make_prompt_embedding(text, self.context_dim), pooled

    def set_clip_options(self, options: object = None) -> None:
        pass

    reset_clip_options = set_clip_options


def make_clip_target(context_dim: int) -> ClipTarget:
    target = ClipTarget(PassthroughTokenizer, SeededTextEncoder)
    target.params = {"context_dim": context_dim}
    return target


class SeededTextEncoderMixin:
    """Gives a model config `SeededTextEncoder` as its text encoder."""

    unet_config: dict[str, Any]

    def clip_target(self, state_dict: object = None) -> ClipTarget:
        return make_clip_target(self.unet_config["context_dim"])

    def process_clip_state_dict(self, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        # The loader builds a text encoder only if this state dict is not empty.
        return {"placeholder": make_normal("", (1,))}


def _make_unet_config(stock_config: Any, **overrides: Any) -> dict[str, Any]:
    """Return the keys that ComfyUI matches a checkpoint against, for any transformer depth."""
    matched = {
        key: value for key, value in stock_config.unet_config.items() if key != "transformer_depth"
    }
    return matched | {"model_channels": MODEL_CHANNELS} | overrides


class SD15(SeededTextEncoderMixin, stock.SD15):
    unet_config = _make_unet_config(stock.SD15)
    unet_extra_config = {"num_heads": 2, "num_head_channels": -1}


class SD21(SeededTextEncoderMixin, stock.SD20):
    unet_config = _make_unet_config(stock.SD20)
    unet_extra_config = {"num_heads": -1, "num_head_channels": 32}


class SDXL(SeededTextEncoderMixin, stock.SDXL):
    unet_config = _make_unet_config(stock.SDXL)
    unet_extra_config = SD21.unet_extra_config


class Refiner(SeededTextEncoderMixin, stock.SDXLRefiner):
    unet_config = _make_unet_config(stock.SDXLRefiner)
    unet_extra_config = SD21.unet_extra_config


class Toy(SeededTextEncoderMixin, stock.SD15):
    unet_config = _make_unet_config(stock.SD15, context_dim=TOY_CONTEXT)
    unet_extra_config = {"num_heads": 1, "num_head_channels": -1}
    latent_format = comfy.latent_formats.LatentFormat

    def model_type(self, state_dict: object, prefix: str = "") -> Any:
        return comfy.model_base.ModelType.V_PREDICTION


MODEL_CONFIGS = [SD15, SD21, SDXL, Refiner, Toy]
