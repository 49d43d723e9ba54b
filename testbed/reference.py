"""An unoptimized FouriScale that shares no code with the product: the tests' reference.

It computes what the authors' code does, which also makes it the benchmarks' baseline: three full
branches at every step, masks rebuilt at each call, and a complex FFT.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Each patched block, and the number of downsamplings between the latent and its input.
SD15_BLOCKS = {
    **{f"input_blocks.{index}": 2 + index // 10 for index in range(7, 12)},
    "middle_block": 3,
    **{f"output_blocks.{index}": 3 - index // 3 for index in range(9)},
}
SDXL_BLOCKS = {
    **dict.fromkeys(["input_blocks.7", "input_blocks.8", "middle_block"], 2),
    **{f"output_blocks.{index}": 2 - index // 3 for index in range(5)},
    "output_blocks.5.0": 1,
}


def make_axis_mask(length: int, factor: float, floor: float, mild: bool) -> Tensor:
    width = int((factor - 1) * length / (2 * factor) + 1e-6) if mild else max(length // 8, 1)
    if width == 0:
        return torch.ones(length)
    frequencies = torch.arange(length) - length // 2
    index = torch.where(frequencies >= 0, frequencies, -frequencies - 1)
    return ((1 - floor) / width * (length // 2 / factor + 1 - index) + 1).clamp(floor, 1)


def make_window_mask(length: int, native_length: int) -> Tensor:
    """Return whether each query (row) attends to each key (column) along one axis."""
    window = min(length, native_length)
    indices, block = torch.arange(length), max(window // 2, 1)
    starts = (indices // block * block - window // 4).clamp(0, length - window)[:, None]
    return (starts <= indices) & (indices < starts + window)


@dataclass
class ReferenceFouriScale:
    size: tuple[int, int]
    native: tuple[int, int]
    negative: Tensor  # rows with this prompt are the uncond branch
    hold: float
    end: float
    sdxl: bool = False
    fast: bool = False
    sigmas: Tensor | None = None  # progress is counted in these steps, or else by noise level
    wrap: tuple[bool, bool] = (False, False)
    blocks: dict[str, int] | None = None
    floor: float | None = None
    step_dilation: float = field(default=1.0, init=False)
    mild_rows: list[bool] = field(default_factory=list, init=False)

    @property
    def scale(self) -> int:
        return max(
            math.ceil(side / native) for side, native in zip(self.size, self.native, strict=True)
        )

    @property
    def uses_windows(self) -> bool:
        return self.step_dilation == 1 and not any(self.wrap)

    @contextmanager
    def patch_model(self, model: Any, control: Any = None) -> Iterator[Any]:
        """Yield a patched clone of the ModelPatcher `model`. Also patch a ControlNet `control`."""
        if self.sigmas is None:
            self.sigmas = model.get_model_object("model_sampling").sigmas.flip(0)
        model = model.clone()
        model.set_model_unet_function_wrapper(self.apply_model)
        with ExitStack() as stack:
            networks = [model.model.diffusion_model, *([control.control_model] if control else [])]
            for network in networks:
                self.patch_convolutions(stack, network)
                if self.fast:
                    self.patch_self_attention(stack, network)
            if control:
                wrapper = partial(self.get_control, control.get_control)
                stack.enter_context(patch.object(control, "get_control", wrapper))
            yield model

    def patch_convolutions(self, stack: ExitStack, network: nn.Module) -> None:
        for block, level in (self.blocks or (SDXL_BLOCKS if self.sdxl else SD15_BLOCKS)).items():
            for name, conv in network.named_modules():
                is_in_block = name.startswith(f"{block}.")
                if is_in_block and isinstance(conv, nn.Conv2d) and conv.kernel_size == (3, 3):
                    filtered = not name.endswith(".conv")  # upsamplers are not filtered
                    convolve = partial(self.convolve_rows, conv.stride[0], level, filtered)
                    stack.enter_context(patch.object(conv, "_conv_forward", convolve))

    def patch_self_attention(self, stack: ExitStack, network: nn.Module) -> None:
        """Once the dilation has ended, restrict self-attention to windows with a dense mask."""
        grid_size = [0, 0]

        def record_grid_size(module: nn.Module, args: tuple[Any, ...]) -> None:
            grid_size[:] = args[0].shape[-2:]

        def compute_attention(forward: Any, level: int, x: Tensor, **kwargs: Any) -> Any:
            if self.uses_windows and x.shape[1] == math.prod(grid_size):
                lengths = (math.ceil(side / 8 / 2**level) for side in self.native)
                visible = torch.kron(*map(make_window_mask, grid_size, lengths))
                kwargs["mask"] = torch.where(visible, 0, -math.inf).to(x)
            return forward(x, **kwargs)

        level = 0
        for name, module in network.named_modules():
            level += {"Downsample": 1, "Upsample": -1}.get(type(module).__name__, 0)
            if type(module).__name__ == "SpatialTransformer":
                stack.callback(module.register_forward_pre_hook(record_grid_size).remove)
            elif name.endswith(".attn1"):
                wrapper = partial(compute_attention, module.forward, level)
                stack.enter_context(patch.object(module, "forward", wrapper))

    def set_noise_level(self, sigma: Tensor) -> None:
        assert self.sigmas is not None
        step_count = len(self.sigmas) - 1
        step = np.interp(-float(sigma[0]), -self.sigmas.cpu().numpy(), np.arange(step_count + 1))
        progress = step / step_count
        strength = (
            1 if progress < self.hold else max(self.end - progress, 0) / (self.end - self.hold)
        )
        self.step_dilation = round(1 + (self.scale - 1) * float(strength), 6)

    def get_control(self, original: Any, x: Tensor, sigma: Tensor, *args: Any) -> Any:
        self.set_noise_level(sigma)
        self.mild_rows = [False] * len(x)
        return original(x, sigma, *args)

    def convolve_rows(
        self, stride: int, level: int, filtered: bool, x: Tensor, weight: Tensor, bias: Tensor
    ) -> Tensor:
        results = []
        for row, mild in zip(x.split(1), self.mild_rows, strict=True):
            if filtered and self.step_dilation > 1:
                row = self.apply_low_pass(row, level, max(self.step_dilation / stride, 1), mild)
            dilation = math.ceil(
                max(self.step_dilation / 1.5, 1) - 1e-6
                if mild and self.sdxl
                else self.step_dilation
            )
            for dim, side in enumerate(row.shape[2:]):
                if self.wrap[dim]:
                    row = row.index_select(2 + dim, torch.arange(-dilation, side + dilation) % side)
            padding = [0 if circular else dilation for circular in self.wrap]
            results.append(F.conv2d(row, weight, bias, stride, padding, dilation))
        return torch.cat(results)

    def apply_low_pass(self, x: Tensor, level: int, factor: float, mild: bool) -> Tensor:
        height, width = x.shape[-2:]
        padded = [
            side if circular else self.scale * math.ceil(native / 8 / 2**level)
            for side, native, circular in zip((height, width), self.native, self.wrap, strict=True)
        ]
        default_floor = 0.6 if self.sdxl else 0.0
        floor = default_floor if self.floor is None else self.floor
        mask = torch.outer(*(make_axis_mask(length, factor, floor, mild) for length in padded))
        spectrum = torch.fft.fftshift(torch.fft.fft2(x.float(), padded), (-2, -1))
        result = torch.fft.ifft2(torch.fft.ifftshift(spectrum * mask.to(x.device), (-2, -1)))
        return torch.as_tensor(result.real[..., :height, :width], dtype=x.dtype)

    def apply_model(self, apply: Any, call: dict[str, Any]) -> Tensor:
        """Treat ComfyUI's rows as uncond and structure, and append the detail rows."""
        self.set_noise_level(call["timestep"])
        x, conds = call["input"], dict(call["c"])
        options, chunk_size = (
            conds.pop("transformer_options"),
            len(x) // len(call["cond_or_uncond"]),
        )
        positive = [
            not torch.equal(row.cpu().float(), self.negative[0]) for row in conds["c_crossattn"]
        ]
        structure = [] if self.fast else [row for row in range(len(x)) if positive[row]]
        rows = [*range(len(x)), *structure]
        self.mild_rows = positive if self.fast else [row >= len(x) for row in range(len(rows))]

        def gather_rows(value: Any) -> Any:
            if isinstance(value, dict):
                return {
                    name: [gather_rows(item) for item in items] for name, items in value.items()
                }
            return value if value is None else value.expand(len(x), *value.shape[1:])[rows]

        def select_qk(q: Tensor, k: Tensor, v: Tensor, extra: dict[str, Any]) -> tuple[Tensor, ...]:
            if not self.fast:
                return q[rows], k[rows], v
            replaced = options.get("patches_replace", {}).get("attn1", {})
            names = extra["block"], (*extra["block"], extra["block_index"])
            if self.uses_windows or any(name in replaced for name in names):
                return q, k, v
            grid = torch.arange(k.shape[1]).view(extra["activations_shape"][-2:])
            indices = grid[:: self.scale, :: self.scale].flatten()
            return q, k[:, indices], v[:, indices]

        other_patches = options.get("patches", {}).get("attn1_patch", [])
        order = [*other_patches, select_qk] if self.fast else [select_qk, *other_patches]
        options = options | {"patches": options.get("patches", {}) | {"attn1_patch": order}}
        for name in "cond_or_uncond", "uuids":
            options[name] = [options[name][row // chunk_size] for row in rows[::chunk_size]]
        conds = {name: gather_rows(value) for name, value in conds.items()}
        result: Tensor = apply(
            x[rows], call["timestep"][rows], **conds, transformer_options=options
        )
        result[structure] = result[len(x) :].clone()
        return result[: len(x)]
