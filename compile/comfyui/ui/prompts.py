"""Reads the prompt that ComfyUI is running."""

from dataclasses import dataclass, field
from typing import Any, TypedDict

from comfy_execution.graph_utils import is_link
from server import PromptServer

HISTORY_KEY = "quickstep"
"""Of the statuses in a job's `extra_data`, which ComfyUI keeps in its history."""


class PromptNode(TypedDict, total=False):
    class_type: str
    inputs: dict[str, object]


Prompt = dict[str, PromptNode]
Link = tuple[str, int]
"""The id of the node that an input comes from, and the place of that node's output."""
NodeSignature = tuple[str, int]
"""A node's class, and a hash of all that leads to it, without the ids. ComfyUI gives equal nodes one output."""


@dataclass(frozen=True)
class Job:
    """One sent through the API has no workflow."""

    prompt_id: str | None = None
    workflow_id: str | None = None
    prompt: Prompt = field(default_factory=dict)
    history: dict[str, object] = field(default_factory=dict)


def running_job() -> Job:
    """Read from the queue, because a clock's thread has no executing context."""
    server = getattr(PromptServer, "instance", None)
    for _, prompt_id, prompt, extra, *_ in list(server.prompt_queue.currently_running.values()) if server else ():
        return Job(prompt_id, workflow_id_in(extra), prompt, extra.get(HISTORY_KEY, {}))
    return Job()


def running_job_id() -> str | None:
    return running_job().prompt_id


def workflow_id_in(extra_data: object) -> str | None:
    for key in ("extra_pnginfo", "workflow", "id"):
        extra_data = extra_data.get(key) if isinstance(extra_data, dict) else None
    return extra_data if isinstance(extra_data, str) else None


def links_of(node: PromptNode) -> dict[str, Link]:
    """By the input's name."""
    return {name: link for name, value in node.get("inputs", {}).items() if (link := _as_link(value))}


def signature_of(prompt: Prompt, node_id: str, known: dict[str, NodeSignature | None]) -> NodeSignature | None:
    """Adds the node and all that leads to it to `known`. A chain of nodes may be longer than Python's stack."""
    pending = [(node_id, False)]
    while pending:
        current, has_its_sources = pending.pop()
        if has_its_sources:
            inputs = [
                (name, (known.get(link[0]), link[1]) if (link := _as_link(value)) else repr(value))
                for name, value in sorted(prompt[current].get("inputs", {}).items())
            ]
            known[current] = (prompt[current].get("class_type", ""), hash(tuple(inputs)))
        elif current in prompt and current not in known:
            known[current] = None  # Ends a cycle among nodes that never run.
            sources = [source for source, _ in links_of(prompt[current]).values()]
            pending += [(current, True), *((source, False) for source in sources)]
    return known.get(node_id)


def _as_link(value: Any) -> Link | None:
    return (value[0], value[1]) if is_link(value) else None


def nodes_like(prompt: Prompt, signature: NodeSignature, user: str | None) -> list[str]:
    """Those that lead to the node `user`. If none does, as when another node has made `user`, all."""
    known: dict[str, NodeSignature | None] = {}
    for starts in (
        [user] if user else [],
        [each for each, node in prompt.items() if node.get("class_type") == signature[0]],
    ):
        for start in starts:
            signature_of(prompt, start, known)
        if found := [node_id for node_id, each in known.items() if each == signature]:
            return found
    return []
