"""The base predictor and its weight deltas."""

from dataclasses import replace

import pytest
import torch

from dtwsr_core import DTWSR, upscale
from support.dtwsr import (
    load_test_image,
    make_random_model,
    make_tiny_config,
)

DELTA_CONFIG = make_tiny_config("small-4x", draft_blocks=3, view=12)


def test_deltas_equal_offset_weights_and_do_not_affect_the_first_estimate():
    model, plain = (
        make_random_model(DELTA_CONFIG),
        DTWSR(replace(DELTA_CONFIG, redraft_after=0)).requires_grad_(False),
    )
    plain.load_state_dict(model.state_dict(), strict=False)
    inputs = load_test_image(8, 8)
    condition = model.encode_condition(inputs)
    assert torch.equal(condition.first_estimate, plain.encode_condition(inputs).first_estimate)
    for name, change in model.redraft.named_parameters():
        plain.draft.get_parameter(name.replace("blocks", "stem.blocks")).add_(change)
    changed = plain.encode_condition(inputs)
    torch.testing.assert_close(condition.later_base, changed.first_estimate)
    torch.testing.assert_close(condition.tokens, changed.tokens)


def test_later_timesteps_give_the_predictor_no_gradient():
    model = make_random_model(DELTA_CONFIG).requires_grad_(True)
    estimate = model(
        torch.randn(1, 4, 4, 192), torch.tensor([1]), model.encode_condition(load_test_image(8, 8))
    )
    estimate.sum().backward()
    assert not any(parameter.grad.any() for parameter in model.draft.parameters())
    assert all(parameter.grad.any() for parameter in model.redraft.parameters())


@pytest.mark.parametrize(("detail", "call_counts"), [(0, [1, 0]), (0.5, [1, 1]), (1, [0, 1])])
def test_detail_selects_the_tails_that_run(detail, call_counts):
    model, calls = make_random_model(DELTA_CONFIG), []
    blocks = model.draft.stem.blocks[2], model.redraft.blocks["2"]
    for block in blocks:
        block.register_forward_pre_hook(lambda block, _: calls.append(block))
    upscale(load_test_image(16, 16), 4, [model], detail=detail)
    assert [calls.count(block) for block in blocks] == call_counts
