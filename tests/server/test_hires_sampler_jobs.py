"""FouriScaleHiresSampler in a real server, with the stock loaders and tiny models."""

import pytest
import safetensors.torch
import torch
from spandrel.architectures.Compact import Compact

from testbed.seeded_tensors import make_weights
from testbed.server import Graph

SAMPLER_INPUTS = {"seed": 1, "sampler_name": "euler", "scheduler": "simple"}
VAE_NAMES = {"flux": "flux", "z_image": "flux", "qwen_image": "wan"}


class HiresWorkflow:
    """A graph of a first pass and the cascade. Its methods insert nodes before the samplers."""

    def __init__(self, family):
        self.graph, self.file_name = Graph(), f"{family}.safetensors"
        add_node = self.graph.add_node
        if family in VAE_NAMES:
            self.model = add_node("UNETLoader", unet_name=self.file_name, weight_dtype="default")[0]
            self.vae = add_node("VAELoader", vae_name=f"{VAE_NAMES[family]}.safetensors")[0]
            clip = add_node("TinyCLIPLoader")[0]
        else:
            self.model, clip, self.vae = add_node(
                "CheckpointLoaderSimple", ckpt_name=self.file_name
            )
        self.positive = add_node("CLIPTextEncode", clip=clip, text="a fox")[0]
        self.negative = add_node("CLIPTextEncode", clip=clip, text="")[0]

    def add_lora(self):
        self.model = self.graph.add_node(
            "LoraLoaderModelOnly", model=self.model, lora_name=self.file_name, strength_model=1.0
        )[0]

    def add_controlnet(self):
        self.positive, self.negative, _ = self.graph.add_node(
            "ControlNetApplyAdvanced",
            positive=self.positive,
            negative=self.negative,
            control_net=self.graph.add_node("ControlNetLoader", control_net_name=self.file_name)[0],
            image=self.graph.add_node("LoadImage", image="example.png")[0],
            strength=1.0,
            start_percent=0.0,
            end_percent=1.0,
        )

    def add_reference_image(self):
        self.positive = self.graph.add_node(
            "ReferenceLatent", conditioning=self.positive, latent=self.encode_example()
        )[0]

    def encode_example(self):
        image = self.graph.add_node("LoadImage", image="example.png")[0]
        return self.graph.add_node("VAEEncode", pixels=image, vae=self.vae)[0]

    def make_empty_latent(self, width, height, batch_size=1):
        return self.graph.add_node(
            "EmptyLatentImage", width=width, height=height, batch_size=batch_size
        )[0]

    def sample_draft(self, width, height, batch_size=1):
        return self.graph.add_node(
            "KSampler",
            model=self.model,
            positive=self.positive,
            negative=self.negative,
            latent_image=self.make_empty_latent(width, height, batch_size),
            **SAMPLER_INPUTS | {"steps": 1, "cfg": 1.0, "denoise": 1.0},
        )[0]

    def run_cascade(self, server, latent, native_size=64, **inputs):
        """Return the samples that the server saves."""
        native = {"native_width": native_size, "native_height": native_size}
        result = self.graph.add_node(
            "FouriScaleHiresSampler",
            model=self.graph.add_node("FouriScaleWindowAttention", model=self.model, **native)[0],
            positive=self.positive,
            negative=self.negative,
            vae=self.vae,
            latent=latent,
            **SAMPLER_INPUTS | {"scale": 2.0, "steps": 1, "cfg": 1.0, "denoise": 0.4} | inputs,
        )[0]
        node_id, _ = self.graph.add_node("SaveLatent", samples=result, filename_prefix="hires")[0]
        [file] = server.run_job(self.graph)["outputs"][node_id]["latents"]
        saved = safetensors.torch.load(server.send_request("/view", **file).content)
        assert saved["latent_tensor"].isfinite().all()
        return saved["latent_tensor"]


@pytest.mark.parametrize(
    ("family", "inputs", "expected_shape"),
    [
        ("sdxl", {"scale": 1.5, "cfg": 7.0}, (2, 4, 9, 15)),
        ("z_image", {"scale": 1.5, "steps": 4}, (2, 16, 9, 15)),
        ("qwen_image", {"scale": 3.0, "cfg": 2.5}, (2, 16, 1, 18, 30)),
    ],
)
def test_batch_is_enlarged_to_the_exact_size(server, family, inputs, expected_shape):
    workflow = HiresWorkflow(family)
    samples = workflow.run_cascade(server, workflow.sample_draft(80, 48, 2), **inputs)
    assert samples.shape == expected_shape
    assert not torch.allclose(samples[0], samples[1])


@pytest.mark.slow
def test_large_image_with_an_upscale_model(server):
    width, height = 1920, 1088
    directory = server.log_path.parent / "models/upscale_models"
    directory.mkdir(exist_ok=True)
    weights = make_weights(Compact(num_feat=4, num_conv=1, upscale=2))
    safetensors.torch.save_file(weights, directory / "compact.safetensors")
    workflow = HiresWorkflow("qwen_image")
    loader = workflow.graph.add_node("UpscaleModelLoader", model_name="compact.safetensors")
    draft = workflow.sample_draft(width // 2, height // 2)
    samples = workflow.run_cascade(server, draft, native_size=512, upscale_model=loader[0])
    assert samples.shape == (1, 16, 1, height // 8, width // 8)
    assert f"{width}x{height}: attention in windows of 512x512" in server.log_path.read_text()


@pytest.mark.parametrize(
    ("family", "additions"),
    [
        ("sd15", [HiresWorkflow.add_lora, HiresWorkflow.add_controlnet]),
        (
            "flux",
            [
                HiresWorkflow.add_lora,
                HiresWorkflow.add_controlnet,
                HiresWorkflow.add_reference_image,
            ],
        ),
        ("qwen_image", [HiresWorkflow.add_reference_image]),
    ],
)
def test_lora_controlnet_and_reference_image_each_change_the_result(server, family, additions):
    def run_with(*selected_additions):
        workflow = HiresWorkflow(family)
        for add_nodes in selected_additions:
            add_nodes(workflow)
        return workflow.run_cascade(server, workflow.encode_example(), scale=1.5)

    baseline = run_with()
    assert baseline.shape[-2:] == (12, 18)
    for addition in additions:
        assert not torch.allclose(run_with(addition), baseline, atol=1e-3), addition.__name__


def test_empty_latent_is_rejected_with_the_remedy(server):
    workflow = HiresWorkflow("flux")
    with pytest.raises(RuntimeError, match=r"HiresSampler: latent is empty.*with KSampler first"):
        workflow.run_cascade(server, workflow.make_empty_latent(2048, 2048))
