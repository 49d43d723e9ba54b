"""The ComfyUI wrappers that apply FouriScale during one sampling run, outermost first."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import Any

import torch
from comfy.patcher_extension import WrappersMP, get_all_wrappers
from torch import Tensor

from ..common import get_descending_sigmas
from .batches import ModelCall, Options, map_batches
from .call_planner import CallPlanner
from .override import override_attribute, wrap_forward
from .run_plan import PatchSettings, RunPlan
from .size_conditioning import SizeConditioning
from .structure_branch import has_replaced_blocks
from .topology import is_seamless, iterate_control_networks
from .unet_patch import UNetCallPatch

WRAPPER_KEY = "fouriscale"
# A key in each cond dict. Unlike the dict's identity, it survives the copies of context windows.
IS_NEGATIVE_KEY = "fouriscale_is_negative"


def add_patch(model: Any, settings: PatchSettings) -> Any:
    """Return a clone of the ModelPatcher `model` with the patch, which replaces an earlier one."""
    model = model.clone()
    model.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, WRAPPER_KEY)
    model.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, WRAPPER_KEY, partial(_sample, settings))
    return model


def get_patch_settings(model: Any) -> PatchSettings | None:
    """Return the settings of the patch on the ModelPatcher `model`, or None if it has none."""
    wrappers = model.get_wrappers(WrappersMP.OUTER_SAMPLE, WRAPPER_KEY)
    return wrappers[0].args[0] if wrappers else None


def _sample(
    settings: PatchSettings,
    executor: Any,
    noise: Tensor,
    latent: Tensor,
    sampler: Any,
    sigmas: Tensor,
    denoise_mask: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    guider = executor.class_obj
    model_sampling = guider.model_patcher.get_model_object("model_sampling")
    plan = RunPlan(
        settings=settings,
        latent_size=(noise.shape[-2], noise.shape[-1]),
        sigmas=sigmas.tolist(),
        training_sigmas=get_descending_sigmas(model_sampling),
        is_inpainting=denoise_mask is not None and bool(noise.any()),
    )
    with SamplingContext(plan, guider).install_wrappers():
        return executor(noise, latent, sampler, sigmas, denoise_mask, *args, **kwargs)


class SamplingContext:
    """The state of one run. With several GPUs, the wrappers below PREDICT_NOISE run in threads."""

    def __init__(self, plan: RunPlan, guider: Any) -> None:
        self.settings, self.plan, self.guider = plan.settings, plan, guider
        self.planner = CallPlanner(plan)
        self.size_conditioning = SizeConditioning(guider.model_patcher.model, guider.conds, plan)
        self.seed: int | None = None
        self.sigma = math.nan  # of the current step
        self.has_controlnet = False
        self.is_seamless = False
        self.reported_lines: set[str] = set()

    @contextmanager
    def install_wrappers(self) -> Iterator[None]:
        if not self.plan.is_active:
            self._report_status(self.plan)
            yield
            return
        conds = self.size_conditioning.get_image_conds()
        _mark_negative_conds(conds)  # Dual Model Guider copies them before the sampler starts
        wrappers = {
            WrappersMP.PREPARE_SAMPLING: self._prepare_sampling,
            WrappersMP.SAMPLER_SAMPLE: self._run_sampler,
        }
        options = _add_model_wrappers(self.guider.model_options, wrappers)
        with (
            override_attribute(self.guider, "conds", conds),
            override_attribute(self.guider, "model_options", options),
        ):
            yield
        self._report_used_plans()
        if not self.planner.used_plans:
            self._report_status(
                self.plan, "; not applied, because another node runs the UNet itself"
            )

    def _prepare_sampling(self, executor: Any, patcher: Any, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            if not self.settings.fast:
                stack.enter_context(_reserve_structure_memory(patcher.model))
            return executor(patcher, *args, **kwargs)

    def _run_sampler(
        self,
        executor: Any,
        guider: Any,
        sigmas: Tensor,
        extra_args: dict[str, Any],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Add the per-step wrappers last, so that they see the calls as other packs make them."""
        self.seed = extra_args.get("seed")
        _mark_negative_conds(guider.conds)  # ComfyUI has copied each area cond to the other side
        self.planner.register_areas(chain.from_iterable(guider.conds.values()))
        wrappers = {
            WrappersMP.PREDICT_NOISE: self._predict_noise,
            WrappersMP.CALC_COND_BATCH: self._calc_cond_batch,
        }
        guider_options = _add_model_wrappers(guider.model_options, wrappers)
        sampler_options = _add_model_wrappers(extra_args["model_options"], wrappers)
        with ExitStack() as stack:
            stack.enter_context(override_attribute(guider, "model_options", guider_options))
            for network in iterate_control_networks(guider.conds.values()):
                # Only a copy of the UNet's encoder has the paper's blocks.
                if self.settings.patch_controlnet and hasattr(network, "input_blocks"):
                    self.has_controlnet = True
                    stack.enter_context(
                        wrap_forward(network, partial(self._run_controlnet, network))
                    )
            extra_args = extra_args | {"model_options": sampler_options}
            return executor(guider, sigmas, extra_args, *args, **kwargs)

    def _predict_noise(
        self, executor: Any, x: Tensor, sigma: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        planner, max_sigma = self.planner, float(sigma.max())

        def get_cfg() -> float:
            cfg: float = self.guider.cfg
            return cfg * planner.main_plan.get_cfg_multiplier(max_sigma) if self._uses_cfg else cfg

        def predict_with_cfg(cfg: float) -> Any:
            with override_attribute(self.guider, "cfg", cfg), self._disable_compilation(max_sigma):
                return executor(x, sigma, *args, **kwargs)

        assumed_plan, assumed_cfg = planner.main_plan, get_cfg()
        prediction = predict_with_cfg(assumed_cfg)
        if planner.main_plan is not assumed_plan:
            # The first tile was just seen. Repeat the step if it relied on the whole image's plan.
            used_image_plan = planner.used_plans.pop(assumed_plan.latent_size, None)
            if used_image_plan or get_cfg() != assumed_cfg:
                prediction = predict_with_cfg(get_cfg())
        self._report_used_plans()
        return prediction

    def _calc_cond_batch(
        self,
        executor: Any,
        model: Any,
        conds: list[Any],
        x: Tensor,
        sigma: Tensor,
        options: Options,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        self.sigma = float(sigma.max())
        with ExitStack() as stack:
            stack.enter_context(self._disable_compilation(self.sigma))
            has_structure = not self.settings.fast and self.plan.get_dilation(self.sigma) > 1
            if has_structure and not _may_combine_conds(options["transformer_options"]):
                stack.enter_context(_reserve_structure_memory(model))
            # The order of the lists depends on the guider. Unmarked conds count as positive.
            positive_flags = [
                not any(cond.get(IS_NEGATIVE_KEY) for cond in group or ()) for group in conds
            ]
            wrapper = partial(self._apply_model, positive_flags)
            options = _add_model_wrappers(options, {WrappersMP.APPLY_MODEL: wrapper})
            return executor(model, conds, x, sigma, options, *args, **kwargs)

    def _apply_model(
        self, positive_flags: list[bool], executor: Any, *args: Any, **kwargs: Any
    ) -> Tensor:
        """Patch the call here, or inside other packs' DIFFUSION_MODEL wrappers if there are any.

        Those may call the UNet on other inputs. Without them the UNet's own `forward`, which runs
        the wrappers, may have been replaced. A pack that replaces the blocks keeps state within its
        wrapper's call, so it has to be called once for each pass.
        """
        unet = executor.class_obj.diffusion_model
        run_unet = partial(self._run_unet, unet, positive_flags)
        call = ModelCall.from_arguments(executor, *args, **kwargs)
        if (
            (self.plan.changes_layers(self.sigma) or self.planner.tile_plan)
            and get_all_wrappers(WrappersMP.DIFFUSION_MODEL, call.options)
            and not has_replaced_blocks(unet)
        ):
            options = _add_wrappers(call.options, {WrappersMP.DIFFUSION_MODEL: run_unet})
            return call.update_options(options).execute()
        return run_unet(executor, *args, **kwargs)

    def _run_unet(
        self, unet: Any, positive_flags: list[bool], executor: Any, *args: Any, **kwargs: Any
    ) -> Tensor:
        call = ModelCall.from_arguments(executor, *args, **kwargs)
        plan = self.planner.select_unet_plan(call.latent, call.options["uuids"])
        call = call.map_inputs(partial(self.size_conditioning.adapt_batch, plan, self.seed))
        if not plan.changes_layers(self.sigma):
            return call.execute()
        self.is_seamless = is_seamless(unet)
        patch = UNetCallPatch(plan, plan.get_dilation(self.sigma))
        positive = tuple(positive_flags[index] for index in call.options["cond_or_uncond"])
        return torch.cat([patch.run_unet(unet, tile, positive) for tile in call.split_tiles()])

    def _run_controlnet(
        self, network: Any, forward: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        plan = self.planner.select_controlnet_plan(x)
        adapt_batch = partial(self.size_conditioning.adapt_batch, plan, self.seed)
        args, kwargs = map_batches(adapt_batch, len(x), (args, kwargs))
        with ExitStack() as stack:
            if plan.changes_layers(self.sigma):
                UNetCallPatch(plan, plan.get_dilation(self.sigma)).patch_controlnet(stack, network)
            return forward(x, *args, **kwargs)

    @contextmanager
    def _disable_compilation(self, sigma: float) -> Iterator[None]:
        """The patched layers change from step to step, which a compiled graph does not detect.

        The stance is global. `_predict_noise` sets it too, so that threads cannot leave it set.
        """
        is_patched = self.plan.changes_layers(sigma)
        with torch.compiler.set_stance("force_eager") if is_patched else nullcontext():
            yield

    @property
    def _uses_cfg(self) -> bool:
        cfg = self.guider.cfg  # other packs' guiders keep a list or a tensor here
        return isinstance(cfg, int | float) and not math.isclose(cfg, 1)

    def _report_used_plans(self) -> None:
        for plan in self.planner.used_plans.values():
            self._report_status(plan)

    def _report_status(self, plan: RunPlan, suffix: str = "") -> None:
        line = plan.format_status(
            self.plan.geometry.size,
            supplies_size=self.size_conditioning.has_unsized_cond,
            has_controlnet=self.has_controlnet,
            uses_cfg=self._uses_cfg,
            is_seamless=self.is_seamless,
        )
        if line not in self.reported_lines:
            self.reported_lines.add(line)
            self.settings.status.report(line + suffix)


def _mark_negative_conds(conds: dict[str, list[dict[str, Any]]]) -> None:
    for name, group in conds.items():
        is_negative = "negative" in name or "uncond" in name
        group[:] = [cond | {IS_NEGATIVE_KEY: is_negative} for cond in group]


def _reserve_structure_memory(model: Any) -> AbstractContextManager[None]:
    """The structure branch can double the memory of a call. ComfyUI's estimates use this factor."""
    return override_attribute(model, "memory_usage_factor", 2 * model.memory_usage_factor)


def _may_combine_conds(options: Options) -> bool:
    """Return whether an attention patch may need cond and uncond in one batch, as NAG does.

    ComfyUI's batches must then stay as they are. It leaves a margin of half its estimate, which
    is the size of one structure chunk beside cond and uncond.
    """
    patches = chain(options.get("patches", {}).items(), options.get("patches_replace", {}).items())
    return any(items for name, items in patches if name.startswith(("attn", "middle_patch")))


def _add_wrappers(options: Options, wrappers: dict[str, Any]) -> Options:
    """Return a copy of the transformer options, with each of `wrappers` innermost in its type."""
    existing = options.get("wrappers", {})
    added = {
        wrapper_type: existing.get(wrapper_type, {}) | {WRAPPER_KEY: [wrapper]}
        for wrapper_type, wrapper in wrappers.items()
    }
    return options | {"wrappers": existing | added}


def _add_model_wrappers(model_options: Options, wrappers: dict[str, Any]) -> Options:
    options = _add_wrappers(model_options.get("transformer_options", {}), wrappers)
    return model_options | {"transformer_options": options}
