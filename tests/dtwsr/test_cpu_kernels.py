"""The CPU inference paths compute the same function as the layers that training uses."""

import random

import pytest
import torch
import torch.nn.functional as F

from dtwsr_core.model import row_bands, winograd
from support.dtwsr import make_random_model, make_tiny_config


@pytest.mark.parametrize("seed", range(20))
def test_winograd_matches_direct_convolution(seed):
    rng = random.Random(seed)
    inputs = torch.randn(rng.randint(1, 3), 5, rng.randint(1, 20), rng.randint(1, 9))
    weight, bias = torch.randn(4, 5, 3, 3) / 7, torch.randn(4)
    expected = F.conv2d(inputs, weight, bias, padding=1)
    result = winograd.convolve_winograd(inputs, weight, bias)
    torch.testing.assert_close(result, expected, rtol=0, atol=5e-5)


def test_winograd_runs_only_in_float32_inference(monkeypatch):
    layer, inputs, calls = winograd.Conv3x3(64), torch.randn(1, 64, 64, 64), []
    monkeypatch.setattr(winograd, "convolve_winograd", lambda *arguments: calls.append(arguments))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    layer(inputs)
    with torch.no_grad():
        with torch.autocast("cpu"):
            layer(inputs)
        assert not calls
        layer(inputs)
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("preset", "window"), [("small-4x", 2), ("small-2x", 2), ("small-4x", 3), ("small-4x", 4)]
)
def test_row_bands_match_whole_tensors(preset, window, monkeypatch):
    model = make_random_model(make_tiny_config(preset, window=window, view=48))
    model.retouch.colour.head.weight.zero_()  # with random weights it amplifies rounding errors
    condition = model.encode_condition(torch.rand(2, 3, 168, 24))
    arguments = torch.randn_like(condition.first_estimate), torch.tensor([1, 1]), condition
    expected = model(*arguments)

    calls = []
    for layer in model.denoiser.high_decoder.blocks[1].mlp, model.retouch.brightness.strokes:
        layer.register_forward_hook(lambda layer, *_: calls.append(layer))
    monkeypatch.setattr(row_bands, "BAND_BYTES", 1)
    with torch.no_grad():
        torch.testing.assert_close(model(*arguments), expected, rtol=0, atol=1e-4)
    assert min(map(calls.count, calls)) >= 3
