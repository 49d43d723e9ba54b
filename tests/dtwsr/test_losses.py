"""The value of each loss, and where its gradient goes."""

from dataclasses import replace

import pytest
import torch

from dtwsr_core import DTWSR
from dtwsr_core.evaluation.lpips import LPIPS
from dtwsr_core.training.dino import DinoFeatures
from dtwsr_core.training.discriminators import SPECTRAL_NORM, SpectralConv
from dtwsr_core.training.generator import Generator
from dtwsr_core.training.losses import (
    compute_amplitude_loss,
    compute_gan_loss,
    compute_reconstruction_losses,
    copy_with_gradient_limit,
)
from dtwsr_core.training.recipe import Recipe
from support.dtwsr import TINY_CONFIG, load_test_image
from support.training import build_trainer


def compute_losses_in_levels(error_levels):
    """Return each reconstruction loss of an error (3, 48, 48), both in 8-bit levels."""
    recipe = Recipe(rms_weight=1, chroma_weight=1, drift_weight=1, screen_weight=1)
    error = error_levels.expand(2, 3, 48, 48) / 255
    losses = compute_reconstruction_losses(error, 0 * error, DTWSR(TINY_CONFIG), recipe)
    return {name: loss.item() * 255 / 2 for name, loss in losses.items()}


def test_losses_of_a_constant_error():
    # Only the low band is nonzero: 1 in 16 coefficients, each 4 times the error.
    expected = {"pixel": 20, "rms": 20 * 219 / 255, "chroma": 0, "drift": 20, "spectrum": 5}
    losses = compute_losses_in_levels(torch.tensor(20))
    assert losses == pytest.approx(expected | {"screen": 20}, abs=0.01)


def test_chroma_loss_measures_color():
    losses = compute_losses_in_levels(torch.tensor([40, 10, -20]).view(3, 1, 1))
    assert losses["chroma"] == pytest.approx(20)


@pytest.mark.parametrize(("period", "screen", "drift"), [(4, 10, 0), (8, 10, 0), (16, 0, 10)])
def test_screen_and_drift_losses_split_stripes_by_period(period, screen, drift):
    losses = compute_losses_in_levels(torch.where(torch.arange(48) % period < period / 2, 10, -10))
    assert (losses["screen"], losses["drift"]) == pytest.approx((screen, drift), abs=0.02)


def test_amplitude_loss_compares_strength_and_ignores_phase():
    stripes = (0.1 * torch.sin(torch.arange(32) * torch.pi / 2)).expand(1, 3, 32, 32)
    missing = compute_amplitude_loss(0 * stripes, stripes).item()
    # The window spreads the peak, 0.1 / 2 * 64 / 16, over 3x3 bins that sum to about 4 times it.
    assert missing == pytest.approx(2 * 0.8 * 219 / 255 / (16 * 9), rel=0.1)
    assert compute_amplitude_loss(stripes / 2, stripes) == pytest.approx(missing / 2, rel=1e-3)
    assert compute_amplitude_loss(stripes.roll(1, -1), stripes) < missing / 100


@pytest.mark.parametrize("label", [0, 0.9, 1])
def test_gan_loss_is_cross_entropy(label):
    logits = torch.randn(4, 3)
    expected = torch.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label)).mean()
    torch.testing.assert_close(compute_gan_loss([logits, logits], label), expected)


def test_gradient_limit_scales_only_larger_gradients():
    images = torch.zeros(3, requires_grad=True)
    reference, small, large = copy_with_gradient_limit(images, 3)
    (2 * reference[0] + small[1] - 50 * large[2]).backward()
    assert images.grad.tolist() == pytest.approx([2, 1, -2])


def test_spectral_conv_has_a_constant_norm():
    layer = SpectralConv(6, 4, 1)
    layer.weight.data.normal_(0, 5)
    for _ in range(30):
        layer.run_power_iteration()
    matrix = layer(torch.eye(6)[..., None, None]).flatten(1)
    assert torch.linalg.matrix_norm(matrix, 2).item() == pytest.approx(SPECTRAL_NORM, rel=1e-3)


@pytest.mark.parametrize(
    ("critic", "iteration_count"),
    [
        ("pair", 40),
        pytest.param("features", 10, marks=pytest.mark.network),
        pytest.param("dino", 12, marks=pytest.mark.network),
    ],
)
def test_discriminators_learn_and_their_gradient_reaches_the_generator(critic, iteration_count):
    recipe = Recipe(step_shares=(1, 0, 0, 0), pixel_weight=0, spectrum_weight=0, rate=1e-6, batch=2)
    recipe = replace(recipe, critic=critic, critic_width=8, critic_rate=5e-3)
    generator = Generator([DTWSR(replace(TINY_CONFIG, view=8, retouch_blocks=0))])
    batch = torch.full((2, 3, 8, 8), 0.5), [torch.rand(2, 3, 32, 32)]
    trainer = build_trainer(generator, recipe, lambda: batch)
    for iteration in range(iteration_count):
        trainer.run_iteration(iteration, 0)
    losses = dict(zip(trainer.loss_names, trainer.update_weights(), strict=True))
    for name, adversary in trainer.adversaries.items():
        assert losses[name] < 0.55 < 0.8 < losses[adversary.loss_name]  # chance gives 0.69
    assert generator.main.denoiser.high_decoder.heads[1].layers[0].weight.grad.any()


@pytest.mark.network
def test_lpips_matches_its_authors_package():
    target = load_test_image(64, 80)
    scores = LPIPS().compute_scores([target.flip(1), target.roll(1, -1)], target)
    assert scores == pytest.approx([0.32024, 0.09444], abs=1e-4)  # from lpips 0.1.4


@pytest.mark.network
def test_dino_features_match_transformers():
    features = DinoFeatures(56)(load_test_image(56, 56))
    expected = [-0.9009, -0.1396, 0.0374, 0.7858]  # from Dinov2Model's hidden states
    assert [x[0, 7, 1, 2].item() for x in features] == pytest.approx(expected, abs=1e-3)
