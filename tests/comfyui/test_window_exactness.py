"""In a one-layer model, a block's output equals the model's output on the block's window alone."""

import sys
from contextlib import ExitStack
from itertools import product

import pytest
import torch

from support.sampling import get_relative_error, load_checkpoint
from support.windows import (
    PIXELS_PER_TOKEN,
    apply_windows,
    load_model,
    make_model_latent,
    make_prompts,
    predict_x0,
    set_conditioning_values,
)
from testbed.comfyui import execute_node, load_node_classes
from testbed.seeded_tensors import make_normal
from testbed.tiny_transformers import build_transformer

MAX_ERROR = 1e-5
MIN_FULL_ATTENTION_ERROR = 1e-3
DOUBLE_BLOCK, SINGLE_BLOCK = {"depth_single_blocks": 0}, {"depth": 0}
JOINT_LAYER, NOISE_REFINER = {"n_refiner_layers": 0}, {"n_layers": 0}
ONE_LAYER_CONFIGS = {
    "flux": DOUBLE_BLOCK,
    "flux/single": SINGLE_BLOCK,
    "flux2": DOUBLE_BLOCK,
    "flux2/single": SINGLE_BLOCK,
    "chroma": DOUBLE_BLOCK,
    "chroma/single": SINGLE_BLOCK,
    "qwen_image": {"num_layers": 1},
    "krea2": {"layers": 1},
    "lumina2": JOINT_LAYER,
    "lumina2/refiner": NOISE_REFINER,
    "z_image": JOINT_LAYER,
    "z_image/refiner": NOISE_REFINER,
    "wan": {"num_layers": 1},
    "anima": {"num_blocks": 1},
}


def build_one_layer_model(name):
    """Return the MODEL and its prompts."""
    family = name.split("/")[0]
    return build_transformer(family, **ONE_LAYER_CONFIGS[name]), make_prompts(family)


def apply_windows_without_offsets(model, native_size):
    """The node has no input for this, so call the function behind it."""
    node_module = sys.modules[load_node_classes()["FouriScaleWindowAttention"].__module__]
    status = node_module.StatusReporter()
    return node_module.add_window_attention(model, status, native_size, random_offsets=False)


