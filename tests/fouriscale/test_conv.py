import json
import math
import random
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open

from fouriscale_core import FAMILIES, LowPassFilter, Variant, convolve_dilated, convolve_rows
from fouriscale_core.lowpass import _get_filter_matrices
from testbed.seeded_tensors import make_normal, make_weights

with safe_open(Path(__file__).parents[1] / "golden/convs.safetensors", "pt") as file:
    CASES = json.loads(file.metadata()["cases"])
    EXPECTED = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


@pytest.mark.parametrize("name", CASES)
def test_one_convolution_matches_the_authors(name):
    case = CASES[name]
    conv = torch.nn.Conv2d(2, 3, 3, case["stride"], 1)
    torch.nn.ModuleDict({"conv": conv}).load_state_dict(
        make_weights(torch.nn.ModuleDict({"conv": conv}))
    )
    scale = max(
        math.ceil(side / base) for side, base in zip(case["size"], case["base_size"], strict=True)
    )
    padded_size = tuple(scale * side for side in case["base_size"]) if case["filtered"] else None
    family = FAMILIES["SDXL" if case["family"] == "sdxl" else "SD1.5"]
    variants = [
        Variant.of(family, case["d"], padded_size, case["stride"], mild) for mild in (False, True)
    ]
    features = make_normal("input", (1, 2, *case["size"])).repeat(2, 1, 1, 1)
    results = convolve_rows(conv, features, variants, case["stride"])
    for result, kind in zip(results.split(1), ("strong", "mild"), strict=True):
        expected = EXPECTED[f"{name}.{kind}"]
        assert (result - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("seed", range(60))
def test_sub_lattices_equal_a_dilated_convolution(seed):
    rng = random.Random(seed)
    dilation, stride = rng.randint(2, 6), rng.randint(1, 2)
    wrap = rng.random() < 0.3, rng.random() < 0.3
    conv = torch.nn.Conv2d(2, 3, 3, stride, 1)
    padded = features = torch.randn(2, 2, rng.randint(1, 20), rng.randint(1, 20))
    for dim, circular in zip((2, 3), wrap, strict=True):
        index = torch.arange(-dilation, padded.shape[dim] + dilation) % padded.shape[dim]
        padded = (
            padded.index_select(dim, index)
            if circular
            else F.pad(padded, (0, 0) * (3 - dim) + (dilation, dilation))
        )
    expected = F.conv2d(padded, conv.weight, conv.bias, stride, dilation=dilation)
    torch.testing.assert_close(convolve_dilated(conv, features, dilation, stride, wrap), expected)


@pytest.mark.parametrize("seed", range(30))
def test_matrix_filter_equals_fft_filter(seed):
    rng = random.Random(seed)
    size = rng.randint(1, 30), rng.randint(1, 30)
    padded_size = tuple(side + rng.randint(0, 9) for side in size)
    mask = LowPassFilter(
        padded_size, rng.uniform(1, 5), rng.choice([0, 0.6]), mild=rng.random() < 0.5
    )
    features = torch.randn(2, 3, *size, dtype=torch.float64)
    expected = torch.fft.ifft2(torch.fft.fft2(features, padded_size) * mask.get_response())
    assert expected.imag.abs().max() < 1e-12
    torch.testing.assert_close(mask.apply(features), expected.real[..., : size[0], : size[1]])


def test_masks_are_built_once_and_the_cache_is_bounded():
    _get_filter_matrices.cache_clear()
    for downscale_factor in range(2, 102):
        for _ in range(3):
            LowPassFilter((8, 8), downscale_factor).apply(torch.zeros(8, 8))
    assert _get_filter_matrices.cache_info().misses == 100
    assert _get_filter_matrices.cache_info().currsize <= 32


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_dilated_convolution_commutes_with_ideal_upsampling(scale):
    """The property holds only for a band-limited input, which is why the input is filtered."""
    conv = torch.nn.Conv2d(2, 2, 3, padding=1, padding_mode="circular").double()

    def upsample_ideal(small):
        spectrum = torch.fft.fftshift(torch.fft.fft2(small, norm="forward"), (-2, -1))
        before = 9 * scale // 2 - 4
        padded = F.pad(spectrum, (before, 9 * scale - 9 - before) * 2)
        return torch.fft.ifft2(torch.fft.ifftshift(padded, (-2, -1)), norm="forward").real

    large = upsample_ideal(torch.randn(1, 2, 9, 9, dtype=torch.float64))
    dilated, plain = (
        convolve_dilated(conv, large, scale, wrap=(True, True)),
        conv(large[..., ::scale, ::scale]),
    )
    torch.testing.assert_close(dilated[..., ::scale, ::scale], plain)
    torch.testing.assert_close(dilated, upsample_ideal(plain))
    assert not torch.allclose(conv(large)[..., ::scale, ::scale], plain, atol=0.05)
    noisy = large + torch.randn_like(large)  # not band-limited
    aliased = upsample_ideal(conv(noisy[..., ::scale, ::scale]))
    assert not torch.allclose(
        convolve_dilated(conv, noisy, scale, wrap=(True, True)), aliased, atol=0.05
    )
