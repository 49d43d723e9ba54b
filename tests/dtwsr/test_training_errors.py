"""What `dtwsr train` refuses, and that it never loses a file."""

import shutil
from pathlib import Path

import pytest
from PIL import Image

from dtwsr_core import BUNDLED, save_model
from dtwsr_core.training.reference import format_reference
from dtwsr_core.training.trainer import Trainer
from support.dtwsr import TINY_CONFIG, make_random_model
from support.training import OFFLINE_WIDE, TINY_SMALL, read_log, run_train


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", "--preset"),
        ("--preset small-4x", "0 readable images of 128x128"),
        (f"{TINY_SMALL} --recipe fine-tune", "needs --init"),
        (f"{TINY_SMALL} --workers -1", "workers is -1"),
        (f"{TINY_SMALL} --save-minutes nan", "save_minutes is nan"),
        (f"{TINY_SMALL} bach=2", "does not know bach"),
        (f"{TINY_SMALL} soft_gates=false", "does not know soft_gates"),
        (f"{TINY_SMALL} denoiser.batch=2", "does not know denoiser.batch"),
        (f"{TINY_SMALL} batch=two", "expected an integer"),
        (f"{TINY_SMALL} betas=0.9", "needs 2 numbers"),
        (f"{TINY_SMALL} betas=0.9,1", "from 0 to 0.9999"),
        (f"{TINY_SMALL} warmup_steps=-1", "warmup_steps is -1"),
        (f"{TINY_SMALL} rate=nan", "rate is nan"),
        (f"{TINY_SMALL} pixel_weight=inf", "pixel_weight is inf"),
        (f"{TINY_SMALL} residual_gain=nan", "residual_gain is nan"),
        (f"{TINY_SMALL} jpeg_share=2", "from 0 to 1"),
        (f"{TINY_SMALL} step_shares=0,0,0,0", "above 0"),
        (f"{TINY_SMALL} step_shares=1,1", "steps=4 numbers"),
        (f"{TINY_SMALL} pixel_weight=0 rms_weight=0", "Every loss weight is 0"),
        (f"{TINY_SMALL} critic=other", "one of pair"),
        (f"{TINY_SMALL} redraft_after=99", "below draft_blocks=2"),
        (f"{TINY_SMALL} redraft_after=2", "below draft_blocks=2"),
        (f"{TINY_SMALL} view=4 amplitude_weight=1", "need 24 or more"),
        ("--preset general-4x --set stem_blocks=2", "requires stem_width"),
        (f"{OFFLINE_WIDE} retouch_blocks=1", "wide-4x or wide-2x"),
        ("--preset wide --recipe paper", "wide-4x or wide-2x"),
    ],
)
def test_invalid_options_get_a_message(arguments, expected, photos, tmp_path, capsys):
    assert run_train(photos, tmp_path / "run", f"{arguments} --steps 1") == 1
    assert expected in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("arguments", "name"),
    [(TINY_SMALL, "model"), (OFFLINE_WIDE, "dtwsr-2x"), ("--init {path}", "model")],
)
def test_a_new_run_does_not_replace_a_model(arguments, name, photos, tmp_path, capsys):
    path = shutil.copy(BUNDLED[2], tmp_path / f"{name}.safetensors")
    before = read_files(tmp_path)
    assert run_train(photos, tmp_path, f"{arguments.format(path=path)} --steps 1") == 1
    assert "would replace it" in capsys.readouterr().err
    assert read_files(tmp_path) == before


def test_a_resumed_run_renames_a_foreign_model(photos, tmp_path):
    assert run_train(photos, tmp_path, f"{TINY_SMALL} --steps 1") == 0
    assert run_train(photos, tmp_path, "--steps 2") == 0
    shutil.copy(BUNDLED[2], tmp_path / "model.safetensors")
    assert run_train(photos, tmp_path, "--steps 3") == 0
    [backup] = tmp_path.glob("model-*")
    assert backup.read_bytes() == BUNDLED[2].read_bytes()


