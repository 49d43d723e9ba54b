"""Supported models and settings, and cleanup after sampling."""

from functools import partial
from importlib import import_module

import comfy.model_management
import comfy.supported_models
import pytest
import torch
from comfy.model_patcher import ModelPatcher
from torch.utils._python_dispatch import TorchDispatchMode

from support.sampling import (
    NATIVE,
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
from testbed.comfyui import execute_node, load_node_classes
from testbed.reference import SD15_BLOCKS

TINY_SD_BLOCKS = {"input_blocks.5": 2} | {f"output_blocks.{i}": 2 - i // 2 for i in range(4)}
REFINER_BLOCKS = {k: v for k, v in SD15_BLOCKS.items() if k != "output_blocks.8"} | {
    "output_blocks.8.0": 1
}


@pytest.mark.parametrize(
    ("family", "blocks"),
    [
        ("sd21", None),
        ("sd21_v", None),
        ("sdxl", None),
        ("ssd", None),
        ("tiny_sd", TINY_SD_BLOCKS),
        ("refiner", REFINER_BLOCKS),
    ],
)
def test_blocks_are_found_from_the_topology(mode, family, blocks):
    model = load_checkpoint(family)[0]
    with make_reference(family, mode, blocks=blocks).patch_model(model) as reference:
        expected = run_sampler(reference, encode_prompts(family, (NATIVE, NATIVE)))
    assert (
        get_relative_error(run_sampler(apply_patch(model, mode), encode_prompts(family)), expected)
        < 1e-4
    )


@pytest.mark.parametrize(("family", "count"), [("sd15", 34), ("sdxl", 21)])
def test_convolution_count_matches_the_paper(family, count):
    topology = import_module(
        ".sampling.topology",
        load_node_classes()["FouriScaleModelPatch"].__module__.rpartition(".")[0],
    )
    model = load_checkpoint(family)[0].model
    blocks = topology.fouriscale.parse_blocks("", topology.get_block_names(model.diffusion_model))
    assert (
        len(
            list(
                topology.iterate_convolutions(
                    model.diffusion_model, blocks, topology.detect_model_family(model)
                )
            )
        )
        == count
    )


def test_explicit_size_conditioning_is_preserved():
    conds = encode_prompts("sdxl", native=(300, 500))
    assert_matches_reference("faithful", partial(run_sampler, conds=conds), family="sdxl")


@pytest.mark.parametrize(
    ("text", "blocks"),
    [
        ("[mb; ub0 ]", {"middle_block": 3} | {f"output_blocks.{i}": 3 for i in range(3)}),
        (
            "DB0,UB3",
            {f"input_blocks.{i}": 0 for i in (1, 2, 3)}
            | {f"output_blocks.{i}": 0 for i in (9, 10, 11)},
        ),
    ],
)
def test_blocks_and_mask_floor_inputs(mode, text, blocks):
    assert_matches_reference(
        mode, inputs={"blocks": text, "mask_floor": 0.3}, blocks=blocks, floor=0.3
    )


@pytest.mark.parametrize("family", ["sd15", "sdxl"])
@pytest.mark.parametrize("size", [(64, 64), (64, 96), (40, 48)])
def test_native_size_is_bit_identical(mode, family, size, get_status_messages):
    model, sample = (
        load_checkpoint(family)[0],
        partial(run_sampler, conds=encode_prompts(family), latent_image=make_latent(size)),
    )
    assert torch.equal(sample(apply_patch(model, mode)), sample(model))
    assert ": off, at" in get_status_messages()[0]


def test_start_above_moves_the_threshold():
    model = load_checkpoint("sd15")[0]
    assert torch.equal(run_sampler(apply_patch(model, start_above=6.0)), run_sampler(model))
    assert_matches_reference(
        "faithful",
        partial(run_sampler, latent_image=make_latent((64, 96))),
        inputs={"start_above": 1.0},
        size=(64, 96),
    )


@pytest.mark.parametrize("failure", [None, "cancel", "out of memory"])
def test_unpatched_model_is_restored(mode, failure):
    model = load_checkpoint("sd15")[0]
    before, attributes = run_sampler(model), dict(vars(model.model))
    patched = apply_patch(model, mode)

    def inject_failure(h, options):
        if options["block"] == ("input", 8) and failure == "cancel":
            comfy.model_management.interrupt_current_processing()
        elif options["block"] == ("input", 8):
            raise torch.OutOfMemoryError
        return h

    if failure:
        patched.set_model_input_block_patch(inject_failure)
        expected_errors = {
            "cancel": comfy.model_management.InterruptProcessingException,
            "out of memory": torch.OutOfMemoryError,
        }
        with pytest.raises(expected_errors[failure]):
            run_sampler(patched)
    else:
        assert get_relative_error(run_sampler(patched), before) > 1e-2
    assert torch.equal(run_sampler(model), before)
    assert model.model.memory_usage_factor == attributes["memory_usage_factor"]
    assert torch.equal(run_sampler(apply_patch(model, mode)), sample_with_patch_only(mode))


def test_a_second_patch_replaces_the_first(mode):
    expected, first = (
        sample_with_patch_only(mode),
        apply_patch(load_checkpoint("sd15")[0], "fast", blocks="MB"),
    )
    earlier = run_sampler(first)
    assert torch.equal(run_sampler(apply_patch(first, mode)), expected)
    assert torch.equal(run_sampler(first), earlier)


@pytest.mark.parametrize(
    "name", ["Flux", "SD3", "SVD_img2vid", "SD_X4Upscaler", "Stable_Cascade_C"]
)
def test_unsupported_models_are_rejected_by_name(name):
    config_class = getattr(comfy.supported_models, name)
    config = config_class(
        config_class.unet_config | {"disable_unet_model_creation": True, "in_channels": 4}
    )
    model = comfy.model_base.BaseModel(config)
    with pytest.raises(ValueError, match=f"this model is {name}"):
        execute_node(
            "FouriScaleModelPatch",
            model=ModelPatcher(model, torch.device("cpu"), torch.device("cpu")),
        )


@pytest.mark.parametrize(
    ("node", "inputs", "message"),
    [
        ("FouriScaleScheduler", {"hold_until": 0.8, "end_at": 0.5}, r"from 0 to end_at \(0.5\)"),
        ("FouriScaleScheduler", {"hold_until": 0.0, "end_at": 0.0}, "must be above 0"),
        (
            "FouriScaleModelPatch",
            {"blocks": "DB3"},
            "Choose from DB0, DB1, DB2, MB, UB0, UB1, UB2,",
        ),
        ("FouriScaleModelPatch", {"native_width": 8}, "64 or more"),
    ],
)
def test_invalid_settings_report_the_valid_range(node, inputs, message):
    model = {"model": load_checkpoint("sdxl")[0]} if node == "FouriScaleModelPatch" else {}
    with pytest.raises(ValueError, match=message):
        execute_node(node, **model, **inputs)


class ComplexFeatureDetector(TorchDispatchMode):
    """Masks are built on the CPU from 1-D spectra. Nothing larger may be complex."""

    detected = False

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.detected |= (
            isinstance(result, torch.Tensor) and result.is_complex() and result.ndim > 2
        )
        return result


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 5e-3), (torch.bfloat16, 4e-2)])
def test_half_precision_at_an_odd_size(mode, dtype, tolerance, base_directory):
    path = str(base_directory / "models/checkpoints/sd15.safetensors")
    half = comfy.sd.load_diffusion_model(path, {"dtype": dtype})
    half.model.manual_cast_dtype = None  # on a CPU ComfyUI would compute in float32
    sample, dtypes = partial(run_sampler, latent_image=make_latent((136, 104))), set()
    conv = half.model.diffusion_model.middle_block[0].in_layers[2]
    conv.register_forward_hook(lambda _, args, result: dtypes.add(result.dtype))
    with ComplexFeatureDetector() as detector:
        result = sample(apply_patch(half, mode))
    assert (
        get_relative_error(result, sample(apply_patch(load_checkpoint("sd15")[0], mode)))
        < tolerance
    )
    assert dtypes == {dtype}
    assert not detector.detected
