"""Helpers that run graphs of stock nodes on narrow models with a native size of 64."""

from functools import cache

import torch

from testbed.comfyui import execute_node
from testbed.reference import ReferenceFouriScale
from testbed.seeded_tensors import make_normal

NATIVE, HOLD, END = 64, 0.3, 0.65
SIZE = 128, 192  # 3x, with padding along the height
MIN_EFFECT_ERROR = 2e-3  # the least relative error that counts as an effect


@cache
def load_checkpoint(family):
    """Return the MODEL, CLIP and VAE."""
    return execute_node("CheckpointLoaderSimple", ckpt_name=f"{family}.safetensors")


def encode_prompts(family="sd15", native=None):
    """Return the positive and negative conds. `native` is SDXL's size conditioning, (H, W)."""
    conds = [
        execute_node("CLIPTextEncode", clip=load_checkpoint(family)[1], text=text)
        for text in ("positive", "negative")
    ]
    sizes = {"height": native[0], "width": native[1]} if native else {}
    return [[[tensor, extra | sizes] for tensor, extra in cond] for cond in conds]


def apply_patch(model, mode="faithful", **inputs):
    schedule = execute_node("FouriScaleScheduler", hold_until=HOLD, end_at=END)
    defaults = {"native_width": NATIVE, "native_height": NATIVE, "schedule": schedule}
    return execute_node("FouriScaleModelPatch", model=model, mode=mode, **defaults | inputs)


def make_reference(family="sd15", mode="faithful", size=SIZE, **settings):
    negative = encode_prompts(family)[1][0][0]
    defaults = {"native": (NATIVE, NATIVE), "hold": HOLD, "end": END}
    sdxl = family in ("sdxl", "ssd", "refiner")
    return ReferenceFouriScale(
        size, negative=negative, sdxl=sdxl, fast=mode == "fast", **defaults | settings
    )


def make_latent(size=SIZE, batch=1):
    return {"samples": make_normal("latent", (batch, 4, size[0] // 8, size[1] // 8))}


def run_sampler(model, conds=None, latent_image=None, node="KSampler", **inputs):
    """Sample three steps: one at full effect, one fading and one past the end."""
    positive, negative = conds or encode_prompts()
    defaults = {"steps": 3, "cfg": 3.0, "sampler_name": "euler", "scheduler": "simple"}
    inputs |= {
        "positive": positive,
        "negative": negative,
        "latent_image": latent_image or make_latent(),
    }
    return execute_node(node, model=model, **defaults | inputs)["samples"]


def sample_with_guider(guider, model, latent_image=None):
    return execute_node(
        "SamplerCustomAdvanced",
        noise=execute_node("RandomNoise"),
        guider=guider,
        sampler=execute_node("KSamplerSelect", sampler_name="euler"),
        sigmas=execute_node("BasicScheduler", model=model, scheduler="simple", steps=4),
        latent_image=latent_image or make_latent(),
    )[0]["samples"]


def apply_controlnet(conds, name="sd15", **inputs):
    return execute_node(
        "ControlNetApplyAdvanced",
        positive=conds[0],
        negative=conds[1],
        control_net=execute_node("ControlNetLoader", control_net_name=f"{name}.safetensors"),
        image=make_normal("hint", (1, *SIZE, 3)).sigmoid(),
        **inputs,
    )


def get_relative_error(result, expected):
    assert result.shape == expected.shape
    return float((result - expected).norm() / expected.norm())


def assert_matches_reference(
    mode, graph=run_sampler, model=None, family="sd15", inputs=None, **settings
):
    """Assert that `graph` gives the same result with the patch as with the reference."""
    model = model or load_checkpoint(family)[0]
    result = graph(apply_patch(model, mode, **inputs or {}))
    with make_reference(family, mode, **settings).patch_model(model) as reference:
        assert get_relative_error(result, graph(reference)) < 1e-4
    return result


@cache
def sample_with_patch_only(mode):
    """Return the result of the patch alone, the baseline for a chained node's effect."""
    with torch.inference_mode():
        return run_sampler(apply_patch(load_checkpoint("sd15")[0], mode))


def record_batch_sizes(module, stack):
    """Return a list that receives the batch size of each call to `module`."""
    sizes = []
    stack.callback(
        module.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0]))).remove
    )
    return sizes
