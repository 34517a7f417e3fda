"""Sends a status to its node in the browser."""

from collections.abc import Callable

from comfy_execution.utils import get_executing_context
from server import PromptServer

from ..status import Status

EVENT = "quickstep.status"


def status_listener(node_id: str | None) -> Callable[[Status], None]:
    def publish(status: Status) -> None:
        server = getattr(PromptServer, "instance", None)
        if server is None or node_id is None:
            return
        context = get_executing_context()
        prompt_id = context.prompt_id if context else getattr(server, "last_prompt_id", None)
        server.send_progress_text(status.line(), node_id, server.client_id)
        server.send_sync(EVENT, {"node": node_id, "prompt_id": prompt_id, **status.as_dict()}, server.client_id)

    return publish
