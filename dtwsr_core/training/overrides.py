"""Resolves `--preset`, `--init`, `--recipe` and `--set` to the settings of a run."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from ..checkpoint import CheckpointError, load_model
from ..config import PRESETS, DTWSRConfig
from ..model.network import DTWSR
from .fine_tuning import (
    get_paper_recipe,
    infer_objectives,
    plan_fine_tuning,
    read_objectives,
    update_objectives,
)
from .recipe import RECIPES, WIDE_PHASES, Phase, Recipe, fit_timesteps
from .run_directory import RunDirectory
from .settings import RunSettings
from .state import read_state
from .weight_tying import can_tie_weights, has_tied_weights

Settings = TypeVar("Settings", DTWSRConfig, Recipe)
WIDE = "wide"  # as a preset, wide-4x and wide-2x together; as a recipe, `WIDE_PHASES`
FINE_TUNE = "fine-tune"


def resolve_settings(
    output_directory: Path,
    preset: str | None,
    init: Path | None,
    recipe_name: str | None,
    overrides: dict[str, str],
) -> RunSettings:
    """Return the settings that the options name. Without `preset` or `init`, the stored run's.

    Raises:
        ValueError: There is no run to resume, or an override is unknown or invalid.
    """
    if preset or init:
        settings = _get_new_settings(preset, init)
    elif (state_path := RunDirectory(output_directory).state_path).exists():
        settings = read_state(state_path)[0].settings
    else:
        raise ValueError(
            f"{output_directory} holds no run to resume. Give --preset to train a new model, or "
            "--init to fine-tune one."
        )
    config = apply_overrides(settings.config, overrides)
    _check_effective(config, overrides)
    if recipe_name == FINE_TUNE and not settings.initial_objectives:
        raise ValueError("--recipe fine-tune needs --init, the model whose objective it uses.")
    phases = _get_phases(recipe_name, settings) if recipe_name else settings.phases

    prefixes = "", *(f"{phase.name}." for phase in phases)
    known = {*vars(config), *(prefix + name for prefix in prefixes for name in vars(Recipe()))}
    if unknown := [name for name in overrides if name not in known]:
        raise ValueError(
            f"--set does not know {', '.join(unknown)}. It knows {', '.join(vars(config))}; and "
            f"{', '.join(vars(Recipe()))}, each optionally after {' or '.join(prefixes[1:])}"
        )
    changed_phases = []
    for phase, prefix in zip(phases, prefixes[1:], strict=True):
        own = {k.removeprefix(prefix): v for k, v in overrides.items() if k.startswith(prefix)}
        recipe = apply_overrides(fit_timesteps(phase.recipe, config.steps), overrides | own)
        changed_phases.append(phase._replace(recipe=recipe))
    tied = settings.tied and can_tie_weights(config)
    return replace(settings, config=config, phases=tuple(changed_phases), tied=tied)


def _get_new_settings(preset: str | None, init: Path | None) -> RunSettings:
    """Return the settings of a preset or a checkpoint, with their default phases."""
    is_wide = preset is not None and preset.startswith(WIDE)
    tied, objectives = is_wide, {}
    if init:
        model = load_model(init)
        config, tied, objectives = (
            model.config,
            has_tied_weights(model),
            find_objectives(init, model),
        )
    if preset:
        config = PRESETS[f"{WIDE}-4x" if preset == WIDE else preset]
    if not preset:
        phases = plan_fine_tuning(objectives, config.steps)
    elif is_wide:
        phases = WIDE_PHASES
    elif config.draft_blocks:
        phases = (Phase("faithful", RECIPES["faithful"]),)
    else:
        phases = (Phase("paper", get_paper_recipe(config)),)
    return RunSettings(config, phases, preset == WIDE, tied, objectives)


def _get_phases(recipe_name: str, settings: RunSettings) -> tuple[Phase, ...]:
    if recipe_name == FINE_TUNE:
        return plan_fine_tuning(settings.initial_objectives, settings.config.steps)
    return WIDE_PHASES if recipe_name == WIDE else (Phase(recipe_name, RECIPES[recipe_name]),)


def find_objectives(path: Path, model: DTWSR) -> dict[str, Recipe]:
    """Return the objectives of the checkpoint `model` at `path`.

    A checkpoint from a release up to 0.6 records none. Its structure then decides, and the recipe
    of its run if the state file is still beside it.
    """
    if objectives := read_objectives(path):
        return objectives
    objectives, directory = infer_objectives(model), RunDirectory(path.parent)
    with suppress(CheckpointError):  # no usable state file
        stored = read_state(directory.state_path)[0].settings
        if stored.config == model.config and path in directory.get_model_paths(stored):
            return update_objectives(objectives, model.config, [stored.phases[-1].recipe])
    return objectives


def apply_overrides(settings: Settings, overrides: dict[str, str]) -> Settings:
    """Return `settings` with those `overrides` that name its fields, parsed by field type."""
    defaults = vars(type(settings)())
    values = {
        k: _parse_value(k, v, type(defaults[k])) for k, v in overrides.items() if k in defaults
    }
    return replace(settings, **values)


def _parse_value(name: str, text: str, field_type: type) -> Any:
    try:
        if field_type is tuple:
            return tuple(map(float, text.split(",")))
        if field_type is bool:
            return {"true": True, "false": False}[text.lower()]
        return field_type(text)
    except (ValueError, KeyError):
        expected = {tuple: "numbers separated by commas", bool: "true or false", int: "an integer"}
        raise ValueError(
            f"--set {name}={text}: expected {expected.get(field_type, 'a number')}."
        ) from None


def _check_effective(config: DTWSRConfig, overrides: dict[str, str]) -> None:
    """Refuse overrides that the model would ignore. `DTWSRConfig` accepts them for old files."""
    if "redraft_after" in overrides and config.redraft_after >= max(config.draft_blocks, 1):
        raise ValueError(
            f"redraft_after={config.redraft_after} must be below draft_blocks="
            f"{config.draft_blocks}, or 0."
        )
    if "stem_blocks" in overrides and config.stem_blocks and not config.stem_width:
        raise ValueError(f"stem_blocks={config.stem_blocks} requires stem_width > 0.")
    if "descreen" in overrides and config.descreen and not config.draft_blocks:
        raise ValueError("descreen=true requires draft_blocks > 0.")
