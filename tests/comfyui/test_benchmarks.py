"""The benchmarks' FLOP and memory counts, and the comparison grid. Nothing here is timed."""

from argparse import Namespace
from itertools import combinations
from unittest.mock import patch

import pytest
import torch
from PIL import Image

from benchmarks import comparison_grid, windows
from benchmarks.measure import measure_flops_and_memory
from benchmarks.sampling_case import BenchmarkCase
from testbed.comfyui import load_node_classes


def test_flops_and_peak_memory_match_the_analytic_values():
    matrix, heads = torch.ones(8, 8), torch.ones(1, 2, 16, 8)
    # Each product is freed after the next one is allocated, so two are alive at the peak.
    assert measure_flops_and_memory(lambda: matrix @ matrix @ matrix @ matrix) == (
        3 * 2 * 8**3,
        2 * matrix.nbytes,
    )
    flops, _ = measure_flops_and_memory(
        lambda: torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)
    )
    assert flops == 2 * 4 * 16 * 16 * 8


def test_full_width_sd15_flop_reduction_and_peak_memory():
    case, flops, peak_bytes = (
        BenchmarkCase("sd15:1024", torch.float16, torch.device("meta")),
        {},
        {},
    )
    for method in "authors", "faithful", "fast", "plain":
        flops[method], peak_bytes[method] = case.count_run(method)
    assert flops["authors"] == 1.5 * flops["plain"]
    assert flops["authors"] > 1.25 * flops["faithful"]
    assert flops["authors"] > 2 * flops["fast"]
    assert peak_bytes["faithful"] < 1.01 * peak_bytes["authors"]
    assert peak_bytes["fast"] < 1.1 * peak_bytes["plain"]


def test_cascade_is_counted_with_the_nodes_default_step_count():
    _, options = load_node_classes()["FouriScaleHiresSampler"].INPUT_TYPES()["required"]["steps"]
    assert options["default"] == windows.UNET_STEP_COUNTS.stage


@pytest.mark.slow
@pytest.mark.parametrize(("name", "min_reduction"), [("sd15:1024", 3), ("sdxl:4096", 7)])
def test_windows_are_linear_in_area_and_the_cascade_beats_the_reference(name, min_reduction):
    case = BenchmarkCase(name, torch.float16, torch.device("meta"))
    costs = windows.count_steps(case)
    assert 0.95 < costs.flops_per_pixel_ratio < 1.15
    assert costs.windowed_peak_bytes < 1.1 * costs.plain_peak_bytes
    cascade_flops = windows.count_cascade(case, costs, windows.UNET_STEP_COUNTS)
    assert case.count_run("authors")[0] > min_reduction * cascade_flops


def test_comparison_grid_has_a_distinct_column_for_each_method(
    base_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(comparison_grid, "OUTPUT_DIRECTORY", tmp_path)
    checkpoint = base_directory / "models/checkpoints/sdxl.safetensors"
    with patch.object(
        comparison_grid, "render_image_grid", wraps=comparison_grid.render_image_grid
    ) as render:
        comparison_grid.run_benchmark(Namespace(checkpoint=checkpoint), steps=3, native=64)
    columns = render.call_args.args[0]
    assert len(columns) == 6
    assert all(image.size == (128, 128) for [image] in columns.values())
    for first, second in combinations(columns, 2):
        assert columns[first][0].tobytes() != columns[second][0].tobytes(), (first, second)
    assert Image.open(tmp_path / "methods.png").width > len(columns) * 128
