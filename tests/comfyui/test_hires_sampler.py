"""FouriScaleHiresSampler, on tiny models and on the trained toys."""

import copy
from contextlib import ExitStack
from functools import cache
from importlib import import_module

import comfy.model_management
import comfy.supported_models
import comfy.utils
import pytest
import torch
import torch.nn.functional as F
from comfy.cli_args import LatentPreviewMethod, args
from comfy.model_patcher import ModelPatcher
from comfy.nested_tensor import NestedTensor
from comfy.sd import VAE

from fouriscale_core import CascadeGuidance
from support.sampling import (
    MIN_EFFECT_ERROR,
    apply_controlnet,
    apply_patch,
    get_relative_error,
    load_checkpoint,
    record_batch_sizes,
)
from support.windows import (
    apply_windows,
    load_model,
    make_model_latent,
    make_prompts,
    set_conditioning_values,
)
from testbed.comfyui import execute_node, load_node_classes
from testbed.seeded_tensors import make_normal, make_parameter
from testbed.toy import sampling as toy
from testbed.toy.flux import load_flux

SOURCE_SIZE = 32, 48
SETTINGS = {"seed": 3, "steps": 2, "cfg": 3.0}


@cache
def load_vae(family):
    if family in ("sd15", "sdxl"):
        return load_checkpoint(family)[2]
    has_frames = load_model(family).get_model_object("latent_format").latent_dimensions == 3
    return execute_node("VAELoader", vae_name=f"{'wan' if has_frames else 'flux'}.safetensors")


def make_source(family, **options):
    return make_model_latent(load_model(family), SOURCE_SIZE, **options)


def run_hires(family="sd15", prompts=None, samples=None, **inputs):
    positive, negative = prompts or make_prompts(family)
    defaults = SETTINGS | {
        "model": apply_windows(load_model(family)),
        "positive": positive,
        "negative": negative,
        "vae": load_vae(family),
        "latent": {"samples": make_source(family) if samples is None else samples},
    }
    return execute_node("FouriScaleHiresSampler", **defaults | inputs)["samples"]


def run_ksampler(family, samples, prompts=None, model=None):
    positive, negative = prompts or make_prompts(family)
    return execute_node(
        "KSampler",
        model=model or apply_windows(load_model(family)),
        positive=positive,
        negative=negative,
        latent_image={"samples": samples},
        denoise=0.4,
        sampler_name="euler",
        scheduler="simple",
        **SETTINGS,
    )["samples"]


@pytest.mark.parametrize("model_name", [None, "dtwsr-4x.safetensors"])
def test_denoise_0_returns_the_mix_of_the_latent_and_the_upscaled_image(model_name):
    samples, vae = make_source("sd15"), load_vae("sd15")
    image = vae.decode(samples)
    if model_name:
        upscale_model = execute_node("DTWSRModelLoader", model_name=model_name)
        image = execute_node("ImageUpscaleWithModel", upscale_model=upscale_model, image=image)
        image = F.interpolate(image.movedim(-1, 1), (64, 96), mode="bicubic", antialias=True)
        image = image.clamp(0, 1).movedim(1, -1)
    else:
        upscale_model = None
        image, _ = execute_node("DTWSRUpscale", image=image, scale=2.0, seed=SETTINGS["seed"])
    expected = CascadeGuidance().mix_frequencies(samples, vae.encode(image))
    torch.testing.assert_close(run_hires(denoise=0.0, upscale_model=upscale_model), expected)


