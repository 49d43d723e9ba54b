"""A training run: its budget, phases, reports and saves."""

from __future__ import annotations

import gc
import math
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from ..model.network import DTWSR
from .dataset import (
    ImageStream,
    RegionDataset,
    compute_files_digest,
    load_image_pool,
    split_train_validation,
)
from .execution import CALLS_BEFORE_CAPTURE, Backend, start_backend
from .initialization import build_generator, find_initial_paths
from .objective import load_frozen_networks
from .pairs import PairSampler, get_region_size
from .run_directory import RunDirectory
from .settings import RunSettings
from .state import RunState, read_state, restore_trainer, write_state
from .trainer import Trainer
from .validation import load_validation_targets, validate_model

CUDA_ITERATIONS_PER_REPORT = 16  # each report waits for the device
BAR_FORMAT = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The options of one invocation. Exactly one of `steps` and `minutes` is the budget."""

    image_directory: Path
    output_directory: Path
    backend: Backend
    steps: int | None = None
    minutes: float | None = None
    init: Path | None = None  # a checkpoint with the initial weights
    seed: int | None = None  # None selects the stored run's, or 0
    workers: int = 0  # loader processes, if the images do not fit on the device
    save_minutes: float = 5.0

    def __post_init__(self) -> None:
        budgets = [budget for budget in (self.steps, self.minutes) if budget is not None]
        if len(budgets) != 1 or not 0 < budgets[0] < math.inf:
            raise ValueError(
                f"Give one finite budget above 0, got steps={self.steps}, minutes={self.minutes}."
            )
        for name in "workers", "save_minutes":
            if not getattr(self, name) >= 0:
                raise ValueError(f"{name} is {getattr(self, name)}; it must be 0 or more.")

    def get_progress(self, state: RunState) -> float:
        """Return the fraction of the budget that `state` has used."""
        if self.minutes is not None:
            return state.seconds / 60 / self.minutes
        assert self.steps is not None
        return state.step / self.steps


def train_models(settings: RunSettings, options: RunOptions) -> list[DTWSR]:
    """Train, or resume the run in `options.output_directory`. Return the averaged models.

    Raises:
        ValueError: The images or the output directory are unusable, the directory holds another
            run, or the weights have diverged.
    """
    with start_backend(options.backend) as backend:
        return TrainingRun(settings, options, backend).run_phases()


class TrainingRun:
    """One process's part of a run. The constructor makes every check that can refuse the run."""

    def __init__(self, settings: RunSettings, options: RunOptions, backend: Backend) -> None:
        self.options, self.backend = options, backend
        self.directory = RunDirectory(options.output_directory)
        paths = self.directory.find_training_images(options.image_directory)
        resize_whole = settings.phases[0].recipe.whole_pictures
        self.images = split_train_validation(paths, settings.target_size, resize_whole)
        initial_paths = find_initial_paths(settings, options.init)
        self.state, self.stored_tensors = self._open_state(settings, initial_paths)
        self.settings = self.state.settings
        self.directory.check_writable()

        self._seed_generators("initialization")
        self.generator = backend.move_module(build_generator(self.settings, initial_paths))
        recipes = [phase.recipe for phase in self.settings.phases]
        self.frozen = load_frozen_networks(self.settings.config, recipes, backend)
        self.validation_targets = load_validation_targets(self.images)
        self.pool = None
        if self.images.can_stay_on(backend.device):
            self.pool = load_image_pool(self.images, backend.device)

    def _open_state(
        self, settings: RunSettings, initial_paths: list[Path]
    ) -> tuple[RunState, dict[str, Tensor]]:
        paths = self.images.training_paths + self.images.validation_paths
        requested = RunState(settings, sources={"dataset": compute_files_digest(paths)})
        if self.options.seed is not None:
            requested.sources["seed"] = self.options.seed
        if initial_paths:
            requested.sources["init"] = compute_files_digest(initial_paths, -1)
        tensors: dict[str, Tensor] = {}
        if self.directory.state_path.exists():
            state, tensors = read_state(self.directory.state_path)
            self.directory.check_resumed_run(state, requested)
        else:
            self.directory.check_new_run(settings)
            state = RunState(settings, sources={"init": ""})
        state.sources = {"seed": 0} | state.sources | requested.sources
        return state, tensors

    def run_phases(self) -> list[DTWSR]:
        state, first_step = self.state, self.state.step
        initial = min(self.options.get_progress(state), 1)
        is_silent = self.backend.rank > 0
        with tqdm(
            total=1.0, initial=initial, bar_format=BAR_FORMAT, mininterval=2, disable=is_silent
        ) as bar:
            self._run_phase(bar)
            while self.options.get_progress(state) < 1:
                gc.collect()  # frees the last phase's optimizers and CUDA graph
                state.phase_index, state.phase_start_step = state.phase_index + 1, state.step
                self._run_phase(bar)
        if state.step == first_step and not is_silent:
            print(
                f"{self.directory.path} has already used this budget: {state.step} steps in "
                f"{state.seconds / 60:.1f} minutes. Raise the budget to train further."
            )
        return self.generator.export_models()

    def _run_phase(self, bar: tqdm) -> None:
        """Train to the end of the current phase, and leave its average in `self.generator`."""
        state, phase = self.state, self.settings.phases[self.state.phase_index]
        trainer, stream = self._build_trainer()
        if self.stored_tensors:
            restore_trainer(trainer, self.stored_tensors)
            self.stored_tensors = {}
            if self.backend.rank == 0:
                self.directory.restore_models(trainer.ema_generator.export_models(), state)
        bar.set_description(phase.name)
        saved_seconds = state.seconds
        for losses in self._iterate_reports(trainer, stream):
            bar.set_postfix({"step": str(state.step), **losses}, refresh=False)
            bar.update(min(self.options.get_progress(state), 1) - bar.n)
            is_due = state.seconds - saved_seconds >= 60 * self.options.save_minutes
            if is_due or self._get_phase_progress() >= 1:
                self._check_finite(bool(torch.nn.utils.get_total_norm(trainer.weights).isfinite()))
                if self.backend.rank == 0:
                    bar.write(self._save_run(trainer, losses))
                saved_seconds = state.seconds
        self.generator.load_state_dict(trainer.ema_generator.state_dict())

    def _build_trainer(self) -> tuple[Trainer, ImageStream | None]:
        settings, backend, state = self.settings, self.backend, self.state
        recipe = settings.phases[state.phase_index].recipe
        pool, stream = self.pool, None
        if pool is None:
            region_size = get_region_size(settings.config, recipe)
            seed = f"{state.sources['seed']}/{backend.rank}"
            dataset = RegionDataset(self.images, recipe.batch, region_size, seed)
            stream = ImageStream(dataset, backend.device, state.step, self.options.workers)
            pool = stream.pool
        sampler = PairSampler(pool, settings.config, recipe, settings.half_scale)
        self._seed_generators(f"phase {state.phase_index}")  # the same on all ranks
        return Trainer(self.generator, recipe, sampler.sample_batch, self.frozen, backend), stream

    def _iterate_reports(
        self, trainer: Trainer, stream: ImageStream | None
    ) -> Iterator[dict[str, float]]:
        """Advance the state to the end of the phase, yielding the running means of the losses."""
        state, backend = self.state, self.backend
        count = CUDA_ITERATIONS_PER_REPORT if backend.device.type == "cuda" else 1
        is_compiling = backend.compile  # compilation does not count toward the budget
        while self._get_phase_progress() < 1:
            started = time.monotonic()
            for _ in range(CALLS_BEFORE_CAPTURE + 1 if is_compiling else count):
                if (progress := self._get_phase_progress()) >= 1:
                    break
                if stream is not None:
                    stream.load_next_batch()
                # An iteration draws the same batch and noise after a resume.
                self._seed_generators(f"rank {backend.rank} step {state.step}")
                trainer.run_iteration(state.step - state.phase_start_step, progress)
                state.step += 1
            losses = trainer.read_losses()
            elapsed = 0 if is_compiling else time.monotonic() - started
            elapsed, total_loss = backend.broadcast_values([float(elapsed), sum(losses.values())])
            self._check_finite(math.isfinite(total_loss))
            state.seconds += elapsed
            is_compiling = False
            yield losses

    def _get_phase_progress(self) -> float:
        """Return the completed fraction of the current phase. A larger budget can lower it to 0."""
        phases, index = self.settings.phases, self.state.phase_index
        start = sum(phase.budget_fraction for phase in phases[:index])
        end = 1 if index == len(phases) - 1 else start + phases[index].budget_fraction
        return max((self.options.get_progress(self.state) - start) / (end - start), 0)

    def _seed_generators(self, purpose: str) -> None:
        torch.manual_seed(random.Random(f"{self.state.sources['seed']}/{purpose}").getrandbits(63))

    def _check_finite(self, is_finite: bool) -> None:
        if not is_finite:
            raise ValueError(
                f"Training diverged by step {self.state.step}. The last save is intact; start a "
                "new run from it with a lower rate."
            )

    def _save_run(self, trainer: Trainer, losses: dict[str, float]) -> str:
        """Write the state, the models, the sample grids and a log line. Return that line."""
        state, directory = self.state, self.directory
        # The state goes first: `restore_models` rebuilds the models from it after a kill.
        write_state(directory.state_path, state, trainer)
        models = trainer.ema_generator.export_models()
        directory.write_models(models, state)
        record: dict[str, float | str] = {
            "step": state.step,
            "minutes": state.seconds / 60,
            "phase": self.settings.phases[state.phase_index].name,
        }
        for index, model in enumerate(models):
            suffix = f"_{model.config.scale}x" if index else ""
            grid_path = directory.get_sample_path(state.step, suffix)
            scores = validate_model(
                model, self.validation_targets, self.frozen.lpips, self.backend, grid_path
            )
            record |= {name + suffix: score for name, score in scores.items()}
        return directory.append_log(record | losses)
