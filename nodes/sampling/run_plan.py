"""What the patch does at each step of one run at one input size, and its description."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from ..cores import fouriscale
from ..status import StatusReporter

Size = tuple[int, int]
# Impact's detailers limit their crops to 1024 pixels a side, which is 4 native areas of SD1.5.
MAX_DETAILER_AREA_RATIO = 4


@dataclass(frozen=True, kw_only=True)
class PatchSettings:
    """The node's settings. They are immutable, so several samplers can share them."""

    family: fouriscale.Family
    blocks: list[str]
    fast: bool
    schedule: fouriscale.Schedule | None
    start_above: float
    patch_controlnet: bool
    status: StatusReporter


@dataclass(frozen=True, kw_only=True)
class RunPlan:
    """The plan for model calls of `latent_size`, which is the whole latent's or a tile's.

    Attributes:
        sigmas: The sampler's sigmas, one more than its steps.
        training_sigmas: The model's sigmas, highest first.
        is_inpainting: Whether the run adds new noise to a latent that has a noise mask.
    """

    settings: PatchSettings
    latent_size: Size
    sigmas: list[float]
    training_sigmas: list[float]
    is_inpainting: bool

    @cached_property
    def geometry(self) -> fouriscale.Plan:
        height, width = (fouriscale.VAE_SCALE_FACTOR * side for side in self.latent_size)
        return fouriscale.Plan(self.settings.family, (height, width))

    @cached_property
    def schedule(self) -> fouriscale.Schedule:
        return self.settings.schedule or self.geometry.schedule

    @cached_property
    def strengths(self) -> list[float]:
        """The schedule's strength at the start of each step."""
        return [self.schedule.get_strength(self._get_progress(sigma)) for sigma in self.sigmas[:-1]]

    @cached_property
    def off_reason(self) -> str | None:
        """Why the patch changes nothing, or None if it acts."""
        area_ratio, start_above = self.geometry.area_ratio, self.settings.start_above
        if area_ratio <= start_above or self.geometry.scale == 1:
            return f"at {area_ratio:.3g}x the native area (it starts above {start_above:g}x)"
        if self.is_inpainting and area_ratio <= MAX_DETAILER_AREA_RATIO and 1 not in self.strengths:
            return "in a detailer pass (a noise mask, and a denoise that keeps the layout)"
        if not (self.is_dilated or (self.settings.fast and self.strengths)):
            return f"with {self._format_no_dilation()}"
        return None

    @property
    def is_active(self) -> bool:
        return self.off_reason is None

    @property
    def is_dilated(self) -> bool:
        """Whether any step starts before the schedule's end."""
        return any(self.strengths)

    @property
    def conditioning_size(self) -> Size | None:
        """The size conditioning in pixels that the patch supplies, or None to keep ComfyUI's."""
        if self.settings.family.size_conditioned and self.is_active and self.is_dilated:
            return self.geometry.conditioning_size
        return None

    def get_dilation(self, sigma: float) -> float:
        if not (self.is_active and self.is_dilated):
            return 1
        return self.schedule.dilation(self.geometry.scale, self._get_progress(sigma))

    def changes_layers(self, sigma: float) -> bool:
        return self.is_active and (self.settings.fast or self.get_dilation(sigma) > 1)

    def get_cfg_multiplier(self, sigma: float) -> float:
        if self.is_active and self.schedule.is_full_strength(self._get_progress(sigma)):
            return self.schedule.early_guidance
        return 1

    def _get_progress(self, sigma: float) -> float:
        return self.schedule.get_progress(sigma, self.sigmas, self.training_sigmas)

    def format_status(
        self,
        image_size: Size,
        *,
        supplies_size: bool,
        has_controlnet: bool,
        uses_cfg: bool,
        is_seamless: bool,
    ) -> str:
        """Return one line that names every change to the run.

        Args:
            image_size: The whole image's size in pixels.
            supplies_size: Whether any cond has no size conditioning of its own.
            has_controlnet: Whether a ControlNet is patched along with the UNet.
            uses_cfg: Whether the guider has a cfg that `early_guidance` multiplies.
            is_seamless: Whether the UNet pads circularly, so that `fast` uses no windows.
        """
        subject = f"{self.settings.family.name}, {_format_size(image_size)}"
        if self.geometry.size != image_size:
            subject += f" in tiles of {_format_size(self.geometry.size)}"
        if not self.is_active:
            return f"{subject}: off, {self.off_reason}"
        subject += f", {self.geometry.scale}x native"
        steps = list(enumerate(self.strengths, start=1))
        full_steps = [step for step, strength in steps if strength == 1]
        dilated_steps = [step for step, strength in steps if strength > 0]
        clauses = [self._format_dilation(full_steps, dilated_steps)]
        if self.settings.fast:
            subject += ", fast"
            if grid_steps := [step for step, strength in steps if strength > 0 or is_seamless]:
                clauses.append(f"native-grid keys for {_format_steps(grid_steps)}")
            if window_steps := [step for step, _ in steps if step not in grid_steps]:
                clauses.append(f"window attention for {_format_steps(window_steps)}")
        if uses_cfg and full_steps and (multiplier := self.schedule.early_guidance) != 1:
            clauses.append(f"cfg x{multiplier:g} for {_format_steps(full_steps)}")
        if supplies_size and self.conditioning_size:
            clauses.append(f"size conditioning {_format_size(self.conditioning_size)}")
        if has_controlnet:
            clauses.append("ControlNet patched too")
        return f"{subject}: {'; '.join(clauses)}"

    def _format_dilation(self, full_steps: list[int], dilated_steps: list[int]) -> str:
        if not dilated_steps:
            return self._format_no_dilation()
        fading_steps = [step for step in dilated_steps if step not in full_steps]
        if not full_steps:
            text = f"fading over {_format_steps(fading_steps)}"
        elif not fading_steps:
            text = f"full effect for {_format_steps(full_steps)}"
        elif fading_steps == list(range(full_steps[-1] + 1, fading_steps[-1] + 1)):
            text = f"full effect for {_format_steps(full_steps)}, fading until {fading_steps[-1]}"
        else:  # the sigmas rise, as in unsampling or a restart schedule
            text = f"full effect for {_format_steps(full_steps)}, partial for "
            text += _format_steps(fading_steps)
        return f"{text} of {len(self.strengths)}"

    def _format_no_dilation(self) -> str:
        return f"0 of {len(self.strengths)} steps dilated, as the run starts after the effect's end"


def _format_size(size: Size) -> str:
    return f"{size[1]}x{size[0]}"


def _format_steps(steps: list[int]) -> str:
    """Format ascending step numbers, as in "step 3" or "steps 1-4, 7"."""
    firsts = [step for step in steps if step - 1 not in steps]
    lasts = [step for step in steps if step + 1 not in steps]
    ranges = (
        str(first) if first == last else f"{first}-{last}"
        for first, last in zip(firsts, lasts, strict=True)
    )
    return f"{'step' if len(steps) == 1 else 'steps'} {', '.join(ranges)}"
