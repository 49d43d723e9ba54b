"""The templates, the blueprint and the workflows of release 0.6.0, on the real frontend."""

import json
from itertools import combinations
from pathlib import Path

import pytest
from playwright.sync_api import expect

from testbed.browser import TIMEOUT_MILLISECONDS, open_template, run_workflow, set_vue_nodes
from testbed.comfyui import ROOT
from testbed.server import PACK_DIRECTORY_NAME

TEMPLATES = {
    path.stem: json.loads(path.read_text()) for path in sorted(ROOT.glob("workflows/*.json"))
}
RELEASED_WORKFLOWS = json.loads((Path(__file__).parent / "workflows-0.6.0.json").read_text())
MODEL_DIRECTORIES = {
    "CheckpointLoaderSimple": "checkpoints",
    "CLIPLoader": "text_encoders",
    "ControlNetLoader": "controlnet",
    "DualCLIPLoader": "text_encoders",
    "LoraLoader": "loras",
    "UNETLoader": "diffusion_models",
    "VAELoader": "vae",
}
TINY_NATIVE_SIZE = 64
MIN_ZOOM = 0.6  # Below 0.57 the canvas draws no text.

GET_PROMPT = "async () => (await app.graphToPrompt()).output"
GET_NODE_RECTANGLES = """() => [...document.querySelectorAll("[data-node-id].lg-node")]
    .map(node => ({id: node.dataset.nodeId, ...node.getBoundingClientRect().toJSON()}))"""


def use_tiny_models(prompt):
    """Select the tiny model files, a native size of 64 pixels and two steps."""
    file_names = " ".join(
        str(value) for node in prompt.values() for value in node["inputs"].values()
    )
    family = next(
        (name for name in ("flux", "qwen_image", "z_image") if name in file_names),
        "sdxl" if "xl_" in file_names else "sd15",
    )
    divisor = {"sd15": 8, "qwen_image": 1328 / TINY_NATIVE_SIZE}.get(family, 16)
    model_inputs = "ckpt_name", "unet_name", "lora_name", "control_net_name"
    overrides = dict.fromkeys(model_inputs, f"{family}.safetensors") | {
        "vae_name": "wan.safetensors" if family == "qwen_image" else "flux.safetensors",
        "native_width": TINY_NATIVE_SIZE,
        "native_height": TINY_NATIVE_SIZE,
        "steps": 2,
        "file": "example.mp4",
    }
    for node in prompt.values():
        inputs = node["inputs"]
        inputs.update({name: overrides[name] for name in inputs.keys() & overrides.keys()})
        if node["class_type"].endswith("CLIPLoader"):
            node.update(class_type="TinyCLIPLoader", inputs={})
        elif node["class_type"].endswith("LatentImage"):
            inputs.update({name: round(inputs[name] / divisor) for name in ("width", "height")})


def assert_loads_and_runs(page, server, name, workflow):
    """Saved widget values reach the inputs that the file names, and every output has files."""
    set_vue_nodes(page, False)
    open_template(page, name, workflow)
    prompt = page.evaluate(GET_PROMPT)
    for node in workflow["nodes"]:
        if node["type"] == "MarkdownNote" or node["mode"] != 0:
            continue
        values = [value for value in node.get("widgets_values") or [] if value != "fixed"]
        slots = [slot for slot in node["inputs"] if "widget" in slot and slot["name"] != "upload"]
        inputs = prompt[str(node["id"])]["inputs"]
        for slot, value in zip(slots, values, strict=False):
            if slot["link"] is None and node["type"] != "LoadVideo":
                assert inputs[slot["name"]] == value, (node["type"], slot["name"])

    history = run_workflow(page, server, use_tiny_models)
    *_, output_ids = history["prompt"]
    assert output_ids
    assert all(history["outputs"][node_id]["images"] for node_id in output_ids)


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_model_file_has_a_download_link(name):
    for node in TEMPLATES[name]["nodes"]:
        if node["type"].startswith("DTWSR"):
            continue  # Its weights are bundled.
        file_names = [value for value in node["widgets_values"] if ".safetensors" in str(value)]
        models = node["properties"].get("models", [])
        assert [model["name"] for model in models] == file_names
        for model in models:
            assert model["directory"] == MODEL_DIRECTORIES[node["type"]]
            assert model["url"].startswith(("https://huggingface.co/", "https://civitai.com/"))


