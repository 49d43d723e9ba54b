"""Whole runs of `dtwsr train`: learning, resuming, fine-tuning and several processes."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from dtwsr_core import BUNDLED, load_model, save_model, upscale
from dtwsr_core.cli import EXIT_INTERRUPTED
from dtwsr_core.evaluation.metrics import compute_psnr
from dtwsr_core.imaging.image_io import read_rgb
from dtwsr_core.imaging.resize import resize_bicubic
from dtwsr_core.training import dataset
from dtwsr_core.training.fine_tuning import read_objectives
from dtwsr_core.training.overrides import resolve_settings
from dtwsr_core.training.recipe import RECIPES
from dtwsr_core.training.run_directory import RunDirectory
from dtwsr_core.training.state import read_state
from dtwsr_core.training.weight_tying import has_tied_weights
from support.dtwsr import TINY_CONFIG, load_test_image, make_random_model
from support.training import OFFLINE_WIDE, TINY_SMALL, TINY_WIDE, read_log, run_train

ROOT = Path(__file__).parents[2]
FORMAT_1 = Path(__file__).with_name("format-1")
# Muon, AdamW, an EMA and a discriminator: every kind of state.
ALL_STATE_ARGUMENTS = f"{TINY_SMALL} muon_rate=1e-3 ema=0.9 critic_width=2 --recipe paper"


def upscale_at_both_details(model):
    return [upscale(load_test_image(16, 16), 4, [model], detail=detail) for detail in (0, 1)]


@pytest.mark.parametrize("preset", ["general-4x", "face-8x", "face-16x"])
def test_paper_presets_smoke(preset, photos, tmp_path):
    sizes = "view=8 width=16 low_blocks=1 high_blocks=1 head_width=8 batch=4 critic_width=2"
    assert run_train(photos, tmp_path, f"--preset {preset} --steps 3 --set {sizes}") == 0
    assert {"pixel", "spectrum", "adversarial", "critic", "full_db"} <= set(read_log(tmp_path)[0])
    assert (tmp_path / "samples/0000003.png").exists()
    model = load_model(tmp_path / "model.safetensors")
    assert model.denoiser.high_decoder.blocks[0].modulation.weight.any()


def test_the_first_phase_beats_bicubic_at_both_scales(photos, tmp_path):
    changes = "batch=4 rate=5e-3 muon_rate=5e-3 recolour_share=0 jpeg_share=0 stem_width=16"
    assert run_train(photos, tmp_path, f"{TINY_WIDE} {changes} --recipe predictor --steps 150") == 0
    target = read_rgb(photos / "1.png")[None] / 255
    for scale in 2, 4:
        inputs = resize_bicubic(target, 112 // scale, 112 // scale)
        model = load_model(tmp_path / f"dtwsr-{scale}x.safetensors")
        result, bicubic = (
            upscale(inputs, scale, [model], detail=0),
            resize_bicubic(inputs, 112, 112),
        )
        assert compute_psnr(result, target) > compute_psnr(bicubic, target) + 0.1


@pytest.mark.parametrize(
    ("arguments", "is_streamed", "last_step"),
    [
        (ALL_STATE_ARGUMENTS, False, 3),
        (ALL_STATE_ARGUMENTS, True, 3),
        (OFFLINE_WIDE, False, 2),  # the end of the first phase
        pytest.param(TINY_WIDE, False, 4, marks=pytest.mark.network),
    ],
    ids=["resident", "streamed", "between-phases", "last-phase"],
)
def test_an_interrupted_run_resumes_exactly(
    arguments, is_streamed, last_step, photos, tmp_path, monkeypatch
):
    if is_streamed:
        monkeypatch.setattr(dataset, "MAX_HOST_POOL_BYTES", 0)
    assert run_train(photos, tmp_path / "whole", f"{arguments} --steps 6 --seed 3") == 0
    write_models = RunDirectory.write_models

    def interrupt_between_the_writes(directory, models, state):
        if state.step == last_step:
            raise KeyboardInterrupt
        write_models(directory, models, state)

    with monkeypatch.context() as patch:
        patch.setattr(RunDirectory, "write_models", interrupt_between_the_writes)
        command = f"{arguments} --steps 6 --seed 3 --save-minutes 0"
        assert run_train(photos, tmp_path / "cut", command) == EXIT_INTERRUPTED
    assert run_train(photos, tmp_path / "cut", "--steps 6 --workers 1") == 0
    for path in (tmp_path / "whole").glob("*.safetensors"):
        resumed = load_file(tmp_path / "cut" / path.name)
        torch.testing.assert_close(resumed, load_file(path), rtol=0, atol=0)


@pytest.mark.slow
def test_two_processes_under_torchrun_stay_synchronized(photos, tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command += ["-m", "support.torchrun_worker", photos, tmp_path]
    environment = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}"}
    arguments = f"{ALL_STATE_ARGUMENTS} --minutes 0.02"
    subprocess.run([*command, arguments], check=True, env=environment, timeout=200)
    first, second = (load_file(tmp_path / f"{rank}.safetensors") for rank in (0, 1))
    assert not torch.equal(first.pop("batch"), second.pop("batch"))
    assert first["model.denoiser.high_decoder.heads.1.layers.0.weight"].any()
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("state", {"rms_weight": 0.8, "rate": 0.01}),
        ("state-paper", {"critic": "pair", "spectrum_weight": 0.5}),
        pytest.param("state-texture", {"perceptual_weight": 4.5}, marks=pytest.mark.network),
    ],
)
def test_a_run_of_release_0_6_resumes_whole(name, expected, photos, tmp_path):
    path = shutil.copy(FORMAT_1 / f"{name}.safetensors", tmp_path / "state.safetensors")
    stored, before = read_state(path)
    assert run_train(photos, tmp_path, f"--steps {stored.step + 1}") == 0
    state, after = read_state(path)
    assert expected.items() <= vars(state.settings.phases[0].recipe).items()
    assert after.keys() == before.keys()
    assert all(after[key] == stored.step + 1 for key in after if key.endswith("/step"))
    for prefix in {key.split(".")[0] for key in before if "." in key}:
        keys = [key for key in before if key.startswith(f"{prefix}.")]
        assert 0 < max((after[key] - before[key]).abs().max() for key in keys) < 0.02


def test_the_texture_command_of_release_0_6_matches_its_stored_run(tmp_path):
    stored = read_state(FORMAT_1 / "state-texture.safetensors")[0].settings.phases[0].recipe
    assert stored == replace(RECIPES["texture"], critic_width=2, warmup_steps=1)


def test_fine_tuning_uses_the_last_objective_of_each_part(photos, tmp_path):
    changes = "adversarial.chroma_weight=3 predictor.jpeg_share=0.9"
    assert run_train(photos, tmp_path / "a", f"{OFFLINE_WIDE} {changes} --steps 8") == 0
    init = shutil.copy(tmp_path / "a/dtwsr-2x.safetensors", tmp_path / "moved.safetensors")
    assert run_train(photos, tmp_path / "b", f"--init {init} --steps 4") == 0
    first, last = read_log(tmp_path / "b")
    assert {"rms"} == {"rms", "chroma", "drift"} & set(first)
    assert {"chroma", "drift"} == {"rms", "chroma", "drift"} & set(last)
    objectives = read_objectives(tmp_path / "b/model.safetensors")
    assert (objectives["predictor"].jpeg_share, objectives["denoiser"].chroma_weight) == (0.9, 3)
    assert has_tied_weights(load_model(tmp_path / "b/model.safetensors"))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, {"jpeg_share": 0.75, "amplitude_weight": 8, "discriminator_kind": None}),
        ({"redraft_after": 0}, {"amplitude_weight": 30, "discriminator_kind": "features"}),
        ({"draft_blocks": 0}, {"adversarial_start": 0.02, "discriminator_kind": "pair"}),
    ],
)
def test_a_checkpoint_without_objectives_gets_those_of_its_structure(changes, expected, tmp_path):
    save_model(make_random_model(replace(TINY_CONFIG, **changes)), tmp_path / "old.safetensors")
    recipe = resolve_settings(tmp_path, None, tmp_path / "old.safetensors", None, {}).phases[-1][1]
    assert {name: getattr(recipe, name) for name in expected} == expected


def test_a_checkpoint_without_objectives_gets_that_of_the_run_beside_it(tmp_path):
    [phase] = resolve_settings(tmp_path, None, FORMAT_1 / "model.safetensors", None, {}).phases
    assert (phase.recipe.rms_weight, phase.recipe.step_shares) == (0.8, (1, 1, 1, 1))


@pytest.mark.network
def test_one_command_fine_tunes_a_bundled_model(photos, tmp_path):
    assert run_train(photos, tmp_path, "--init dtwsr-2x --steps 2 --set batch=1 view=16") == 0
    assert {"lpips", "full_lpips"} <= set(read_log(tmp_path)[-1])
    before, after = map(load_model, (BUNDLED[2], tmp_path / "model.safetensors"))
    for name in "draft.stem.entry.weight", "denoiser.stem.entry.weight":
        assert 0 < (after.get_parameter(name) - before.get_parameter(name)).abs().max() < 1e-3


def test_texture_training_preserves_the_first_estimate(photos, tmp_path):
    start, init = make_random_model(TINY_CONFIG), tmp_path / "start.safetensors"
    save_model(start, init)
    changes = "perceptual_weight=0 critic=pair critic_width=2"
    assert (
        run_train(photos, tmp_path, f"--init {init} --recipe texture --steps 3 --set {changes}")
        == 0
    )
    trained = load_model(tmp_path / "model.safetensors")
    first, full = zip(*map(upscale_at_both_details, (start, trained)), strict=True)
    torch.testing.assert_close(*first, rtol=0, atol=1e-4)
    assert not torch.allclose(*full, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("redraft_after", "changes"),
    [(1, "draft_blocks=3 stem_blocks=2"), (0, "redraft_after=1"), (2, "redraft_after=1")],
)
def test_added_blocks_start_as_the_identity(redraft_after, changes, photos, tmp_path):
    config = replace(TINY_CONFIG, draft_blocks=3 if redraft_after == 2 else 2)
    start = make_random_model(replace(config, redraft_after=redraft_after))
    save_model(start, tmp_path / "start.safetensors")
    arguments = f"--init {tmp_path}/start.safetensors --recipe faithful --steps 1"
    assert run_train(photos, tmp_path, f"{arguments} --set rate=0 muon_rate=0 {changes}") == 0
    results = map(upscale_at_both_details, (start, load_model(tmp_path / "model.safetensors")))
    torch.testing.assert_close(*results, rtol=0, atol=2e-4)
