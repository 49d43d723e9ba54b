"""Train a toy model and save it in testbed/weights: `python -m testbed.toy.train unet`."""

from __future__ import annotations

import argparse
import copy
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from tqdm import trange

from dtwsr_core.training.optim import Muon

from ..comfyui import TOY_WEIGHTS, import_comfyui
from ..topologies import TOY, get_controlnet_arguments
from .data import (
    NATIVE_IMAGE_SIZE,
    SHAPES,
    render_scenes,
    render_silhouette,
    sample_placements,
    zoom_placements,
)

UNET_PREFIX = "model.diffusion_model."
LEARNING_RATE = 3e-3
WARMUP_ITERATIONS = 20
PROMPT_DROPOUT_PROBABILITY = 0.15
CLOSE_UP_PROMPT_DROPOUT_PROBABILITY = 0.6
LATENT_CHANNELS = 4


class Batch(NamedTuple):
    latents: Tensor  # (B, 4, H, W)
    prompts: Tensor  # (B, tokens, TOY_CONTEXT)
    hints: Tensor  # (B, 3, 8H, 8W) silhouettes in 0..1


def initialize_parameters(network: nn.Module, zeroed_names: tuple[str, ...]) -> None:
    """Initialize all parameters, which ComfyUI's layers skip. Matching names start at zero."""
    for name, parameter in network.named_parameters():
        if name.endswith("bias") or any(part in name for part in zeroed_names):
            nn.init.zeros_(parameter)
        elif parameter.ndim == 1:
            nn.init.ones_(parameter)
        else:
            nn.init.kaiming_uniform_(parameter, a=1)


def sample_batch(prompts: Tensor, samples_per_shape: int, close_up: bool = False) -> Batch:
    """Render a batch. `prompts` has one embedding for each of `SHAPES`, then the empty prompt."""
    placements = {shape: sample_placements(samples_per_shape) for shape in SHAPES}
    dropout_probability = PROMPT_DROPOUT_PROBABILITY
    if close_up:
        placements = {shape: zoom_placements(*placements[shape]) for shape in SHAPES}
        dropout_probability = CLOSE_UP_PROMPT_DROPOUT_PROBABILITY
    latents = torch.cat([render_scenes(shape, *placements[shape]) for shape in SHAPES])
    hints = torch.cat(
        [render_silhouette(shape, NATIVE_IMAGE_SIZE, *placements[shape]) for shape in SHAPES]
    )
    labels = torch.arange(len(SHAPES)).repeat_interleave(samples_per_shape)
    labels[torch.rand(len(labels)) < dropout_probability] = len(SHAPES)
    return Batch(latents, prompts[labels], hints[:, None].expand(-1, 3, -1, -1))


def optimize_network(
    network: nn.Module,
    compute_loss: Callable[[Batch], Tensor],
    iteration_count: int,
    samples_per_shape: int,
    with_close_ups: bool = False,
) -> None:
    """Train with Muon on the hidden matrices and AdamW on the remaining parameters.

    With `with_close_ups`, each batch also has `samples_per_shape` magnified crops of each shape.
    """
    from ..tiny_models import TOY_CONTEXT, make_prompt_embedding

    def is_hidden_matrix(parameter: Tensor) -> bool:
        return parameter.ndim > 1 and min(parameter.shape[:2]) > LATENT_CHANNELS

    prompts = torch.cat([make_prompt_embedding(text, TOY_CONTEXT) for text in (*SHAPES, "")])
    matrices = [p for p in network.parameters() if is_hidden_matrix(p)]
    remaining = [p for p in network.parameters() if not is_hidden_matrix(p)]
    optimizers = [
        Muon(matrices, LEARNING_RATE),
        torch.optim.AdamW(remaining, LEARNING_RATE, fused=True),
    ]
    for iteration in (progress_bar := trange(iteration_count, mininterval=10)):
        batch = sample_batch(prompts, samples_per_shape)
        if with_close_ups:
            close_ups = sample_batch(prompts, samples_per_shape, close_up=True)
            batch = Batch(*map(torch.cat, zip(batch, close_ups, strict=True)))
        loss = compute_loss(batch)
        network.zero_grad()
        loss.backward()
        warmup, decay = (iteration + 1) / WARMUP_ITERATIONS, 1.5 * (1 - iteration / iteration_count)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(warmup, 1, decay)
            optimizer.step()
        progress_bar.set_postfix(loss=loss.item(), refresh=False)


