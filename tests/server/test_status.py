"""Node statuses, read from the status route and from the real frontend after the job has ended."""

import json

import pytest

from testbed.browser import run_workflow, set_vue_nodes
from testbed.server import Graph, wait_until

LOADER_ID, PATCH_ID, PROMPT_ID = "1", "2", "3"
STATUS_TIMEOUT_SECONDS = 30

# {node id: text} of the statuses that are visible and lie wholly inside their node, at its bottom.
GET_VISIBLE_STATUSES = """() => Object.fromEntries(app.canvas.graph.nodes.flatMap(node => {
    const content = node.widgets?.find(w => w.name == "fouriscale_status")?.element.firstChild;
    if (!content?.checkVisibility() || content.scrollWidth > content.clientWidth) return [];
    const bottom = LiteGraph.vueNodesMode
        ? content.closest(`[data-node-id="${node.id}"]`)?.getBoundingClientRect().bottom
        : app.canvasPosToClientPos([0, node.pos[1] + node.size[1]])[1];
    const gap = bottom - content.getBoundingClientRect().bottom;
    return gap >= 0 && gap < 150 ? [[node.id, content.innerText]] : [];
}))"""
SET_WIDGET = """([id, name, value]) => {
    app.canvas.graph.getNodeById(id).widgets.find(w => w.name == name).value = value;
}"""
GET_SAVED_VALUES = """async () => {
    const {workflow, output} = await app.graphToPrompt();
    return JSON.stringify([workflow.nodes.map(node => node.widgets_values), output]);
}"""


def add_patch(graph):
    native_size = {"native_width": 64, "native_height": 64}
    return graph.add_node("FouriScaleModelPatch", model=(LOADER_ID, 0), mode="fast", **native_size)


def add_sampler(graph, width, model=(PATCH_ID, 0), latent=None, seed=0):
    """Add a sampler with a preview, and return the sampler's id."""
    latent = latent or graph.add_node("EmptyLatentImage", width=width, height=128, batch_size=1)[0]
    samples = graph.add_node(
        "KSampler",
        model=model,
        positive=(PROMPT_ID, 0),
        negative=(PROMPT_ID, 0),
        latent_image=latent,
        seed=seed,
        steps=2,
        cfg=1.0,
        sampler_name="euler",
        scheduler="normal",
        denoise=1.0,
    )[0]
    graph.add_node("PreviewImage", images=graph.add_node("ToyDecode", samples=samples)[0])
    return samples[0]


@pytest.fixture
def graph():
    graph = Graph()
    _, clip, _ = graph.add_node("CheckpointLoaderSimple", ckpt_name="sd15.safetensors")
    add_patch(graph)
    graph.add_node("CLIPTextEncode", clip=clip, text="")
    return graph


def run_and_get_statuses(server, graph):
    """Return {(node id, sampler id): text}, and the ids of the nodes that were cached."""
    history = server.run_job(graph)
    statuses = server.send_request(f"/api/fouriscale/status/{history['prompt'][1]}").json()
    texts = {(s["node_id"], s["sampler_id"]): "\n".join(s["lines"]) for s in statuses}
    return texts, dict(history["status"]["messages"])["execution_cached"]["nodes"]


def test_cached_patch_reports_under_its_current_id(server, graph):
    sampler_id = add_sampler(graph, 128)
    expected, _ = run_and_get_statuses(server, graph)
    assert "128x128" in expected[PATCH_ID, sampler_id]

    graph["20"] = graph.pop(PATCH_ID)
    graph[sampler_id]["inputs"]["model"] = ("20", 0)
    for seed, is_sampler_cached in (0, True), (1, False):
        graph[sampler_id]["inputs"]["seed"] = seed
        statuses, cached_ids = run_and_get_statuses(server, graph)
        assert "20" in cached_ids
        assert (sampler_id in cached_ids) == is_sampler_cached
        assert statuses == {("20", sampler_id): expected[PATCH_ID, sampler_id]}


def test_equal_patches_report_their_own_samplers(server, graph):
    first_id = add_sampler(graph, 128)
    second_patch = add_patch(graph)[0]
    model = graph.add_node("FreeU", model=second_patch, b1=1.1, b2=1.2, s1=0.9, s2=0.2)[0]
    second_id = add_sampler(graph, 128, model, latent=(first_id, 0))
    add_patch(graph)  # No sampler uses this one.
    statuses, _ = run_and_get_statuses(server, graph)
    assert statuses.keys() == {(PATCH_ID, first_id), (second_patch[0], second_id)}


