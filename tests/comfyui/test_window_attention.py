"""FouriScaleWindowAttention in the sampler: native size, cleanup, status and other nodes."""

from contextlib import ExitStack

import comfy.model_management
import comfy.supported_models
import pytest
import torch
from comfy.ldm.modules import attention

from support.sampling import (
    MIN_EFFECT_ERROR,
    apply_patch,
    get_relative_error,
    run_sampler,
)
from support.windows import (
    apply_windows,
    load_model,
    make_model_latent,
    make_prompts,
    predict_x0,
    set_conditioning_values,
)
from testbed.comfyui import execute_node
from testbed.seeded_tensors import make_normal
from testbed.tiny_transformers import build_transformer
from testbed.topologies import TINY_TRANSFORMERS

FAMILIES = ["sd15", "sd21_v", "sdxl", *TINY_TRANSFORMERS]
SIZE = 128, 192
MAX_ERROR = 1e-5


def sample_family(family, model=None, size=SIZE, prompts=None, batch_size=1, **inputs):
    model = model or apply_windows(load_model(family))
    latent = {"samples": make_model_latent(model, size, batch_size)}
    return run_sampler(model, prompts or make_prompts(family), latent, **{"steps": 2} | inputs)


def apply_control(family, prompts):
    control = execute_node("ControlNetLoader", control_net_name=f"{family}.safetensors")
    controlled = execute_node(
        "ControlNetApplyAdvanced",
        positive=prompts[0],
        negative=prompts[1],
        control_net=control,
        image=make_normal("hint", (1, *SIZE, 3)).sigmoid(),
    )
    return controlled, control.control_model


def set_attention_override(model, override):
    patched = model.clone()
    patched.model_options["transformer_options"]["optimized_attention_override"] = override
    return patched


def get_wrapped_modules(*networks):
    return [module for each in networks for module in each.modules() if "forward" in vars(module)]


@pytest.mark.parametrize("family", FAMILIES)
def test_native_area_is_bit_identical_in_any_shape(family):
    model = load_model(family)
    for size in (64, 64), (48, 80):
        expected = sample_family(family, model, size)
        assert torch.equal(sample_family(family, apply_windows(model), size), expected)


@pytest.mark.parametrize(
    ("family", "name", "side"),
    [
        ("sd15", "SD1.5", 512),
        ("sd21_v", "SD2.1-v", 768),
        ("sdxl", "SDXL", 1024),
        ("flux2", "Flux2", 1024),
        ("qwen_image", "Qwen-Image", 1328),
        ("z_image", "Z-Image", 1024),
        ("wan", "Wan", 960),
    ],
)
def test_default_native_size(family, name, side, get_status_messages):
    sample_family(family, apply_windows(load_model(family), (0, 0)), (64, 96), steps=1)
    assert get_status_messages() == [
        f"{name}, 96x64: full attention, as the area is within the native {side}x{side}"
    ]


@pytest.mark.parametrize("family", FAMILIES)
def test_odd_size_batch_with_cfg_equals_single_images(family, get_status_messages):
    model, prompts = apply_windows(load_model(family)), make_prompts(family)
    height, width = (48, 208) if family == "flux2" else (56, 200)  # odd latent sides
    samples = make_model_latent(model, (height, width), batch_size=2)
    result = predict_x0(model, prompts, samples, cfg=3.0)
    assert get_status_messages()[0].endswith(
        f"{width}x{height}: attention in windows of 64x{height}"
    )
    # Run the second image alone, and its two prompts in separate calls.
    positive, negative = (predict_x0(model, [each, each], samples[1:]) for each in prompts)
    assert get_relative_error(result[1:], negative + 3 * (positive - negative)) < MAX_ERROR
    assert get_relative_error(result, predict_x0(load_model(family), prompts, samples, 3.0)) > 1e-4


@pytest.mark.parametrize("family", ["sd15", "flux"])
@pytest.mark.parametrize("exception", [None, RuntimeError, "interrupt"])
def test_nothing_is_left_on_the_model_or_the_controlnet(family, exception):
    model = load_model(family)
    prompts, control_network = apply_control(family, make_prompts(family))
    expected = sample_family(family, model, prompts=prompts, steps=1)
    exception = (
        comfy.model_management.InterruptProcessingException
        if exception == "interrupt"
        else exception
    )

    def fail_inside_a_window(function, *args, **kwargs):
        assert get_wrapped_modules(model.model)
        assert get_wrapped_modules(control_network)
        if exception:
            raise exception()
        return function(*args, **kwargs)

    with ExitStack() as stack:
        if exception:
            stack.enter_context(pytest.raises(exception))
        windowed = apply_windows(set_attention_override(model, fail_inside_a_window))
        sample_family(family, windowed, prompts=prompts, steps=1)
    assert not get_wrapped_modules(model.model, control_network)
    assert not model.get_all_wrappers("outer_sample")
    assert torch.equal(sample_family(family, model, prompts=prompts, steps=1), expected)


