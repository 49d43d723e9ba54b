"""Chained with other nodes, the patch equals the reference and those nodes keep their effect."""

from functools import partial

import pytest
import torch
from comfy import gligen
from comfy.ldm.modules.attention import SpatialTransformer
from comfy.model_patcher import ModelPatcher
from node_helpers import conditioning_set_values

from support import fake_node_packs
from support.sampling import (
    MIN_EFFECT_ERROR,
    NATIVE,
    apply_controlnet,
    apply_patch,
    assert_matches_reference,
    encode_prompts,
    get_relative_error,
    load_checkpoint,
    make_latent,
    make_reference,
    run_sampler,
    sample_with_patch_only,
)
from testbed.comfyui import execute_node


@pytest.mark.parametrize(
    ("family", "name", "patch_controlnet"),
    [
        ("sd15", "sd15", True),
        ("sd15", "sd15", False),
        ("sdxl", "sdxl", True),
        ("sd15", "t2i", True),
    ],
)
def test_control_residuals_reach_every_branch(mode, family, name, patch_controlnet, caplog):
    model = load_checkpoint(family)[0]
    patched = apply_patch(model, mode, patch_controlnet=patch_controlnet)
    result = run_sampler(patched, apply_controlnet(encode_prompts(family), name))
    conds = apply_controlnet(encode_prompts(family, (NATIVE, NATIVE)), name)
    control = conds[0][0][1]["control"] if patch_controlnet and name != "t2i" else None
    with make_reference(family, mode).patch_model(model, control) as reference:
        assert get_relative_error(result, run_sampler(reference, conds)) < 1e-4
    assert (
        get_relative_error(result, run_sampler(patched, encode_prompts(family))) > MIN_EFFECT_ERROR
    )
    assert "could not be applied" not in caplog.text


def test_controlnet_chained_with_t2i_adapter(mode):
    conds = apply_controlnet(apply_controlnet(encode_prompts(), "sd15", end_percent=0.5), "t2i")
    assert_matches_reference(
        mode, partial(run_sampler, conds=conds), inputs={"patch_controlnet": False}
    )


def test_gligen_equals_its_patch_on_each_row(mode):
    model = load_checkpoint("sd15")[0]
    transformers = [m for m in model.model.modules() if isinstance(m, SpatialTransformer)]
    widths = [module.transformer_blocks[0].norm1.weight.numel() for module in transformers]
    fusers = [gligen.GatedSelfAttentionDense(width, 8, 1, width) for width in widths]
    network = gligen.Gligen(fusers, gligen.PositionNet(8, 8), 8)
    for parameter in network.parameters():
        parameter.normal_(0, 0.3)
    boxes = [(torch.randn(1, 8), 8, 8, 2, 4)]
    cpu = torch.device("cpu")
    positive, negative = encode_prompts()
    # What GLIGENTextBoxApply adds. ComfyUI copies it to the negative.
    grounded = conditioning_set_values(
        positive, {"gligen": ("position", ModelPatcher(network, cpu, cpu), boxes)}
    )
    latent = make_latent(batch=2)
    result = run_sampler(apply_patch(model, mode), (grounded, negative), latent)

    single_row_patch = network.set_position((1, *latent["samples"].shape[1:]), boxes, cpu)
    per_row_model = model.clone()
    per_row_model.set_model_patch(
        lambda x, extra: torch.cat([single_row_patch(row, extra) for row in x.split(1)]),
        "middle_patch",
    )
    with make_reference(mode=mode).patch_model(per_row_model) as reference:
        assert get_relative_error(result, run_sampler(reference, latent_image=latent)) < 1e-4
    assert (
        get_relative_error(result, run_sampler(apply_patch(model, mode), latent_image=latent))
        > MIN_EFFECT_ERROR
    )


def apply_lora(model, node="LoraLoaderModelOnly"):
    return execute_node(node, model=model, lora_name="sd15.safetensors")


@pytest.mark.parametrize("loader", ["LoraLoaderModelOnly", "LoraLoaderBypassModelOnly"])
@pytest.mark.parametrize("lora_first", [True, False])
def test_lora_equals_merging_it_beforehand(mode, loader, lora_first):
    model = execute_node("CheckpointLoaderSimple", ckpt_name="sd15.safetensors")[0]
    chained = (
        apply_patch(apply_lora(model, loader), mode)
        if lora_first
        else apply_lora(apply_patch(model, mode), loader)
    )
    result = run_sampler(chained)
    with make_reference(mode=mode).patch_model(apply_lora(load_checkpoint("sd15")[0])) as reference:
        assert get_relative_error(result, run_sampler(reference)) < 1e-4
    assert get_relative_error(result, sample_with_patch_only(mode)) > MIN_EFFECT_ERROR


