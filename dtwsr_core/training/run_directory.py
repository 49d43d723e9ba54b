"""The files of a run, and the checks that keep a run from replacing anything but its own."""

from __future__ import annotations

import json
import logging
from dataclasses import dataclass
from pathlib import Path

import torch

from ..atomic_write import require_writable
from ..checkpoint import CheckpointError, load_model
from ..imaging.image_io import find_image_files
from ..model.network import DTWSR
from .dataset import compute_files_digest
from .fine_tuning import save_trained_model, update_objectives
from .settings import RunSettings
from .state import RunState

STATE_FILE, LOG_FILE, SAMPLES_DIRECTORY = "state.safetensors", "log.jsonl", "samples"
BACKUP_DIGEST_LENGTH = 8

logger = logging.getLogger(__name__)


def get_model_file_name(scale: int) -> str:
    """Return the file name of one of two models that train together."""
    return f"dtwsr-{scale}x.safetensors"


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    @property
    def state_path(self) -> Path:
        return self.path / STATE_FILE

    def get_model_paths(self, settings: RunSettings) -> list[Path]:
        if not settings.half_scale:
            return [self.path / "model.safetensors"]
        return [self.path / get_model_file_name(config.scale) for config in settings.configs]

    def get_sample_path(self, step: int, suffix: str) -> Path:
        return self.path / SAMPLES_DIRECTORY / f"{step:07d}{suffix}.png"

    def find_training_images(self, image_directory: Path) -> list[Path]:
        """Return the images under `image_directory`, without the samples of this or any run."""
        if image_directory.resolve().is_relative_to((self.path / SAMPLES_DIRECTORY).resolve()):
            raise ValueError(
                f"The run writes its samples into {image_directory}. Choose another output "
                "directory."
            )
        return [path for path in find_image_files(image_directory) if not is_run_sample(path)]

    def check_new_run(self, settings: RunSettings) -> None:
        """Raise `ValueError` if a run with no stored state would replace a model."""
        for path in self.get_model_paths(settings):
            if path.exists():
                raise ValueError(
                    f"{path} exists with no {STATE_FILE} to resume from, and a new run would "
                    f"replace it. Choose another output directory; --init {path} starts from it."
                )

    def check_resumed_run(self, stored: RunState, requested: RunState) -> None:
        """Raise `CheckpointError` if `requested` describes another run than `stored`."""
        if differences := stored.settings.list_differences(requested.settings):
            raise CheckpointError(
                f"{self.path} holds a run with other settings ({', '.join(differences)}). To "
                "resume it, leave out --preset, --init, --recipe and --set. Or choose another "
                "output directory."
            )
        if not stored.sources:
            logger.warning(
                "%s is from an earlier release and records no dataset, seed or initial weights. It "
                "resumes from its own weights, with the given images and seed.",
                self.path,
            )
        remedies = {
            "dataset": "give the images that it started with",
            "seed": "leave out --seed",
            "init": "leave out --preset, --init, --recipe and --set",
        }
        for name, value in requested.sources.items():
            if stored.sources.get(name, value) != value:
                model_path = self.get_model_paths(stored.settings)[0]
                raise CheckpointError(
                    f"{self.path} holds a run with another {name}. To resume it, {remedies[name]}. "
                    f"Or choose another output directory; --init {model_path} starts from it."
                )

    def check_writable(self) -> None:
        """Raise `OSError` if a save would fail for lack of access."""
        log_path = self.path / LOG_FILE
        for path in self.state_path, self.get_sample_path(0, ""), log_path:
            require_writable(path)
        if log_path.exists():
            log_path.open("a").close()

    def write_models(self, models: list[DTWSR], state: RunState) -> None:
        settings = state.settings
        recipes = [phase.recipe for phase in settings.phases[: state.phase_index + 1]]
        objectives = update_objectives(settings.initial_objectives, settings.config, recipes)
        for model, path in zip(models, self.get_model_paths(settings), strict=True):
            save_trained_model(model, path, objectives, half_precision=settings.half_scale)

    def restore_models(self, models: list[DTWSR], state: RunState) -> None:
        """Make the model files match the state's `models`, renaming any that hold other weights."""
        paths = self.get_model_paths(state.settings)
        for model, path in zip(models, paths, strict=True):
            if path.exists() and not _holds_model(path, model):
                digest = compute_files_digest([path], -1)[:BACKUP_DIGEST_LENGTH]
                backup = path.replace(path.with_stem(f"{path.stem}-{digest}"))
                logger.warning("%s is not this run's last save. It is now %s.", path, backup)
        if not all(path.exists() for path in paths):
            self.write_models(models, state)

    def append_log(self, record: dict[str, float | str]) -> str:
        """Append `record` to the log as a line of JSON, and return the line."""
        rounded = {k: v if isinstance(v, str) else round(v, 4) for k, v in record.items()}
        line = json.dumps(rounded)
        with (self.path / LOG_FILE).open("a") as log:
            print(line, file=log)
        return line


def is_run_sample(path: Path) -> bool:
    """Return whether `path` is a validation grid that a run wrote."""
    if path.parent.name != SAMPLES_DIRECTORY or not path.name[:7].isdigit():
        return False
    return any(path.parent.with_name(name).exists() for name in (STATE_FILE, LOG_FILE))


def _holds_model(path: Path, model: DTWSR) -> bool:
    try:
        stored = load_model(path)
    except CheckpointError:
        return False
    return stored.config == model.config and all(
        torch.equal(own, other) or torch.equal(own.half().float(), other)
        for own, other in zip(model.parameters(), stored.parameters(), strict=True)
    )