def make_v_prediction_loss(
    predict: Callable[[Tensor, Tensor, Batch], Tensor],
) -> Callable[[Batch], Tensor]:
    """Return the loss of `predict(noisy, timesteps, batch)` on Stable Diffusion's schedule."""
    from comfy.model_sampling import ModelSamplingDiscrete

    alpha_bars = 1 / (1 + ModelSamplingDiscrete().sigmas ** 2)

    def compute_loss(batch: Batch) -> Tensor:
        timesteps = torch.randint(len(alpha_bars), (len(batch.latents),))
        alpha_bar, noise = alpha_bars[timesteps].view(-1, 1, 1, 1), torch.randn_like(batch.latents)
        noisy = alpha_bar.sqrt() * batch.latents + (1 - alpha_bar).sqrt() * noise
        velocity = alpha_bar.sqrt() * noise - (1 - alpha_bar).sqrt() * batch.latents
        with torch.autocast("cpu", torch.bfloat16):
            prediction = predict(noisy, timesteps, batch)
        return F.mse_loss(prediction.float(), velocity)

    return compute_loss


def build_unet() -> nn.Module:
    from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel

    unet: nn.Module = UNetModel(**copy.deepcopy(TOY))
    initialize_parameters(unet, ("out_layers.3", "proj_out", "out.2"))
    return unet


def train_unet() -> dict[str, Tensor]:
    unet = build_unet()
    compute_loss = make_v_prediction_loss(lambda x, t, batch: unet(x, t, batch.prompts))
    optimize_network(unet, compute_loss, iteration_count=1400, samples_per_shape=8)
    return unet.state_dict(prefix=UNET_PREFIX)


def train_controlnet() -> dict[str, Tensor]:
    from comfy.cldm.cldm import ControlNet

    unet = build_unet().requires_grad_(False)
    weights = load_file(TOY_WEIGHTS / "toy_unet.safetensors")
    unet.load_state_dict({name.removeprefix(UNET_PREFIX): t for name, t in weights.items()})
    controlnet: nn.Module = ControlNet(**get_controlnet_arguments(copy.deepcopy(TOY)))
    initialize_parameters(controlnet, ("zero_convs", "middle_block_out"))
    controlnet.load_state_dict(unet.state_dict(), strict=False)

    def predict_velocity(noisy: Tensor, timesteps: Tensor, batch: Batch) -> Tensor:
        control = controlnet(noisy, batch.hints, timesteps, batch.prompts)
        return torch.as_tensor(unet(noisy, timesteps, batch.prompts, control=control))

    compute_loss = make_v_prediction_loss(predict_velocity)
    optimize_network(controlnet, compute_loss, iteration_count=400, samples_per_shape=4)
    return controlnet.state_dict()


def train_flux() -> dict[str, Tensor]:
    import comfy.model_management

    from .flux import build_flux_model

    comfy.model_management.in_training = True  # selects the differentiable RoPE implementation
    model = build_flux_model()
    flux: nn.Module = model.diffusion_model.requires_grad_()
    initialize_parameters(flux, ("mod.lin", "modulation", "final_layer"))

    def compute_loss(batch: Batch) -> Tensor:
        sigmas = model.model_sampling.sigma(torch.rand(len(batch.latents)))
        noise = torch.randn_like(batch.latents)
        noisy = batch.latents.lerp(noise, sigmas.view(-1, 1, 1, 1))
        # Flux adds its residuals in place, which would overwrite the saved activations.
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
            prediction = flux(noisy, sigmas, batch.prompts)
        return F.mse_loss(prediction, noise - batch.latents)

    # A transformer that has seen only whole objects draws one into every attention window.
    # Real training sets have close-ups.
    optimize_network(
        flux, compute_loss, iteration_count=2000, samples_per_shape=3, with_close_ups=True
    )
    return flux.state_dict()


TRAINERS = {"unet": train_unet, "controlnet": train_controlnet, "flux": train_flux}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("network", choices=TRAINERS)
    network = parser.parse_args().network
    import_comfyui()
    torch.manual_seed(0)
    weights = {name: tensor.half().contiguous() for name, tensor in TRAINERS[network]().items()}
    save_file(weights, TOY_WEIGHTS / f"toy_{network}.safetensors")


if __name__ == "__main__":
    main()