def test_lora_applied_on_the_fly_in_low_vram(mode, monkeypatch):
    model = apply_lora(execute_node("CheckpointLoaderSimple", ckpt_name="sd15.safetensors")[0])
    original = ModelPatcher.load
    with monkeypatch.context() as context:
        low_vram = {"lowvram_model_memory": 1, "full_load": False}
        context.setattr(ModelPatcher, "load", lambda *args, **kw: original(*args, **kw | low_vram))
        result = run_sampler(apply_patch(model, mode))
    assert model.model.diffusion_model.middle_block[0].in_layers[2].weight_function
    with make_reference(mode=mode).patch_model(apply_lora(load_checkpoint("sd15")[0])) as reference:
        assert get_relative_error(result, run_sampler(reference)) < 1e-4


def test_fp8_weights_with_a_lora(mode, base_directory):
    import folder_paths

    folder_paths.add_model_folder_path(
        "diffusion_models", str(base_directory / "models/checkpoints")
    )
    model = execute_node("UNETLoader", unet_name="sd15.safetensors", weight_dtype="fp8_e4m3fn")
    assert_matches_reference(mode, model=apply_lora(model))
    assert (
        model.model.diffusion_model.middle_block[0].in_layers[2].weight.dtype == torch.float8_e4m3fn
    )


def make_stock_case(node, **inputs):
    return pytest.param(lambda model: execute_node(node, model=model, **inputs), id=node)


@pytest.mark.parametrize(
    "apply_other",
    [
        make_stock_case("FreeU"),
        make_stock_case("FreeU_V2"),
        make_stock_case("PerturbedAttentionGuidance"),
        make_stock_case("SelfAttentionGuidance"),
        make_stock_case("RescaleCFG"),
        make_stock_case("ModelSamplingDiscrete", sampling="v_prediction", zsnr=True),
        make_stock_case("PatchModelAddDownscale"),
        fake_node_packs.apply_ip_adapter,
        fake_node_packs.apply_regional_prompt,
        fake_node_packs.apply_attention_override,
    ],
)
def test_model_patches_in_either_order(mode, apply_other):
    result = assert_matches_reference(mode, model=apply_other(load_checkpoint("sd15")[0]))
    if mode == "faithful":  # both modes use the same wrapper, so one checks the node order
        patched = apply_patch(load_checkpoint("sd15")[0], mode)
        assert torch.equal(result, run_sampler(apply_other(patched)))
    assert get_relative_error(result, sample_with_patch_only(mode)) > MIN_EFFECT_ERROR


@pytest.mark.parametrize(
    "apply_other", [fake_node_packs.apply_ip_adapter, fake_node_packs.apply_regional_prompt]
)
def test_attention_patches_on_a_batch(mode, apply_other):
    assert_matches_reference(
        mode,
        partial(run_sampler, latent_image=make_latent(batch=2)),
        apply_other(load_checkpoint("sd15")[0]),
    )


def test_seamless_padding_on_one_axis_is_preserved(mode):
    wrap = (False, True)
    model = load_checkpoint("sd15")[0]
    with fake_node_packs.patch_seamless(model.model.diffusion_model, wrap):
        assert_matches_reference(mode, wrap=wrap)
        assert_shift_equivariant(model, mode)


def test_circular_padding_is_preserved(mode, monkeypatch, get_status_messages):
    model = load_checkpoint("sd15")[0]
    for conv in model.model.diffusion_model.modules():
        if isinstance(conv, torch.nn.Conv2d):
            monkeypatch.setattr(conv, "padding_mode", "circular")
    assert_matches_reference(mode, wrap=(True, True))
    assert_shift_equivariant(model, mode)
    assert "window" not in get_status_messages()[0]


def assert_shift_equivariant(model, mode):
    """Assert that a circular shift of the input along the width shifts the output equally."""
    start = make_latent((64, 256))["samples"] * 80
    denoise = partial(
        run_sampler,
        apply_patch(model, mode, native_width=128),
        node="KSamplerAdvanced",
        add_noise="disable",
    )
    shifted = denoise(latent_image={"samples": start.roll(16, -1)})
    assert get_relative_error(shifted, denoise(latent_image={"samples": start}).roll(16, -1)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("compile_first", [True, False])
def test_torch_compile_equals_eager_and_compiles_once(mode, compile_first):
    from comfy_api.torch_helpers import set_torch_compile_wrapper

    graphs = []

    def record_graph(graph, inputs, **options):
        graphs.append(graph)
        return graph

    def compile_model(model):
        model = model.clone()
        set_torch_compile_wrapper(model, record_graph)
        return model

    model = load_checkpoint("tiny_sd")[0]
    chained = (
        apply_patch(compile_model(model), mode)
        if compile_first
        else compile_model(apply_patch(model, mode))
    )
    torch.compiler.reset()
    assert (
        get_relative_error(
            run_sampler(chained, steps=4), run_sampler(apply_patch(model, mode), steps=4)
        )
        < 1e-5
    )
    graph_count = len(graphs)
    assert bool(graph_count) == (mode == "faithful")
    run_sampler(chained, steps=9)
    assert len(graphs) == graph_count
