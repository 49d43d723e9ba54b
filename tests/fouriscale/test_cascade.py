"""The cascade's stage sizes, filters, frequency mixing and guidance weights."""

import math
import random
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from fouriscale_core import CascadeGuidance, apply_spectral_low_pass, get_stage_sizes

SDXL, FLOW = CascadeGuidance(is_sdxl=True), CascadeGuidance(is_flow=True)


def make_random_latent(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(
    ("size", "scale", "expected"),
    [
        ((128, 128), 1, [(128, 128)]),
        ((68, 120), 2, [(136, 240)]),
        ((104, 152), 1.5, [(156, 228)]),
        ((64, 64), 3, [(112, 112), (192, 192)]),
        ((13, 64), 8, [(26, 128), (52, 256), (104, 512)]),
    ],
)
def test_stage_sizes(size, scale, expected):
    assert get_stage_sizes(size, scale) == expected


def test_stages_are_the_fewest_of_at_most_2x_that_reach_the_exact_size():
    generator = random.Random(0)
    for _ in range(1000):
        size = generator.randint(4, 300), generator.randint(4, 300)
        scale = round(generator.uniform(1.01, 8), 2)
        sizes = get_stage_sizes(size, scale)
        assert sizes[-1] == (round(size[0] * scale), round(size[1] * scale))
        assert 2 ** (len(sizes) - 1) < scale <= 2 ** len(sizes)
        for sides in zip(size, *sizes, strict=True):
            assert all(before <= after <= 2 * before for before, after in pairwise(sides))


@pytest.mark.parametrize("scale", [0.99, 0, math.nan, math.inf])
def test_invalid_scale_is_rejected(scale):
    with pytest.raises(ValueError, match="at least 1"):
        get_stage_sizes((8, 8), scale)


@pytest.mark.parametrize(("guidance", "low_size"), [(SDXL, (4, 6)), (FLOW, (8, 12))])
def test_reference_follows_the_papers_formula(guidance, low_size):
    def apply_low_pass(x):
        downscaled = F.interpolate(x, low_size, mode="bilinear", antialias=True)
        return F.interpolate(downscaled, (32, 48), mode="bilinear")

    latent, encoded = make_random_latent(2, 4, 16, 24), make_random_latent(2, 4, 32, 48, seed=1)
    upscaled = F.interpolate(latent, (32, 48), mode="bicubic")
    expected = encoded + apply_low_pass(upscaled) - apply_low_pass(encoded)
    torch.testing.assert_close(guidance.mix_frequencies(latent, encoded), expected)


@pytest.mark.parametrize(
    "low_pass", [FLOW.apply_low_pass, lambda latent: apply_spectral_low_pass(latent, 4)]
)
@pytest.mark.parametrize("size", [(1, 1), (3, 17), (16, 24)])
def test_filters_keep_constants_and_treat_frames_independently(low_pass, size):
    constant = torch.full((1, 2, *size), 3.0)
    torch.testing.assert_close(low_pass(constant), constant)
    video = make_random_latent(2, 3, 4, *size)
    frames = torch.stack([low_pass(frame) for frame in video.unbind(2)], dim=2)
    torch.testing.assert_close(low_pass(video), frames)


@pytest.mark.parametrize(("vae_scale_factor", "expected"), [(1, 32), (8, 4), (32, 4)])
def test_low_band_is_at_least_as_coarse_in_pixels_as_with_an_8x_vae(vae_scale_factor, expected):
    assert CascadeGuidance(vae_scale_factor=vae_scale_factor).downscale_factor == expected


def test_guidance_weights():
    assert FLOW.get_weight(0.3, first_sigma=0.8) == 0.3
    assert SDXL.get_weight(2.0, first_sigma=2.0) == 1
    assert SDXL.get_weight(1.0, first_sigma=2.0) == pytest.approx(0.5 / 0.8)
    # A sampler with churn evaluates the model above its first sigma.
    assert SDXL.get_weight(3.0, first_sigma=2.0) == FLOW.get_weight(1.2, first_sigma=1.0) == 1
