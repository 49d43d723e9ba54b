"""The arguments, the exit status and the batch behavior of the `dtwsr` command."""

import io
import re
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from dtwsr_core import Compute, upscale
from dtwsr_core.imaging.image_io import to_pillow, to_uint8
from dtwsr_core.inference import batch, memory
from support.dtwsr import load_test_image
from support.image_files import run_dtwsr, run_upscale

RED, BLUE = (255, 0, 0), (0, 0, 255)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def upscale_calls(monkeypatch):
    calls, original = [], batch.iterate_upscaled_blocks

    def record_call(*arguments, **options):
        calls.append(arguments)
        return original(*arguments, **options)

    monkeypatch.setattr(batch, "iterate_upscaled_blocks", record_call)
    return calls


def save_images(*names, color=RED):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 6), color).save(name)


def list_files(directory):
    paths = (path for path in Path(directory).rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix() for path in paths}


def find_failed_names(capsys):
    return {Path(path).name for path in re.findall(r"dtwsr: (.+?): ", capsys.readouterr().err)}


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ("--scale 3 --detail 1 --seed 5", {"scale": 3, "detail": 1, "seed": 5}),
        ("--wrap --tile 16", {"wrap": True, "compute": Compute(tile=16)}),
        ("--wrap-axis horizontal", {"wrap": "x"}),
        ("--wrap-axis vertical", {"wrap": "y"}),
        ("--precision bf16", {"compute": Compute(torch.bfloat16)}),
        ("--width 70", {"width": 70}),
        ("--width 500 --height 30", {"width": 500, "height": 30}),
    ],
)
def test_options_give_the_library_result(arguments, options):
    image = load_test_image(20, 28)
    to_pillow(to_uint8(image[0])).save("a.png")
    assert run_upscale("a.png", "-o", "b.png", *arguments.split()) == 0
    expected = to_pillow(to_uint8(upscale(image, **{"scale": 2, "detail": 0} | options)[0]))
    assert np.array_equal(Image.open("b.png"), expected)


def test_every_image_is_upscaled_or_named(capsys):
    save_images("in/été 2/Café [1].JPG", "in/same.png", "in/same.jpg", "in/v1.2.tga", "album/b.bmp")
    for name in "broken.png", "phone.heic", "camera.cr2", "new.jxl", "._same.png", "notes.txt":
        Path("in", name).write_bytes(b"junk")
    Path("in/linked").symlink_to("../album")
    Path("in/cycle").symlink_to(".")
    Path("in/gone.png").symlink_to("nowhere.png")
    assert run_upscale("in") == 1
    failed_names = {"broken.png", "phone.heic", "camera.cr2", "new.jxl", "gone.png"}
    assert find_failed_names(capsys) == failed_names
    expected = {"été 2/Café [1].png", "same.png.png", "same.jpg.png", "v1.2.png", "linked/b.png"}
    assert list_files("upscaled") == expected


def test_longest_file_name_outside_the_console_encoding(monkeypatch):
    name = "猫" * 83 + ".png"
    save_images(name)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert run_upscale(name) == 0
    assert list_files("upscaled") == {name}


@pytest.mark.parametrize("format_name", ["png", "jpeg", "webp", "tiff"])
def test_repeated_command_finishes_a_stopped_run(format_name, upscale_calls):
    save_images("in/a.png", "in/b.png")
    assert run_upscale("in", "--format", format_name) == 0
    next(Path("upscaled").glob("b.*")).unlink()
    assert run_upscale("in", "--format", format_name) == 0
    assert (len(upscale_calls), len(list_files("upscaled"))) == (3, 2)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("day2", "is not from this input"),
        ("day1 --scale 4", "other settings"),
        ("day1 --detail 1", "other settings"),
        ("day1 --seed 1", "other settings"),
        ("day1 --wrap-axis vertical", "other settings"),
        ("day1 --model dtwsr-4x", "other settings"),
    ],
)
def test_output_of_another_job_is_an_error_until_overwritten(arguments, cause, capsys):
    save_images("day1/IMG_1.png")
    save_images("day2/IMG_1.png", color=BLUE)
    output = Path("upscaled/IMG_1.png")
    assert run_upscale("day1") == 0
    first_output = output.read_bytes()
    assert run_upscale(*arguments.split()) == 1
    assert cause in capsys.readouterr().err
    assert output.read_bytes() == first_output
    assert run_upscale(*arguments.split(), "--overwrite") == 0
    assert output.read_bytes() != first_output


def test_unrelated_file_at_the_output_path_is_kept():
    save_images("a.png")
    Path("b.png").write_bytes(b"edited")
    assert run_upscale("a.png", "-o", "b.png") == 1
    assert Path("b.png").read_bytes() == b"edited"


