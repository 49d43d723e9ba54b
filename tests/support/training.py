"""Tiny training commands and trainers."""

import json

from dtwsr_core.cli import main
from dtwsr_core.training.execution import Backend
from dtwsr_core.training.objective import load_frozen_networks
from dtwsr_core.training.trainer import Trainer

from .dtwsr import CPU

TINY_SIZES = "view=8 width=16 heads=1 high_blocks=1 stem_width=8 stem_blocks=1 draft_blocks=2"
TINY_SMALL = f"--preset small-4x --set {TINY_SIZES} redraft_after=1 retouch_blocks=0 batch=2"
TINY_WIDE = f"--preset wide --set {TINY_SIZES} batch=2 critic_width=2"
# The same phases, with no pretrained network.
OFFLINE_WIDE = f"{TINY_WIDE} perceptual_weight=0 adversarial_start=0 adversarial_end=0"


def run_train(images, output_directory, arguments):
    """Return the exit status of `dtwsr train` on the CPU."""
    command = ["train", str(images), "-o", str(output_directory), "--device", "cpu"]
    return main([*command, *arguments.split()])


def read_log(output_directory):
    return [json.loads(line) for line in (output_directory / "log.jsonl").read_text().splitlines()]


def build_trainer(generator, recipe, sample_batch, **backend_options):
    backend = Backend(CPU, **backend_options)
    frozen = load_frozen_networks(generator.main.config, [recipe], backend)
    return Trainer(backend.move_module(generator), recipe, sample_batch, frozen, backend)
