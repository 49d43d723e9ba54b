"""The config and the transformer."""

import pytest
import torch
import torch.nn.functional as F

from dtwsr_core import DTWSR, PRESETS, DTWSRConfig, upscale
from dtwsr_core.model import attention
from dtwsr_core.model.attention import GlobalAttention, WindowAttention, get_attention_rules
from dtwsr_core.model.embeddings import get_position_embedding
from support.dtwsr import (
    load_test_image,
    make_random_model,
    make_tiny_config,
)


@pytest.mark.parametrize(
    ("preset", "millions"), [("general-4x", 107.8), ("face-8x", 108.5), ("face-16x", 108.5)]
)
def test_preset_parameter_counts_match_the_paper(preset, millions):
    with torch.device("meta"):
        model = DTWSR(PRESETS[preset])
    assert sum(p.numel() for p in model.parameters()) / 1e6 == pytest.approx(millions, rel=0.005)


def test_face_8x_token_counts_match_the_paper():
    model, counts = DTWSR(make_tiny_config("face-8x")), []
    for decoder in model.denoiser.low_decoder, model.denoiser.high_decoder:
        decoder.register_forward_pre_hook(lambda _, args: counts.append(args[0].shape[1:4].numel()))
    upscale(load_test_image(16, 16), 8, [model], detail=0)
    assert counts == [128, 704]


def test_position_embeddings_are_unique():
    embeddings = get_position_embedding(3, 4, PRESETS["face-8x"], torch.device("cpu"))
    assert len(embeddings.flatten(0, 2).unique(dim=0)) == 3 * 4 * 11


@pytest.mark.parametrize("window", [False, True])
@pytest.mark.parametrize(
    ("token_types", "visible_types"),
    [
        (["LR", "LF"], {"LR": {"LR"}, "LF": {"LR", "LF"}}),
        (["LR", "HF", "HF", "HF", "LF"], {"LR": {"LR"}, "HF": {"LR", "HF"}, "LF": {"HF", "LF"}}),
    ],
)
def test_attention_follows_the_masks(window, token_types, visible_types):
    rules = get_attention_rules(token_types.count("HF"))
    layer = (
        WindowAttention(8, 2, rules, 2, shifted=False) if window else GlobalAttention(8, 2, rules)
    )
    tokens = torch.randn(1, 2, 2, len(token_types), 8)
    for index, source in enumerate(token_types):
        perturbed = tokens.clone()
        perturbed[0, 0, 0, index] += 1
        changed = (layer(perturbed) - layer(tokens))[0, 1, 1].abs().amax(-1) > 1e-6
        assert changed.tolist() == [
            source in visible_types[token_type] for token_type in token_types
        ]


def test_low_decoder_is_independent_of_the_high_bands():
    model, low_bands = make_random_model(make_tiny_config("general-4x")), []
    model.denoiser.low_decoder.register_forward_hook(
        lambda _, args, result: low_bands.append(result[1][0])
    )
    condition, noisy = model.encode_condition(load_test_image(8, 8)), torch.randn(1, 2, 2, 768)
    other = torch.cat([noisy[..., :48], -noisy[..., 48:]], -1)
    first, second = (model(x, torch.tensor([1]), condition) for x in (noisy, other))
    assert torch.equal(*low_bands)
    assert not torch.equal(first[..., :48], second[..., :48])  # HDDec's residual does


@pytest.mark.parametrize(("scale", "levels"), [(3, 1), (6, 2), (12, 3), (15, 3), (16, 3)])
def test_scale_need_not_be_a_power_of_two(scale, levels):
    model = make_random_model(
        make_tiny_config("face-8x", scale=scale, levels=levels, wavelet="db2")
    )
    assert upscale(load_test_image(19, 16), scale, [model]).shape == (1, 3, 19 * scale, 16 * scale)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scale": 3}, "fewer levels"),
        ({"width": 100}, "multiple of 8"),
        ({"view": 42}, "multiple of 4"),
        ({"steps": 0}, "1 or more"),
    ],
)
def test_invalid_config_is_rejected(changes, message):
    with pytest.raises(ValueError, match=message):
        DTWSRConfig(**changes)


@pytest.mark.parametrize(
    ("draft_blocks", "detail", "expected"),
    [
        (1, 0, ["draft"]),
        (1, 1, ["draft", "denoiser.stem", *["denoiser"] * 3]),
        (0, 0, ["denoiser.stem", "denoiser"]),
        (0, 1, ["denoiser.stem", *["denoiser"] * 4]),
    ],
)
def test_condition_is_computed_once(draft_blocks, detail, expected):
    model, calls = make_random_model(make_tiny_config("small-4x", draft_blocks=draft_blocks)), []
    for name, module in model.named_modules():
        if name in ("draft", "denoiser.stem", "denoiser"):
            module.register_forward_hook(lambda *_, name=name: calls.append(name))
    upscale(load_test_image(16, 16), 4, [model], detail=detail)
    assert calls == expected


def test_window_attention_splits_a_batch_above_the_kernel_limit(monkeypatch):
    layer = WindowAttention(8, 2, get_attention_rules(0), 2, shifted=False)
    tokens, batch_sizes = torch.randn(2, 4, 6, 2, 8), []
    expected, attend = layer(tokens), F.scaled_dot_product_attention

    def record_batch_size(query, *arguments):
        batch_sizes.append(len(query))
        return attend(query, *arguments)

    monkeypatch.setattr(attention, "MAX_ATTENTION_BATCH", 5)
    monkeypatch.setattr(F, "scaled_dot_product_attention", record_batch_size)
    torch.testing.assert_close(layer(tokens), expected)
    assert batch_sizes == [5, 5, 2]
