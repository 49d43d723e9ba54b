// Shows the statuses of nodes/status.py on their nodes. Each workflow tab shows those of its last
// job. The frontend's own progress text cannot be used: it is cleared when a job ends.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const WIDGET_NAME = "fouriscale_status";
const WIDGET_MARGIN = 10;

/** Job id -> {workflow, isStarted}, until both are known. They can arrive in either order. */
const pendingJobs = new Map();
/** Workflow tab -> {id, statuses} of the last job that it queued and that has started. */
const lastJobs = new WeakMap();
/** Requests run one at a time, so that an older response cannot overwrite a newer one. */
let lastRequest = Promise.resolve();

function getWorkflowStore() {
  return app.extensionManager.workflow;
}

function updatePendingJob(id, fields) {
  const job = { ...pendingJobs.get(id), ...fields };
  pendingJobs.set(id, job);
  if (job.workflow && job.isStarted) {
    pendingJobs.delete(id);
    lastJobs.set(job.workflow, { id, statuses: [] });
    requestStatuses(id);
  }
}

function requestStatuses(jobId) {
  const jobs = getWorkflowStore().openWorkflows.map((workflow) => lastJobs.get(workflow));
  const job = jobs.find((candidate) => candidate?.id === jobId);
  if (!job || job.isRequestQueued) return;
  job.isRequestQueued = true;
  lastRequest = lastRequest
    .then(async () => {
      job.isRequestQueued = false;
      const response = await api.fetchApi(`/fouriscale/status/${encodeURIComponent(jobId)}`);
      if (response.ok) job.statuses = await response.json();
      renderStatuses();
    })
    .catch(console.error);
}

/** Resolves an execution id: "7" in the root graph, or "12:7" inside subgraph node 12. */
function findNode(executionId) {
  let graph = app.rootGraph;
  let node;
  for (const id of executionId.split(":")) {
    node = graph?.getNodeById(id);
    graph = node?.subgraph;
  }
  return node;
}

function renderStatuses() {
  const statuses = lastJobs.get(getWorkflowStore().activeWorkflow)?.statuses ?? [];
  // All instances of a subgraph share its nodes, so several execution ids can name one node.
  const statusesByNode = Map.groupBy(statuses, (status) => {
    const node = findNode(status.node_id);
    return node?.type === status.node_type ? node : undefined;
  });
  for (const graph of [app.rootGraph, ...app.rootGraph.subgraphs.values()]) {
    for (const node of graph.nodes) renderNodeStatuses(node, statusesByNode.get(node));
  }
}

function renderNodeStatuses(node, statuses) {
  const widget = node.widgets?.find(({ name }) => name === WIDGET_NAME);
  if (statuses) {
    const content = (widget ?? addStatusWidget(node)).element.firstChild;
    content.replaceChildren(...statuses.flatMap((status) => createLines(status, statuses.length)));
  } else if (widget) {
    node.removeWidget(widget);
    node.setDirtyCanvas(true, true);
  }
}

function createLines(status, statusCount) {
  const isOwnRun = statusCount === 1 && status.sampler_id === status.node_id;
  const heading = isOwnRun ? "Last run" : `Last run: ${status.sampler_title} #${status.sampler_id}`;
  const lines = [heading, ...status.lines].map((textContent) =>
    Object.assign(document.createElement("div"), { textContent }),
  );
  lines[0].style.opacity = 0.65;
  return lines;
}

function addStatusWidget(node) {
  const element = document.createElement("div");
  const content = element.appendChild(document.createElement("div"));
  content.className = "fouriscale-status";
  content.role = "status";
  content.style.cssText =
    "font-size: 12px; line-height: 16px; color: var(--input-text); overflow-wrap: anywhere";

  // Nodes 2.0 lays the text out itself. The classic canvas needs its wrapped height.
  let contentHeight = 0;
  const getHeight = () => contentHeight + 2 * WIDGET_MARGIN;
  const widget = node.addDOMWidget(WIDGET_NAME, WIDGET_NAME, element, {
    serialize: false, // Not in the queued prompt.
    margin: WIDGET_MARGIN,
    getMinHeight: getHeight,
    getMaxHeight: getHeight,
  });
  widget.serialize = false; // Not in the saved workflow.
  const observer = new ResizeObserver(() => {
    if (content.offsetWidth === 0) return; // Off screen, or not laid out yet.
    contentHeight = content.offsetHeight;
    node.setDirtyCanvas(true, true);
  });
  observer.observe(content);
  const onRemove = widget.onRemove;
  widget.onRemove = () => {
    observer.disconnect();
    onRemove.call(widget);
  };
  node.setDirtyCanvas(true, true);
  return widget;
}

app.registerExtension({
  name: "FouriScale.Status",
  setup() {
    // No event tells which tab queued a job.
    const queuePrompt = api.queuePrompt;
    api.queuePrompt = async function (...parameters) {
      const workflow = getWorkflowStore().activeWorkflow;
      const response = await queuePrompt.apply(this, parameters);
      updatePendingJob(response?.prompt_id, { workflow });
      return response;
    };
    api.addEventListener("execution_start", ({ detail }) =>
      updatePendingJob(detail.prompt_id, { isStarted: true }),
    );
    api.addEventListener("fouriscale.status", ({ detail }) => requestStatuses(detail.prompt_id));
    // Switching tabs and undoing rebuild the nodes. Frontend 1.47 has no afterLoadGraph hook, and
    // its afterConfigureGraph precedes the change of the active tab.
    getWorkflowStore().$onAction(({ name, after }) => {
      if (name === "openWorkflow") after(() => setTimeout(renderStatuses));
    });
  },
  afterLoadGraph: renderStatuses,
});
