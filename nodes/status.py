"""Status text that a node reports, for the log and for `web/status.js`.

A MODEL patch acts when a sampler runs, often jobs after the patch node itself ran. By then
ComfyUI's cache may serve that MODEL for a node with another id, or skip the sampler. Statuses are
therefore stored like cached outputs, by node signature, and matched to a job's nodes on request.
"""

from __future__ import annotations

import logging
import sys
from dataclasses import dataclass
from typing import Any

from aiohttp import web
from comfy_execution.progress import get_progress_state
from comfy_execution.utils import get_executing_context

from .prompt_graph import PromptGraph

STATUS_EVENT = "fouriscale.status"
STATUS_ROUTE = "/fouriscale/status/{job_id}"
MAX_RECORD_COUNT = 1000
MAX_LINE_COUNT = 12


@dataclass(frozen=True)
class StatusRecord:
    """The lines that one node reported while one sampler executed."""

    job_id: str
    lines: tuple[str, ...] = ()

    def add_line(self, text: str, replaces: str | None = None) -> StatusRecord:
        lines = [text if line == replaces else line for line in self.lines]
        return StatusRecord(self.job_id, tuple(dict.fromkeys([*lines, text])))

    def format_lines(self) -> list[str]:
        """Return at most `MAX_LINE_COUNT` lines."""
        if len(self.lines) <= MAX_LINE_COUNT:
            return list(self.lines)
        visible = self.lines[: MAX_LINE_COUNT - 1]
        return [*visible, f"{len(self.lines) - len(visible)} more lines are in the log."]


# Keyed by (signature of the executing node, signature of the reporting node), oldest first.
_records: dict[tuple[str, str], StatusRecord] = {}


@dataclass(frozen=True)
class StatusReporter:
    """Reports for one node. It holds no node id and no state, so a cached MODEL can keep it."""

    node_signature: str | None = None  # None: write to the log only.

    @classmethod
    def for_current_node(cls) -> StatusReporter:
        """Return a reporter for the node whose `execute` is running."""
        execution = _get_current_execution()
        return cls(execution.node_signature if execution else None)

    def report(self, text: str, replaces: str | None = None) -> None:
        """Log `text`, and show it on the node under the name of the sampler that is executing.

        Args:
            text: One line of plain text. Equal lines from one execution are shown once.
            replaces: An earlier line from this execution that `text` supersedes.
        """
        logging.info("FouriScale: %s", text)
        if self.node_signature is None or not (execution := _get_current_execution()):
            return
        key = execution.node_signature, self.node_signature
        record = _records.get(key)
        if record is None or record.job_id != execution.job_id:
            record = StatusRecord(execution.job_id)
        _records[key] = record.add_line(text, replaces)
        if len(_records) > MAX_RECORD_COUNT:
            del _records[next(iter(_records))]
        _get_server().send_sync(STATUS_EVENT, {"prompt_id": execution.job_id})


def register_status_route() -> None:
    """Serve `get_statuses` at `STATUS_ROUTE`. Does nothing without a server."""

    async def handle_request(request: web.Request) -> web.Response:
        graph = _find_job_graph(request.match_info["job_id"])
        if graph is None:
            raise web.HTTPNotFound(text="No running or finished job has this id.")
        return web.json_response(get_statuses(graph))

    if server := _get_server():
        server.routes.get(STATUS_ROUTE)(handle_request)


def get_statuses(graph: PromptGraph) -> list[dict[str, Any]]:
    """Return one entry for each pair of a reporting node and a sampler in `graph`."""
    statuses = []
    records = _records.copy()  # The worker thread may write to it.
    sampler_signatures = {sampler for sampler, node in records if sampler != node}
    for (sampler_signature, node_signature), record in records.items():
        for sampler_id in graph.find_nodes(sampler_signature):
            # A second pass also descends from the first pass's patch, through the latent.
            node_id = graph.find_ancestor(sampler_id, node_signature, sampler_signatures)
            if node_id is not None:
                statuses.append(
                    {
                        "node_id": node_id,
                        "node_type": graph.nodes[node_id]["class_type"],
                        "sampler_id": sampler_id,
                        "sampler_title": graph.get_title(sampler_id),
                        "lines": record.format_lines(),
                    }
                )
    return statuses


@dataclass(frozen=True)
class NodeExecution:
    job_id: str
    node_signature: str


def _get_current_execution() -> NodeExecution | None:
    context = get_executing_context()
    if context is None or (graph := _find_job_graph(context.prompt_id)) is None:
        return None
    # A node that another node created by expansion counts as its parent.
    node_id = get_progress_state().dynprompt.get_display_node_id(context.node_id)
    return NodeExecution(context.prompt_id, graph.get_signature(node_id))


def _find_job_graph(job_id: str) -> PromptGraph | None:
    """Return the graph of a running or finished job, as it was queued."""
    if not (server := _get_server()):
        return None
    # A job moves from the running list to the history, so they are read in that order.
    running_jobs, _ = server.prompt_queue.get_current_queue_volatile()
    history = server.prompt_queue.get_history(job_id, map_function=lambda entry: entry["prompt"])
    for _, candidate_id, prompt, *_ in *running_jobs, *history.values():
        if candidate_id == job_id:
            return PromptGraph(prompt)
    return None


def _get_server() -> Any:
    """Return ComfyUI's PromptServer, or None in a script that runs nodes without one."""
    server_class = getattr(sys.modules.get("server"), "PromptServer", None)
    return getattr(server_class, "instance", None)
