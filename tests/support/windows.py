"""Helpers that run window attention on tiny models. Sizes are (height, width)."""

from functools import cache

import torch

from support.sampling import encode_prompts, load_checkpoint
from testbed.comfyui import execute_node
from testbed.seeded_tensors import make_normal
from testbed.tiny_transformers import build_transformer, make_conditioning
from testbed.topologies import TINY_TRANSFORMERS

PIXELS_PER_TOKEN = 16  # in every transformer family


@cache
def load_model(family):
    return build_transformer(family) if family in TINY_TRANSFORMERS else load_checkpoint(family)[0]


def make_prompts(family):
    """Return the positive and the negative CONDITIONING."""
    if family in TINY_TRANSFORMERS:
        return [make_conditioning(family, text) for text in ("positive", "negative")]
    return encode_prompts(family)


def apply_windows(model, native_size=(64, 64)):
    height, width = native_size
    return execute_node(
        "FouriScaleWindowAttention", model=model, native_height=height, native_width=width
    )


def make_model_latent(model, size, batch_size=1, frame_count=1, name="latent"):
    """Return seeded samples in the latent format of `model`, for an image of `size` pixels."""
    latent_format = model.get_model_object("latent_format")
    frame_axis = [frame_count] if latent_format.latent_dimensions == 3 else []
    height, width = (side // latent_format.spacial_downscale_ratio for side in size)
    return make_normal(
        name, (batch_size, latent_format.latent_channels, *frame_axis, height, width)
    )


def predict_x0(model, prompts, samples, cfg=1.0, seed=0, sigma=0.5):
    """Return the result of one Euler step from `sigma` to 0, with no noise added to `samples`."""
    return execute_node(
        "SamplerCustom",
        model=model,
        positive=prompts[0],
        negative=prompts[1],
        add_noise=False,
        noise_seed=seed,
        cfg=cfg,
        sampler=execute_node("KSamplerSelect", sampler_name="euler"),
        sigmas=torch.tensor([sigma, 0.0]),
        latent_image={"samples": samples},
    )[0]["samples"]


def set_conditioning_values(prompts, **values):
    return [[[tensor, extra | values] for tensor, extra in prompt] for prompt in prompts]
