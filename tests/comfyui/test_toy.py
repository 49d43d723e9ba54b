"""The effect of FouriScaleModelPatch on image layout, measured on the trained toy UNet."""

import pytest

from testbed.toy import sampling as toy

SAMPLE_COUNT = 12


def count_single_objects_at_3x(model):
    results = toy.sample_latents(model, toy.make_empty_latents(SAMPLE_COUNT, 3), steps=8)
    return toy.count_correct_samples(results).single_object


def test_unpatched_model_repeats_the_object_at_3x():
    assert count_single_objects_at_3x(toy.load_model()) <= 0.5 * SAMPLE_COUNT


@pytest.mark.parametrize("mode", ["faithful", "fast"])
def test_patched_model_draws_one_object_at_3x(mode):
    assert count_single_objects_at_3x(toy.apply_patch(mode)) >= 0.9 * SAMPLE_COUNT
