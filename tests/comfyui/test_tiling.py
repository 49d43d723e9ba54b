"""Nodes that call the model on parts of the latent: tiles, context windows and several devices."""

from contextlib import ExitStack
from functools import partial

import comfy.model_management
import pytest
import torch
from comfy.patcher_extension import WrappersMP

from support.fake_node_packs import apply_sliding_windows, apply_tiling
from support.sampling import (
    MIN_EFFECT_ERROR,
    NATIVE,
    apply_controlnet,
    apply_patch,
    encode_prompts,
    get_relative_error,
    load_checkpoint,
    make_latent,
    record_batch_sizes,
    run_sampler,
)
from testbed.comfyui import execute_node

NATIVE_TILE = NATIVE, NATIVE
# Without added noise, a part of the latent can be sampled on its own for comparison.
denoise_latent = partial(run_sampler, node="KSamplerAdvanced", add_noise="disable")


def make_noisy_latent(size, batch=1):
    return make_latent(size, batch)["samples"] * 80


def apply_context_windows(model, length, dim=0):
    return execute_node(
        "ContextWindowsManual",
        model=model,
        context_length=length,
        context_overlap=0,
        context_schedule="standard_static",
        dim=dim,
        causal_window_fix=False,
    )


@pytest.mark.parametrize("apply_windows", [apply_context_windows, apply_sliding_windows])
def test_context_windows_keep_the_roles(mode, apply_windows):
    model = load_checkpoint("tiny_sd")[0]
    sample = partial(run_sampler, latent_image=make_latent((64, 128), batch=4), steps=2)
    expected = sample(apply_patch(model, mode))
    with ExitStack() as stack:
        batch_sizes = record_batch_sizes(model.model.diffusion_model, stack)
        result = sample(apply_windows(apply_patch(model, mode), 2))
    assert get_relative_error(result, expected) < 1e-4
    assert set(batch_sizes) == {2 * (3 if mode == "faithful" else 2)}


def test_roles_survive_a_wrapper_that_runs_each_cond_list_alone():
    def calc_separately(executor, model, conds, *args):
        return [executor(model, [group], *args)[0] for group in conds]

    model = apply_patch(load_checkpoint("tiny_sd")[0])
    expected = run_sampler(model)
    model.add_wrapper(WrappersMP.CALC_COND_BATCH, calc_separately)
    assert get_relative_error(run_sampler(model), expected) < 1e-4


@pytest.mark.parametrize("addition", ["controlnet", "area"])
def test_native_tiles_equal_tiling_alone(mode, addition, get_status_messages):
    """Size conditioning, early guidance, an area of a tile's size and a ControlNet included."""
    model = load_checkpoint("sdxl")[0]
    schedule = execute_node("FouriScaleScheduler", early_guidance=2.0)

    def sample_tiled(model):
        positive, negative = encode_prompts("sdxl")
        if addition == "controlnet":
            positive, negative = apply_controlnet((positive, negative), "sdxl")
        else:
            area = {"width": NATIVE, "height": NATIVE, "x": 8, "y": 0}
            positive = execute_node("ConditioningSetArea", conditioning=negative, **area) + positive
        model = apply_tiling(model, NATIVE_TILE, control=positive[0][1].get("control"))
        return run_sampler(model, (positive, negative), make_latent((64, 192)), steps=2)

    assert torch.equal(
        sample_tiled(apply_patch(model, mode, schedule=schedule)), sample_tiled(model)
    )
    assert get_status_messages() == [
        "SDXL, 192x64 in tiles of 64x64: off, at 1x the native area (it starts above 1.5x)"
    ]


@pytest.mark.parametrize(
    "apply_tiles",
    [
        partial(apply_tiling, tile_size=(64, 128)),
        partial(apply_tiling, tile_size=(64, 128), order="b n"),
        partial(apply_tiling, tile_size=(64, 128), wrap_unet=True),
        partial(apply_context_windows, length=16, dim=3),
    ],
    ids=["stacked batches", "enlarged chunks", "UNet wrapper", "context windows"],
)
def test_large_tiles_equal_separate_images(mode, apply_tiles, get_status_messages):
    model = apply_patch(load_checkpoint("ssd")[0], mode)
    sample = partial(denoise_latent, conds=encode_prompts("ssd"))
    latent = make_noisy_latent((64, 256))
    result = sample(apply_tiles(model), latent_image={"samples": latent})
    expected = sample(model, latent_image={"samples": torch.cat(latent.chunk(2, -1))})
    assert get_relative_error(torch.cat(result.chunk(2, -1)), expected) < 1e-4
    tiled_status, image_status = get_status_messages()
    assert tiled_status == image_status.replace("128x64", "256x64 in tiles of 128x64", 1)


@pytest.mark.parametrize("batch", [1, 2])
def test_batch_split_without_its_options_is_rejected(batch):
    def apply_to_first_chunk(apply_model, call):
        conds = call["c"] | {"c_crossattn": call["c"]["c_crossattn"][:batch]}
        return apply_model(call["input"][:batch], call["timestep"][:batch], **conds)

    model = apply_patch(load_checkpoint("tiny_sd")[0])
    model.set_model_unet_function_wrapper(apply_to_first_chunk)
    with pytest.raises(ValueError, match=f"got {batch} of {2 * batch} rows for 2 conds"):
        run_sampler(model, latent_image=make_latent(batch=batch))


def test_controlnet_on_two_devices_equals_one_device(mode, monkeypatch):
    devices = [torch.device("cpu"), torch.device("cpu", 1)]
    monkeypatch.setattr(comfy.model_management, "get_all_torch_devices", lambda **_: devices)
    model = execute_node("CheckpointLoaderSimple", ckpt_name="sd15.safetensors")[0]
    sample = partial(run_sampler, latent_image=make_latent((64, 128)))
    expected = sample(apply_patch(model, mode), apply_controlnet(encode_prompts()))
    unpatched_control = sample(
        apply_patch(model, mode, patch_controlnet=False), apply_controlnet(encode_prompts())
    )
    conds = apply_controlnet(encode_prompts())
    split_model = execute_node("MultiGPU_WorkUnits", model=apply_patch(model, mode), max_gpus=2)
    assert get_relative_error(sample(split_model, conds), expected) < 1e-4
    assert list(conds[0][0][1]["control"].multigpu_clones) == devices[1:]
    assert get_relative_error(unpatched_control, expected) > MIN_EFFECT_ERROR