def test_a_finished_run_says_so_and_restores_its_model(photos, tmp_path, capsys):
    assert run_train(photos, tmp_path, f"{OFFLINE_WIDE} --steps 2") == 0
    before = read_files(tmp_path)
    (tmp_path / "dtwsr-2x.safetensors").unlink()
    assert run_train(photos, tmp_path, f"{OFFLINE_WIDE} --steps 2") == 0
    assert "already used this budget" in capsys.readouterr().out
    assert read_files(tmp_path).keys() == before.keys()


@pytest.mark.parametrize(
    ("change", "arguments", "expected"),
    [
        (None, "--seed 1", "another seed"),
        (None, "--set batch=3", "other settings (batch=8)"),
        (None, "--recipe wide", "other settings (phases=faithful)"),
        ("init", "", "another init"),
        ("add", "", "another dataset"),
        ("edit", "", "another dataset"),
    ],
)
def test_resuming_as_another_run_is_refused(change, arguments, expected, photos, tmp_path, capsys):
    init = tmp_path / "init.safetensors"
    save_model(make_random_model(TINY_CONFIG), init)
    command = f"--init {init} --recipe faithful"
    assert run_train(photos, tmp_path / "run", f"{command} --steps 1") == 0
    before = read_files(tmp_path / "run")
    if change == "init":
        save_model(make_random_model(TINY_CONFIG), init)
    elif change:
        Image.new("RGB", (112, 112)).save(photos / {"add": "9.png", "edit": "1.png"}[change])
    assert run_train(photos, tmp_path / "run", f"{command} {arguments} --steps 2") == 1
    assert expected in capsys.readouterr().err
    assert read_files(tmp_path / "run") == before


def test_a_run_resumes_after_its_directories_move(photos, tmp_path):
    assert run_train(photos, tmp_path / "a", f"{TINY_SMALL} --steps 1") == 0
    images, run = photos.rename(tmp_path / "moved"), (tmp_path / "a").rename(tmp_path / "b")
    assert run_train(images, run, f"{TINY_SMALL} --steps 2") == 0
    assert [record["step"] for record in read_log(run)] == [1, 2]


@pytest.mark.parametrize("name", ["run", "."])
def test_no_run_trains_on_sample_grids(name, photos):
    """If the grids counted as images, the dataset's digest would change and refuse the resume."""
    assert run_train(photos, photos / name, f"{TINY_SMALL} --steps 1") == 0
    assert run_train(photos, photos / "other", f"{TINY_SMALL} --steps 1") == 0
    assert run_train(photos, photos / name, "--steps 2") == 0


def test_a_run_does_not_write_samples_into_the_dataset(photos, tmp_path, capsys):
    assert run_train(photos.rename(tmp_path / "samples"), tmp_path, f"{TINY_SMALL} --steps 1") == 1
    assert "writes its samples" in capsys.readouterr().err


@pytest.mark.parametrize("blocker", ["run", "run/samples", "run/log.jsonl/file"])
def test_an_unwritable_output_fails_before_training(blocker, photos, tmp_path, capsys, monkeypatch):
    (tmp_path / blocker).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / blocker).touch()
    monkeypatch.delattr(Trainer, "run_iteration")
    assert run_train(photos, tmp_path / "run", f"{TINY_SMALL} --steps 1") == 1
    assert "Cannot write" in capsys.readouterr().err


def test_a_diverged_run_stops_before_it_saves(photos, tmp_path, capsys):
    assert run_train(photos, tmp_path, f"{TINY_SMALL} rate=1e30 --steps 9") == 1
    assert "lower rate" in capsys.readouterr().err
    assert not list(tmp_path.glob("*.safetensors"))


def test_the_settings_reference_is_current():
    page = Path(__file__).parents[2] / "docs/training-settings.md"
    assert page.read_text("utf-8") == format_reference()