@pytest.mark.parametrize("family", ["sd15", "flux"])
def test_lora_has_its_effect_in_either_order(family):
    def load_lora(model):
        return execute_node("LoraLoaderModelOnly", model=model, lora_name=f"{family}.safetensors")

    model = load_model(family)
    result = sample_family(family, apply_windows(load_lora(model)))
    assert torch.equal(result, sample_family(family, load_lora(apply_windows(model))))
    assert get_relative_error(result, sample_family(family)) > MIN_EFFECT_ERROR


def test_flux_controlnet_uses_the_models_windows():
    """The residual of a one-layer ControlNet is added after the model's only attention layer."""
    model, prompts = build_transformer("flux", depth_single_blocks=0), make_prompts("flux")
    controlled, _ = apply_control("flux", prompts)
    samples = make_model_latent(model, SIZE)
    changed = samples.clone()
    changed[..., 8:] += 1  # outside the window of the top left token
    windowed = [predict_x0(apply_windows(model), controlled, x) for x in (samples, changed)]
    assert torch.equal(windowed[0][..., :2, :2], windowed[1][..., :2, :2])
    without_control = predict_x0(apply_windows(model), prompts, samples)
    assert get_relative_error(windowed[0][..., :2, :2], without_control[..., :2, :2]) > 1e-2


@pytest.mark.parametrize("family", ["sdxl", "flux"])
def test_noise_mask_keeps_the_unmasked_area(family):
    model = apply_windows(load_model(family))
    samples, mask = make_model_latent(model, SIZE), torch.zeros(1, *SIZE)
    mask[..., 96:] = 1
    latent = execute_node("SetLatentNoiseMask", samples={"samples": samples}, mask=mask)
    result = run_sampler(model, make_prompts(family), latent, steps=2)
    assert get_relative_error(result[..., :12], samples[..., :12]) < MAX_ERROR
    assert get_relative_error(result[..., 12:], samples[..., 12:]) > 0.1


@pytest.mark.parametrize("family", ["sd15", "flux", "wan"])
@pytest.mark.parametrize("override_first", [True, False])
def test_another_attention_override_computes_the_windows(family, override_first):
    key_counts = set()

    def record_key_count(function, q, k, v, *args, **kwargs):
        key_counts.add(k.shape[-2])
        return function(q, k, 2 * v, *args, **kwargs)

    model = load_model(family)
    if override_first:
        model = apply_windows(set_attention_override(model, record_key_count))
    else:
        model = set_attention_override(apply_windows(model), record_key_count)
    assert get_relative_error(sample_family(family, model), sample_family(family)) > 1e-2
    # The windows of each layer, and the text of cross-attention.
    assert key_counts == {"sd15": {64, 16, 4, 1, 77}, "flux": {4 + 16}, "wan": {16, 4}}[family]


@pytest.mark.parametrize("backend", ["attention_basic", "attention_sub_quad", "attention_split"])
@pytest.mark.parametrize("family", ["sd15", "qwen_image"])
def test_every_stock_backend_gives_the_same_result(backend, family):
    model, prompts = apply_windows(load_model(family)), make_prompts(family)
    if family == "qwen_image":
        prompts = set_conditioning_values(prompts, attention_mask=torch.tensor([[1, 1, 1, 0]]))
    samples, function = make_model_latent(model, SIZE), getattr(attention, backend)
    overridden = set_attention_override(model, lambda _, *args, **kwargs: function(*args, **kwargs))
    results = [predict_x0(each, prompts, samples, cfg=2.0) for each in (overridden, model)]
    assert get_relative_error(*results) < MAX_ERROR


@pytest.mark.parametrize("family", ["krea2", "qwen_image", "z_image"])
def test_bfloat16_is_close_to_float32(family):
    model, prompts = build_transformer(family), make_prompts(family)
    samples = make_model_latent(model, SIZE)
    expected = predict_x0(apply_windows(model), prompts, samples)
    model.model.diffusion_model.to(torch.bfloat16).dtype = torch.bfloat16
    result = predict_x0(apply_windows(model), prompts, samples)
    assert 1e-4 < get_relative_error(result, expected) < 2e-2


