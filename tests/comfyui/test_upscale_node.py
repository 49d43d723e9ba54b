import gc
import os
from contextlib import nullcontext
from types import SimpleNamespace

import comfy.memory_management
import comfy.model_management
import comfy.utils
import psutil
import pytest
import torch
from utils.extra_config import load_extra_path_config

from dtwsr_core import save_model, upscale
from dtwsr_core.imaging.image_io import write_png
from support.dtwsr import (
    get_max_difference_8bit,
    load_test_image,
    make_random_model,
    make_tiny_config,
)
from testbed.comfyui import execute_node, load_node_classes


def make_image(height=24, width=32):
    return load_test_image(height, width).movedim(1, -1)


@pytest.mark.parametrize("scale", [2, 3, 8])
def test_node_matches_library(scale):
    result, mask = execute_node("DTWSRUpscale", image=make_image(), scale=scale, seed=5)
    assert torch.equal(result, upscale(load_test_image(24, 32), scale, seed=5).movedim(1, -1))
    assert result.is_contiguous()
    assert mask.shape == result.shape[:3]
    assert not mask.any()


def load_through_node(pixels, base_directory):
    write_png(pixels, base_directory / "input/loaded.png")
    return dict(zip(("image", "mask"), execute_node("LoadImage", image="loaded.png"), strict=True))


def test_empty_mask_from_load_image_is_ignored(base_directory):
    inputs = load_through_node(load_test_image(24, 32)[0], base_directory)
    assert inputs["mask"].shape == (1, 64, 64)
    result, mask = execute_node("DTWSRUpscale", **inputs)
    assert torch.equal(result, execute_node("DTWSRUpscale", image=inputs["image"])[0])
    assert mask.shape == (1, 48, 64)


def test_transparency_as_a_mask_or_as_a_fourth_channel(base_directory):
    alpha = (torch.arange(32) >= 12).float().expand(1, 24, 32)
    pixels = torch.cat([alpha.expand(3, -1, -1) * 0.8, alpha])
    result, mask = execute_node("DTWSRUpscale", **load_through_node(pixels, base_directory))
    assert result.shape == (1, 48, 64, 3)
    assert torch.equal(mask > 0.5, (torch.arange(64) < 24).expand(1, 48, 64))
    assert get_max_difference_8bit(result[mask < 1], torch.tensor(0.8)) < 1
    rgba, own_mask = execute_node("DTWSRUpscale", image=pixels.movedim(0, -1)[None])
    torch.testing.assert_close(
        (rgba, own_mask), (torch.cat([result, 1 - mask[..., None]], -1), mask)
    )


def test_mask_is_resized_and_repeated_for_the_batch():
    _, mask = execute_node(
        "DTWSRUpscale",
        image=make_image().repeat(3, 1, 1, 1),
        mask=torch.tensor([[1.0] * 4 + [0] * 4]),
    )
    assert torch.equal(mask > 0.5, (torch.arange(64) < 32).expand(3, 48, 64))


def test_progress_is_monotonic_and_interrupt_stops_within_a_tile(monkeypatch):
    fractions = []

    def record_progress(value, total, *_, **__):
        fractions.append(value / total)
        if cancel:
            comfy.model_management.interrupt_current_processing()

    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", record_progress)
    job = {"image": make_image(12, 100), "scale": 8, "tile": 48}
    cancel = True
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        execute_node("DTWSRUpscale", **job)
    assert len(fractions) == 1
    assert fractions.pop() < 0.25
    cancel = False
    assert execute_node("DTWSRUpscale", **job)[0].shape == (1, 96, 800, 3)
    assert len(fractions) > 2
    assert fractions == sorted(fractions)
    assert fractions[-1] == 1


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_repeated_jobs_leak_no_tensors():
    def count_tensors():
        gc.collect()
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    execute_node("DTWSRUpscale", image=make_image(), scale=8)
    before, models = count_tensors(), len(comfy.model_management.current_loaded_models)
    for side in range(8, 28):
        execute_node(
            "DTWSRUpscale", image=make_image(side, 40 - side), scale=2 + side % 3, detail=0
        )
    assert count_tensors() <= before
    assert len(comfy.model_management.current_loaded_models) <= models


def test_user_models_are_found_through_extra_model_paths(tmp_path):
    path, model = (
        tmp_path / "mine/faces/own.safetensors",
        make_random_model(make_tiny_config("face-8x")),
    )
    save_model(model, path)
    (tmp_path / "mine/pickle.pth").touch()
    (tmp_path / "paths.yaml").write_text(f"mine:\n  base_path: {tmp_path}\n  dtwsr: mine\n")
    load_extra_path_config(str(tmp_path / "paths.yaml"))
    node, name = load_node_classes()["DTWSRUpscale"], "faces/own.safetensors"
    names = node.INPUT_TYPES()["required"]["model_name"][1]["options"]
    assert names == ["auto", "dtwsr-2x.safetensors", "dtwsr-4x.safetensors", name]
    result, _ = execute_node("DTWSRUpscale", image=make_image(), model_name=name, scale=8)
    assert torch.equal(result, upscale(load_test_image(24, 32), 8, [model]).movedim(1, -1))

    fingerprint = node.fingerprint_inputs(model_name=name)
    path.write_bytes(path.read_bytes()[:999])
    os.utime(path, (1, 1))
    assert node.fingerprint_inputs(model_name=name) != fingerprint
    with pytest.raises(ValueError, match=r"own\.safetensors is truncated"):
        execute_node("DTWSRUpscale", image=make_image(), model_name=name)
    path.unlink()
    with pytest.raises(ValueError, match=r"own\.safetensors is not in models/dtwsr"):
        execute_node("DTWSRUpscale", image=make_image(), model_name=name)


