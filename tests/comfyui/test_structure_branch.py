"""Patches that depend on the layout of the batch act on both positive branches."""

from contextlib import ExitStack
from functools import partial

import pytest
import torch
from comfy.model_patcher import ModelPatcher

from support.fake_node_packs import apply_reference_control
from support.sampling import (
    MIN_EFFECT_ERROR,
    apply_patch,
    get_relative_error,
    load_checkpoint,
    make_latent,
    make_reference,
    record_batch_sizes,
    run_sampler,
)
from testbed.comfyui import execute_node

SIZE = 64, 128
sample = partial(run_sampler, latent_image=make_latent(SIZE))


def apply_to_every_positive_chunk(nag_patch, output, extra):
    """Call NAG's patch, which changes only the first positive chunk, once for each of them."""
    indices = extra["cond_or_uncond"]
    chunks = output.chunk(len(indices))
    negative, pair_options = chunks[indices.index(1)], extra | {"cond_or_uncond": [0, 1]}
    return torch.cat(
        [
            chunk
            if index == 1
            else nag_patch(torch.cat([chunk, negative]), pair_options)[: len(chunk)]
            for index, chunk in zip(indices, chunks, strict=True)
        ]
    )


@pytest.mark.parametrize("hook", ["attn1_output_patch", "attn2_output_patch"])
def test_nag_acts_on_both_positive_branches_with_little_free_memory(mode, hook, monkeypatch):
    model = load_checkpoint("sd15")[0]
    nag_model = execute_node("NAGuidance", model=model)
    patches = nag_model.model_options["transformer_options"]["patches"]
    [nag_patch] = patches[hook] = patches.pop("attn1_output_patch")
    expected_model = model.clone()
    expected_model.set_model_patch(partial(apply_to_every_positive_chunk, nag_patch), hook)
    with make_reference(mode=mode, size=SIZE).patch_model(expected_model) as reference:
        expected = sample(reference)

    # Without the patch, ComfyUI batches cond with uncond above 1.5 times its estimate.
    free_bytes = 1.51 * model.model.memory_required([2, 4, SIZE[0] // 8, SIZE[1] // 8])
    monkeypatch.setattr(ModelPatcher, "get_free_memory", lambda *_: free_bytes)
    with ExitStack() as stack:
        batch_sizes = record_batch_sizes(model.model.diffusion_model, stack)
        result = sample(apply_patch(nag_model, mode))
    assert set(batch_sizes) == {2}
    assert get_relative_error(result, expected) < 1e-4
    assert get_relative_error(result, sample(apply_patch(model, mode))) > MIN_EFFECT_ERROR


@pytest.mark.parametrize("reference_type", ["attn", "adain"])
def test_reference_control_keeps_its_effect(mode, reference_type):
    model = load_checkpoint("sd15")[0]
    result = sample(apply_reference_control(apply_patch(model, mode), reference_type, row_count=2))
    assert get_relative_error(result, sample(apply_patch(model, mode))) > MIN_EFFECT_ERROR
    # In fast, the reference implementation does not subsample the appended keys.
    if (mode, reference_type) != ("fast", "attn"):
        controlled = apply_reference_control(model, reference_type)
        with make_reference(mode=mode, size=SIZE).patch_model(controlled) as reference:
            assert get_relative_error(result, sample(reference)) < 1e-4


def test_extra_unet_pass_of_a_wrapper_gets_structure_chunks():
    model = load_checkpoint("sd15")[0]
    controlled = apply_reference_control(model, "adain", replace_blocks=False)
    with make_reference(size=SIZE).patch_model(controlled) as reference:
        expected = sample(reference)
    assert get_relative_error(sample(apply_patch(controlled)), expected) < 1e-4


def test_token_merging_keeps_the_joint_pass():
    model = load_checkpoint("tiny_sd")[0]
    merged = execute_node("TomePatchModel", model=apply_patch(model))
    with ExitStack() as stack:
        batch_sizes = record_batch_sizes(model.model.diffusion_model, stack)
        result = sample(merged)
    assert batch_sizes == [3, 3, 2]
    assert get_relative_error(result, sample(apply_patch(model))) > MIN_EFFECT_ERROR


def test_step_cache_skips_both_passes_of_a_step():
    model = load_checkpoint("tiny_sd")[0]
    nag_model = execute_node("NAGuidance", model=apply_patch(model))
    cached = execute_node("EasyCache", model=nag_model, reuse_threshold=0.0, start_percent=0.0)
    assert get_relative_error(sample(cached, steps=4), sample(nag_model, steps=4)) < 1e-4
    cached = execute_node("EasyCache", model=nag_model, reuse_threshold=1e9, start_percent=0.0)
    with ExitStack() as stack:
        batch_sizes = record_batch_sizes(model.model.diffusion_model.input_blocks[0][0], stack)
        sample(cached, steps=4)
    assert len(batch_sizes) == 4  # two passes in each of the two steps that fill the cache
