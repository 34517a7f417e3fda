"""Puts a node's status on the board, and tells the page that it has changed."""

from collections.abc import Callable

import comfy.model_management as management
from comfy_execution.utils import get_executing_context
from server import PromptServer

from ...status.headline import as_shown
from ...status.status import Status
from .prompts import nodes_like, recipe_of, running_job
from .status_store import STATUS_STORE

EVENT = "quickstep.status"


def send(event: str, node_id: str | None, data: dict[str, object]) -> None:
    server, job = getattr(PromptServer, "instance", None), running_job()
    if server is not None and node_id is not None:
        address = {"node": node_id, "prompt_id": job.prompt_id, "workflow_id": job.workflow_id}
        server.send_sync(event, {**address, **data}, server.client_id)


def expect_status(node_id: str, part: str = "") -> None:
    job = running_job()
    STATUS_STORE.expect(job.prompt_id, node_id + part, (recipe_of(job.prompt, node_id, {}), part))


def status_listener(node_id: str, facts: dict[str, str], part: str = "") -> Callable[[Status], None]:
    """ComfyUI reuses a node's output for any equal node, in this prompt or a later one. `facts` go into a report."""
    recipe = recipe_of(running_job().prompt, node_id, {})
    user, addressees = None, [node_id]

    def publish(status: Status) -> None:
        nonlocal user, addressees
        job, context = running_job(), get_executing_context()
        if recipe and context is not None and context != user:  # Other threads speak for the node that began them.
            user, addressees = context, nodes_like(job.prompt, recipe, context.node_id)
        is_cancelling = management.processing_interrupted()
        shown = as_shown(status, is_cancelling)
        for each in addressees:
            STATUS_STORE.set_status(job.prompt_id, each + part, {**shown, "facts": facts})
            send(EVENT, each + part, {**status.as_dict(), **shown, "cancelling": is_cancelling})

    return publish
