"""Speed up every workflow: adds the Compile nodes to each queued prompt, and keeps them out of the job's files."""

import json
import logging
import os
from pathlib import Path

import folder_paths

from ..compile.comfyui.ui.prompts import Prompt, PromptNode, links_of
from .placement import COMPILE_NODES, Placement

SETTING = "Quickstep.SpeedUpEveryWorkflow"
"""web/main.js declares it."""
VARIABLE = "QUICKSTEP_EVERY_WORKFLOW"
_SPELLINGS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)
_ADDED = "/quickstep"
"""An added node's id is its loader's, this, and the loader's slot. web/status.js has it too."""

logger = logging.getLogger(__name__)


def is_on() -> bool:
    """The variable wins over the setting."""
    text = os.environ.get(VARIABLE, "").strip("\"' ").lower()
    if text in _SPELLINGS:
        return _SPELLINGS[text]
    if text:
        logger.warning("Quickstep: %s must be 1 or 0, and is ignored.", VARIABLE)
    try:
        settings = Path(folder_paths.get_user_directory(), "default", "comfy.settings.json").read_bytes()
        return json.loads(settings).get(SETTING) is True
    except (OSError, ValueError):
        return False


def add_compile_nodes(prompt: Prompt) -> None:
    """In place, since other packs' handlers may hold the prompt's nodes."""
    for loader, slot, socket, readers, _ in Placement(prompt).additions():
        (kind, name), added = COMPILE_NODES[socket], f"{loader}{_ADDED}{slot}"
        if added not in prompt:
            prompt[added] = {"class_type": kind, "inputs": {name: [loader, slot]}}
            for reader in readers:
                prompt[reader.node]["inputs"][reader.name] = [added, 0]


def keep_out_of_saved_files(node_id: str) -> None:
    """Call for each Compile node, at the start of a job."""
    if _ADDED in node_id:
        try:
            from ..compile.comfyui.compat.users_prompt import show_savers

            show_savers(_without_added_nodes)
        except Exception as error:  # ComfyUI would take an error here for a change of the node.
            logger.warning("Quickstep: the added nodes stay in the prompt of this job's files.", exc_info=error)


class _InputsAsQueued(dict[str, object]):
    """A node may edit the prompt that it is given, to change a later node. The edit must reach the prompt that runs."""

    def __init__(self, executed: dict[str, object], links: dict[str, object]) -> None:
        super().__init__(executed | links)
        self._executed = executed

    def __setitem__(self, name: str, value: object) -> None:
        super().__setitem__(name, value)
        self._executed[name] = value

    def __reduce__(self) -> tuple[type, tuple[dict[str, object]]]:
        return dict, (dict(self),)


def _without_added_nodes(prompt: Prompt) -> Prompt:
    added = {name: next(iter(node["inputs"].values())) for name, node in prompt.items() if _ADDED in name}

    def as_queued(node: PromptNode) -> PromptNode:
        links = {name: added[source] for name, (source, _) in links_of(node).items() if source in added}
        return {**node, "inputs": _InputsAsQueued(node["inputs"], links)} if links else node

    return {name: as_queued(node) for name, node in prompt.items() if name not in added}
