"""What the page asks the server. These routes serve web/ alone, and may change with it."""

import asyncio
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import nodes
from aiohttp import web
from server import PromptServer

from ..compile.comfyui.ui.prompts import Prompt, running_job_id
from ..compile.comfyui.ui.status_store import STATUS_STORE
from .benchmark.result_store import has_results, results_of
from .bug_report import bug_report
from .placement import COMPILE_NODES, Placement
from .queueing import on_prompt

_PACK = Path(__file__).parents[1]
_SERVED = {"extensions": "web", "workflow_templates": "workflows"}


def register_routes() -> None:
    if hasattr(PromptServer, "instance"):
        for name, answer in _ANSWERS.items():
            PromptServer.instance.routes.post(f"/quickstep/{name}")(_handler(answer))
        PromptServer.instance.add_on_prompt_handler(on_prompt)
        pack = "".join(f"\\U{ord(letter):08x}" for letter in _PACK.name)  # As a pattern, free of braces.
        for prefix, folder in _SERVED.items():
            PromptServer.instance.routes.get(f"/{prefix}/{{pack:{pack}}}/{{file:.+}}")(_files_in(_PACK / folder))


def _files_in(folder: Path) -> Any:
    """ComfyUI's own routes for these miss a pack with a space or a letter beyond ASCII in its folder's name."""

    async def handle(request: web.Request) -> web.FileResponse:
        for file in folder.rglob("*.*"):
            if file.relative_to(folder).as_posix() == request.match_info["file"]:
                return web.FileResponse(file)
        raise web.HTTPNotFound

    return handle


def _handler(answer: Callable[..., Any]) -> Any:
    async def handle(request: web.Request) -> web.Response:
        try:
            return web.json_response(await asyncio.to_thread(partial(answer, **await request.json())))
        except (TypeError, ValueError, KeyError, AttributeError) as error:
            raise web.HTTPBadRequest(text=f"Quickstep cannot answer this request: {error!r}") from error

    return handle


def _state(jobs: list[str]) -> dict[str, object]:
    """A result is large, so only its job is named."""
    return {**STATUS_STORE.state(set(jobs), running_job_id()), "with_results": list(filter(has_results, jobs))}


def _additions(prompt: Prompt) -> dict[str, object]:
    placement = Placement(prompt)
    additions = [each._asdict() | {"kind": COMPILE_NODES[each.socket][0]} for each in placement.additions()]
    return {"additions": additions, "has_a_diffusion_model": placement.has_a_diffusion_model()}


_ANSWERS: dict[str, Callable[..., Any]] = {
    "state": _state,
    "results": results_of,
    "report": lambda job, node: bug_report(dict(STATUS_STORE.state({job})["statuses"][node] or {})),
    "input-errors": lambda kind, inputs: nodes.NODE_CLASS_MAPPINGS[kind].input_errors(**inputs),
    "additions": _additions,
}
