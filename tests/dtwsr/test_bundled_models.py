"""The outputs of the bundled models."""

import io
import os
from functools import partial
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from dtwsr_core import Compute, load_bundled, upscale
from dtwsr_core.evaluation.metrics import compute_lr_consistency_error, compute_psnr
from dtwsr_core.imaging.color import quantize_8bit
from dtwsr_core.imaging.image_io import from_pillow, to_pillow, to_uint8
from dtwsr_core.imaging.resize import resize_with_padding
from support.dtwsr import load_test_image, upscale_with_bundled

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RECORDED_PATH = Path(__file__).with_name("bundled_outputs.safetensors")
UINT16_MAX = 65535


def test_outputs_match_the_recording():
    """After an intended change of weights or post-processing, run with RECORD_OUTPUTS=1."""
    outputs = {
        f"{scale}x_detail_{detail}": upscale_with_bundled(
            load_test_image(16, 16), scale, detail=detail
        )
        for scale in (2, 4)
        for detail in (0, 1)
    }
    if os.environ.get("RECORD_OUTPUTS"):
        encoded = {
            name: (x * UINT16_MAX).round().to(torch.uint16).contiguous()
            for name, x in outputs.items()
        }
        save_file(encoded, RECORDED_PATH)
    expected = {name: x.float() / UINT16_MAX for name, x in load_file(RECORDED_PATH).items()}
    # The tolerance covers the summation order of different CPUs' convolution kernels.
    torch.testing.assert_close(outputs, expected, rtol=0, atol=0.05 / 255)


@pytest.mark.parametrize("scale", [2, 4])
def test_psnr_exceeds_bicubic_and_output_is_consistent_with_input(scale):
    target = load_test_image(192, 192)
    source = quantize_8bit(resize_with_padding(target, 192 // scale, 192 // scale))
    result = upscale_with_bundled(source, scale, detail=0)
    assert (
        compute_psnr(result, target)
        > compute_psnr(resize_with_padding(source, 192, 192), target) + 0.5
    )
    assert compute_lr_consistency_error(result, source) < 0.75


def test_jpeg_artifacts_are_reduced():
    target, file = load_test_image(192, 192), io.BytesIO()
    to_pillow(to_uint8(resize_with_padding(target, 96, 96)[0])).save(file, "JPEG", quality=65)
    source = from_pillow(Image.open(file))[None] / 255
    assert (
        compute_psnr(upscale_with_bundled(source, 2, detail=0), target)
        > compute_psnr(resize_with_padding(source, 192, 192), target) + 0.5
    )


def test_4x_texture_has_no_periodic_pattern():
    estimates = [upscale_with_bundled(load_test_image(48, 48), detail=detail) for detail in (0, 1)]
    texture = (estimates[1] - estimates[0]).unflatten(2, (-1, 8)).unflatten(4, (-1, 8))
    assert texture.mean((2, 4)).std() < 0.17 * texture.std()


@pytest.mark.parametrize(("dtype", "max_mean_error"), [(torch.float16, 0.1), (torch.bfloat16, 0.5)])
@pytest.mark.parametrize("scale", [2, 4])
def test_half_precision_is_close_to_float32(scale, dtype, max_mean_error):
    run = partial(upscale, load_test_image(32, 32), scale, detail=1)
    half = run(load_bundled(scale, DEVICE), compute=Compute(dtype))
    assert 0 < 255 * (half - run()).abs().mean() < max_mean_error
