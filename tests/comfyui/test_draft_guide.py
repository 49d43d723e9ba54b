"""FouriScaleDraftGuide, on the trained toy UNet and on tiny models."""

import comfy.supported_models
import pytest
import torch
import torch.nn.functional as F
from comfy.latent_formats import ACEAudio, StableAudio1
from comfy.model_patcher import ModelPatcher
from comfy.nested_tensor import NestedTensor

from support.sampling import apply_patch, load_checkpoint, make_latent, run_sampler
from support.windows import load_model, make_model_latent, make_prompts, predict_x0
from testbed.comfyui import execute_node
from testbed.seeded_tensors import make_normal, make_parameter
from testbed.topologies import TINY_TRANSFORMERS
from testbed.toy import sampling as toy

FULL_STRENGTH = {"hold_until": 1.0, "end_at": 1.0}


def apply_guide(model, draft, **inputs):
    return execute_node("FouriScaleDraftGuide", model=model, draft={"samples": draft}, **inputs)


@pytest.fixture(scope="module")
def drafts():
    return toy.sample_latents(toy.load_model(), toy.make_empty_latents(6, 1))


def test_guide_preserves_the_object_at_high_denoise(drafts):
    upscaled = F.interpolate(drafts, scale_factor=2, mode="bicubic")

    def measure_iou(model):
        results = toy.sample_latents(model, upscaled, seed=1, denoise=0.8, steps=8)
        return toy.compare_with_drafts(results, drafts).mean_iou

    guided_iou = measure_iou(apply_guide(toy.apply_patch(), drafts))
    assert guided_iou >= 0.88
    assert measure_iou(toy.apply_patch()) < guided_iou - 0.05


def test_guide_reproduces_a_draft_of_any_size_from_pure_noise(drafts):
    guided = apply_guide(toy.load_model(), F.interpolate(drafts[:3], (53, 71), mode="bicubic"))
    results = toy.sample_latents(guided, toy.make_empty_latents(3, 2), seed=1)
    assert toy.compare_with_drafts(results, drafts[:3]).mean_iou > 0.8


def test_strength_0_disables_the_guide():
    model = apply_patch(load_checkpoint("sd15")[0])
    guided = apply_guide(model, make_latent((64, 64))["samples"], strength=0.0)
    assert torch.equal(run_sampler(guided), run_sampler(model))


def test_draft_is_converted_to_the_models_latent_scale():
    draft = torch.full((1, 4, 5, 7), 3.0)
    guided = apply_guide(load_checkpoint("sd15")[0], draft, **FULL_STRENGTH)
    means = run_sampler(guided, latent_image=make_latent(batch=2)).mean((2, 3))
    torch.testing.assert_close(means, torch.full((2, 4), 3.0), atol=1e-2, rtol=0)


@pytest.mark.parametrize("family", TINY_TRANSFORMERS)
def test_every_transformers_result_has_the_drafts_channel_means(family):
    model = load_model(family)
    channel_means = make_model_latent(model, (16, 16), name="means")[..., :1, :1]
    guided = apply_guide(model, channel_means, **FULL_STRENGTH)
    result = predict_x0(guided, make_prompts(family), make_model_latent(model, (64, 96), 2))
    means = result.mean((-2, -1), keepdim=True)
    torch.testing.assert_close(means, channel_means.expand_as(means), atol=1e-2, rtol=0)


@pytest.mark.parametrize(
    ("draft_values", "expected_values"),
    [([1, 5, 2], [1, 5, 2]), ([4], [4, 4, 4]), ([0, 4], [0, 2, 4]), ([1, 9, 2, 9, 3], [1, 2, 3])],
)
def test_video_draft_is_stretched_to_the_samplers_frames(draft_values, expected_values):
    model = load_model("wan")
    draft = torch.tensor(draft_values).view(1, 1, -1, 1, 1).expand(1, 16, -1, 3, 5)
    guided = apply_guide(model, draft, **FULL_STRENGTH)
    samples = make_model_latent(model, (64, 64), frame_count=3)
    frame_means = predict_x0(guided, make_prompts("wan"), samples).mean((0, 1, 3, 4))
    assert frame_means.tolist() == pytest.approx(expected_values, abs=1e-3)


def test_4d_draft_is_one_frame_for_a_model_with_a_frame_axis():
    model, prompts = load_model("qwen_image"), make_prompts("qwen_image")
    samples, draft = make_model_latent(model, (64, 64)), make_normal("draft", (1, 16, 4, 4))
    results = [
        predict_x0(apply_guide(model, each, **FULL_STRENGTH), prompts, samples)
        for each in (draft, draft.unsqueeze(2))
    ]
    assert torch.equal(*results)


def build_audio_video_model():
    widths = {"attention_head_dim": 16, "num_attention_heads": 2, "cross_attention_dim": 32}
    config = comfy.supported_models.LTXAV(
        {"image_model": "ltxav", "num_layers": 1, "caption_channels": 32}
        | {f"{prefix}{name}": widths[name] for name in widths for prefix in ("", "audio_")}
        | {"connector_attention_head_dim": 16, "connector_num_attention_heads": 2}
    )
    config.set_inference_dtype(torch.float32, None)
    model = config.get_model({})
    for name, parameter in model.diffusion_model.named_parameters():
        parameter.data = make_parameter(name, parameter.shape)
    return ModelPatcher(model, torch.device("cpu"), torch.device("cpu"))


def test_guide_changes_only_the_video_of_an_audio_video_latent():
    model, prompt = build_audio_video_model(), [[make_normal("prompt", (1, 4, 64)), {}]]
    audio = make_normal("audio", (1, 8, 3, 16))
    samples = NestedTensor([make_normal("video", (1, 128, 2, 4, 6)), audio])
    draft = NestedTensor([torch.full((1, 128, 2, 2, 3), 3.0), audio])
    guided = apply_guide(model, draft, **FULL_STRENGTH)
    video, guided_audio = predict_x0(guided, (prompt, prompt), samples).unbind()
    _, unguided_audio = predict_x0(model, (prompt, prompt), samples).unbind()
    torch.testing.assert_close(video.mean((3, 4)), torch.full((1, 128, 2), 3.0), atol=1e-2, rtol=0)
    assert torch.equal(guided_audio, unguided_audio)


@pytest.mark.parametrize(
    ("family", "draft", "message"),
    [
        ("sd15", torch.ones(1, 16, 8, 8), r"expects \(batch, 4, height, width\). Encode it"),
        ("flux", torch.ones(1, 16, 1, 8, 8), r"expects \(batch, 16, height, width\)"),
        ("wan", torch.ones(1, 48, 2, 8, 8), r"expects \(batch, 16, frames, height, width\)"),
        ("sd15", torch.full((1, 4, 8, 8), torch.nan), "draft contains NaN"),
    ],
)
def test_invalid_draft_is_rejected(family, draft, message):
    with pytest.raises(ValueError, match=message):
        apply_guide(load_model(family), draft)


@pytest.mark.parametrize("latent_format", [ACEAudio, StableAudio1])
def test_audio_model_is_rejected(latent_format):
    model = load_model("flux").clone()
    model.add_object_patch("latent_format", latent_format())
    with pytest.raises(ValueError, match="not images or video"):
        apply_guide(model, torch.ones(1, latent_format.latent_channels, 16, 16))
