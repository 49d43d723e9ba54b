"""Inputs and helpers that several nodes share."""

from __future__ import annotations

from typing import Any

from comfy_api.latest import io

CATEGORY = "FouriScale"
MAX_SEED = 2**64 - 1
SCHEDULE = io.Custom("FOURISCALE_SCHEDULE")
SCHEDULE_INPUT = SCHEDULE.Input(
    "schedule",
    optional=True,
    tooltip="From FouriScale Scheduler. Default: the paper's schedule for the model and size.",
)


def make_progress_input(name: str, default: float, tooltip: str) -> io.Input:
    """Return a float input for a sampling progress from 0 to 1."""
    return io.Float.Input(name, default=default, min=0.0, max=1.0, step=0.01, tooltip=tooltip)


def get_descending_sigmas(model_sampling: Any) -> list[float]:
    """Return the model's training sigmas, highest first."""
    return list(model_sampling.sigmas.tolist()[::-1])