def test_unknown_job_is_not_found(server):
    with pytest.raises(RuntimeError, match="404"):
        server.send_request("/api/fouriscale/status/unknown")


def open_graph(page, graph):
    page.evaluate(
        """async graph => {
            await app.extensionManager.command.execute("Comfy.NewBlankWorkflow");
            await app.loadApiJson(graph, "status");
            for (const node of app.graph.nodes) for (const widget of node.widgets ?? [])
                if (widget.name == "control_after_generate") widget.value = "fixed";
        }""",
        json.loads(json.dumps(graph)),
    )
    page.wait_for_function("app.extensionManager.workflow.activeWorkflow.path.includes('status')")
    fit_view(page)


def fit_view(page):
    page.evaluate("""() => {
        const node = app.canvas.graph.nodes.find(node => node.type == "FouriScaleModelPatch");
        app.canvas.ds.scale = 1;
        app.canvas.centerOnNode(node);
    }""")


def expect_status(page, *fragments, excluded="\0", node_id=PATCH_ID):
    """Wait until `node_id` alone shows a status, with all `fragments`. Without any: no status."""

    def is_shown():
        statuses = page.evaluate(GET_VISIBLE_STATUSES)
        if not fragments:
            return not statuses and not page.locator(".fouriscale-status:visible").count()
        text = statuses.get(node_id, "")
        return len(statuses) == 1 and excluded not in text and all(f in text for f in fragments)

    wait_until(is_shown, STATUS_TIMEOUT_SECONDS, f"the status {fragments} on node {node_id}")


@pytest.mark.browser
@pytest.mark.parametrize("vue_nodes", [False, True], ids=["classic", "nodes-2.0"])
def test_status_stays_on_the_node_until_it_is_outdated(page, server, graph, vue_nodes):
    first_id, second_id = add_sampler(graph, 128), add_sampler(graph, 192)
    title = "<b>Sampler</b> <img src=x>"
    graph[first_id]["_meta"] = {"title": title}
    set_vue_nodes(page, vue_nodes)
    open_graph(page, graph)
    saved_values = page.evaluate(GET_SAVED_VALUES)
    first, second = (f"{title} #{first_id}", "128x128"), (f"KSampler #{second_id}", "192x128")

    run_workflow(page, server)
    expect_status(page, *first, *second)
    assert page.evaluate(GET_SAVED_VALUES) == saved_values

    # One sampler runs at a new size. The other sampler and the patch are cached.
    latent_id = graph[second_id]["inputs"]["latent_image"][0]
    page.evaluate(SET_WIDGET, [latent_id, "width", 256])
    run_workflow(page, server)
    expect_status(page, *first, "256x128", excluded="192x128")

    # Another tab with the same node ids has its own status.
    first_tab = page.evaluate_handle("app.extensionManager.workflow.activeWorkflow")
    page.evaluate("() => app.extensionManager.command.execute('Comfy.DuplicateWorkflow')")
    fit_view(page)
    expect_status(page)
    page.evaluate(SET_WIDGET, [latent_id, "width", 192])
    run_workflow(page, server)
    expect_status(page, *first, *second)
    page.evaluate("tab => app.loadGraphData(tab.activeState, true, true, tab)", first_tab)
    fit_view(page)
    expect_status(page, *first, "256x128", excluded="192x128")

    # Undoing the deletion of the node restores its status.
    page.evaluate(f"""async () => {{
        const {{changeTracker}} = app.extensionManager.workflow.activeWorkflow;
        app.graph.remove(app.graph.getNodeById("{PATCH_ID}"));
        changeTracker.captureCanvasState();
        await changeTracker.undo();
    }}""")
    expect_status(page, *first, "256x128")

    page.evaluate(f"app.graph.getNodeById('{PATCH_ID}').mode = 4")  # Bypass.
    run_workflow(page, server)
    expect_status(page)

    # Inside a subgraph, the node has a new id and its MODEL comes from the cache.
    inner_id = page.evaluate(f"""() => {{
        const patch = app.graph.getNodeById("{PATCH_ID}");
        patch.mode = 0;
        const {{subgraph, node}} = app.graph.convertToSubgraph(new Set([patch]));
        app.canvas.openSubgraph(subgraph, node);
        return String(subgraph.nodes[0].id);
    }}""")
    run_workflow(page, server)
    fit_view(page)
    expect_status(page, *first, "256x128", node_id=inner_id)
