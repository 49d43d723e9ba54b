"""Window attention as a patch on a MODEL: the sampler wrappers, the grid phase and the status."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from comfy.model_patcher import create_model_options_clone
from comfy.patcher_extension import WrappersMP, add_wrapper_with_key
from torch import Tensor

from ..status import StatusReporter
from .override import wrap_forward
from .token_layouts import Size, WindowFamily, count_cells, get_window_family
from .topology import is_seamless, iterate_control_networks
from .window_layers import (
    OVERRIDE_KEY,
    Forward,
    Options,
    call_default_attention,
    patch_transformer_layers,
    patch_unet_layers,
)

WRAPPER_KEY = "fouriscale_windows"
# Models are trained on many aspect ratios of about the native area, such as 1216x832 and 1088x1024.
MAX_NATIVE_AREA_RATIO = 1.1
Phase = tuple[float, float]


def add_window_attention(
    model: Any,
    status: StatusReporter,
    native_size: Size | None = None,
    *,
    random_offsets: bool = True,
) -> Any:
    """Return a clone of the MODEL `model` with window attention. It replaces an earlier patch.

    Args:
        native_size: The windows' (height, width) in pixels. Default: the family's training size.
        random_offsets: Whether a transformer's block boundaries move from step to step, as a
            function of the sampler's seed and sigma. A UNet's never do; its convolutions already
            mix neighboring blocks.

    Raises:
        ValueError: The token layout of `model` is not known.
    """
    family = get_window_family(model.model)
    family = replace(family, native_size=native_size or family.native_size)
    patched = model.clone()
    patched.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, WRAPPER_KEY)
    patch = WindowPatch(family, random_offsets, status)
    patched.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, WRAPPER_KEY, patch)
    return patched


def get_window_patch(model: Any) -> WindowPatch | None:
    """Return the patch that `add_window_attention` put on the MODEL `model`, if any."""
    patches: list[WindowPatch] = model.get_wrappers(WrappersMP.OUTER_SAMPLE, WRAPPER_KEY)
    return patches[0] if patches else None


@dataclass(frozen=True)
class WindowPatch:
    """The OUTER_SAMPLE wrapper. It holds no state, so any number of samplers can share it."""

    family: WindowFamily
    random_offsets: bool
    status: StatusReporter

    def __call__(
        self,
        executor: Any,
        noise: Tensor,
        latent: Tensor,
        sampler: Any,
        sigmas: Tensor,
        denoise_mask: Tensor | None = None,
        callback: Any = None,
        disable_pbar: bool = False,
        seed: int | None = None,
        **kwargs: Any,
    ) -> Any:
        guider = executor.class_obj
        arguments = noise, latent, sampler, sigmas, denoise_mask, callback, disable_pbar, seed
        run = _WindowRun(
            self, guider.model_patcher.model.latent_format.spacial_downscale_ratio, seed
        )
        height, width = run.get_pixel_size(noise.shape)
        subject = f"{self.family.name}, {width}x{height}"
        if reason := run.find_reason_for_full_attention(noise.shape, guider):
            self.status.report(f"{subject}: full attention, {reason}")
            return executor(*arguments, **kwargs)

        window_height, window_width = map(min, (height, width), self.family.native_size)
        planned_status = f"{subject}: attention in windows of {window_width}x{window_height}"
        self.status.report(planned_status)
        # The guider's options are this run's own copy.
        add_wrapper_with_key(
            WrappersMP.CALC_COND_BATCH,
            WRAPPER_KEY,
            run.calc_cond_batch,
            guider.model_options,
            is_model_options=True,
        )
        samples = executor(*arguments, **kwargs)
        if not run.has_patched_layers:
            self.status.report(
                f"{subject}: full attention, as the model only ran on areas of native size or less",
                replaces=planned_status,
            )
        return samples


@dataclass
class _WindowRun:
    """The wrappers of one sampling run."""

    patch: WindowPatch
    latent_scale: int  # pixels for each latent pixel
    seed: int | None
    has_patched_layers: bool = False

    def get_pixel_size(self, latent_shape: Sequence[int]) -> Size:
        return latent_shape[-2] * self.latent_scale, latent_shape[-1] * self.latent_scale

    def exceeds_native_area(self, latent_shape: Sequence[int]) -> bool:
        native_area = math.prod(self.patch.family.native_size)
        return math.prod(self.get_pixel_size(latent_shape)) > MAX_NATIVE_AREA_RATIO * native_area

    def find_reason_for_full_attention(
        self, latent_shape: Sequence[int], guider: Any
    ) -> str | None:
        if not self.exceeds_native_area(latent_shape):
            native_height, native_width = self.patch.family.native_size
            return f"as the area is within the native {native_width}x{native_height}"
        if self.patch.family.transformer is None:
            # Windows stop at the image border, so they would leave a seam in a circular UNet.
            unet = guider.model_patcher.model.diffusion_model
            return "which circular padding needs" if is_seamless(unet) else None
        if guider.model_options["transformer_options"].get("seamless_tiling"):
            return "which Seamless Tiling needs"
        if any("view_grid" in cond for conds in guider.conds.values() for cond in conds):
            return "which multi-view conditioning needs"
        return None

    def calc_cond_batch(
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
        phase = self._get_phase(sigma)
        options = create_model_options_clone(options)
        apply_model = partial(self._apply_model, phase)
        add_wrapper_with_key(
            WrappersMP.APPLY_MODEL, WRAPPER_KEY, apply_model, options, is_model_options=True
        )
        with ExitStack() as stack:
            # A compiled graph would keep the layers and the block boundaries of its first call.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            for network in iterate_control_networks(conds):
                stack.enter_context(
                    wrap_forward(network, partial(self._run_control, network, phase))
                )
            return executor(model, conds, x, sigma, options, *args, **kwargs)

    def _get_phase(self, sigma: Tensor) -> Phase:
        """Equal for all conditionings of a step, so that CFG amplifies no difference of grids."""
        if not (self.patch.random_offsets and self.patch.family.transformer):
            return 0.0, 0.0
        generator = random.Random(f"{self.seed} {float(sigma.max()):.4g}")
        return generator.random(), generator.random()

    def _apply_model(
        self,
        phase: Phase,
        executor: Any,
        x: Tensor,
        t: Tensor,
        c_concat: Tensor | None,
        c_crossattn: Tensor | None,
        control: Any,
        options: Options,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        with ExitStack() as stack:
            # x is a crop of the latent under area conditioning and in tiled samplers.
            if self.exceeds_native_area(x.shape):
                self._patch_layers(stack, executor.class_obj.diffusion_model, x, phase, kwargs)
                self.has_patched_layers = True
                if self.patch.family.transformer:
                    # Without this key, Krea2 replays CUDA graphs and skips the wrapped layers.
                    options = {OVERRIDE_KEY: call_default_attention} | options
            return executor(x, t, c_concat, c_crossattn, control, options, *args, **kwargs)

    def _run_control(
        self, network: Any, phase: Phase, forward: Forward, x: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        with ExitStack() as stack:
            if self.exceeds_native_area(x.shape):
                self._patch_layers(stack, network, x, phase, kwargs)
            return forward(x, *args, **kwargs)

    def _patch_layers(
        self, stack: ExitStack, network: Any, x: Tensor, phase: Phase, inputs: dict[str, Any]
    ) -> None:
        family = self.patch.family
        if family.transformer:
            native_latent_size = count_cells(family.native_size, self.latent_scale)
            patch_transformer_layers(
                stack, network, family.transformer, x.shape, native_latent_size, phase, inputs
            )
        elif hasattr(network, "input_blocks"):
            patch_unet_layers(stack, network, family.native_size)
