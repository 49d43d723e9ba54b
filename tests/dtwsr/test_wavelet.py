"""The wavelet transform and the packed spectrum."""

import numpy as np
import pytest
import pywt
import torch

from dtwsr_core import DTWSR
from dtwsr_core.model.patches import compute_neighborhood_median
from dtwsr_core.model.wavelet import compute_dwt2, compute_idwt2, get_filter_bank
from support.dtwsr import (
    make_tiny_config,
)


@pytest.mark.filterwarnings("ignore:Level value")
@pytest.mark.parametrize("name", ["haar", "db2", "db3", "sym4", "coif2", "db12"])
def test_dwt_matches_pywavelets(name):
    images = torch.randn(2, 3, 24, 40)
    bands = compute_dwt2(images, get_filter_bank(name), 3)
    low, *high = pywt.wavedec2(images.numpy(), name, "periodization", 3)
    for actual, expected in zip(bands, [[low], *high], strict=True):
        np.testing.assert_allclose(actual, np.stack(expected, 1), atol=1e-5)
    np.testing.assert_allclose(compute_idwt2(bands, get_filter_bank(name)), images, atol=1e-5)


@pytest.mark.parametrize("name", ["bior2.2", "morl", "nonsense"])
def test_non_orthogonal_wavelet_is_rejected(name):
    with pytest.raises(ValueError, match="not an orthogonal"):
        get_filter_bank(name)


def test_each_token_covers_one_cell():
    model, images = DTWSR(make_tiny_config("face-8x")), torch.zeros(1, 3, 48, 64)
    images[..., 16:32, 32:48] = torch.rand(3, 16, 16)
    spectrum = model.images_to_spectrum(images)
    assert spectrum[0].abs().sum(-1).nonzero().tolist() == [[1, 2]]
    torch.testing.assert_close(model.spectrum_to_images(spectrum), images)


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (1, 5), (5, 2), (6, 7)])
def test_median_keeps_a_periodic_pattern_and_rejects_a_line(rows, columns):
    pattern = torch.randn(2, 1, 1, 12).expand(-1, rows, columns, -1)
    edges = torch.zeros_like(pattern)
    edges[0, 2:3], edges[1, :, 2:3] = 5, -5
    assert torch.equal(compute_neighborhood_median(pattern + edges), pattern)
