"""Outputs of the authors' code, reproduced with the nodes and ComfyUI's sampler."""

import json
from pathlib import Path

import pytest
from safetensors import safe_open
from safetensors.torch import load_file

from support.sampling import (
    apply_patch,
    encode_prompts,
    get_relative_error,
    load_checkpoint,
    make_reference,
)
from testbed.comfyui import execute_node

GOLDEN_DIRECTORY = Path(__file__).parents[1] / "golden"


class GoldenCase:
    def __init__(self, name):
        path = GOLDEN_DIRECTORY / f"sample_{name}.safetensors"
        self.tensors = load_file(path)
        with safe_open(path, "pt") as file:
            vars(self).update(json.loads(file.metadata()["case"]))
        self.model = load_checkpoint(self.family)[0]
        self.hold, self.end = self.anneal_start_step / self.steps, self.stop_step / self.steps

    def patch_model(self):
        schedule = execute_node(
            "FouriScaleScheduler",
            hold_until=self.hold,
            end_at=self.end,
            measure="steps",
            early_guidance=self.early_guidance_boost,
        )
        height, width = self.base_size
        return apply_patch(self.model, native_height=height, native_width=width, schedule=schedule)

    def run_sampler(self, model, conds):
        """Return the final latent and the first step's noise predictions."""
        first_eps = {}
        latent_format, model = model.get_model_object("latent_format"), model.clone()

        def record_first_eps(args):
            for name in "cond", "uncond":
                first_eps.setdefault(
                    name, (args["input"] - args[f"{name}_denoised"]) / args["sigma"]
                )
            return args["denoised"]

        model.set_model_sampler_post_cfg_function(record_first_eps)
        result, _ = execute_node(
            "SamplerCustom",
            model=model,
            add_noise=False,
            cfg=self.cfg,
            positive=conds[0],
            negative=conds[1],
            sampler=execute_node("KSamplerSelect", sampler_name="euler"),
            sigmas=self.tensors["sigmas"],
            latent_image={"samples": latent_format.process_out(self.tensors["start"])},
        )
        return latent_format.process_in(result["samples"]), first_eps


@pytest.fixture(params=["sd15_2x", "sd15_4x", "sd15_wide_3x", "sdxl_2x", "sdxl_tall_3x_boost"])
def case(request):
    return GoldenCase(request.param)


def test_patch_matches_the_authors(case):
    final, first_eps = case.run_sampler(case.patch_model(), encode_prompts(case.family))
    assert get_relative_error(final, case.tensors["final"]) < 1e-4
    assert get_relative_error(first_eps["cond"], case.tensors["eps0_detail"]) < 1e-4
    assert get_relative_error(first_eps["uncond"], case.tensors["eps0_uncond"]) < 1e-4


def test_structure_branch_is_the_uncond_branch_with_the_positive_prompt(case):
    case.tensors["sigmas"] = case.tensors["sigmas"][:2]
    _, first_eps = case.run_sampler(case.patch_model(), [encode_prompts(case.family)[0]] * 2)
    assert get_relative_error(first_eps["uncond"], case.tensors["eps0_structure"]) < 1e-4


def test_unpatched_model_matches_the_authors(case):
    final, _ = case.run_sampler(case.model, encode_prompts(case.family, case.base_size))
    assert get_relative_error(final, case.tensors["final_unpatched"]) < 1e-4


def test_reference_matches_the_authors(case):
    sigmas = case.tensors["sigmas"]
    settings = {"native": case.base_size, "hold": case.hold, "end": case.end, "sigmas": sigmas}

    def apply_early_guidance(args):
        early = args["sigma"] > sigmas[case.anneal_start_step]
        return args["uncond"].lerp(
            args["cond"], case.cfg * (case.early_guidance_boost if early else 1)
        )

    with make_reference(case.family, size=case.size, **settings).patch_model(case.model) as model:
        model.set_model_sampler_cfg_function(apply_early_guidance)
        final, _ = case.run_sampler(model, encode_prompts(case.family, case.base_size))
    assert get_relative_error(final, case.tensors["final"]) < 1e-4
