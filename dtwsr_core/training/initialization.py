"""The generator at the start of a run."""

from __future__ import annotations

from pathlib import Path

from ..checkpoint import load_model
from ..model.network import DTWSR
from .generator import Generator
from .run_directory import get_model_file_name
from .settings import RunSettings
from .weight_tying import initialize_for_tying


def find_initial_paths(settings: RunSettings, path: Path | None) -> list[Path]:
    """Return the checkpoint for each model. A half-scale model's is the one beside `path`."""
    if path is None:
        return []
    siblings = [path.with_name(get_model_file_name(each.scale)) for each in settings.configs[1:]]
    return [path, *filter(Path.exists, siblings)]


def build_generator(settings: RunSettings, initial_paths: list[Path]) -> Generator:
    """Return new models on the CPU, with the weights of `initial_paths` wherever shapes match.

    Raises:
        ValueError: No weight matrix of a checkpoint matches.
    """
    models = [DTWSR(config) for config in settings.configs]
    if settings.tied:
        for model in models:
            initialize_for_tying(model)
    for model, path in zip(models, initial_paths, strict=False):
        shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
        parameters = load_model(path).named_parameters()
        matching = {name: each for name, each in parameters if shapes.get(name) == each.shape}
        if not any(parameter.ndim > 1 for parameter in matching.values()):
            raise ValueError(f"No weights of {path} fit this preset. Leave out the preset.")
        model.load_state_dict(matching, strict=False)
    return Generator(models, settings.tied)
