"""Sends events to a node in the browser. web/owner.js finds the workflow tab that they belong to."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import comfy.model_management as management
from comfy_execution.graph_utils import is_link
from server import PromptServer

from ..core.status import Status

EVENT = "quickstep.status"


@dataclass(frozen=True)
class Job:
    """The prompt that is running. One sent through the API has no workflow."""

    prompt_id: str | None = None
    workflow_id: str | None = None
    prompt: dict[str, Any] = field(default_factory=dict)


def running_job() -> Job:
    """Read from the queue, because a clock's thread has no executing context."""
    server = getattr(PromptServer, "instance", None)
    for _, prompt_id, prompt, extra, *_ in list(server.prompt_queue.currently_running.values()) if server else ():
        for key in ("extra_pnginfo", "workflow", "id"):
            extra = extra.get(key) if isinstance(extra, dict) else None
        return Job(prompt_id, extra if isinstance(extra, str) else None, prompt)
    return Job()


def send(event: str, node_id: str | None, data: dict[str, Any]) -> None:
    server, job = getattr(PromptServer, "instance", None), running_job()
    if server is not None and node_id is not None:
        address = {"node": node_id, "prompt_id": job.prompt_id, "workflow_id": job.workflow_id}
        server.send_sync(event, {**address, **data}, server.client_id)


def status_listener(node_id: str | None) -> Callable[[Status], None]:
    """ComfyUI reuses a node's output for an equal node in a later prompt, whose id may be another."""
    job = running_job()
    recipe = _recipe(job.prompt, node_id, {})
    addressees = {job.prompt_id: [node_id]}

    def publish(status: Status) -> None:
        nonlocal addressees
        now = running_job()
        found = addressees.get(now.prompt_id)
        if found is None:
            found = _equal_nodes(now.prompt, recipe) if recipe else [node_id]
            addressees = {now.prompt_id: found}
        for each in found:
            send(EVENT, each, {**status.as_dict(), "cancelling": management.processing_interrupted()})

    return publish


def _equal_nodes(prompt: dict[str, Any], recipe: tuple[str, int]) -> list[str | None]:
    known: dict[str | None, tuple[str, int] | None] = {}
    alike = (node_id for node_id, node in prompt.items() if node.get("class_type") == recipe[0])
    return [node_id for node_id in alike if _recipe(prompt, node_id, known) == recipe]


def _recipe(prompt: dict[str, Any], node_id: Any, known: dict[Any, Any]) -> tuple[str, int] | None:
    """A node's class, and a hash of all that leads to it, without the ids."""
    if node_id in prompt and node_id not in known:
        known[node_id] = None  # Ends a cycle among nodes that never run.
        inputs = [
            (name, (_recipe(prompt, value[0], known), value[1]) if is_link(value) else repr(value))
            for name, value in sorted(prompt[node_id].get("inputs", {}).items())
        ]
        known[node_id] = (prompt[node_id].get("class_type"), hash(tuple(inputs)))
    return known.get(node_id)
