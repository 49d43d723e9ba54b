"""Identifies the nodes of a queued workflow by what they compute, independently of their ids."""

from __future__ import annotations

import hashlib
import json
from collections import defaultdict, deque
from collections.abc import Container
from functools import cached_property
from typing import Any

from comfy_execution.graph_utils import is_link


class PromptGraph:
    """A workflow in ComfyUI's API format: {node id: {"class_type": ..., "inputs": ...}}."""

    def __init__(self, nodes: dict[str, Any]) -> None:
        self.nodes = nodes
        self._signatures: dict[str, str] = {}

    def get_title(self, node_id: str) -> str:
        node = self.nodes[node_id]
        return str(node.get("_meta", {}).get("title", node["class_type"]))

    def get_signature(self, node_id: str) -> str:
        """Return a hash of the types and input values of the node and all its ancestors."""
        stack, visited = [node_id], set()
        while stack:
            current_id = stack[-1]
            if current_id in self._signatures:
                stack.pop()
            elif current_id in visited:
                self._signatures[current_id] = self._hash_node(current_id)
            else:
                visited.add(current_id)
                # ComfyUI does not reject a cycle among nodes that no output depends on.
                stack += [key for key in self._get_parents(current_id) if key not in visited]
        return self._signatures[node_id]

    def find_nodes(self, signature: str) -> list[str]:
        """Return the ids of all nodes with `signature`."""
        return self._ids_by_signature.get(signature, [])

    def find_ancestor(
        self, node_id: str, signature: str, deferred_signatures: Container[str]
    ) -> str | None:
        """Return the id of the node or of an ancestor with `signature`, or None.

        Paths through ancestors with one of `deferred_signatures` are searched last.
        """
        queue, visited = deque([node_id]), {node_id}
        while queue:
            current_id = queue.popleft()
            if self.get_signature(current_id) == signature:
                return current_id
            for parent_id in self._get_parents(current_id):
                if parent_id not in visited:
                    visited.add(parent_id)
                    if self.get_signature(parent_id) in deferred_signatures:
                        queue.append(parent_id)
                    else:
                        queue.appendleft(parent_id)
        return None

    @cached_property
    def _ids_by_signature(self) -> dict[str, list[str]]:
        ids = defaultdict(list)
        for node_id in self.nodes:
            ids[self.get_signature(node_id)].append(node_id)
        return ids

    def _get_parents(self, node_id: str) -> list[str]:
        values = self.nodes[node_id].get("inputs", {}).values()
        return [value[0] for value in values if is_link(value) and value[0] in self.nodes]

    def _hash_node(self, node_id: str) -> str:
        node = self.nodes[node_id]
        inputs = {
            name: [self._signatures.get(value[0]), value[1]] if is_link(value) else value
            for name, value in node.get("inputs", {}).items()
        }
        text = json.dumps([node["class_type"], inputs], sort_keys=True, default=repr)
        return hashlib.sha256(text.encode()).hexdigest()
