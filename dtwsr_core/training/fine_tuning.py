"""The objectives that a checkpoint was last trained with, and the phases that fine-tune it.

A checkpoint's `objectives` field maps each trained part, `predictor` (the first timestep) and
`denoiser` (the others), to the recipe that last trained it.
"""

from __future__ import annotations

from dataclasses import asdict, replace
from pathlib import Path

from ..checkpoint import CheckpointError, read_tensors, write_tensors
from ..config import DTWSRConfig
from ..model.network import DTWSR
from .recipe import RECIPES, Phase, Recipe, fit_timesteps, parse_recipe

PREDICTOR_BUDGET_FRACTION = 0.3
MAX_BATCH_SIZE = 8
MAX_LEARNING_RATE = 2e-4

# The last objectives of the models bundled with release 0.6, whose files record none.
_RELEASED_PREDICTOR = replace(
    RECIPES["faithful"],
    zoom_share=0.15,
    sharp_share=0.15,
    jpeg_share=0.22,
    pixel_weight=0.3,
    rms_weight=0.8,
)
_RELEASED_2X_DENOISER = replace(RECIPES["texture"], jpeg_share=0.3, screen_weight=0.0)
_RELEASED_4X_DENOISER = replace(
    RECIPES["texture"],
    zoom_share=0.15,
    recolour_share=0.15,
    soft_share=0.04,
    jpeg_share=0.75,
    pixel_weight=0.1,
    chroma_weight=1.0,
    screen_weight=3.0,
    amplitude_weight=8.0,
    adversarial_start=0.0,
    adversarial_end=0.0,
)


def save_trained_model(
    model: DTWSR, path: Path, objectives: dict[str, Recipe], half_precision: bool = False
) -> None:
    """Write a checkpoint that records `objectives`, optionally with float16 parameters."""
    tensors = model.state_dict()
    if half_precision:
        tensors |= {name: parameter.half() for name, parameter in model.named_parameters()}
    stored = {part: asdict(recipe) for part, recipe in objectives.items()}
    write_tensors(path, "dtwsr", tensors, {"config": asdict(model.config), "objectives": stored})


def read_objectives(path: Path) -> dict[str, Recipe]:
    """Return the `objectives` of a checkpoint, which is empty up to release 0.6."""
    try:
        stored = read_tensors(path, "dtwsr")[1].get("objectives", {})
        return {part: parse_recipe(recipe) for part, recipe in stored.items()}
    except (AttributeError, KeyError, TypeError) as error:
        raise CheckpointError(
            f"{path} has unknown objectives. Update the pack. ({error})"
        ) from error


def infer_objectives(model: DTWSR) -> dict[str, Recipe]:
    """Return the objectives of the released models or recipes with the structure of `model`."""
    if model.draft is None:
        return {"denoiser": get_paper_recipe(model.config)}
    if not any(parameter.any() for parameter in model.denoiser.high_decoder.heads.parameters()):
        return {"predictor": RECIPES["faithful"]}  # the denoiser was never trained
    denoiser = _RELEASED_2X_DENOISER if model.redraft is None else _RELEASED_4X_DENOISER
    return {"predictor": _RELEASED_PREDICTOR, "denoiser": denoiser}


def get_paper_recipe(config: DTWSRConfig) -> Recipe:
    return RECIPES["paper-faces" if config.levels > 2 else "paper"]


def update_objectives(
    objectives: dict[str, Recipe], config: DTWSRConfig, recipes: list[Recipe]
) -> dict[str, Recipe]:
    """Return `objectives` after training a model of `config` with each of `recipes` in turn."""
    objectives = dict(objectives) if config.draft_blocks else {}
    for recipe in recipes:
        if config.draft_blocks and recipe.trains_first_step:
            objectives["predictor"] = recipe
        if not config.draft_blocks or recipe.trains_later_steps:
            objectives["denoiser"] = recipe
    return objectives


def plan_fine_tuning(objectives: dict[str, Recipe], step_count: int) -> tuple[Phase, ...]:
    """Return a phase for each distinct objective, with its data and losses but lower rates."""
    recipes = {
        part: replace(
            fit_timesteps(recipe, step_count),
            adversarial_start=recipe.adversarial_end,
            batch=min(recipe.batch, MAX_BATCH_SIZE),
            rate=min(recipe.rate, MAX_LEARNING_RATE),
            muon_rate=min(recipe.muon_rate, MAX_LEARNING_RATE),
            warmup_steps=RECIPES["texture"].warmup_steps,
            decay_share=RECIPES["texture"].decay_share,
            ema=RECIPES["texture"].ema,
        )
        for part, recipe in objectives.items()
    }
    if len(set(recipes.values())) == 1:
        return (Phase(*recipes.popitem()),)
    return (
        Phase("predictor", recipes["predictor"], PREDICTOR_BUDGET_FRACTION),
        Phase("denoiser", recipes["denoiser"], 1 - PREDICTOR_BUDGET_FRACTION),
    )
