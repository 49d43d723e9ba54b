"""Runs `dtwsr train` under torchrun, and saves each rank's last batch and weights."""

import sys

from safetensors.torch import save_file

from dtwsr_core.training.trainer import Trainer
from support.training import run_train

images, output_directory, arguments = sys.argv[1:]
run_iteration = Trainer.run_iteration


def run_and_save_iteration(trainer, *args):
    run_iteration(trainer, *args)
    tensors = trainer.networks.state_dict() | {"batch": trainer.sample_batch()[0]}
    path = f"{output_directory}/{trainer.backend.rank}.safetensors"
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)


Trainer.run_iteration = run_and_save_iteration
sys.exit(run_train(images, output_directory, arguments))
