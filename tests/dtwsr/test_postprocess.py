"""Consistency of the output with the input."""

import pytest
import torch

from dtwsr_core import upscale
from dtwsr_core.imaging.color import quantize_8bit
from dtwsr_core.imaging.resize import resize_bicubic, resize_with_padding
from dtwsr_core.inference.postprocess import enforce_input_consistency
from support.dtwsr import (
    get_max_difference_8bit,
    load_test_image,
    make_low_gain_model,
    make_tiny_config,
    upscale_with_bundled,
)


@pytest.mark.parametrize("scale", [2, 4])
@pytest.mark.parametrize("detail", [0, 1])
@pytest.mark.parametrize(("inside", "outside"), [(0.25, 0.75), (0.9, 0.6), (0.4, 0.5)])
def test_hard_edge_has_no_overshoot(scale, detail, inside, outside):
    image = torch.full((1, 3, 32, 32), outside)
    image[..., 9:22, 12:25] = inside
    result = upscale_with_bundled(image, scale, detail=detail)
    assert get_max_difference_8bit(result, result.clamp(*sorted((inside, outside)))) < 0.5


def test_thin_line_may_exceed_the_input_range():
    target = torch.full((1, 3, 96, 96), 0.9)
    target[..., 41:43] = 0.1
    source = resize_with_padding(target, 24, 24)
    assert upscale_with_bundled(source, detail=0)[..., 24:72, 41:43].mean() < source.min() - 0.1


@pytest.mark.parametrize("color", [(0, 0, 0), (1, 1, 1), (0.2, 0.5, 0.9)])
def test_constant_image_stays_constant(color):
    flat = torch.tensor(color, dtype=torch.float32).view(1, 3, 1, 1)
    assert (
        get_max_difference_8bit(upscale_with_bundled(flat.expand(-1, -1, 20, 30), detail=1), flat)
        < 0.01
    )


def test_model_color_bias_is_removed():
    model, source = (
        make_low_gain_model(make_tiny_config("small-4x")),
        load_test_image(64, 64) * 0.2 + torch.rand(1, 3, 64, 64) * 0.1 + 0.35,
    )
    model.draft.head.bias[:12] += 2
    assert (
        get_max_difference_8bit(upscale(source, 4, [model]).mean((2, 3)), source.mean((2, 3))) < 1
    )


@pytest.mark.parametrize("scale", [2, 4])
@pytest.mark.parametrize("is_8bit", [False, True])
@pytest.mark.parametrize(("knot_count", "saturation"), [(6, 1), (4, 3), (8, 1)])
def test_smooth_color_gradient_stays_close_to_bicubic(scale, is_8bit, knot_count, saturation):
    knots = (saturation * torch.randn(1, 3, knot_count, knot_count)).sigmoid()
    source = resize_bicubic(knots, 48, 48).clamp(0, 1)
    source = quantize_8bit(source) if is_8bit else source
    expected = resize_bicubic(source, 48 * scale, 48 * scale).clamp(0, 1)
    assert 255 * (upscale_with_bundled(source, scale) - expected).abs().mean() < 0.75


@pytest.mark.parametrize("scale", [2, 4])
@pytest.mark.parametrize("slope", [0.0005, 0.008, 0.015])
def test_planar_16bit_ramp_keeps_its_slope(scale, slope):
    ramp = 0.1 + slope * (torch.arange(40.0) + torch.arange(24.0)[:, None] / 2)
    result = upscale_with_bundled((ramp[None, None] * 65535).round() / 65535, scale)
    slopes = result[0, 0, 4 * scale : -4 * scale, 4 * scale : -4 * scale].diff()
    assert slopes.std() / slopes.mean() < 0.2


@pytest.mark.parametrize("scale", [2, 4])
@pytest.mark.parametrize(("sigma", "channel_count"), [(3, 1), (3, 3), (6, 1)])
def test_grain_grows_by_at_most_40_percent(scale, sigma, channel_count):
    noise = torch.randn(1, channel_count, 48, 48) * sigma / 255
    source = (0.5 + noise) * torch.tensor([1.0, 0.9, 0.8]).view(1, 3, 1, 1)
    assert upscale_with_bundled(source, scale)[:, 0].std() < 1.4 * source[:, 0].std()


def test_detail_on_strong_texture_is_kept():
    inputs = resize_bicubic(torch.rand(1, 3, 24, 24), 32, 32)
    base = resize_bicubic(inputs, 128, 128)
    checkerboard = (torch.arange(128) + torch.arange(128)[:, None]) % 2 - 0.5
    results = (base + 0.02 * checkerboard)[None]
    error = (enforce_input_consistency(results, inputs, base) - results).abs()
    assert error.median() < 1e-6
    assert error.mean() < 0.001