def test_offsets_repeat_for_a_seed_and_change_with_the_step():
    model, prompts = apply_windows(load_model("flux"), (128, 128)), make_prompts("flux")
    samples, block_shapes = make_model_latent(model, (256, 256)), []

    def record_shapes(function, q, *args, **kwargs):
        block_shapes[-1].append(tuple(q.shape))
        return function(q, *args, **kwargs)

    for sigma in 0.5, 0.5, 0.4, 0.3:
        block_shapes.append([])
        predict_x0(set_attention_override(model, record_shapes), prompts, samples, sigma=sigma)
    assert block_shapes[0] == block_shapes[1]
    assert len(set(map(tuple, block_shapes))) > 1


@pytest.mark.parametrize("reference_size", [SIZE, (48, 80)])
def test_flux_kv_cache_keeps_the_references_of_the_first_step(reference_size):
    """In one layer, the reference keys do not depend on the step, so the cache changes nothing."""
    model = build_transformer("flux2", depth_single_blocks=0, guidance_embed=False)
    prompts = set_conditioning_values(
        make_prompts("flux2"),
        reference_latents=[make_model_latent(model, reference_size, name="reference")],
        reference_latents_method="index_timestep_zero",
    )
    cached = apply_windows(execute_node("FluxKVCache", model=model))
    results = [
        sample_family("flux2", each, prompts=prompts) for each in (cached, apply_windows(model))
    ]
    assert get_relative_error(*results) < MAX_ERROR


def test_reference_added_by_a_network_wrapper_is_attended_to():
    model, prompts = apply_windows(load_model("qwen_image")), make_prompts("qwen_image")
    samples, reference = make_model_latent(model, SIZE), make_model_latent(model, (48, 80))

    def add_reference(executor, x, timestep, context, mask, _, *args, **kwargs):
        references = [model.model.process_latent_in(reference)]
        return executor(x, timestep, context, mask, references, *args, **kwargs)

    wrapped = model.clone()
    wrapped.add_wrapper("diffusion_model", add_reference)
    conditioned = set_conditioning_values(prompts, reference_latents=[reference])
    expected = predict_x0(model, conditioned, samples)
    assert torch.equal(predict_x0(wrapped, prompts, samples), expected)


def test_a_second_node_replaces_the_first():
    model = load_model("flux")
    twice = apply_windows(apply_windows(model, (128, 96)))
    assert torch.equal(sample_family("flux", twice), sample_family("flux"))


def test_model_patch_composes_in_either_order(mode):
    model = load_model("sd15")
    result = run_sampler(apply_windows(apply_patch(model, mode)))
    assert torch.equal(result, run_sampler(apply_patch(apply_windows(model), mode)))
    assert get_relative_error(result, run_sampler(apply_windows(model))) > MIN_EFFECT_ERROR
    if mode == "faithful":
        assert get_relative_error(result, run_sampler(apply_patch(model))) > MIN_EFFECT_ERROR


def test_native_size_areas_get_full_attention(get_status_messages):
    model = load_model("sd15")
    prompts = set_conditioning_values(make_prompts("sd15"), area=(6, 10, 2, 4), strength=1.0)
    result = sample_family("sd15", apply_windows(model), prompts=prompts)
    assert torch.equal(result, sample_family("sd15", model, prompts=prompts))
    assert get_status_messages()[-1] == (
        "SD1.5, 192x128: full attention, as the model only ran on areas of native size or less"
    )


def test_seamless_tiling_turns_the_windows_off(get_status_messages):
    model = load_model("flux").clone()
    model.model_options["transformer_options"]["seamless_tiling"] = True, True  # as its node does
    assert torch.equal(sample_family("flux", apply_windows(model)), sample_family("flux", model))
    assert get_status_messages() == ["Flux, 192x128: full attention, which Seamless Tiling needs"]


@pytest.mark.parametrize("config_name", ["WAN22_S2V", "HiDream"])
def test_unknown_token_layout_is_refused(config_name):
    model = build_transformer("wan")
    model.model.model_config = getattr(comfy.supported_models, config_name)({})
    with pytest.raises(ValueError, match=rf"token layout of {config_name} .* SDXL, Flux"):
        apply_windows(model)


def test_replaced_network_is_refused():
    model = build_transformer("flux")
    model.model.diffusion_model = torch.nn.Identity()
    with pytest.raises(ValueError, match=r"token layout of Flux \(Identity\)"):
        apply_windows(model)


def test_native_size_below_the_minimum_is_refused():
    with pytest.raises(ValueError, match="native_width is 8"):
        apply_windows(load_model("flux"), (0, 8))


def test_circular_padding_turns_the_windows_off(get_status_messages, monkeypatch):
    model = load_model("sd15")
    for module in model.model.diffusion_model.modules():
        if isinstance(module, torch.nn.Conv2d):
            monkeypatch.setattr(module, "padding_mode", "circular")
    assert torch.equal(sample_family("sd15"), sample_family("sd15", model))
    assert get_status_messages() == ["SD1.5, 192x128: full attention, which circular padding needs"]
