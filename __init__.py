"""Quickstep: the same picture, faster. ComfyUI starts here."""

from typing import Any

WEB_DIRECTORY = "web"


async def comfy_entrypoint() -> Any:
    from .nodes import Quickstep

    return Quickstep()