def iterate_blocks(size, native_size):
    """Yield the slices of each block and of its window, and of the block within the window."""
    axes = []
    for length, native in zip(size, native_size, strict=True):
        window = min(length, native)
        step = max(1, window // 2) if length > window else length
        axes.append([])
        for start in range(0, length, step):
            stop, first = (
                min(start + step, length),
                min(max(start - window // 4, 0), length - window),
            )
            axes[-1].append(((start, stop), (first, first + window), (start - first, stop - first)))
    for rows, columns in product(*axes):
        yield [(slice(*row), slice(*column)) for row, column in zip(rows, columns, strict=True)]


def crop(samples, token_slices, patch_size):
    rows, columns = (slice(s.start * patch_size, s.stop * patch_size) for s in token_slices)
    return samples[..., rows, columns]


def assert_blocks_match_windows(model, get_prompts, grid_size, window_size, frame_count=1):
    """Sizes are in tokens. `get_prompts(crop_latent)` returns the prompts for one window."""
    size, native_size = (
        tuple(PIXELS_PER_TOKEN * side for side in sides) for sides in (grid_size, window_size)
    )
    samples = make_model_latent(model, size, frame_count=frame_count)
    patch_size = samples.shape[-1] // grid_size[1]
    prompts = get_prompts(lambda latent: latent)
    windowed = predict_x0(apply_windows_without_offsets(model, native_size), prompts, samples)
    expected = torch.empty_like(windowed)
    for block, window, block_in_window in iterate_blocks(grid_size, window_size):
        window_prompts = get_prompts(lambda latent, window=window: crop(latent, window, patch_size))
        alone = predict_x0(model, window_prompts, crop(samples, window, patch_size))
        crop(expected, block, patch_size).copy_(crop(alone, block_in_window, patch_size))
    torch.testing.assert_close(windowed, expected, atol=MAX_ERROR, rtol=0)
    assert (predict_x0(model, prompts, samples) - expected).abs().max() > MIN_FULL_ATTENTION_ERROR


@pytest.mark.parametrize("name", ONE_LAYER_CONFIGS)
@pytest.mark.parametrize(
    ("grid_size", "window_size"),
    [((9, 13), (4, 8)), ((5, 14), (6, 5))],
    ids=["partial-blocks", "one-side-below-native"],
)
def test_block_equals_model_on_its_window(name, grid_size, window_size):
    model, prompts = build_one_layer_model(name)
    assert_blocks_match_windows(model, lambda _: prompts, grid_size, window_size)


@pytest.mark.parametrize("name", ["wan", "anima", "qwen_image"])
def test_window_spans_all_frames(name):
    model, prompts = build_one_layer_model(name)
    assert_blocks_match_windows(model, lambda _: prompts, (4, 9), (4, 4), frame_count=3)


@pytest.mark.parametrize(
    ("name", "key", "method"),
    [
        ("flux", "reference_latents", "index"),
        ("flux2/single", "reference_latents", "index_timestep_zero"),
        ("flux2", "reference_latents", "index"),
        ("qwen_image", "reference_latents", "index"),
        ("krea2", "reference_latents", "index"),
        ("wan", "context_latents", None),
    ],
)
def test_same_size_reference_is_cropped_and_another_size_is_whole(name, key, method):
    model, prompts = build_one_layer_model(name)
    small = make_model_latent(model, (48, 80), name="small")
    same_size = make_model_latent(model, (112, 144), name="same size")

    def get_prompts(crop_latent):
        references = {key: [small, crop_latent(same_size)]}
        return set_conditioning_values(prompts, reference_latents_method=method, **references)

    assert_blocks_match_windows(model, get_prompts, (7, 9), (4, 6))
    with_references = predict_x0(model, get_prompts(lambda latent: latent), same_size)
    assert get_relative_error(with_references, predict_x0(model, prompts, same_size)) > 1e-3


@pytest.mark.parametrize("method", ["offset", "uxo"])
def test_flux_reference_keeps_its_position_relative_to_the_window(method):
    model, prompts = build_one_layer_model("flux")
    references = [make_model_latent(model, (48, 80), name=name) for name in ("first", "second")]
    prompts = set_conditioning_values(
        prompts, reference_latents=references, reference_latents_method=method
    )
    assert_blocks_match_windows(model, lambda _: prompts, (7, 9), (4, 6))


@pytest.mark.parametrize("name", ["flux", "chroma", "qwen_image", "z_image"])
def test_scaled_positions(name):
    model, prompts = build_one_layer_model(name)
    model = execute_node("ScaleROPE", model=model, scale_x=0.5, scale_y=1.5, shift_x=3.0)
    assert_blocks_match_windows(model, lambda _: prompts, (7, 9), (4, 8))


def test_text_padding_mask():
    model, prompts = build_one_layer_model("qwen_image")
    masked = set_conditioning_values(prompts, attention_mask=torch.tensor([[1, 1, 0, 0]]))
    assert_blocks_match_windows(model, lambda _: masked, (4, 9), (4, 4))
    samples, windowed = make_model_latent(model, (64, 144)), apply_windows(model)
    results = [predict_x0(windowed, each, samples) for each in (masked, prompts)]
    assert get_relative_error(*results) > 1e-3


def test_regional_attention_mask():
    model, prompts = build_one_layer_model("flux")
    text_count, grid_size = prompts[0][0][0].shape[1], (4, 9)
    # A bias between each image token and each text token, stored at the latent's resolution.
    bias = make_normal("bias", (text_count, *grid_size)).repeat_interleave(2, 1)
    bias = bias.repeat_interleave(2, 2)

    def get_prompts(crop_latent):
        token_bias = crop_latent(bias)[:, ::2, ::2]
        mask = torch.zeros(1, *[text_count + token_bias[0].numel()] * 2)
        mask[0, text_count:, :text_count] = token_bias.flatten(1).T
        return set_conditioning_values(
            prompts, attention_mask=mask, attention_mask_img_shape=token_bias.shape[1:]
        )

    assert_blocks_match_windows(model, get_prompts, grid_size, (4, 4))


def test_with_offsets_each_token_matches_a_window_that_contains_it():
    model, prompts = build_one_layer_model("flux")
    samples = make_model_latent(model, (64, 320))
    # 4x20 tokens, and every position of a window of 4x8.
    windows = torch.cat([samples[..., 2 * start : 2 * start + 16] for start in range(13)])
    alone = predict_x0(model, prompts, windows)
    starts_by_seed = set()
    for seed in range(6):
        result = predict_x0(apply_windows(model, (64, 128)), prompts, samples, seed=seed)
        starts = []
        for column in range(20):
            [start] = [
                start
                for start in range(max(0, column - 7), min(column, 12) + 1)
                if torch.allclose(
                    result[0, ..., 2 * column],
                    alone[start, ..., 2 * (column - start)],
                    0,
                    MAX_ERROR,
                )
            ]
            assert min(column, 2) <= column - start <= max(column - 12, 5)  # a margin of 2 tokens
            starts.append(start)
        starts_by_seed.add(tuple(starts))
    assert len(starts_by_seed) > 1


def record_self_attention(network, stack):
    """Return a list that receives (layer, grid size, inputs, outputs) for each attn1 call."""
    calls = []

    def record_call(layer, args, kwargs, outputs):
        grid_size = tuple(kwargs["transformer_options"]["activations_shape"][-2:])
        calls.append((layer, grid_size, args[0].clone(), outputs.clone()))

    for name, layer in network.named_modules():
        if name.endswith(".attn1"):
            stack.enter_context(layer.register_forward_hook(record_call, with_kwargs=True))
    return calls


@pytest.mark.parametrize(
    ("family", "size", "network_name"),
    [
        ("sd15", (224, 352), "unet"),  # at level 2, as many image tokens as text tokens: 7x11
        ("sd15", (224, 352), "controlnet"),
        ("sd21", (96, 320), "unet"),
        ("sdxl", (256, 200), "unet"),
    ],
)
def test_unet_layer_equals_itself_on_each_window(family, size, network_name):
    """Convolutions and group norms see the whole map, so the one-layer model is attn1 itself."""
    model, prompts = load_model(family), make_prompts(family)
    network = model.model.diffusion_model
    if network_name == "controlnet":
        control = execute_node("ControlNetLoader", control_net_name=f"{family}.safetensors")
        hint = make_normal("hint", (1, *size, 3)).sigmoid()
        prompts = execute_node(
            "ControlNetApplyAdvanced",
            positive=prompts[0],
            negative=prompts[1],
            control_net=control,
            image=hint,
        )
        network = control.control_model
    samples = make_model_latent(model, size)
    with ExitStack() as stack:
        calls = record_self_attention(network, stack)
        predict_x0(apply_windows(model, (128, 128)), prompts, samples)
    assert len(calls) >= 7
    for layer, grid_size, inputs, outputs in calls:
        stride = 2 ** round(torch.tensor(samples.shape[-1] / grid_size[1]).log2().item())
        inputs, outputs = inputs[0].unflatten(0, grid_size), outputs[0].unflatten(0, grid_size)
        for block, window, block_in_window in iterate_blocks(grid_size, [16 // stride] * 2):
            alone = layer(inputs[window].flatten(0, 1)[None]).reshape(inputs[window].shape)
            torch.testing.assert_close(
                outputs[block], alone[block_in_window], atol=MAX_ERROR, rtol=0
            )


def test_cross_attention_with_as_many_keys_as_the_image_is_not_windowed():
    model, prompts = load_checkpoint("sd15")[0], make_prompts("sd15")
    block = model.model.diffusion_model.input_blocks[1][1].transformer_blocks[0]
    calls = []
    with block.attn2.register_forward_hook(
        lambda _, args, kwargs, outputs: calls.append(
            (args[0], kwargs["context"], outputs.clone())
        ),
        with_kwargs=True,
    ):
        predict_x0(apply_windows(model), prompts, make_model_latent(model, (56, 88)))
    [(queries, context, outputs)] = calls
    assert queries.shape[1] == context.shape[1] == 77
    assert torch.equal(outputs, block.attn2(queries, context=context))
