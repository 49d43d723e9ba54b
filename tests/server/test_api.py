"""The pack in a real server, through its HTTP API."""

import numpy as np
import pytest

from testbed.server import PACK_DIRECTORY_NAME, Graph

# Saved workflows depend on these names and on their order. Only ever append.
PUBLIC_INPUTS = {
    "FouriScaleModelPatch": "model mode native_width native_height schedule blocks mask_floor "
    "start_above patch_controlnet",
    "FouriScaleScheduler": "hold_until end_at measure curve early_guidance",
    "FouriScaleDraftGuide": "model draft strength hold_until end_at coarseness",
    "FouriScaleHiresSampler": "model positive negative vae latent scale seed steps cfg "
    "sampler_name scheduler denoise upscale_model guide_strength",
    "FouriScaleWindowAttention": "model native_width native_height",
    "LowPassMaskPreview": "family width height progress schedule image",
    "DTWSRUpscale": "image model_name scale detail seed wrap mask tile width height wrap_axis",
    "DTWSRModelLoader": "model_name detail seed",
}
PUBLIC_OUTPUTS = {
    "FouriScaleModelPatch": ["MODEL"],
    "FouriScaleScheduler": ["FOURISCALE_SCHEDULE"],
    "FouriScaleDraftGuide": ["MODEL"],
    "FouriScaleHiresSampler": ["LATENT"],
    "FouriScaleWindowAttention": ["MODEL"],
    "LowPassMaskPreview": ["IMAGE", "MASK"],
    "DTWSRUpscale": ["IMAGE", "MASK"],
    "DTWSRModelLoader": ["UPSCALE_MODEL"],
}


@pytest.fixture(scope="module")
def node_infos(server):
    all_infos = server.send_request("/object_info").json()
    return {
        name: info
        for name, info in all_infos.items()
        if info["python_module"].endswith(PACK_DIRECTORY_NAME)
    }


def test_ids_inputs_and_outputs_are_pinned(node_infos):
    orders = {name: info["input_order"] for name, info in node_infos.items()}
    inputs = {name: " ".join(o["required"] + o.get("optional", [])) for name, o in orders.items()}
    assert inputs == PUBLIC_INPUTS
    assert {name: info["output"] for name, info in node_infos.items()} == PUBLIC_OUTPUTS


@pytest.mark.parametrize("node", PUBLIC_INPUTS)
def test_every_input_has_a_tooltip_and_is_documented(server, node_infos, node):
    inputs = node_infos[node]["input"]["required"] | node_infos[node]["input"].get("optional", {})
    page = server.send_request(f"/extensions/{PACK_DIRECTORY_NAME}/docs/{node}.md").text
    for name, (_, options) in inputs.items():
        assert options["tooltip"]
        assert f"`{name}`" in page


def test_graph_with_lora_patch_controlnet_and_upscale_runs(server):
    graph, name = Graph(), "sd15.safetensors"
    model, clip, vae = graph.add_node("CheckpointLoaderSimple", ckpt_name=name)
    strengths = {"strength_model": 1.0, "strength_clip": 1.0}
    model, clip, _ = graph.add_node(
        "LoraLoader", model=model, clip=clip, lora_name=name, **strengths
    )
    native = {"native_width": 64, "native_height": 64}
    model = graph.add_node("FouriScaleModelPatch", model=model, mode="faithful", **native)[0]
    positive, negative, _ = graph.add_node(
        "ControlNetApplyAdvanced",
        positive=graph.add_node("CLIPTextEncode", clip=clip, text="a fox")[0],
        negative=graph.add_node("CLIPTextEncode", clip=clip, text="")[0],
        control_net=graph.add_node("ControlNetLoader", control_net_name=name)[0],
        image=graph.add_node("LoadImage", image="example.png")[0],
        strength=1.0,
        start_percent=0.0,
        end_percent=1.0,
    )
    settings = {"seed": 0, "steps": 3, "cfg": 4.0, "denoise": 1.0, "sampler_name": "euler"}
    latent = graph.add_node(
        "KSampler",
        model=model,
        positive=positive,
        negative=negative,
        latent_image=graph.add_node("EmptyLatentImage", width=128, height=96, batch_size=1)[0],
        scheduler="normal",
        **settings,
    )[0]
    image = graph.add_node("VAEDecode", samples=latent, vae=vae)[0]
    settings = {"model_name": "auto", "scale": 2.0, "detail": 1.0, "seed": 0, "wrap": False}
    graph.add_node(
        "PreviewImage", images=graph.add_node("DTWSRUpscale", image=image, **settings)[0]
    )
    [result] = server.generate_images(graph)
    assert result.size == (256, 192)
    assert np.asarray(result).std() > 1
    log = server.log_path.read_text()
    assert log.count("FouriScale: SD1.5, 128x96, 2x native: full effect for step 1") == 1
    assert "could not be applied" not in log
    assert "lora key not loaded" not in log
