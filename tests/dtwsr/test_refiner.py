"""The pixel refiner."""

import pytest
import torch

from dtwsr_core import DTWSR, Compute, load_model, save_model, upscale
from dtwsr_core.imaging.color import split_luma_chroma
from dtwsr_core.imaging.resize import resize_bicubic
from dtwsr_core.model.refiner import PixelRefiner, fit_local_linear_model
from support.dtwsr import (
    TINY_CONFIG,
    get_max_difference_8bit,
    load_test_image,
    make_random_model,
    make_tiny_config,
)


def test_chroma_filter_preserves_luma():
    refiner, images = make_random_model(TINY_CONFIG).retouch, torch.rand(2, 3, 32, 40)
    for parameter in refiner.brightness.amounts.parameters():
        parameter.zero_()
    result = refiner(images, resize_bicubic(images, 8, 10), torch.randn(2, 8, 8, 10))
    assert get_max_difference_8bit(result, images) > 10
    torch.testing.assert_close(split_luma_chroma(result)[0], split_luma_chroma(images)[0])


@pytest.mark.parametrize("dilation", [1, 2, 4])
def test_local_fit_recovers_a_linear_model(dilation):
    guide, slope = torch.rand(1, 1, 12, 12), torch.tensor([0.4, -0.2]).view(1, 2, 1, 1)
    chroma = slope * guide + 0.1
    controls = torch.tensor([0.0, -12, -12, -12]).view(1, 4, 1, 1)
    fitted, fitted_slope = fit_local_linear_model(
        guide, chroma, torch.zeros_like(chroma), dilation, controls
    )
    torch.testing.assert_close(fitted, chroma, rtol=0, atol=1e-3)
    torch.testing.assert_close(fitted_slope, slope.expand_as(fitted_slope), rtol=0, atol=1e-3)


def test_initial_chroma_filter_sharpens_blurred_chroma():
    target = torch.tensor([[0.8, 0.1, 0.1], [0.9, 0.9, 0.9]]).repeat_interleave(32, 0)
    target = target.T[None, :, None].expand(-1, -1, 32, -1)
    luma = split_luma_chroma(target)[0]
    blurred = luma + resize_bicubic(resize_bicubic(target - luma, 4, 8), 32, 64)
    result = PixelRefiner(TINY_CONFIG)(
        blurred, resize_bicubic(blurred, 8, 16), torch.zeros(1, 8, 8, 16)
    )
    assert (result - target).square().mean() < 0.7 * (blurred - target).square().mean()


def test_untrained_later_timesteps_return_the_first_estimate(tmp_path):
    model = DTWSR(TINY_CONFIG)
    model.draft = make_random_model(TINY_CONFIG).draft
    save_model(model, tmp_path / "model.safetensors")
    models, source = [load_model(tmp_path / "model.safetensors")], load_test_image(24, 24)
    assert (
        get_max_difference_8bit(upscale(source, 4, models), upscale(source, 4, models, detail=0))
        < 0.01
    )


def test_luma_refiner_is_translation_equivariant():
    refiner, luma = make_random_model(TINY_CONFIG).retouch.brightness, torch.rand(1, 1, 64, 64)
    features, inner = torch.zeros(1, 8, 16, 16), (..., slice(24, 40), slice(24, 40))
    result = refiner(luma, features)
    assert get_max_difference_8bit(result, luma) > 1
    changed = refiner(luma.roll((1, 3), (2, 3)), features)
    torch.testing.assert_close(changed[inner], result.roll((1, 3), (2, 3))[inner])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_extreme_controls_give_finite_output(dtype):
    model = make_random_model(TINY_CONFIG)
    model.retouch.colour.head.weight *= 2000
    source = torch.cat([load_test_image(16, 16), torch.zeros(1, 3, 16, 16)], dim=-1)
    assert upscale(source, 4, [model], detail=1, compute=Compute(dtype)).isfinite().all()


def test_refiner_applies_only_at_timestep_one():
    model, timesteps = make_random_model(TINY_CONFIG), torch.tensor([1, 2, 4])
    condition, noisy = (
        model.encode_condition(load_test_image(8, 8).repeat(3, 1, 1, 1)),
        torch.randn(3, 4, 4, 192),
    )
    refined = model(noisy, timesteps, condition)
    model.retouch = None
    changed = (refined != model(noisy, timesteps, condition)).flatten(1).any(1)
    assert changed.tolist() == [True, False, False]


def test_refiner_supports_the_paper_model_at_scale_12():
    model = make_random_model(make_tiny_config("face-8x", scale=12, retouch_blocks=1))
    refined = upscale(load_test_image(16, 16), 12, [model], detail=1)
    model.retouch = None
    assert (
        get_max_difference_8bit(refined, upscale(load_test_image(16, 16), 12, [model], detail=1))
        > 1
    )
