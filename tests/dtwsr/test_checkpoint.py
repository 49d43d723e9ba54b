import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from dtwsr_core import BUNDLED, CheckpointError, load_model, save_model, upscale
from dtwsr_core.atomic_write import atomic_write
from support.dtwsr import load_test_image, make_random_model, make_tiny_config


@pytest.fixture
def saved_model(tmp_path):
    model = make_random_model(make_tiny_config("general-4x", wavelet="sym4"))
    save_model(model, tmp_path / "mine.safetensors")
    return model, tmp_path / "mine.safetensors"


def test_save_load_round_trip(saved_model):
    model, path = saved_model
    state = torch.get_rng_state()
    loaded = load_model(path)
    assert torch.equal(torch.get_rng_state(), state)
    assert loaded.config == model.config
    assert torch.equal(
        upscale(load_test_image(9, 9), 4, [loaded]), upscale(load_test_image(9, 9), 4, [model])
    )


def test_format_1_checkpoint_reproduces_its_recorded_output():
    directory = Path(__file__).with_name("format-1")
    model = load_model(directory / "model.safetensors")
    recorded = load_file(directory / "result.safetensors")  # by release 0.6.0, for each timestep
    condition = model.encode_condition(recorded["inputs"])
    for timestep, expected in enumerate(recorded["predictions"], start=1):
        prediction = model(recorded["noisy"], torch.tensor([timestep]), condition)
        torch.testing.assert_close(prediction[0], expected)


def rewrite_file(path, edit_tensors=dict, **changes):
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(edit_tensors(tensors), path, metadata | changes)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "no such file"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "truncated"),
        (lambda path: torch.save({"a": 1}, path), "pickles"),
        (lambda path: save_file({"conv": torch.zeros(1)}, path), "not a dtwsr file"),
        (lambda path: rewrite_file(path, format_version="2"), "Update the pack"),
        (
            lambda path: rewrite_file(path, fields='{"config": {"width": 64}}'),
            "do not match a DTWSR",
        ),
        (lambda path: rewrite_file(path, lambda t: {"bank": t["bank"]}), "do not match a DTWSR"),
        (lambda path: rewrite_file(path, lambda t: t | {"bank": t["bank"] / 0}), "NaN or infinite"),
    ],
)
def test_load_error_names_the_file_and_the_cause(saved_model, damage, message):
    damage(saved_model[1])
    with pytest.raises(CheckpointError, match=f"mine.safetensors.*{message}"):
        load_model(saved_model[1])


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as temporary_path:
        temporary_path.write_text("half")
        raise KeyboardInterrupt
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_the_bundled_models_are_small_and_have_their_scales():
    assert sum(path.stat().st_size for path in BUNDLED.values()) <= 15e6
    assert [load_model(path).config.scale for path in BUNDLED.values()] == list(BUNDLED)


@pytest.mark.parametrize(
    "changes",
    [{"width": 16384}, {"high_blocks": 10**9}, {"levels": 10**12}, {"mlp_ratio": 16000}],
    ids=str,
)
def test_config_is_compared_with_the_tensors_before_allocation(saved_model, changes):
    model, path = saved_model
    rewrite_file(path, fields=json.dumps({"config": vars(model.config) | changes}))

    def reject_allocation(module, name, parameter):
        assert parameter.is_meta

    with (
        torch.nn.modules.module.register_module_parameter_registration_hook(reject_allocation),
        pytest.raises(CheckpointError, match="do not match"),
    ):
        load_model(path)


@pytest.mark.network
def test_round_trip_with_safetensors_0_5(tmp_path):
    """0.5 is the oldest with wheels for this Python. scripts/requirements-oldest.txt has 0.4.2."""
    pip_options = "--quiet", "--no-deps", "--target", tmp_path
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *pip_options, "safetensors==0.5.3"], check=True
    )
    script = (
        "import sys, safetensors, dtwsr_core as d; assert safetensors.__version__ == '0.5.3';"
        "d.save_model(d.load_model(d.BUNDLED[2]), sys.argv[1]); d.load_model(sys.argv[1])"
    )
    subprocess.run(
        [sys.executable, "-c", script, tmp_path / "copy.safetensors"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        check=True,
    )
