"""Samplers, guiders, batches, conds and sizes."""

import random
from contextlib import ExitStack
from functools import partial

import comfy.model_base
import comfy.sampler_helpers
import comfy.samplers
import pytest
import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP
from comfy.samplers import CFGGuider

from support.sampling import (
    END,
    HOLD,
    SIZE,
    apply_patch,
    assert_matches_reference,
    encode_prompts,
    get_relative_error,
    load_checkpoint,
    make_latent,
    record_batch_sizes,
    run_sampler,
    sample_with_guider,
    sample_with_patch_only,
)
from testbed.comfyui import execute_node
from testbed.seeded_tensors import make_normal


@pytest.mark.parametrize(
    ("sampler", "scheduler"),
    [
        ("heun", "simple"),
        ("dpm_2", "karras"),
        ("dpmpp_2m_sde", "exponential"),
        ("euler_ancestral", "ddim_uniform"),
        ("euler_cfg_pp", "normal"),
    ],
)
def test_the_schedule_follows_sigma(mode, sampler, scheduler):
    assert_matches_reference(
        mode, partial(run_sampler, sampler_name=sampler, scheduler=scheduler, steps=4)
    )


def test_cfg_plus_plus_gets_its_uncond_at_cfg_1(mode):
    result = assert_matches_reference(
        mode, partial(run_sampler, sampler_name="euler_cfg_pp", cfg=1.0)
    )
    assert (
        get_relative_error(
            result, run_sampler(apply_patch(load_checkpoint("sd15")[0], mode), cfg=1.0)
        )
        > 1e-2
    )


@pytest.mark.parametrize("batch", [1, 2, 3])
def test_lightning_settings_add_no_uncond_pass(mode, batch):
    model = load_checkpoint("sd15")[0]
    start = make_latent(batch=batch)
    result = assert_matches_reference(
        mode,
        lambda m: sample_with_guider(
            execute_node("BasicGuider", model=m, conditioning=encode_prompts()[0]), m, start
        ),
    )
    boosted = execute_node("FouriScaleScheduler", hold_until=HOLD, end_at=END, early_guidance=2.4)
    with ExitStack() as stack:
        sizes = record_batch_sizes(model.model.diffusion_model, stack)
        boosted_result = run_sampler(
            apply_patch(model, mode, schedule=boosted), latent_image=start, steps=4, cfg=1.0
        )
    assert torch.equal(boosted_result, result)
    assert sizes == [batch * rows for rows in ([2, 2, 2, 1] if mode == "faithful" else [1] * 4)]


