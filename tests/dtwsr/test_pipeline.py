"""`upscale`: scales, channels, batches and argument validation."""

import pytest
import torch

from dtwsr_core import DTWSR, Compute, plan_passes, upscale
from dtwsr_core.evaluation.metrics import compute_psnr
from dtwsr_core.imaging.resize import resize_with_padding
from support.dtwsr import (
    TINY_CONFIG,
    get_max_difference_8bit,
    load_test_image,
    make_low_gain_model,
    make_random_model,
    make_tiny_config,
    record_batch_sizes,
    upscale_with_bundled,
)


def test_detail_interpolates_and_seed_is_deterministic():
    source = load_test_image(32, 32) * 0.5 + 0.25
    estimates = [upscale_with_bundled(source, detail=detail) for detail in (0, 1)]
    assert get_max_difference_8bit(*estimates) > 3
    # Not exact: `detail` 1 skips the first estimate, which the last timestep sees through noise.
    blended = upscale_with_bundled(source, detail=0.25)
    assert get_max_difference_8bit(blended, estimates[0].lerp(estimates[1], 0.25)) < 0.5
    assert torch.equal(upscale_with_bundled(source, detail=1), estimates[1])
    assert not torch.equal(upscale_with_bundled(source, detail=1, seed=2**64 - 1), estimates[1])


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_gray_stays_neutral(scale):
    gray = load_test_image(24, 24).mean(1, keepdim=True)
    single = upscale_with_bundled(gray, scale, detail=1)
    assert single.shape[1] == 1
    assert torch.equal(
        upscale_with_bundled(gray.expand(-1, 3, -1, -1), scale, detail=1),
        single.expand(-1, 3, -1, -1),
    )


@pytest.mark.parametrize("scale", [1, 1.5, 2, 3, 4, 5.3, 8])
@pytest.mark.parametrize("size", [(1, 1), (7, 200), (33, 21)])
def test_output_size_is_exact(size, scale):
    models = [make_random_model(make_tiny_config(name)) for name in ("small-2x", "small-4x")]
    result = upscale(torch.rand(1, 3, *size), scale, models, detail=0)
    assert result.shape[-2:] == (round(size[0] * scale), round(size[1] * scale))
    assert 0 <= result.min() <= result.max() <= 1


@pytest.mark.parametrize(
    ("scale", "available", "passes"),
    [(1, [2, 4], [2]), (2.1, [2, 4], [4]), (5, [2, 4], [2, 4]), (8, [2], [2, 2, 2]), (3, [8], [8])],
)
def test_plan_passes_uses_the_next_larger_model(scale, available, passes):
    assert plan_passes(scale, available) == passes


@pytest.mark.parametrize(
    ("options", "expected_size"),
    [
        ({"width": 101}, (67, 101)),
        ({"height": 90}, (90, 135)),
        ({"width": 60, "height": 200}, (40, 60)),
        ({"width": 200, "height": 60}, (60, 90)),
        ({"width": 12}, (8, 12)),
        ({"width": 1}, (1, 1)),
    ],
)
def test_width_and_height_fit_the_image_inside_a_box(options, expected_size):
    result = upscale(load_test_image(20, 30), 2, [DTWSR(TINY_CONFIG)], detail=0, **options)
    assert result.shape[-2:] == expected_size


def test_box_smaller_than_the_image_downscales_without_a_model():
    model, source = make_random_model(TINY_CONFIG), load_test_image(60, 90)
    batch_sizes = record_batch_sizes(model)
    expected = resize_with_padding(source, 25, 37).clamp(0, 1)
    assert get_max_difference_8bit(upscale(source, 4, [model], width=37), expected) < 0.01
    assert not batch_sizes


@pytest.mark.parametrize(("frame_count", "expected_sizes"), [(64, [32] * 2), (65, [22] * 3)])
def test_frames_are_batched_and_equal_frames_give_equal_outputs(frame_count, expected_sizes):
    model, source = make_low_gain_model(make_tiny_config("small-2x")), load_test_image(16, 16)
    frames = torch.cat([source, 1 - source] * frame_count)[:frame_count]
    expected = upscale(frames[1:2], 2, [model])
    batch_sizes = record_batch_sizes(model)
    result = upscale(frames, 2, [model], compute=Compute(tile=91))
    assert batch_sizes == expected_sizes
    assert torch.equal(result[:-2], result[2:])
    assert get_max_difference_8bit(result[1:2], expected) < 0.05


@pytest.mark.parametrize("scale", [2, 3, 5])
@pytest.mark.parametrize("peak", [6.0, 1000.0, -2.0])
def test_values_outside_the_unit_range_are_kept_without_ringing(peak, scale):
    image = torch.full((1, 3, 24, 24), 0.2)
    image[..., 8:16, 8:16] = peak
    result = upscale_with_bundled(image, scale)
    torch.testing.assert_close(result[0, :, 12 * scale, 12 * scale], torch.full((3,), peak))
    assert get_max_difference_8bit(result[..., : 4 * scale], torch.tensor(0.2)) < 0.1
    low, high = sorted((peak, 0.2))
    assert low - 0.1 <= result.min() <= result.max() <= high + 0.1
    assert float(result.mean()) == pytest.approx(float(image.mean()), rel=0.1)


def test_highlight_affects_neither_distant_pixels_nor_other_frames():
    frames = load_test_image(24, 64).repeat(2, 1, 1, 1)
    frames[:, 0, 10:14, 2:6] = torch.tensor([1.0, 500.0]).view(2, 1, 1)
    in_range, high_range = upscale_with_bundled(frames, 2)
    assert get_max_difference_8bit(in_range, upscale_with_bundled(frames[:1], 2)[0]) < 0.05
    assert get_max_difference_8bit(high_range[..., 32:], in_range[..., 32:]) < 0.05
    assert high_range[0].max() > 450


def test_image_entirely_above_one_keeps_its_detail():
    target = load_test_image(96, 96)
    source = resize_with_padding(target, 48, 48).clamp(0, 1)
    result = (upscale_with_bundled(10 + 40 * source, 2) - 10) / 40
    assert compute_psnr(result, target) > compute_psnr(resize_with_padding(source, 96, 96), target)


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        (torch.zeros(3, 8, 8), {}, r"\(B, C, H, W\)"),
        (torch.zeros(1, 3, 8, 8, dtype=torch.uint8), {}, "floats in 0..1"),
        (torch.full((1, 3, 8, 8), torch.nan), {}, "NaN"),
        (torch.zeros(1, 3, 8, 8), {"scale": 0.5}, "from 1 to 16"),
        (torch.zeros(1, 3, 8, 8), {"detail": 2}, "from 0 to 1"),
        (torch.full((1, 3, 8, 8), -torch.inf), {}, "infinity"),
        (torch.zeros(1, 3, 8, 8), {"width": -1}, "width=-1"),
        (torch.zeros(1, 3, 8, 8), {"height": 200}, "scale of 25 for a 8x8 image"),
        (torch.zeros(1, 3, 8, 8), {"wrap": "z"}, "wrap is 'z'"),
    ],
)
def test_invalid_argument_is_rejected(images, options, message):
    with pytest.raises(ValueError, match=message):
        upscale_with_bundled(images, **options)
