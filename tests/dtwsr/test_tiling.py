"""Tile layout, blending, batching and the out-of-memory retry."""

import random

import pytest
import torch
import torch.nn.functional as F

from dtwsr_core import DTWSR, Compute, upscale
from dtwsr_core.imaging.color import quantize_8bit
from dtwsr_core.imaging.resize import resize_bicubic, resize_with_padding
from dtwsr_core.inference import pipeline, tiled
from dtwsr_core.inference.compute import TileLimits
from dtwsr_core.inference.tile_layout import compute_tile_spans, get_max_tile_size
from support.dtwsr import (
    CPU,
    TINY_CONFIG,
    get_max_difference_8bit,
    load_test_image,
    make_low_gain_model,
    make_random_model,
    make_tiny_config,
    record_batch_sizes,
    upscale_with_bundled,
)


@pytest.mark.parametrize("seed", range(40))
def test_tile_weights_sum_to_one(seed):
    rng = random.Random(seed)
    config = rng.choice(
        [
            make_tiny_config("small-2x"),
            make_tiny_config("general-4x"),
            make_tiny_config("face-8x", scale=15),
        ]
    )
    length, limit = rng.randint(1, 400), get_max_tile_size(config, rng.randint(1, 200))
    output_length = rng.choice([length * config.scale, rng.randint(length, length * config.scale)])
    total, completed_counts = torch.zeros(2, output_length)
    for span in compute_tile_spans(length, output_length, config, limit, rng.random() < 0.5, CPU):
        assert len(span.source) <= limit
        total[span.target] += span.weights
        completed_counts[span.completed] += 1
        torch.testing.assert_close(total[span.completed], completed_counts[span.completed])
    assert (completed_counts == 1).all()


@pytest.mark.parametrize("seed", range(12))
def test_blocks_assemble_to_the_resized_model_output(seed, monkeypatch):
    """With nearest-neighbor upscaling as the model, tiling must be exact at any scale."""

    def repeat_pixels(model, inputs, *_, **__):
        return F.interpolate(inputs, scale_factor=model.config.scale)[None]

    monkeypatch.setattr(tiled, "sample_images", repeat_pixels)
    rng = random.Random(seed)
    images = torch.rand(2, 3, rng.randint(5, 130), rng.randint(5, 130)) / 2 + 0.25
    scale, factor = rng.choice([(4, 4), (rng.uniform(1, 4), 4), (rng.uniform(4.1, 6), 16)])
    compute = Compute(tile=rng.choice([48, 64, 100]))
    result = upscale(images, scale, [DTWSR(TINY_CONFIG)], detail=0, compute=compute)
    expected = resize_with_padding(F.interpolate(images, scale_factor=factor), *result.shape[-2:])
    assert get_max_difference_8bit(result, expected) < 0.02


@pytest.mark.parametrize("scale", [2, 4])
@pytest.mark.parametrize("detail", [0, 1])
def test_output_is_independent_of_tile_size(scale, detail):
    source = load_test_image(88, 100)
    tiled_result, untiled = (
        upscale_with_bundled(source, scale, detail=detail, compute=Compute(tile=t))
        for t in (80, 256)
    )
    assert get_max_difference_8bit(tiled_result, untiled) < 2


def test_gradient_has_no_seam_or_mean_shift():
    ramp = torch.linspace(0, 1, 200)
    sky = quantize_8bit(
        torch.stack([0.3 + 0.3 * ramp, 0.5 + 0.25 * ramp, 0.9 - 0.1 * ramp])[None, :, None]
    ).expand(-1, -1, 24, -1)
    result = upscale_with_bundled(sky, detail=1, compute=Compute(tile=64))
    assert get_max_difference_8bit(result, resize_bicubic(sky, 96, 800)) < 2
    assert get_max_difference_8bit(result.mean((2, 3)), sky.mean((2, 3))) < 0.1


@pytest.mark.parametrize(("scale", "size"), [(4, (32, 48)), (3, (32, 48)), (2, (30, 45))])
def test_wrap_matches_a_repeated_texture(scale, size):
    texture = load_test_image(*size)
    repeated = upscale_with_bundled(texture.repeat(1, 1, 3, 3), scale, detail=0)
    height, width = (scale * side for side in size)
    middle = repeated[..., height : 2 * height, width : 2 * width]

    def get_border_error(**options):
        return (
            255
            * (upscale_with_bundled(texture, scale, detail=0, **options) - middle)[..., [0, -1]]
            .abs()
            .mean()
        )

    assert get_border_error(wrap=True) < 1 < get_border_error()


