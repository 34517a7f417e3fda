"""What happens to a prompt as it is queued."""

import uuid
from typing import Any

from server import PromptServer

from ..compile.comfyui.ui.prompts import HISTORY_KEY, workflow_id_in
from .benchmark.embedding import drop_results
from .every_workflow import add_compile_nodes, is_on
from .onediff.replacements import replace_in_prompt

_QUEUED_EVENT = "quickstep.queued"


def on_prompt(request: dict[str, Any]) -> dict[str, Any]:
    """`request` is the body of a POST to /prompt. If it is malformed, ComfyUI says so afterwards."""
    prompt = replace_in_prompt(drop_results(request)).get("prompt")
    if not isinstance(prompt, dict) or not all(map(_is_a_node, prompt.values())):
        return request
    if is_on():
        add_compile_nodes(prompt)
    ours, job = [node for node in prompt.values() if node["class_type"].startswith("Quickstep")], None
    for node in ours:  # A prompt from a saved picture has this key, and ComfyUI would then ask for no fingerprint.
        node.pop("is_changed", None)
    if ours:
        request.setdefault("extra_data", {})[HISTORY_KEY] = {}
        job = request["prompt_id"] = request.get("prompt_id") or str(uuid.uuid4())
    if (workflow := workflow_id_in(request.get("extra_data"))) and (client := request.get("client_id")):
        # The page learns of the job while it still shows the graph that it has queued.
        PromptServer.instance.send_sync(_QUEUED_EVENT, {"prompt_id": job, "workflow_id": workflow}, client)
    return request


def _is_a_node(node: object) -> bool:
    return isinstance(node, dict) and isinstance(node.get("class_type"), str) and isinstance(node.get("inputs"), dict)
