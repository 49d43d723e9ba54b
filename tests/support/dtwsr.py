"""Tiny models and test images for DTWSR."""

from dataclasses import replace
from functools import cache

import torch
from PIL import Image
from skimage import data

from dtwsr_core import BUNDLED, DTWSR, PRESETS, load_model, upscale

CPU = torch.device("cpu")


def make_tiny_config(preset, **changes):
    config = replace(PRESETS[preset], width=16, heads=2, low_blocks=1, high_blocks=2)
    sizes = (
        {"stem_width": 8, "stem_blocks": 1, "draft_blocks": 2, "redraft_after": 1}
        if config.stem_width
        else {"head_width": 8}
    )
    return replace(config, **sizes | changes)


TINY_CONFIG = make_tiny_config("small-4x", view=12)


def make_random_model(config):
    """Return a model whose zero-initialized layers are random, so every path carries signal."""
    model = DTWSR(config).requires_grad_(False)
    for parameter in model.parameters():
        if not parameter.any():
            parameter.normal_(0, 0.2)
    if model.retouch:  # the head's outputs are exponents, so chroma would reach the thousands
        model.retouch.colour.head.weight /= 20
    return model


def make_low_gain_model(config):
    """Return a random model with halved weights, which neither saturates nor exceeds the margin."""
    model = make_random_model(config)
    for parameter in model.parameters():
        parameter /= 2
    return model


@cache
def load_bundled_models():
    return [load_model(path) for path in BUNDLED.values()]


def upscale_with_bundled(images, scale=4, **options):
    return upscale(images, scale, load_bundled_models(), **options)


@cache
def _load_photograph():
    """Return a launch photograph (H, W, 3) that is not in the training data."""
    return data.rocket()


def load_test_image(height, width):
    """Return a crop of the photograph, as (1, 3, height, width) in 0..1."""
    crop = _load_photograph()[None, 420 - height : 420, 300 : 300 + width]
    return torch.from_numpy(crop.copy()).movedim(-1, 1) / 255


def write_test_images(directory, count=4, side=112):
    directory.mkdir(parents=True)
    for index in range(count):
        left = 130 * index
        crop = _load_photograph()[290 : 290 + side, left : left + side]
        Image.fromarray(crop).save(directory / f"{index}.png")
    return directory


def record_batch_sizes(model):
    """Return a list that receives the batch size of each call of `model`'s base predictor."""
    batch_sizes = []
    model.draft.register_forward_pre_hook(lambda _, args: batch_sizes.append(len(args[0])))
    return batch_sizes


def get_max_difference_8bit(first, second):
    """Return the largest absolute difference, in units of 1/255."""
    return 255 * float((first - second).abs().max())
