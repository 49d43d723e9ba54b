"""When the patch acts, SDXL's size conditioning, and the status text that describes both."""

from functools import partial

import pytest
import torch

from support.sampling import (
    MIN_EFFECT_ERROR,
    apply_controlnet,
    apply_patch,
    encode_prompts,
    get_relative_error,
    load_checkpoint,
    make_latent,
    run_sampler,
)
from testbed.comfyui import execute_node

SIZE = 64, 128


@pytest.fixture
def stub_unet(monkeypatch):
    """Return a function that makes a model's UNet the identity, and lists each call's keywords."""

    def install_stub(model):
        calls = []

        def record_call(x, *_, **kwargs):
            calls.append(kwargs)
            return x

        monkeypatch.setattr(model.model.diffusion_model, "forward", record_call)
        return calls

    return install_stub


@pytest.mark.parametrize(
    ("family", "size", "expected"),
    [
        ("sd15", (512, 768), "SD1.5, 768x512: off, at 1.5x the native area (it starts above 1.5x)"),
        (
            "sd15",
            (1024, 1024),
            "SD1.5, 1024x1024, 2x native: full effect for steps 1-4, fading until 12 of 20",
        ),
        (
            "sd21",
            (2048, 2048),
            "SD2.1-base, 2048x2048, 4x native: full effect for steps 1-8, fading until 14 of 20",
        ),
        (
            "sd21_v",
            (1536, 1536),
            "SD2.1-v, 1536x1536, 2x native: full effect for steps 1-4, fading until 12 of 20",
        ),
        (
            "sdxl",
            (2048, 2048),
            "SDXL, 2048x2048, 2x native: full effect for steps 1-8, fading until 14 of 20; "
            "size conditioning 1024x1024",
        ),
    ],
)
def test_status_with_default_inputs(family, size, expected, get_status_messages, stub_unet):
    model = execute_node("FouriScaleModelPatch", model=load_checkpoint(family)[0])
    stub_unet(model)
    run_sampler(model, encode_prompts(family), make_latent(size), steps=20)
    assert get_status_messages() == [expected]


def test_status_names_every_change(get_status_messages):
    schedule = execute_node("FouriScaleScheduler", hold_until=0.3, early_guidance=2.4)
    model = apply_patch(load_checkpoint("sdxl")[0], "fast", schedule=schedule)
    run_sampler(model, apply_controlnet(encode_prompts("sdxl"), "sdxl"), steps=4)
    assert get_status_messages() == [
        "SDXL, 192x128, 3x native, fast: full effect for steps 1-2, fading until 3 of 4; "
        "native-grid keys for steps 1-3; window attention for step 4; cfg x2.4 for steps 1-2; "
        "size conditioning 64x64; ControlNet patched too"
    ]


def test_status_with_rising_sigmas(get_status_messages, stub_unet):
    model = apply_patch(load_checkpoint("sd15")[0])
    stub_unet(model)
    positive, negative = encode_prompts()
    execute_node(
        "SamplerCustom",
        model=model,
        positive=positive,
        negative=negative,
        sampler=execute_node("KSamplerSelect", sampler_name="euler"),
        sigmas=torch.tensor([0.1, 1.0, 2.0, 10.0, 14.0]),
        latent_image=make_latent(),
    )
    assert get_status_messages() == [
        "SD1.5, 192x128, 3x native: full effect for step 4, partial for steps 2-3 of 4"
    ]


def test_status_reports_a_bypassed_unet(get_status_messages):
    model = apply_patch(load_checkpoint("sd15")[0])
    model.set_model_unet_function_wrapper(lambda _, call: call["input"])
    run_sampler(model)
    [status] = get_status_messages()
    assert status.endswith("not applied, because another node runs the UNet itself")


@pytest.mark.parametrize("family", ["sdxl", "refiner"])
@pytest.mark.parametrize(
    ("size", "expected"), [((1824, 1248), (1216, 832)), ((1536, 1536), (1024, 1024))]
)
def test_size_conditioning_has_the_shape_of_the_image(family, size, expected, stub_unet):
    model = load_checkpoint(family)[0]
    calls = stub_unet(model)
    sample = partial(run_sampler, latent_image=make_latent(size), steps=1, cfg=1.0)
    sample(execute_node("FouriScaleModelPatch", model=model), encode_prompts(family))
    sample(model, encode_prompts(family, expected))
    assert torch.equal(calls[0]["y"][:1], calls[1]["y"])


@pytest.mark.parametrize("family", ["sd15", "sdxl", "refiner"])
def test_no_dilated_step_is_bit_identical(family, get_status_messages):
    model = load_checkpoint(family)[0]
    sample = partial(run_sampler, conds=encode_prompts(family), denoise=0.25, steps=2)
    assert torch.equal(sample(apply_patch(model)), sample(model))
    assert ": off, with 0 of 2 steps dilated" in get_status_messages()[0]


def test_fast_with_no_dilated_step_equals_window_attention(get_status_messages):
    model, conds = load_checkpoint("sdxl")[0], apply_controlnet(encode_prompts("sdxl"), "sdxl")
    sample = partial(run_sampler, conds=conds, denoise=0.25, steps=2)
    result = sample(apply_patch(model, "fast"))
    assert get_status_messages() == [
        "SDXL, 192x128, 3x native, fast: 0 of 2 steps dilated, as the run starts after the "
        "effect's end; window attention for steps 1-2; ControlNet patched too"
    ]
    windowed = execute_node(
        "FouriScaleWindowAttention", model=model, native_width=64, native_height=64
    )
    assert get_relative_error(result, sample(windowed)) < 1e-5
    assert get_relative_error(result, sample(model)) > 1e-4


def make_masked_latent(size):
    return execute_node("SetLatentNoiseMask", samples=make_latent(size), mask=torch.ones(1, *size))


def test_detailer_pass_is_bit_identical(mode, get_status_messages):
    """Impact's defaults: a crop of twice the native size, with a noise mask, at denoise 0.5."""
    model = load_checkpoint("tiny_sd")[0]
    sample = partial(run_sampler, latent_image=make_masked_latent((128, 128)), denoise=0.5)
    assert torch.equal(sample(apply_patch(model, mode, schedule=None)), sample(model))
    assert ": off, in a detailer pass" in get_status_messages()[0]


@pytest.mark.parametrize(
    ("size", "inputs"),
    [
        (SIZE, {"denoise": 1.0}),
        ((128, 192), {"denoise": 0.5}),
        (SIZE, {"node": "KSamplerAdvanced", "add_noise": "disable", "start_at_step": 1}),
    ],
    ids=["full denoise", "above a crop's size", "second of two samplers"],
)
def test_other_masked_runs_are_patched(size, inputs):
    model = load_checkpoint("tiny_sd")[0]
    sample = partial(run_sampler, latent_image=make_masked_latent(size), **inputs)
    assert get_relative_error(sample(apply_patch(model)), sample(model)) > MIN_EFFECT_ERROR