@pytest.mark.parametrize("family", ["sd15", "sdxl", "flux"])
def test_stage_equals_ksampler_with_the_papers_guide(family):
    reference, guided = run_hires(family, denoise=0.0), apply_windows(load_model(family))
    low_size = [side // (8 if family == "sdxl" else 4) for side in reference.shape[2:]]

    def apply_guidance(step):
        sigma = step["sigma"]
        first_sigma = step["model_options"]["transformer_options"]["sample_sigmas"][0]
        weight = sigma if family == "flux" else (1 + first_sigma**-2) / (1 + sigma**-2)
        difference = guided.model.process_latent_in(reference) - step["denoised"]
        low = F.interpolate(difference, low_size, mode="bilinear", antialias=True)
        return step["denoised"] + weight * F.interpolate(low, reference.shape[2:], mode="bilinear")

    guided.set_model_sampler_post_cfg_function(apply_guidance)
    prompts = set_conditioning_values(make_prompts(family), height=64, width=64)
    expected = run_ksampler(family, reference, prompts, guided)
    assert get_relative_error(run_hires(family, prompts), expected) < 1e-5


def test_scale_4_equals_two_nodes_at_scale_2():
    assert torch.equal(run_hires("flux", scale=4.0), run_hires("flux", samples=run_hires("flux")))


@pytest.mark.parametrize("family", ["chroma", "qwen_image", "krea2", "lumina2", "z_image", "anima"])
def test_transformer_is_refined_in_windows(family, get_status_messages):
    samples = make_source(family)
    result = run_hires(family, scale=2.5, steps=1)
    assert result.shape == (*samples.shape[:-2], 10, 15)
    assert result.isfinite().all()
    assert get_status_messages()[0] == "48x32 to 80x64, then 120x80, upscaled with DTWSR"
    assert get_status_messages()[-1].endswith("120x80: attention in windows of 64x64")


@pytest.mark.parametrize(("family", "frame_count"), [("qwen_image", 1), ("wan", 2)])
def test_video_vae_keeps_batch_items_and_frames_apart(family, frame_count):
    samples = make_source(family, batch_size=2, frame_count=frame_count)
    result = run_hires(family, samples=samples, denoise=0.0)
    assert result.shape == (2, 16, frame_count, 8, 12)
    torch.testing.assert_close(result[1:], run_hires(family, samples=samples[1:], denoise=0.0))


def test_batch_index_selects_the_items_noise():
    samples = make_source("flux", batch_size=2)
    item = run_hires("flux", latent={"samples": samples[1:], "batch_index": [1]})
    assert get_relative_error(item, run_hires("flux", samples=samples)[1:]) < 1e-5


def test_noise_mask_limits_the_refinement():
    mask = torch.zeros(1, 1, *SOURCE_SIZE)
    mask[..., 24:] = 1
    result = run_hires(latent={"samples": make_source("sd15"), "noise_mask": mask})
    reference = run_hires(denoise=0.0)
    assert get_relative_error(result[..., :6], reference[..., :6]) < 1e-5
    assert get_relative_error(result[..., 6:], reference[..., 6:]) > MIN_EFFECT_ERROR


def test_areas_are_scaled_with_the_image():
    def add_area(area):
        positive, negative = make_prompts("flux")
        return [positive + set_conditioning_values([negative], area=area)[0], negative]

    result = run_hires("flux", add_area((2, 3, 2, 3)), guide_strength=0.0)
    expected = run_ksampler("flux", run_hires("flux", denoise=0.0), add_area((4, 6, 4, 6)))
    assert torch.equal(result, expected)


def test_gligen_boxes_are_scaled_with_the_image():
    # No tiny GLIGEN model exists, so this calls the function in the pack that ComfyUI has loaded.
    package = load_node_classes()["FouriScaleHiresSampler"].__module__.rpartition(".")[0]
    scale_conditioning = import_module(f"{package}.cascade.conditioning").scale_conditioning
    conditioning = [["text", {"gligen": ("position", "model", [("fox", 2, 4, 1, 2)])}]]
    [[_, options]] = scale_conditioning(conditioning, (1, 4, 4, 6), (8, 9), None)
    assert options["gligen"] == ("position", "model", [("fox", 4, 6, 2, 3)])


def test_only_references_with_the_images_aspect_ratio_are_enlarged():
    aligned, other = make_source("flux", name="aligned"), make_normal("other", (1, 16, 6, 4))
    enlarged = run_hires("flux", samples=aligned, denoise=0.0)
    prompts, expected_prompts = (
        set_conditioning_values(make_prompts("flux"), reference_latents=[first, other])
        for first in (aligned, enlarged)
    )
    expected = run_ksampler("flux", run_hires("flux", denoise=0.0), expected_prompts)
    assert torch.equal(run_hires("flux", prompts, guide_strength=0.0), expected)


@pytest.mark.parametrize(
    ("native_size", "expected_size"), [((0, 0), (832, 1216)), ((512, 512), (448, 640))]
)
def test_sdxl_is_conditioned_on_a_training_size_unless_the_user_sets_one(
    native_size, expected_size
):
    def run_with_size(**size):
        prompts = set_conditioning_values(make_prompts("sdxl"), **size)
        model = apply_windows(load_model("sdxl"), native_size)
        return run_hires("sdxl", prompts, model=model, scale=1.0, steps=1)

    result = run_with_size()
    assert torch.equal(result, run_with_size(height=expected_size[0], width=expected_size[1]))
    assert not torch.equal(result, run_with_size(height=128, width=128))


def test_windows_have_the_familys_native_size_by_default(get_status_messages):
    run_hires("flux", model=load_model("flux"))
    assert get_status_messages()[-1].endswith("within the native 1024x1024")


def test_model_patch_acts_together_with_windows_of_its_native_size(mode, get_status_messages):
    patched = apply_patch(load_model("sd15"), mode, start_above=1.0)
    result = run_hires(model=patched, denoise=0.8)
    messages = "\n".join(get_status_messages())
    assert "96x64: attention in windows of 64x64" in messages
    assert "full effect for step 1" in messages
    assert get_relative_error(result, run_hires(denoise=0.8)) > MIN_EFFECT_ERROR


@cache
def build_sd3():
    """A family with no token layout, whose position table ends at 128 pixels."""
    config = comfy.supported_models.SD3(
        {
            "in_channels": 16,
            "patch_size": 2,
            "depth": 1,
            "input_size": None,
            "pos_embed_max_size": 8,
            "num_patches": 64,
            "context_embedder_config": {
                "target": "torch.nn.Linear",
                "params": {"in_features": 32, "out_features": 64},
            },
        }
    )
    config.set_inference_dtype(torch.float32, None)
    model = config.get_model({})
    for name, tensor in model.diffusion_model.state_dict(keep_vars=True).items():
        tensor.data = make_parameter(name, tensor.shape)
    return ModelPatcher(model, torch.device("cpu"), torch.device("cpu"))


def test_unknown_family_uses_full_attention_and_reports_it(get_status_messages):
    result = run_hires("flux", model=build_sd3(), guide_strength=0.0)
    assert get_status_messages()[-1].startswith("SD3: full attention")
    reference = run_hires("flux", denoise=0.0)
    assert torch.equal(result, run_ksampler("flux", reference, model=build_sd3()))


@pytest.mark.parametrize("family", ["sd15", "wan"])
def test_vae_is_tiled_when_its_estimate_exceeds_the_devices_memory(family, monkeypatch):
    expected, vae = run_hires(family, denoise=0.0), load_vae(family)
    for operation in "encode", "decode":
        monkeypatch.setattr(vae, f"memory_used_{operation}", lambda *_: 2**60)
        monkeypatch.setattr(vae, operation, None)
    assert get_relative_error(run_hires(family, denoise=0.0), expected) < 1e-4


def test_one_monotonic_progress_bar_carries_each_steps_preview(monkeypatch):
    updates = []

    def record_update(value, total, preview, node_id):
        updates.append((value, total, preview))

    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", record_update)
    monkeypatch.setattr(args, "preview_method", LatentPreviewMethod.Latent2RGB)
    run_hires("flux", scale=4.0, upscale_model=execute_node("DTWSRModelLoader"))
    values, totals, previews = zip(*updates, strict=True)
    assert list(values) == sorted(values)
    assert (values[0], set(totals)) == (0, {values[-1]})
    assert [preview[1].size for preview in previews if preview] == [(12, 8)] * 2 + [(24, 16)] * 2
    assert comfy.utils.PROGRESS_BAR_HOOK is record_update


def test_cancel_stops_the_cascade_and_leaves_the_model_unchanged():
    expected, model = run_hires("flux"), load_model("flux")
    canceled = model.clone()

    def cancel_job(step):
        comfy.model_management.interrupt_current_processing()
        return step["denoised"]

    canceled.set_model_sampler_post_cfg_function(cancel_job)
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        run_hires("flux", model=apply_windows(canceled), scale=4.0, steps=1)
    assert comfy.utils.PROGRESS_BAR_HOOK is None
    assert "sampler_post_cfg_function" not in model.model_options
    assert torch.equal(run_hires("flux"), expected)


def make_vace_prompts():
    return set_conditioning_values(make_prompts("flux"), vace_frames=[torch.ones(1, 32, 1, 4, 6)])


def make_asymmetric_vae():
    vae = copy.copy(load_vae("flux"))
    vae.downscale_ratio = 32
    return vae


INVALID_INPUTS = {
    "latent is empty": lambda: {"samples": torch.zeros(1, 4, 4, 6)},
    "latent has shape": lambda: {"samples": make_source("sd15")},
    "latent contains NaN": lambda: {"samples": make_source("flux").log()},
    "latent has several streams": lambda: {"samples": NestedTensor([make_source("flux")] * 2)},
    "vae is for 4-D latents with 4 channels": lambda: {"vae": load_vae("sd15")},
    "vae is for 5-D latents with 16 channels": lambda: {"vae": load_vae("wan")},
    "1/32 scale but decodes at 8x": lambda: {"vae": make_asymmetric_vae()},
    "vae is empty": lambda: {"vae": VAE({})},
    "scale 8 gives 19200x64 pixels": lambda: {"samples": torch.ones(1, 16, 1, 300), "scale": 8.0},
    "limit is 128 a side": lambda: {"model": build_sd3(), "scale": 3.0},
    "multiples of 16, but the result would be 72x48": lambda: {
        "prompts": apply_controlnet(make_prompts("flux"), "flux"),
        "scale": 1.5,
    },
    "positive contains vace_frames": lambda: {"prompts": make_vace_prompts()},
}


@pytest.mark.parametrize("message", INVALID_INPUTS)
def test_invalid_input_is_rejected_before_decoding(message, monkeypatch):
    monkeypatch.setattr(VAE, "decode", None)
    with pytest.raises(ValueError, match=message):
        run_hires("flux", **INVALID_INPUTS[message]())


def test_non_finite_encoding_is_rejected_before_sampling(monkeypatch):
    monkeypatch.setattr(load_vae("flux"), "process_input", lambda image: image * torch.inf)
    with ExitStack() as stack, pytest.raises(ValueError, match="vae produced NaN"):
        batch_sizes = record_batch_sizes(load_model("flux").model.diffusion_model, stack)
        run_hires("flux")
    assert batch_sizes == []


@pytest.mark.parametrize("load_toy", [toy.load_model, load_flux], ids=["unet", "flux"])
def test_toy_keeps_the_drafts_object(load_toy):
    drafts = toy.sample_latents(load_toy(), toy.make_empty_latents(3, 1), steps=8)
    scores = toy.compare_with_drafts(toy.run_cascade(load_toy(), drafts, 2, steps=4), drafts)
    assert scores.kept_object == 3
    assert scores.mean_iou >= 0.8
