"""Everything that defines a run's models and phases."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from ..config import DTWSRConfig
from .recipe import Phase, Recipe, parse_recipe

MIN_LOSS_TARGET_SIZE = 24  # leaves a crop of 16 px or more, the stride of VGG16's last stage


@dataclass(frozen=True)
class RunSettings:
    """The settings that a resumed run must share with the stored one.

    Raises:
        ValueError: The config and the recipes are incompatible.
    """

    config: DTWSRConfig
    phases: tuple[Phase, ...]
    half_scale: bool = False  # also train a model of half the scale, on the same convolutions
    tied: bool = False  # see `weight_tying`
    # The recipe that last trained each part of the initial model; see `fine_tuning`.
    initial_objectives: dict[str, Recipe] = field(default_factory=dict)

    def __post_init__(self) -> None:
        config = self.config
        for _, recipe, _ in self.phases:
            if len(recipe.step_shares) != config.steps:
                raise ValueError(
                    f"step_shares is {recipe.step_shares}; it needs steps={config.steps} numbers."
                )
            if recipe.has_crop_losses and self.target_size < MIN_LOSS_TARGET_SIZE:
                raise ValueError(
                    f"view={config.view} gives targets of {self.target_size} px; the perceptual "
                    f"losses need {MIN_LOSS_TARGET_SIZE} or more."
                )
            if recipe.whole_pictures != self.phases[0].recipe.whole_pictures:
                raise ValueError("whole_pictures must be the same in all phases.")
            if self.half_scale and recipe.discriminator_kind == "pair":
                raise ValueError("critic=pair trains one model. Use --preset wide-4x or wide-2x.")
        can_share_stems = (
            config.draft_blocks
            and config.residual_gain
            and config.scale == 2**config.levels >= 4
            and not (config.delta_block_indices or config.retouch_blocks)
        )
        if self.half_scale and not can_share_stems:
            raise ValueError(
                "Two scales train together only with draft_blocks and residual_gain above 0, "
                "redraft_after=0, retouch_blocks=0 and scale = 2**levels >= 4. Use --preset "
                "wide-4x or wide-2x."
            )

    @property
    def target_size(self) -> int:
        return self.config.view * self.config.scale

    @property
    def configs(self) -> list[DTWSRConfig]:
        """The config of each model."""
        return [self.config, self.config.halve_scale()] if self.half_scale else [self.config]

    def to_json(self) -> dict[str, Any]:
        phases = [phase._asdict() | {"recipe": asdict(phase.recipe)} for phase in self.phases]
        return asdict(replace(self, phases=())) | {"phases": phases}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> RunSettings:
        """Invert `to_json`, or migrate the flat settings of releases up to 0.6."""
        if "phases" not in stored:
            names = {each.name for each in fields(DTWSRConfig)}
            config = {name: value for name, value in stored.items() if name in names}
            recipe = {name: value for name, value in stored.items() if name not in names}
            return cls(DTWSRConfig(**config), (Phase("stored", parse_recipe(recipe)),))
        return cls(
            DTWSRConfig(**stored["config"]),
            tuple(Phase(**x | {"recipe": parse_recipe(x["recipe"])}) for x in stored["phases"]),
            stored["half_scale"],
            stored["tied"],
            {part: parse_recipe(each) for part, each in stored["initial_objectives"].items()},
        )

    def list_differences(self, other: RunSettings) -> list[str]:
        """Return `name=value` for each of these settings that differs in `other`."""
        if len(self.phases) != len(other.phases):
            return ["phases=" + ",".join(phase.name for phase in self.phases)]
        pairs: list[tuple[str, Any, Any]] = [("", self.config, other.config)]
        for own, given in zip(self.phases, other.phases, strict=True):
            pairs.append((f"{own.name}." if len(self.phases) > 1 else "", own.recipe, given.recipe))
        differences = [
            f"{prefix}{name}={value}"
            for prefix, own, given in pairs
            for name, value in vars(own).items()
            if getattr(given, name) != value
        ]
        if self.half_scale != other.half_scale:
            differences.append(f"{len(self.configs)} models")
        return differences