def test_an_input_is_never_replaced(capsys):
    save_images("a.png")
    assert run_upscale(".", "-o", ".", "--overwrite") == 1
    assert "is an input" in capsys.readouterr().err
    assert Image.open("a.png").size == (8, 6)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("in -o in", "in -o in", {"a.png"}),
        ("in -o in", "in -o in --overwrite", {"a.png"}),
        ("in/a.jpg -o in", "in/a.jpg in/a.png -o in", {"a.png"}),
        ("in -o in/out", "in -o in/out", {"out/a.png"}),
        ("in -o in/2x", "in -o in/3x --scale 3", {"2x/a.png", "3x/a.png"}),
        ("in -o in/2x", "in/2x -o in/4x", {"2x/a.png", "4x/a.png"}),
    ],
)
def test_outputs_become_inputs_only_on_request(first, second, expected):
    save_images("in/a.jpg")
    assert run_upscale(*first.split()) == run_upscale(*second.split()) == 0
    assert list_files("in") == {"a.jpg", *expected}


@pytest.mark.parametrize("output", ["file/out", "file/out.png", "file"])
def test_unwritable_output_fails_before_any_work(output, upscale_calls, capsys):
    save_images("a.png")
    Path("file").touch()
    assert run_upscale("a.png", "-o", output) == 1
    assert "Cannot write to" in capsys.readouterr().err
    assert not upscale_calls


@pytest.mark.parametrize(
    ("stage", "error"),
    [
        ("decode_image", MemoryError()),
        ("iterate_upscaled_blocks", RuntimeError("DefaultCPUAllocator: can't allocate memory")),
        ("encode_image", OSError("No space left on device")),
    ],
)
def test_failure_in_any_stage_affects_only_its_file(stage, error, monkeypatch, capsys):
    save_images("in/a.png", "in/b.png")
    errors, original = [error], getattr(batch, stage)

    def fail_once(*arguments, **options):
        if errors:
            raise errors.pop()
        return original(*arguments, **options)

    monkeypatch.setattr(batch, stage, fail_once)
    assert run_upscale("in") == 1
    assert (find_failed_names(capsys), list_files("upscaled")) == ({"a.png"}, {"b.png"})


def test_ram_check_counts_the_output_at_its_own_depth(monkeypatch, capsys, upscale_calls):
    Image.new("RGB", (4000, 4000)).save("a.png", compress_level=1)
    for module in batch, memory:
        monkeypatch.setattr(module, "get_available_ram_bytes", lambda: 10**9)
    assert run_upscale("a.png", "--scale", 4) == 1
    needed_gb = float(re.search(r"needs ([\d.]+) GB", capsys.readouterr().err)[1])
    assert 0.96 < needed_gb < 1.6  # 0.77 GB of 8-bit output and 0.19 GB of float input
    assert not upscale_calls


def test_decoding_and_encoding_overlap_upscaling(monkeypatch):
    save_images("in/0.png", "in/1.png", "in/2.png")
    barrier = threading.Barrier(3, timeout=60)

    def synchronize_call(name, call_index):
        calls, original = [], getattr(batch, name)

        def wait_and_call(*arguments, **options):
            calls.append(name)
            if len(calls) == call_index + 1:
                barrier.wait()
            return original(*arguments, **options)

        monkeypatch.setattr(batch, name, wait_and_call)

    for index, name in enumerate(["encode_image", "iterate_upscaled_blocks", "decode_image"]):
        synchronize_call(name, index)
    assert run_upscale("in") == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("upscale nowhere.png", "No such file or directory: nowhere.png"),
        ("upscale in -o one.png", "give a directory"),
        ("upscale in/a.png -o one.bmp", "Cannot write .bmp files"),
        ("upscale in/a.png -o one.png --format webp", "contradicts the suffix"),
        ("upscale in other", "would both be written to"),
        ("upscale in --quality 80", "png is lossless"),
        ("upscale in --scale 40", "from 1 to 16"),
        ("upscale in --width 1000", "the limit is 16"),
        ("upscale in --model gone.safetensors", "gone.safetensors: no such file"),
        ("eval in --no-lpips --peers old.pth", "pickles are never loaded"),
    ],
)
def test_invalid_arguments_print_a_message(arguments, message, capsys):
    save_images("in/a.png", "other/a.png")
    assert run_dtwsr(*arguments.split()) == 1
    assert message in capsys.readouterr().err


def test_info_describes_the_bundled_models(capsys):
    assert run_dtwsr("info") == 0
    assert re.findall(r"scale=(\d)", capsys.readouterr().out) == ["2", "4"]