def test_compare_uses_the_defaults_of_deep_shrink(server):
    node_type = "PatchModelAddDownscale"
    inputs = server.send_request(f"/object_info/{node_type}").json()[node_type]["input"]["required"]
    defaults = [
        options["default"] if "default" in options else options["options"][0]
        for name, (_, options) in inputs.items()
        if name != "model"
    ]
    [node] = (node for node in TEMPLATES["Compare methods"]["nodes"] if node["type"] == node_type)
    assert node["widgets_values"] == defaults


@pytest.mark.browser
def test_template_browser_lists_every_template_with_a_thumbnail(page, server):
    page.evaluate("() => { app.extensionManager.command.execute('Comfy.BrowseTemplates') }")
    dialog = page.get_by_role("dialog")
    dialog.get_by_text(PACK_DIRECTORY_NAME, exact=True).first.click()
    for name in TEMPLATES:
        dialog.get_by_text(name, exact=True).first.wait_for(state="attached")
        thumbnail = server.send_request(f"/api/workflow_templates/{PACK_DIRECTORY_NAME}/{name}.jpg")
        assert thumbnail.headers["Content-Type"] == "image/jpeg"
    page.keyboard.press("Escape")


@pytest.mark.browser
@pytest.mark.parametrize("name", TEMPLATES)
def test_template_opens_readable_and_runs(page, server, name):
    assert_loads_and_runs(page, server, name, TEMPLATES[name])
    assert page.evaluate("app.canvas.ds.scale") >= MIN_ZOOM
    if any("FouriScaleModelPatch" in node["type"] for node in TEMPLATES[name]["nodes"]):
        page.locator(".fouriscale-status", has_text="2x native").first.wait_for()


@pytest.mark.browser
@pytest.mark.parametrize("name", TEMPLATES)
def test_template_offers_downloads_without_overlaps_in_nodes_2(page, name):
    nodes = TEMPLATES[name]["nodes"]
    set_vue_nodes(page, True)
    open_template(page, name, TEMPLATES[name])
    active_nodes = [node for node in nodes if node["mode"] == 0]
    if model_count := sum(len(node["properties"].get("models", [])) for node in active_nodes):
        page.get_by_test_id("error-overlay-see-errors").dispatch_event("click")
        downloads = page.get_by_test_id("missing-model-download")
        expect(downloads).to_have_count(model_count, timeout=TIMEOUT_MILLISECONDS)
        page.get_by_label("Toggle properties panel").last.dispatch_event("click")
    page.wait_for_function(f"({GET_NODE_RECTANGLES})().length == {len(nodes)}")
    for a, b in combinations(page.evaluate(GET_NODE_RECTANGLES), 2):
        width = min(a["right"], b["right"]) - max(a["left"], b["left"])
        height = min(a["bottom"], b["bottom"]) - max(a["top"], b["top"])
        assert min(width, height) <= 0, f"nodes {a['id']} and {b['id']} overlap"


@pytest.mark.browser
@pytest.mark.parametrize("name", RELEASED_WORKFLOWS)
def test_released_workflow_keeps_its_values_and_runs(page, server, name):
    assert_loads_and_runs(page, server, name, RELEASED_WORKFLOWS[name])


@pytest.mark.browser
def test_blueprint_replaces_the_hires_stage(page, server):
    set_vue_nodes(page, False)
    open_template(page, "Blueprint", TEMPLATES["Hires with SDXL"])
    page.evaluate("""async () => {
        const findNode = type => app.graph.nodes.find(node => node.type == type);
        const sampler = findNode("FouriScaleHiresSampler");
        const [id] = Object.entries(await app.api.getGlobalSubgraphs())
            .find(([, entry]) => entry.name == "Hires Stage (FouriScale)");
        const {nodes, definitions} = JSON.parse(await app.api.getGlobalSubgraphData(id));
        const [stage] = app.canvas._deserializeItems({nodes, ...definitions}, {}).nodes.values();
        for (const name of ["model", "positive", "negative", "vae", "latent"]) {
            const link = sampler.getInputLink(sampler.findInputSlot(name));
            app.graph.getNodeById(link.origin_id).connect(link.origin_slot, stage, name);
        }
        stage.connect(0, findNode("SaveImage"), 0);
        stage.widgets.find(widget => widget.name == "scale").value = 1.5;
        app.graph.remove(findNode("VAEDecodeTiled"));
        app.graph.remove(sampler);
    }""")
    history = run_workflow(page, server, use_tiny_models)
    images = [image for output in history["outputs"].values() for image in output["images"]]
    [saved] = (image for image in images if image["type"] == "output")
    assert server.download_image(saved).size == (96, 96)
