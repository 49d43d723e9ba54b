"""FouriScaleWindowAttention on the real server, at the model's real native size."""

import numpy as np
import pytest

from testbed.server import Graph


@pytest.mark.parametrize(
    ("width", "height", "window"), [(1920, 1088, "1024x1024"), (4096, 832, "1024x832")]
)
def test_flux_with_lora_controlnet_and_reference_runs_at_the_exact_size(
    server, width, height, window
):
    graph, name = Graph(), "flux.safetensors"

    def add_node(class_type, **inputs):
        return graph.add_node(class_type, **inputs)[0]

    model = add_node("UNETLoader", unet_name=name, weight_dtype="default")
    model = add_node("LoraLoaderModelOnly", model=model, lora_name=name, strength_model=1.0)
    image = add_node("LoadImage", image="example.png")
    conditioning = add_node(
        "ReferenceLatent",
        conditioning=add_node("CLIPTextEncode", clip=add_node("TinyCLIPLoader"), text="a fox"),
        latent=add_node("VAEEncode", pixels=image, vae=add_node("VAELoader", vae_name=name)),
    )
    conditioning = add_node(
        "ControlNetApplyAdvanced",
        positive=conditioning,
        negative=conditioning,
        control_net=add_node("ControlNetLoader", control_net_name=name),
        image=image,
        strength=1.0,
        start_percent=0.0,
        end_percent=1.0,
    )
    settings = {"seed": 0, "steps": 1, "cfg": 1.0, "denoise": 1.0, "sampler_name": "euler"}
    latent = add_node(
        "KSampler",
        model=add_node("FouriScaleWindowAttention", model=model, native_width=0, native_height=0),
        positive=conditioning,
        negative=conditioning,
        latent_image=add_node("EmptyLatentImage", width=width, height=height, batch_size=1),
        scheduler="simple",
        **settings,
    )
    add_node("PreviewImage", images=add_node("ToyDecode", samples=latent))
    [result] = server.generate_images(graph)
    assert result.size == (width, height)
    assert np.asarray(result).std() > 1
    status = f"FouriScale: Flux, {width}x{height}: attention in windows of {window}"
    assert status in server.log_path.read_text()
