"""A ComfyUI server on 127.0.0.1 with its own base directory, and a client for its HTTP API."""

from __future__ import annotations

import io
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import requests
from PIL import Image

from .comfyui import ROOT, get_comfyui_directory

PACK_DIRECTORY_NAME = "FouriScale-DTWSR"
IGNORE_PATTERNS = ".*", "__pycache__", "output", "runs", "tests", "upscaled"
STARTUP_TIMEOUT_SECONDS = 300
JOB_TIMEOUT_SECONDS = 600
REQUEST_TIMEOUT_SECONDS = 60
POLL_INTERVAL_SECONDS = 0.2
LOG_TAIL_LENGTH = 3000
MAX_OUTPUT_COUNT = 3

Link = tuple[str, int]  # (node id, output index)
T = TypeVar("T")


class Graph(dict[str, Any]):
    """A workflow in the API format."""

    def add_node(self, class_type: str, /, **inputs: Any) -> list[Link]:
        """Append a node, and return links to its first `MAX_OUTPUT_COUNT` outputs."""
        node_id = str(len(self) + 1)
        self[node_id] = {"class_type": class_type, "inputs": inputs}
        return [(node_id, index) for index in range(MAX_OUTPUT_COUNT)]


@dataclass(frozen=True)
class Server:
    url: str
    log_path: Path

    def send_request(self, path: str, body: Any = None, **query: str) -> requests.Response:
        """GET `path`, or POST `body` to it as JSON. Raises RuntimeError on an HTTP error."""
        with requests.Session() as session:
            session.trust_env = False  # A proxy from the environment cannot reach the loopback.
            method = "GET" if body is None else "POST"
            response = session.request(
                method, self.url + path, params=query, json=body, timeout=REQUEST_TIMEOUT_SECONDS
            )
        if not response.ok:
            raise RuntimeError(f"{method} {path} returned {response.status_code}: {response.text}")
        return response

    def run_job(self, graph: Graph, timeout_seconds: float = JOB_TIMEOUT_SECONDS) -> dict[str, Any]:
        """Queue `graph`, and return its history entry as `wait_for_job` does."""
        job_id = self.send_request("/prompt", {"prompt": graph}).json()["prompt_id"]
        return self.wait_for_job(job_id, timeout_seconds)

    def wait_for_job(
        self, job_id: str, timeout_seconds: float = JOB_TIMEOUT_SECONDS
    ) -> dict[str, Any]:
        """Return the job's history entry once it has finished.

        Raises:
            RuntimeError: A node failed.
            TimeoutError: The job did not finish within `timeout_seconds`.
        """
        history: dict[str, Any] = wait_until(
            lambda: self.send_request(f"/history/{job_id}").json().get(job_id),
            timeout_seconds,
            f"job {job_id}",
        )
        if history["status"]["status_str"] != "success":
            _, error = history["status"]["messages"][-1]
            raise RuntimeError(f"{error['node_type']}: {error.get('exception_message')}")
        return history

    def generate_images(
        self, graph: Graph, timeout_seconds: float = JOB_TIMEOUT_SECONDS
    ) -> list[Image.Image]:
        """Run `graph`, and return the images that it saves or previews, in node order."""
        outputs = self.run_job(graph, timeout_seconds)["outputs"]
        return [
            self.download_image(file)
            for node_id in graph
            for file in outputs.get(node_id, {}).get("images", ())
        ]

    def download_image(self, file: dict[str, str]) -> Image.Image:
        """Fetch the image that an entry of a node's `images` output names."""
        return Image.open(io.BytesIO(self.send_request("/view", **file).content))


def wait_until(get_result: Callable[[], T | None], timeout_seconds: float, description: str) -> T:
    """Poll `get_result` and return its first truthy value. Raises TimeoutError at the deadline."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := get_result()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Timed out after {timeout_seconds:g} s waiting for {description}.")
        time.sleep(POLL_INTERVAL_SECONDS)
    return result


@contextmanager
def start_server(base_directory: Path, *options: str) -> Iterator[Server]:
    """Install this checkout and the testbed as node packs in `base_directory`, and run ComfyUI.

    Raises:
        RuntimeError: ComfyUI exited during startup. The message holds the end of its log.
        TimeoutError: It did not respond within `STARTUP_TIMEOUT_SECONDS`.
    """
    pack_directory = base_directory / "custom_nodes" / PACK_DIRECTORY_NAME
    shutil.copytree(ROOT, pack_directory, ignore=shutil.ignore_patterns(*IGNORE_PATTERNS))
    shutil.move(pack_directory / "testbed", pack_directory.parent)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = Server(f"http://127.0.0.1:{port}", base_directory / "server.log")
    command = [sys.executable, "-B", str(get_comfyui_directory() / "main.py"), *options]
    command += ["--listen", "127.0.0.1", "--port", str(port), "--disable-auto-launch"]
    command += ["--base-directory", str(base_directory), "--database-url", "sqlite:///:memory:"]
    command += ["--disable-api-nodes"]  # 0.50.0 takes it as an alias of --offline.
    with (
        server.log_path.open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, cwd=base_directory) as process,
    ):
        try:
            wait_until(
                lambda: _is_ready(server, process),
                STARTUP_TIMEOUT_SECONDS,
                f"ComfyUI to start (log: {server.log_path})",
            )
            yield server
        finally:
            process.kill()


def _is_ready(server: Server, process: subprocess.Popen[bytes]) -> bool:
    if process.poll() is not None:
        log_tail = server.log_path.read_text()[-LOG_TAIL_LENGTH:]
        raise RuntimeError(f"ComfyUI exited with code {process.returncode}:\n{log_tail}")
    try:
        server.send_request("/system_stats")
    except requests.ConnectionError:
        return False
    return True
