"""Status records and node signatures. tests/server/test_status.py covers the server's side."""

import sys

import pytest
from comfy_execution.utils import CurrentNodeContext

from testbed.comfyui import load_node_classes


@pytest.fixture
def status(monkeypatch):
    """The pack's status module, with no records."""
    node_module = sys.modules[load_node_classes()["FouriScaleModelPatch"].__module__]
    module = sys.modules[node_module.StatusReporter.__module__]
    monkeypatch.setattr(module, "_records", {})
    return module


def make_chain(length, prefix="", value=0):
    """Return an API-format workflow in which each node is the input of the next."""
    nodes = {f"{prefix}0": {"class_type": "Source", "inputs": {"value": value}}}
    for index in range(1, length):
        link = [f"{prefix}{index - 1}", 0]
        nodes[f"{prefix}{index}"] = {"class_type": "Filter", "inputs": {"input": link}}
    return nodes


def test_signature_depends_on_ancestor_values_and_not_on_ids(status):
    length = 2 * sys.getrecursionlimit()
    nodes = make_chain(length, "a") | make_chain(length, "b") | make_chain(length, "c", value=1)
    graph = status.PromptGraph(nodes)
    last = length - 1
    assert graph.find_nodes(graph.get_signature(f"a{last}")) == [f"a{last}", f"b{last}"]


def test_signatures_tolerate_cycles_and_missing_nodes(status):
    nodes = make_chain(3)
    nodes["0"]["inputs"] = {"cycle": ["2", 0], "missing": ["9", 0]}
    graph = status.PromptGraph(nodes)
    assert graph.find_nodes(graph.get_signature("2")) == ["2"]
    assert graph.find_ancestor("2", "unknown", ()) is None


def test_reporter_only_logs_without_a_server(status, get_status_messages):
    with CurrentNodeContext("job", "0"):
        status.StatusReporter.for_current_node().report("100%s done")
    assert get_status_messages() == ["100%s done"]
    assert not status._records


def test_lines_are_deduplicated_replaced_and_truncated(status):
    record = status.StatusRecord("job")
    for text in "planned", "tile", "tile":
        record = record.add_line(text)
    assert record.add_line("done", replaces="planned").format_lines() == ["done", "tile"]
    for index in range(20):
        record = record.add_line(str(index))
    lines = record.format_lines()
    assert len(lines) == status.MAX_LINE_COUNT
    assert lines[-2:] == ["8", "11 more lines are in the log."]
