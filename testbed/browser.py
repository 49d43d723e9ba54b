"""ComfyUI's real frontend in headless Chromium."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from playwright.sync_api import Page, Route, sync_playwright

from .server import Server

TIMEOUT_MILLISECONDS = 120_000
OFFLINE_ARGUMENTS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
]
SETTINGS = {
    "Comfy.TutorialCompleted": True,
    "Comfy.VueNodes.Enabled": False,
    "Comfy.Minimap.Visible": False,
    "Comfy.Appearance.DisableAnimations": True,
    "Comfy.Workflow.Persist": False,
    "LiteGraph.Canvas.MaximumFps": 10,  # Chromium renders on the CPU that the server needs.
}


@contextmanager
def open_frontend(server: Server) -> Iterator[Page]:
    """Yield a 1600x1000 page with the frontend loaded. Requests to other origins are aborted.

    Uses the browser at `CHROMIUM` or on the PATH, or else downloads Playwright's.
    """
    executable = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    if not executable:
        subprocess.run([sys.executable, "-m", "playwright", "install", "chromium"], check=True)
    server.send_request("/settings", SETTINGS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=OFFLINE_ARGUMENTS)
        page = browser.new_page(viewport={"width": 1600, "height": 1000}, reduced_motion="reduce")
        page.set_default_timeout(TIMEOUT_MILLISECONDS)
        page.route(lambda url: not url.startswith(server.url), lambda route: route.abort())
        page.goto(server.url)
        page.wait_for_function(
            "window.app?.extensionManager?.workflow.activeWorkflow && !app.extensionManager.spinner"
        )
        yield page
        browser.close()


def set_vue_nodes(page: Page, enabled: bool) -> None:
    """Switch between Nodes 2.0 and the classic canvas."""
    page.evaluate(
        "enabled => app.extensionManager.setting.set('Comfy.VueNodes.Enabled', enabled)", enabled
    )


def open_template(page: Page, name: str, workflow: dict[str, Any]) -> None:
    """Open `workflow` in a new tab, with the call that the template browser makes."""
    page.evaluate(
        """async ([name, workflow]) => {
            await app.loadGraphData(workflow, true, true, name, {openSource: "template"});
        }""",
        [name, workflow],
    )


def run_workflow(
    page: Page, server: Server, edit_prompt: Callable[[dict[str, Any]], None] | None = None
) -> dict[str, Any]:
    """Queue the active workflow as the Run button does, and return its history entry.

    Args:
        page: The frontend.
        server: The server that it is connected to.
        edit_prompt: Modifies the API-format workflow in place, between the frontend and the server.

    Raises:
        RuntimeError: ComfyUI rejected the workflow or one of its outputs, or a node failed.
    """

    def forward_request(route: Route) -> None:
        body = json.loads(route.request.post_data or "")
        if edit_prompt:
            edit_prompt(body["prompt"])
        route.continue_(post_data=body)

    url = f"{server.url}/api/prompt"
    page.route(url, forward_request, times=1)
    with page.expect_response(url) as response:
        page.evaluate("() => { app.queuePrompt(0) }")
    result = response.value.json()
    if "error" in result or result["node_errors"]:
        raise RuntimeError(f"ComfyUI rejected the workflow: {result}")
    return server.wait_for_job(result["prompt_id"])
