"""The generator in training, and properties of one iteration."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dtwsr_core import DTWSR, save_model
from dtwsr_core.model.network import PREDICTOR_FEATURE_SCALE
from dtwsr_core.training import initialization, optim
from dtwsr_core.training.generator import Generator
from dtwsr_core.training.pairs import ImagePool, PairSampler
from dtwsr_core.training.recipe import RECIPES, WIDE_PHASES
from dtwsr_core.training.settings import RunSettings
from dtwsr_core.training.weight_tying import has_tied_weights
from support.dtwsr import TINY_CONFIG, load_test_image, make_low_gain_model, make_tiny_config
from support.training import build_trainer

WIDE_CONFIG = make_tiny_config("wide-4x", view=8, redraft_after=0)
PAPER_CONFIG = make_tiny_config("general-4x", view=8)


def build_generator(config, **changes):
    config = replace(config, **changes)
    is_wide = config.steps == 2
    configs = [config, config.halve_scale()] if is_wide else [config]
    return Generator([make_low_gain_model(each) for each in configs], tied=is_wide)


def build_random_trainer(config, recipe, **backend_options):
    generator, recipe = build_generator(config), replace(recipe, batch=2, critic_width=2)
    pixels = torch.randint(256, (64 * 64, 3), dtype=torch.uint8)
    pool = ImagePool(pixels, torch.tensor([0]), torch.tensor([[64, 64]]))
    sampler = PairSampler(pool, config, recipe, generator.half_scale is not None)
    return build_trainer(generator, recipe, sampler.sample_batch, **backend_options)


@pytest.mark.parametrize("config", [WIDE_CONFIG, TINY_CONFIG, PAPER_CONFIG])
def test_exported_models_compute_what_was_trained(config):
    generator, inputs = build_generator(config), torch.rand(2, 3, config.view, config.view)
    targets = [torch.rand(2, 3, *[config.view * m.config.scale] * 2) for m in generator.models]
    timestep = torch.tensor([1, config.steps])
    outputs = generator(inputs, targets, timestep, (1, config.steps))
    for model, output in zip(generator.export_models(), outputs, strict=True):
        condition = model.encode_condition(inputs)
        images = model.spectrum_to_images(model(output.noisy, timestep, condition), condition.base)
        torch.testing.assert_close(images, output.images)
        assert has_tied_weights(model) == generator.tied


@pytest.mark.parametrize("tied", [False, True])
def test_tied_models_are_shift_equivariant_without_blocks(tied):
    model = make_low_gain_model(replace(WIDE_CONFIG, low_blocks=0, high_blocks=0))
    for decoder in model.denoiser.low_decoder, model.denoiser.high_decoder:
        decoder.modulation.weight.zero_()
        decoder.modulation.bias.zero_()
    [model] = Generator([model], tied).export_models()
    inputs, noisy, results = torch.rand(1, 3, 32, 32), torch.randn(1, 3, 128, 128), []
    for shift in 0, 1:
        condition = model.encode_condition(inputs.roll((shift, -shift), (2, 3)))
        spectrum = model.images_to_spectrum(noisy.roll((4 * shift, -4 * shift), (2, 3)))
        images = model.spectrum_to_images(model(spectrum, torch.tensor([1]), condition))
        results.append(images.roll((-4 * shift, 4 * shift), (2, 3))[..., 40:-40, 40:-40])
    assert torch.allclose(*results, atol=1e-5) == tied


@pytest.mark.parametrize(("config", "sees_target"), [(TINY_CONFIG, False), (PAPER_CONFIG, True)])
def test_only_the_papers_model_diffuses_the_target(config, sees_target):
    generator, inputs = build_generator(config, view=8), load_test_image(8, 8)
    estimates = []
    for targets in torch.rand(2, 1, 3, 32, 32):
        torch.manual_seed(0)
        estimates.append(generator(inputs, [targets], torch.tensor([1]), (1,))[0].images)
    assert torch.equal(*estimates) != sees_target


def test_a_new_wide_denoiser_passes_on_the_predictors_features_and_loads_unchanged(tmp_path):
    settings = RunSettings(WIDE_CONFIG, WIDE_PHASES, tied=True)
    [model] = initialization.build_generator(settings, []).export_models()
    features = PREDICTOR_FEATURE_SCALE * torch.randn(4, 8, 16, 16)
    tokens, hidden = model.denoiser.embed_condition(features)
    # torch's default initialization has a gain of 1 / sqrt(3).
    assert hidden.std((0, 2, 3)).mean() == pytest.approx(3**-0.5, rel=0.15)
    assert tokens.std((0, 1, 2)).mean() == pytest.approx(1 / 3, rel=0.15)
    save_model(model, tmp_path / "model.safetensors")
    loaded = initialization.build_generator(settings, [tmp_path / "model.safetensors"])
    torch.testing.assert_close(loaded.export_models()[0].state_dict(), model.state_dict())


def test_timesteps_are_stratified():
    recipe = replace(RECIPES["faithful"], step_shares=(4, 0, 1, 5), batch=10)
    trainer = build_trainer(Generator([DTWSR(TINY_CONFIG)]), recipe, None)
    for _ in range(20):
        assert trainer._sample_timesteps().tolist() == [1] * 4 + [3] + [4] * 5
    assert trainer.objective.perceptual_count == 5


@pytest.mark.parametrize(("name", "part"), [("predictor", "draft"), ("denoiser", "denoiser")])
def test_a_phase_trains_only_its_part_of_both_models(name, part):
    trainer = build_random_trainer(WIDE_CONFIG, RECIPES[name])
    before = trainer.generator.export_models()
    trainer.run_iteration(0, 0.2)
    for old, new in zip(before, trainer.ema_generator.export_models(), strict=True):
        pairs = zip(old.named_parameters(), new.parameters(), strict=True)
        assert {key.split(".")[0] for (key, a), b in pairs if not torch.equal(a, b)} == {part}


@pytest.mark.parametrize("bf16", [False, True])
def test_muon_uses_the_precision_of_the_run(bf16, monkeypatch):
    """On a processor without bf16, its products would take longer than the rest of the step."""
    orthogonalize, updates = optim.orthogonalize_matrices, []

    def record_update(matrices):
        updates.append(orthogonalize(matrices))
        return updates[-1]

    monkeypatch.setattr(optim, "orthogonalize_matrices", record_update)
    build_random_trainer(TINY_CONFIG, RECIPES["faithful"], bf16=bf16).run_iteration(0, 0)
    assert {update.dtype for update in updates} == {torch.bfloat16 if bf16 else torch.float32}


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        scalars = [each for each in args if isinstance(each, int | float)]
        self.calls.append((operator.overloadpacket.__name__, scalars))
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (WIDE_CONFIG, "predictor"),
        (PAPER_CONFIG, "paper"),
        pytest.param(WIDE_CONFIG, "adversarial", marks=pytest.mark.network),
        pytest.param(replace(TINY_CONFIG, view=8), "texture", marks=pytest.mark.network),
    ],
)
def test_iterations_can_be_replayed_as_a_cuda_graph(config, name):
    """A graph repeats the same operators, and cannot exchange data with the host."""
    trainer = build_random_trainer(config, RECIPES[name])
    recorders = OperatorRecorder(), OperatorRecorder()
    for iteration, recorder in enumerate(recorders):
        trainer.run_iteration(iteration, iteration / 2)
        with recorder:
            trainer.update_weights()
    assert recorders[0].calls == recorders[1].calls
    host_transfers = {"_local_scalar_dense", "lift_fresh", "nonzero", "equal", "masked_select"}
    assert not host_transfers & {operator for operator, _ in recorders[0].calls}
