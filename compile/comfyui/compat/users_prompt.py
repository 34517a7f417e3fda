"""Has ComfyUI run one prompt, and hand another to the nodes that write the prompt into their files."""

from collections.abc import Callable, Mapping
from typing import Any

from comfy_execution.progress import get_progress_state


class _UsersPrompt(dict[str, object]):
    """ComfyUI also looks here for a node that has failed or was cancelled, which may be an added one."""

    def __init__(self, nodes: Mapping[str, object], executed: Mapping[str, object]) -> None:
        super().__init__(nodes)
        self._executed = executed

    def __missing__(self, node_id: str) -> object:
        return self._executed[node_id]


def show_savers(as_queued: Callable[[Any], Mapping[str, object]]) -> None:
    """Call at the start of a job. `as_queued` is given the prompt that runs. The change lasts for that job alone."""
    job = get_progress_state().dynprompt
    if not isinstance(executed := job.original_prompt, _UsersPrompt):
        users = as_queued(executed)
        job.ephemeral_prompt.update({name: node for name, node in executed.items() if users.get(name) is not node})
        job.original_prompt = _UsersPrompt(users, executed)
