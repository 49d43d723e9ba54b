"""Optimizers, the learning rate schedule and the EMA."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from dtwsr_core import DTWSR
from dtwsr_core.training.optim import (
    Muon,
    build_optimizers,
    get_adversarial_weight,
    get_learning_rates,
    orthogonalize_matrices,
    update_ema,
)
from dtwsr_core.training.recipe import RECIPES, Recipe
from support.dtwsr import CPU, TINY_CONFIG


@pytest.mark.parametrize("shape", [(2, 16, 72), (2, 72, 16)])
def test_orthogonalization_brings_singular_values_near_one(shape):
    matrices = torch.randn(shape) * torch.logspace(-1, 0, shape[-1])
    values = torch.linalg.svdvals(orthogonalize_matrices(matrices))
    assert 0.6 < values.min() <= values.max() < 1.25


def test_muon_applies_nesterov_momentum_scale_and_weight_decay():
    parameter = nn.Parameter(torch.randn(4, 25))
    expected, momentum = parameter.detach().clone(), torch.zeros(4, 25)
    optimizer = Muon([parameter], lr=0.5)
    for gradient in torch.randn(3, 4, 25):
        parameter.grad = gradient.clone()
        optimizer.step()
        momentum = 0.9 * momentum + 0.1 * gradient
        update = orthogonalize_matrices((0.1 * gradient + 0.9 * momentum)[None])[0]
        expected = expected * (1 - 0.5 * 0.04) - 0.5 * 0.2 * 25**0.5 * update
    torch.testing.assert_close(parameter.detach(), expected, rtol=0, atol=1e-4)


def test_muon_gets_the_hidden_matrices_in_the_order_of_stored_runs():
    model = DTWSR(replace(TINY_CONFIG, high_blocks=0, retouch_blocks=0))
    names = {parameter: name for name, parameter in model.named_parameters()}
    [group] = build_optimizers(model, nn.Module(), RECIPES["faithful"], CPU)["muon"].param_groups
    assert [names[parameter].removesuffix(".weight") for parameter in group["params"]] == [
        *(f"draft.stem.blocks.{block}.{layer}" for block in (0, 1) for layer in (0, 2)),
        *(f"denoiser.stem.blocks.0.{layer}" for layer in (0, 2)),
        "denoiser.embed_source",
        *(
            f"denoiser.low_decoder.blocks.0.{layer}"
            for layer in ("attention.qkv", "attention.out", "mlp.0", "mlp.2")
        ),
        *(f"redraft.blocks.1.{layer}" for layer in (0, 2)),
    ]


@pytest.mark.parametrize(
    ("iteration", "progress", "expected"),
    [
        (0, 0, 0.1),
        (4, 0.01, 0.5),
        (9, 0.02, 1),
        (1, 0.07, 0.7),
        (50, 0.6, 1),
        (80, 0.8, 0.5),
        (100, 1, 0),
    ],
)
def test_learning_rate_warms_up_and_decays_linearly(iteration, progress, expected):
    recipe = Recipe(warmup_steps=9, decay_share=0.4)
    expected_rates = {"adam": 3e-4 * expected, "muon": 0, "critic": 3e-5 * expected}
    assert get_learning_rates(recipe, iteration, progress) == pytest.approx(expected_rates)


@pytest.mark.parametrize(
    ("name", "expected"), [("paper", [0.15, 0.1435, 0.02]), ("adversarial", [0, 0.035, 0.07])]
)
def test_adversarial_weight_follows_its_schedule(name, expected):
    weights = [get_adversarial_weight(RECIPES[name], progress) for progress in (0, 0.05, 1)]
    assert weights == pytest.approx(expected)


@pytest.mark.parametrize(("iteration", "expected"), [(0, 1), (10, 0.5), (1000, 0.1)])
def test_ema_decay_rises_to_its_limit(iteration, expected):
    average = torch.zeros(1)
    update_ema([average], [torch.ones(1)], 0.9, iteration)
    assert average.item() == pytest.approx(expected)
