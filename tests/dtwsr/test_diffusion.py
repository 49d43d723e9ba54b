"""The diffusion process."""

import pytest
import torch

from dtwsr_core import PRESETS, DTWSRConfig
from dtwsr_core.diffusion import (
    get_alpha_bar,
    iterate_x0_predictions,
    sample_forward,
    sample_posterior,
)
from dtwsr_core.inference import sampler
from support.dtwsr import load_test_image, make_low_gain_model, make_tiny_config


@pytest.mark.parametrize(("start", "stride"), [(1, 1), (2, 1), (3, 1), (4, 1), (3, 2), (4, 3)])
def test_posterior_has_the_marginal_of_the_target_timestep(start, stride):
    clean, timestep = torch.full((1, 300, 300, 1), 2.0), torch.tensor([start])
    noisy = sample_forward(clean, timestep, 4, torch.randn_like(clean))
    sample = sample_posterior(noisy, clean, timestep, 4, torch.randn_like(clean), stride)
    alpha_bar = float(get_alpha_bar(timestep - stride, 4))
    assert float(sample.mean()) == pytest.approx(2 * alpha_bar**0.5, abs=0.02)
    assert float(sample.var()) == pytest.approx(1 - alpha_bar, abs=0.02)


@pytest.mark.parametrize("timesteps", [[4, 3, 2, 1], [4, 1], [4]])
def test_sampler_denoises_the_marginal_of_each_listed_timestep(timesteps):
    clean, means = torch.full((1, 300, 300, 1), 2.0), {}

    def denoise(noisy, timestep):
        means[timestep] = float(noisy.mean())
        return clean

    predictions = iterate_x0_predictions(denoise, lambda _: torch.randn_like(clean), timesteps, 4)
    assert len(list(predictions)) == len(timesteps)
    expected = {t: 2 * float(get_alpha_bar(torch.tensor(t), 4)) ** 0.5 for t in timesteps}
    assert means == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("preset", ["general-4x", "face-8x", "face-16x"])
def test_paper_presets_run_all_timesteps(preset):
    assert PRESETS[preset].timesteps == [4, 3, 2, 1]


@pytest.mark.parametrize(("steps", "expected"), [(1, [1]), (2, [2, 1]), (4, [4, 1])])
def test_skip_middle_steps_keeps_the_first_and_the_last(steps, expected):
    assert DTWSRConfig(steps=steps, skip_middle_steps=True).timesteps == expected


@pytest.mark.parametrize("changes", [{}, {"draft_blocks": 0}, {"steps": 1}, {"retouch_blocks": 0}])
def test_sampler_matches_the_forward_pass_that_training_uses(changes, monkeypatch):
    monkeypatch.setattr(sampler, "enforce_input_consistency", lambda results, *_: results)
    model = make_low_gain_model(make_tiny_config("small-4x", **changes))
    inputs, noise = load_test_image(8, 8), torch.randn(4, 1, 4, 4, 192)
    config, condition = model.config, model.encode_condition(inputs)
    first, *later = iterate_x0_predictions(
        lambda noisy, timestep: model(noisy, torch.tensor([timestep]), condition),
        noise.__getitem__,
        config.timesteps,
        config.steps,
    )
    expected = [model.spectrum_to_images(x, condition.base) for x in (first, [first, *later][-1])]
    result = sampler.sample_images(model, inputs, noise.__getitem__)
    torch.testing.assert_close(result, torch.stack(expected))