@pytest.mark.parametrize(("image_count", "mask_count"), [(1, 3), (2, 5), (5, 2)])
def test_shorter_batch_is_repeated(image_count, mask_count):
    colors, opacities = torch.linspace(0.1, 0.9, image_count), torch.linspace(0, 0.8, mask_count)
    result, mask = execute_node(
        "DTWSRUpscale",
        image=colors.view(-1, 1, 1, 1).expand(-1, 8, 8, 3),
        mask=opacities.view(-1, 1, 1).expand(-1, 8, 8),
    )
    indices = torch.arange(max(image_count, mask_count))
    torch.testing.assert_close(result[:, 0, 0, 0], colors[indices % image_count])
    torch.testing.assert_close(mask[:, 0, 0], opacities[indices % mask_count])
    assert result.is_contiguous()


def test_empty_masks_also_set_the_batch_size():
    result, mask = execute_node("DTWSRUpscale", image=make_image(8, 8), mask=torch.zeros(3, 8, 8))
    assert (len(result), len(mask)) == (3, 3)
    assert not mask.any()


@pytest.mark.parametrize(
    ("inputs", "options"),
    [
        ({"width": 50}, {"width": 50}),
        ({"width": 200, "height": 20}, {"height": 20}),
        ({"width": 8}, {"width": 8}),
        ({"wrap_axis": "horizontal"}, {"wrap": "x"}),
        ({"wrap_axis": "vertical", "wrap": True}, {"wrap": "y"}),
    ],
)
def test_size_and_wrap_inputs_match_library(inputs, options):
    image = 3 * make_image(12, 16)  # with values above 1
    result, _ = execute_node("DTWSRUpscale", image=image, detail=0, **inputs)
    assert torch.equal(result, upscale(image.movedim(-1, 1), 2, detail=0, **options).movedim(1, -1))
    assert result.max() > 1


@pytest.mark.parametrize("mask", [None, torch.full((1, 8, 8), 0.25)])
def test_outputs_have_the_intermediate_dtype_and_device(mask, monkeypatch):
    inputs = {"image": make_image(8, 8).half(), "mask": mask}
    expected = [output.half() for output in execute_node("DTWSRUpscale", **inputs)]
    monkeypatch.setattr(comfy.model_management.args, "fp16_intermediates", True)
    torch.testing.assert_close(list(execute_node("DTWSRUpscale", **inputs)), expected)
    monkeypatch.setattr(comfy.model_management, "intermediate_device", lambda: torch.device("meta"))
    assert all(output.is_meta for output in execute_node("DTWSRUpscale", **inputs))


@pytest.mark.parametrize("cached_bytes", [0, 10**10])
def test_caches_are_released_before_a_job_is_rejected(cached_bytes, monkeypatch):
    memory = SimpleNamespace(available=10**5, total=psutil.virtual_memory().total)

    def release_cache(target, free_active=False):
        assert target > memory.available
        memory.available += cached_bytes

    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(comfy.memory_management, "extra_ram_release_callback", release_cache)
    with nullcontext() if cached_bytes else pytest.raises(ValueError, match="GB of RAM"):
        assert execute_node("DTWSRUpscale", image=make_image(), scale=4)[0].shape == (1, 96, 128, 3)


@pytest.mark.parametrize(("scale", "detail"), [(2, 0.0), (4, 0.7)])
def test_loader_through_the_stock_node_matches_the_upscale_node(scale, detail):
    image, options = torch.cat([make_image(21, 30), 1 - make_image(21, 30)]), {"detail": detail}
    model = execute_node(
        "DTWSRModelLoader", model_name=f"dtwsr-{scale}x.safetensors", seed=7, **options
    )
    result = execute_node("ImageUpscaleWithModel", upscale_model=model, image=image)
    expected, _ = execute_node("DTWSRUpscale", image=image, scale=scale, seed=7, **options)
    assert get_max_difference_8bit(result, expected) < 0.05


def test_loaders_keep_their_own_settings_and_support_the_descriptor_interface():
    smooth, textured = (execute_node("DTWSRModelLoader", detail=detail) for detail in (0, 1))
    image = load_test_image(16, 16)
    assert (smooth.scale, smooth.architecture.name) == (4, "DTWSR")
    assert torch.equal(smooth.to("cpu")(image), upscale(image, 4, detail=0))
    assert torch.equal(textured(image), upscale(image, 4, detail=1))


def test_selection_mask_over_line_art_does_not_change_the_image():
    image, mask = torch.ones(1, 24, 32, 3), torch.zeros(1, 24, 32)
    image[:, 6:18, 10:22:3], mask[:, 3:21, 6:26] = 0, 1
    result, _ = execute_node("DTWSRUpscale", image=image, mask=mask)
    assert torch.equal(result, execute_node("DTWSRUpscale", image=image)[0])
