"""The post-CFG function that guides a sampler's low frequencies toward a reference latent."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from comfy.utils import pack_latents, repeat_to_batch_size, unpack_latents
from torch import Tensor

from ..cores import fouriscale

PACKED_NDIM = 3


def add_latent_guide(
    model: Any,
    reference: Tensor,
    low_pass: fouriscale.LowPass,
    get_weight: Callable[[float, Any], float],
) -> Any:
    """Return a clone of the MODEL `model` that blends `reference` into each denoised estimate.

    Args:
        reference: An image or video latent in the VAE's scale, of any size. A smaller batch than
            the sampler's is repeated.
        low_pass: Selects the band that is blended.
        get_weight: Maps a step's sigma and the model's `model_sampling` to a weight in 0..1.
    """

    def apply_guidance(args: dict[str, Any]) -> Tensor:
        denoised: Tensor = args["denoised"]
        # The sampled model has the object patches of later nodes too.
        sampled_model = args["model"]
        weight = get_weight(float(args["sigma"].max()), sampled_model.model_sampling)
        if weight == 0:
            return denoised
        references = repeat_to_batch_size(reference, len(denoised)).to(denoised.device)
        references = sampled_model.latent_format.process_in(references)
        if denoised.ndim != PACKED_NDIM:
            return fouriscale.blend_low_frequencies(denoised, references, weight, low_pass)
        # ComfyUI samples video with audio as one flat tensor (B, 1, N).
        shapes = args["cond"][0]["model_conds"]["latent_shapes"].cond
        video, *other_streams = unpack_latents(denoised, shapes)
        video = fouriscale.blend_low_frequencies(video, references, weight, low_pass)
        packed: Tensor = pack_latents([video, *other_streams])[0]
        return packed

    guided = model.clone()
    guided.set_model_sampler_post_cfg_function(apply_guidance)
    return guided
