"""Quickstep: the same picture, faster. ComfyUI starts here."""

from typing import Any


async def comfy_entrypoint() -> Any:
    from .nodes import Quickstep

    return Quickstep()
