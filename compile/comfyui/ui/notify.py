"""Gives a node's status to the status store, the page, the job's history and the console."""

import logging
from collections.abc import Callable

import comfy.model_management as management
from comfy_execution.utils import get_executing_context
from server import PromptServer

from ...status.headline import Shown, after_the_job, as_shown, console_line
from ...status.status import Status
from .prompts import Job, nodes_like, running_job, signature_of
from .status_store import STATUS_STORE

EVENT = "quickstep.status"
_END_EVENT = "quickstep.ended"
_ONLY_FOR_THE_PAGE = ("facts", "details", "remark", "tone", "is_forecast")
_SECONDS_BETWEEN_LOOKS = 0.2

logger = logging.getLogger(__name__)
_watched: set[str | None] = set()


def send(event: str, node_id: str | None, data: dict[str, object]) -> None:
    server, job = getattr(PromptServer, "instance", None), running_job()
    if server is not None and node_id is not None:
        address = {"node": node_id, "prompt_id": job.prompt_id, "workflow_id": job.workflow_id}
        server.send_sync(event, {**address, **data}, server.client_id)


def expect_status(node_id: str, title: str, part: str = "") -> None:
    job = running_job()
    signature = (signature_of(job.prompt, node_id, {}), part)
    _add_to_history(job, node_id + part, STATUS_STORE.expect(job.prompt_id, node_id + part, signature, title))
    if job.prompt_id is not None and job.prompt_id not in _watched:
        _watched.add(job.prompt_id)
        server = PromptServer.instance
        server.loop.call_soon_threadsafe(_report_when_ended, job.prompt_id, server.client_id)


def show(node_id: str, status: Shown) -> None:
    job = running_job()
    STATUS_STORE.set_status(job.prompt_id, node_id, status)
    _add_to_history(job, node_id, status)


def status_listener(node_id: str, facts: dict[str, str], part: str = "") -> Callable[[Status], None]:
    """ComfyUI reuses a node's output for any equal node, in this prompt or a later one. `facts` go into a report."""
    signature = signature_of(running_job().prompt, node_id, {})
    user, addressees = None, [node_id]

    def publish(status: Status) -> None:
        nonlocal user, addressees
        context = get_executing_context()
        if signature and context is not None and context != user:  # Other threads speak for the node that began them.
            user, addressees = context, nodes_like(running_job().prompt, signature, context.node_id)
        is_cancelling = management.processing_interrupted()
        shown = {**status.as_dict(), **as_shown(status, is_cancelling)}
        for each in addressees:
            show(each + part, {**shown, "facts": facts})
            send(EVENT, each + part, {**shown, "cancelling": is_cancelling})

    return publish


def _add_to_history(job: Job, node_id: str, status: Shown | None) -> None:
    """ComfyUI moves the job to its history without a call to us. So the record always reads as if the job had ended."""
    ended = after_the_job(status or {"is_forecast": True})
    job.history[node_id] = {name: value for name, value in ended.items() if name not in _ONLY_FOR_THE_PAGE}


def _report_when_ended(job: str, client: str | None) -> None:
    """ComfyUI tells of a job's end only to a provider of caches, for which it would hash each node's inputs."""
    server = PromptServer.instance
    if running_job().prompt_id == job:
        server.loop.call_later(_SECONDS_BETWEEN_LOOKS, _report_when_ended, job, client)
        return
    _watched.discard(job)
    state = STATUS_STORE.state({job})
    if line := console_line((state["titles"].get(node, node), each) for node, each in state["statuses"].items()):
        logger.info("Quickstep: %s", line)
    if client is not None:
        server.send_sync(_END_EVENT, {"prompt_id": job}, client)