@pytest.mark.parametrize(("wrap", "periodic_dim", "other_dim"), [("x", 3, 2), ("y", 2, 3)])
def test_wrap_on_one_axis_leaves_the_other_unwrapped(wrap, periodic_dim, other_dim):
    model, image = make_low_gain_model(TINY_CONFIG), load_test_image(32, 32)
    repeated = upscale(torch.cat([image] * 3, periodic_dim), 3, [model], detail=0)
    expected = repeated.narrow(periodic_dim, 96, 96)
    assert get_max_difference_8bit(upscale(image, 3, [model], detail=0, wrap=wrap), expected) < 0.1
    both = upscale(image, 3, [model], detail=0, wrap=True)
    assert get_max_difference_8bit(both.select(other_dim, 0), expected.select(other_dim, 0)) > 3


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("Allocation on device"),
        RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 9 bytes."),
        RuntimeError("MPS backend out of memory"),
        RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED"),
        MemoryError(),
    ],
)
def test_out_of_memory_retries_with_smaller_tiles_and_monotonic_progress(error, monkeypatch):
    monkeypatch.setattr(tiled, "MAX_BATCH_SIZE", 1)
    model, source = make_random_model(TINY_CONFIG), load_test_image(16, 200)
    fractions = []

    def raise_oom(_, args):
        if fractions and args[0].shape[-1] > 80:
            raise error

    model.draft.register_forward_pre_hook(raise_oom)
    result = upscale(source, 4, [model], compute=Compute(tile=160), progress=fractions.append)
    assert torch.equal(result, upscale(source, 4, [model], compute=Compute(tile=80)))
    assert fractions == sorted(fractions)
    assert fractions[-1] == 1


@pytest.mark.parametrize("memory", [None, 1])
def test_out_of_memory_at_the_minimum_tile_size_is_raised(memory):
    model = make_random_model(TINY_CONFIG)
    model.draft.register_forward_pre_hook(lambda *_: torch.empty(1 << 50))
    with pytest.raises(RuntimeError, match="allocate memory"):
        upscale(load_test_image(64, 64), 4, [model], compute=Compute(memory=memory))


def test_other_errors_are_not_retried():
    model = make_random_model(TINY_CONFIG)
    batch_sizes = record_batch_sizes(model)
    model.draft.register_forward_pre_hook(lambda *_: torch.zeros(2) @ torch.zeros(3))
    with pytest.raises(RuntimeError, match="inconsistent tensor size"):
        upscale(load_test_image(64, 64), 4, [model])
    assert batch_sizes == [1]


def test_out_of_memory_halves_the_batch_and_keeps_finished_frames():
    model, frames = make_low_gain_model(TINY_CONFIG), torch.rand(8, 3, 24, 24)
    expected = upscale(frames, 4, [model])
    batch_sizes = record_batch_sizes(model)

    def raise_oom(*_):
        if len(batch_sizes) == 2:
            raise torch.OutOfMemoryError

    model.draft.register_forward_pre_hook(raise_oom)
    result = upscale(frames, 4, [model], compute=Compute(tile=48))
    assert batch_sizes == [4, 4, 1, 1, 1, 1]
    assert get_max_difference_8bit(result, expected) < 0.05


@pytest.mark.parametrize(("batch_size", "expected_sizes"), [(4, [4, 2] * 2), (12, [12])])
def test_batched_tiles_match_single_tiles(batch_size, expected_sizes, monkeypatch):
    model, source = make_low_gain_model(TINY_CONFIG), load_test_image(64, 80)
    frames = torch.cat([source, source.mean(1, keepdim=True).expand_as(source)])
    expected = upscale(frames, 4, [model], compute=Compute(tile=48))
    batch_sizes = record_batch_sizes(model)
    limits = TileLimits(48, batch_size * 48**2)
    monkeypatch.setattr(pipeline, "select_tile_limits", lambda *_: limits)
    assert get_max_difference_8bit(upscale(frames, 4, [model]), expected) < 0.05
    assert batch_sizes == expected_sizes


@pytest.mark.parametrize(("tile", "expected_shapes"), [(0, [(24, 700)]), (288, [(24, 256)] * 3)])
def test_automatic_tiles_widen_for_a_short_image_on_a_cpu(tile, expected_shapes):
    model, shapes = make_random_model(TINY_CONFIG), []
    model.draft.register_forward_pre_hook(
        lambda _, args: shapes.extend(x.shape[1:] for x in args[0])
    )
    upscale(torch.rand(1, 3, 24, 700), 4, [model], detail=0, compute=Compute(tile=tile))
    assert shapes == expected_shapes
