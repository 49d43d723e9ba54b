"""The whole training recipe at a tiny size, and its checkpoints in the node."""

import folder_paths
import pytest
import torch

from dtwsr_core import load_model, upscale
from support.dtwsr import load_test_image, write_test_images
from support.training import TINY_WIDE, read_log, run_train
from testbed.comfyui import execute_node, load_node_classes


@pytest.mark.network
def test_the_wide_recipe_trains_two_models_that_the_node_loads(tmp_path, monkeypatch):
    run = tmp_path / "dtwsr/run"
    with torch.inference_mode(False):
        assert run_train(write_test_images(tmp_path / "in"), run, f"{TINY_WIDE} --steps 8") == 0
    log = read_log(run)
    phases = [(record["phase"], record["step"]) for record in log]
    assert phases == [("predictor", 2), ("denoiser", 3), ("adversarial", 8)]
    assert {"lpips", "adversarial", "dino_adversarial", "full_lpips_2x"} <= set(log[-1])

    load_node_classes()
    entry = [str(run.parent)], {".safetensors"}
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "dtwsr", entry)
    image = load_test_image(16, 16)
    for scale in 2, 4:
        name = f"run/dtwsr-{scale}x.safetensors"
        model = load_model(run.parent / name)
        inputs = {"image": image.movedim(1, -1), "model_name": name, "scale": scale}
        result, _ = execute_node("DTWSRUpscale", **inputs)
        assert model.config.scale == scale
        assert torch.equal(result.movedim(-1, 1), upscale(image, scale, [model]))
