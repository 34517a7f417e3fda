"""Keeps the copy of the workflow that a job's files carry true to that job."""

from collections.abc import Iterator
from typing import Any

KEY = "quickstep_benchmark"
"""Of a node's output, and of the property that holds its result in a workflow."""


def drop_results(request: dict[str, Any]) -> dict[str, Any]:
    """A job is queued with the workflow as it stands, which holds the results of earlier ones."""
    workflow = _at(request, "extra_data", "extra_pnginfo", "workflow")
    for graph in (workflow, *_listed(workflow, "definitions", "subgraphs")):
        for node in _listed(graph, "nodes"):
            if _at(node, "properties", KEY) is not None:
                del node["properties"][KEY]
    return request


def embed_result(extra_pnginfo: Any, node_id: str, result: dict[str, Any]) -> None:
    """For the files that are saved after this node. Within subgraphs `node_id` is such as "12:5"."""
    graph = workflow = _at(extra_pnginfo, "workflow")
    subgraphs = {each.get("id"): each for each in _listed(workflow, "definitions", "subgraphs")}
    for part in node_id.split(":"):
        node = next((each for each in _listed(graph, "nodes") if str(each.get("id")) == part), {})
        graph = subgraphs.get(str(node.get("type")))
    if isinstance(node.get("properties"), dict):
        node["properties"][KEY] = result


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _listed(value: Any, *keys: str) -> Iterator[dict[str, Any]]:
    found = _at(value, *keys)
    return (each for each in (found if isinstance(found, list) else ()) if isinstance(each, dict))