def test_batch_is_split_if_structure_chunks_exceed_free_memory(monkeypatch):
    model = load_checkpoint("sd15")[0]
    free_bytes = 1.51 * model.model.memory_required([2, 4, SIZE[0] // 8, SIZE[1] // 8])
    expected = sample_with_patch_only("faithful")
    monkeypatch.setattr(ModelPatcher, "get_free_memory", lambda *_: free_bytes)
    with ExitStack() as stack:
        sizes = record_batch_sizes(model.model.diffusion_model, stack)
        run_sampler(model)
        assert sizes == [2, 2, 2]
        assert get_relative_error(run_sampler(apply_patch(model)), expected) < 1e-4
    assert sizes[3:] == [1, 2, 1, 2, 2]  # uncond, then detail with structure, while dilated


def test_split_batch_equals_joint_batch(mode, monkeypatch):
    expected = assert_matches_reference(
        mode, partial(run_sampler, latent_image=make_latent(batch=2))
    )
    monkeypatch.setattr(ModelPatcher, "get_free_memory", lambda *_: 0)
    assert (
        get_relative_error(
            run_sampler(
                apply_patch(load_checkpoint("sd15")[0], mode), latent_image=make_latent(batch=2)
            ),
            expected,
        )
        < 1e-4
    )


def test_batch_items_are_independent(mode):
    model, frames = (
        apply_patch(load_checkpoint("sd15")[0], mode),
        make_latent((64, 128), batch=16)["samples"] * 80,
    )
    denoise = partial(run_sampler, node="KSamplerAdvanced", add_noise="disable")
    result = assert_matches_reference(
        mode, partial(denoise, latent_image={"samples": frames}), size=(64, 128)
    )
    assert (
        get_relative_error(result[11:12], denoise(model, latent_image={"samples": frames[11:12]}))
        < 1e-4
    )


@pytest.mark.parametrize("guider", ["DualCFGGuider", "PerpNegGuider"])
def test_guiders_that_order_their_conds_differently(mode, guider):
    positive, negative = encode_prompts()
    other = execute_node("CLIPTextEncode", clip=load_checkpoint("sd15")[1], text="other")
    conds = {
        "DualCFGGuider": {"cond1": positive, "cond2": other},
        "PerpNegGuider": {"positive": positive, "empty_conditioning": negative},
    }[guider]
    assert_matches_reference(
        mode,
        lambda model: sample_with_guider(
            execute_node(guider, model=model, negative=negative, **conds), model
        ),
    )


def test_dual_model_guider_marks_its_negative(mode):
    """It copies and processes the negative conds apart from the guider's."""
    positive, negative = encode_prompts()
    model = apply_patch(load_checkpoint("sd15")[0], mode)
    conds = {"positive": positive, "negative": negative, "cfg": 3.0}
    guider = execute_node("DualModelGuider", model=model, model_negative=model.clone(), **conds)
    expected = sample_with_guider(execute_node("CFGGuider", model=model, **conds), model)
    assert get_relative_error(sample_with_guider(guider, model), expected) < 1e-4


def test_area_masked_and_combined_conds(mode):
    positive, negative = encode_prompts()
    other = execute_node("CLIPTextEncode", clip=load_checkpoint("sd15")[1], text="other")
    area = execute_node("ConditioningSetArea", conditioning=other, width=80, height=64, x=64, y=8)
    masked = execute_node(
        "ConditioningSetMask", conditioning=other, mask=make_normal("mask", (1, *SIZE)).sigmoid()
    )
    result = assert_matches_reference(
        mode, partial(run_sampler, conds=[positive + area + masked, negative])
    )
    assert get_relative_error(result, sample_with_patch_only(mode)) > 1e-2


@pytest.mark.parametrize("family", ["sd15", "inpaint"])
def test_noise_mask_preserves_unmasked_latent(mode, family):
    mask = torch.zeros(1, *SIZE)
    mask[..., 96:] = 1
    start = execute_node("SetLatentNoiseMask", samples=make_latent(), mask=mask)
    result = assert_matches_reference(mode, partial(run_sampler, latent_image=start), family=family)
    assert get_relative_error(result[..., :11], start["samples"][..., :11]) < 1e-5
    assert get_relative_error(result[..., 12:], start["samples"][..., 12:]) > 0.1


def test_split_samplers_do_not_restart_the_schedule(mode, get_status_messages):
    model = apply_patch(load_checkpoint("sd15")[0], mode)
    sample = partial(run_sampler, model, node="KSamplerAdvanced", steps=6)
    half = sample(end_at_step=3, return_with_leftover_noise="enable")
    assert (
        get_relative_error(
            sample(latent_image={"samples": half}, start_at_step=3, add_noise="disable"), sample()
        )
        < 1e-4
    )
    assert [message.partition(": ")[2].partition(";")[0] for message in get_status_messages()] == [
        "full effect for steps 1-2, fading until 3 of 3",
        "fading over step 1 of 3",
        "full effect for steps 1-2, fading until 4 of 6",
    ]


@pytest.mark.parametrize("size", [(136, 136), (136, 240), (200, 264), (72, 776)])
def test_odd_sizes_match_the_reference(mode, size):
    assert_matches_reference(mode, partial(run_sampler, latent_image=make_latent(size)), size=size)


@pytest.mark.parametrize(("size", "scale"), [((1080, 1920), 2), ((2056, 1544), 2)])
def test_real_sizes_are_patched_and_preserved(size, scale, get_status_messages):
    conds, model = (
        encode_prompts("ssd"),
        execute_node("FouriScaleModelPatch", model=load_checkpoint("ssd")[0], start_above=1.0),
    )
    # Attention over this many tokens is slow, and does not affect any shape.
    model.model_options["transformer_options"]["optimized_attention_override"] = (
        lambda _, q, *a, **k: q
    )
    result = run_sampler(model, conds, make_latent(size), steps=1, cfg=1.0)
    assert result.shape[-2:] == (size[0] // 8, size[1] // 8)
    assert result.isfinite().all()
    assert f"{size[1]}x{size[0]}, {scale}x native: full effect" in get_status_messages()[0]


def test_unknown_keywords_are_forwarded(mode, monkeypatch):
    """Simulate a newer ComfyUI: an outer wrapper adds a keyword, and its function consumes it."""
    functions = {
        WrappersMP.OUTER_SAMPLE: (CFGGuider, "outer_sample"),
        WrappersMP.PREPARE_SAMPLING: (comfy.sampler_helpers, "_prepare_sampling"),
        WrappersMP.SAMPLER_SAMPLE: (comfy.samplers.KSAMPLER, "sample"),
        WrappersMP.PREDICT_NOISE: (CFGGuider, "predict_noise"),
        WrappersMP.CALC_COND_BATCH: (comfy.samplers, "_calc_cond_batch"),
        WrappersMP.APPLY_MODEL: (comfy.model_base.BaseModel, "_apply_model"),
    }
    received, expected = set(), sample_with_patch_only(mode)

    def add_keyword(executor, *args, **kwargs):
        return executor(*args, unknown="new", **kwargs)

    def consume_keyword(function):
        def call_function(*args, unknown, **kwargs):
            received.add(function)
            return function(*args, **kwargs)

        return call_function

    model = load_checkpoint("sd15")[0].clone()
    for wrapper_type, (owner, name) in functions.items():
        model.add_wrapper(wrapper_type, add_keyword)
        monkeypatch.setattr(owner, name, consume_keyword(getattr(owner, name)))
    assert torch.equal(run_sampler(apply_patch(model, mode)), expected)
    assert len(received) == len(functions)


@pytest.mark.parametrize("seed", range(6))
def test_random_settings_sample_and_restore_the_model(seed):
    rng = random.Random(seed)
    family = rng.choice(["sd15", "sd21_v", "sdxl", "tiny_sd"])
    model, conds = load_checkpoint(family)[0], encode_prompts(family)
    before = run_sampler(model, conds, make_latent((64, 64)), steps=1)
    schedule = execute_node(
        "FouriScaleScheduler",
        hold_until=rng.uniform(0, 0.5),
        end_at=rng.uniform(0.5, 1),
        measure=rng.choice(["noise_level", "steps"]),
        curve=rng.choice(["linear", "cosine"]),
        early_guidance=rng.uniform(1, 2),
    )
    start = make_latent((8 * rng.randint(9, 30), 8 * rng.randint(9, 30)), rng.randint(1, 3))
    result = run_sampler(
        apply_patch(model, rng.choice(["faithful", "fast"]), schedule=schedule),
        conds,
        start,
        steps=rng.randint(2, 4),
        cfg=rng.choice([1.0, 4.0]),
        denoise=rng.choice([1.0, 0.7]),
        sampler_name=rng.choice(["euler", "heunpp2", "lms", "dpmpp_sde", "lcm", "uni_pc", "deis"]),
        scheduler=rng.choice(["simple", "karras", "sgm_uniform", "beta"]),
    )
    assert result.shape == start["samples"].shape
    assert result.isfinite().all()
    assert not any("forward" in vars(module) for module in model.model.modules())
    assert torch.equal(run_sampler(model, conds, make_latent((64, 64)), steps=1), before)
