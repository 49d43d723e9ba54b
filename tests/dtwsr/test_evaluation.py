import numpy as np
import pytest
import scipy.linalg
import torch
from safetensors.torch import save_file
from skimage import metrics as reference
from skimage.color import rgb2ycbcr
from spandrel.architectures.Compact import Compact

from dtwsr_core.cli import main
from dtwsr_core.evaluation.evaluate import evaluate_methods, make_pair
from dtwsr_core.evaluation.metrics import (
    FeatureMoments,
    compute_frechet_distance,
    compute_psnr,
    compute_ssim,
)
from support.dtwsr import load_test_image, write_test_images


@pytest.fixture
def directory(tmp_path):
    return write_test_images(tmp_path / "images", 2, 66)


@pytest.fixture
def run_eval(directory, capsys):
    def run_and_parse(*arguments):
        assert main(["eval", str(directory), "--detail", "0", *map(str, arguments)]) == 0
        _, header, *rows = capsys.readouterr().out.strip().splitlines()
        metrics = header.replace("input error", "input_error").split()
        return [
            dict(zip(metrics, map(float, row.split()[-len(metrics) :]), strict=True))
            for row in rows
        ]

    return run_and_parse


@pytest.mark.network
def test_eval_scores_bicubic_dtwsr_and_a_spandrel_model(run_eval, tmp_path):
    baseline_path = tmp_path / "baseline.safetensors"
    save_file(Compact(num_feat=8, num_conv=1, upscale=4).state_dict(), baseline_path)
    bicubic, dtwsr, untrained = run_eval("--peers", baseline_path)
    assert 0 < dtwsr.pop("Frechet") < bicubic.pop("Frechet") < untrained.pop("Frechet")
    expected = {"PSNR": 26.454, "SSIM": 0.636, "LPIPS": 0.351, "input_error": 1.242}
    assert bicubic == pytest.approx(expected, abs=0.002)
    assert dtwsr["PSNR"] > bicubic["PSNR"] > untrained["PSNR"]
    assert dtwsr["LPIPS"] < bicubic["LPIPS"] < untrained["LPIPS"]


def test_eval_compresses_the_inputs(run_eval):
    bicubic, _ = run_eval("--jpeg", 50, "--scale", 2, "--no-lpips")
    assert bicubic == pytest.approx({"PSNR": 27.272, "SSIM": 0.684, "input_error": 1.488}, abs=0.01)


@pytest.mark.parametrize(("border", "is_scored"), [(4, False), (5, True)])
def test_psnr_and_ssim_exclude_scale_pixels_at_each_border(tmp_path, border, is_scored):
    directory = write_test_images(tmp_path / "images", 1, 66)
    _, target = make_pair(directory / "0.png", 4, None)
    assert target.shape == (1, 3, 64, 64)
    output = torch.nn.functional.pad(target[..., border:-border, border:-border], [border] * 4)
    scores = evaluate_methods(directory, 4, {"method": lambda inputs: output})["method"]
    assert (scores["PSNR"] < 99) == (scores["SSIM"] < 0.99999) == is_scored


def test_psnr_and_ssim_match_scikit_image():
    target = load_test_image(40, 50)
    output = (target + 0.05 * torch.randn_like(target)).clamp(0, 1)
    lumas = [rgb2ycbcr(x[0].movedim(0, -1).double().numpy())[..., 0] for x in (output, target)]
    assert compute_psnr(output, target) == pytest.approx(
        reference.peak_signal_noise_ratio(*lumas, data_range=255)
    )
    options = {"data_range": 255, "gaussian_weights": True, "use_sample_covariance": False}
    assert compute_ssim(output, target) == pytest.approx(
        reference.structural_similarity(*lumas, **options), abs=1e-4
    )


def test_frechet_distance_matches_the_matrix_square_root_formula():
    sets = [torch.randn(200, 6) @ torch.randn(6, 6) + torch.randn(6) for _ in range(2)]
    moments = FeatureMoments(), FeatureMoments()
    for accumulator, features in zip(moments, sets, strict=True):
        for chunk in features.split(70):
            accumulator.add_features(chunk)
    first, second = (np.cov(features.numpy().T) for features in sets)
    expected = float((sets[0].mean(0) - sets[1].mean(0)).square().sum())
    expected += np.trace(first + second - 2 * scipy.linalg.sqrtm(first @ second).real)
    assert compute_frechet_distance(*moments) == pytest.approx(expected, rel=1e-5)
    assert compute_frechet_distance(moments[0], moments[0]) == pytest.approx(0, abs=1e-6)
