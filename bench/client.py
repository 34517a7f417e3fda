"""Queues a prompt on a server and follows it to its end, as the browser does."""

import asyncio
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import aiohttp
from safetensors.torch import load_file
from torch import Tensor

from .places import CommandError
from .server import Server

_STATUS_EVENT = "quickstep.status"
_ENDINGS = ("execution_success", "execution_error", "execution_interrupted")

Listener = Callable[[str, dict[str, Any]], None]


class PromptError(CommandError):
    """The server refused a prompt, or failed in it."""


@dataclass
class Outcome:
    server: Server
    seconds: float = 0.0
    """From the start of execution to its end, by the server's clock."""
    node_seconds: dict[str, float] = field(default_factory=dict)
    """What each node took, by this process's clock."""
    outputs: dict[str, Any] = field(default_factory=dict)
    statuses: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The last status of each Compile node, by node id."""

    def latent(self, node: str = "latent") -> Tensor:
        """What the SaveLatent node `node` wrote."""
        saved = self.outputs[node]["latents"][0]
        file = self.server.base / "output" / saved["subfolder"] / saved["filename"]
        return load_file(file)["latent_tensor"].clone()


def run_prompt(server: Server, prompt: dict[str, Any], listener: Listener | None = None) -> Outcome:
    """`listener` sees each event's type and data as it arrives."""
    try:
        return asyncio.run(_follow(server, prompt, listener))
    except aiohttp.ClientError as error:
        raise PromptError(f"ComfyUI stopped answering. Its log ends:\n{server.log_tail()}") from error


async def _follow(server: Server, prompt: dict[str, Any], listener: Listener | None) -> Outcome:
    client, outcome, began = uuid.uuid4().hex, Outcome(server), 0
    running: tuple[str, float] | None = None
    async with (
        aiohttp.ClientSession(server.url, timeout=aiohttp.ClientTimeout()) as session,
        session.ws_connect(f"/ws?clientId={client}", max_msg_size=0) as events,
    ):
        async with session.post("/prompt", json={"prompt": prompt, "client_id": client}) as response:
            answer = await response.json()
        if answer.get("node_errors") or "error" in answer:
            problems = [each["details"] for node in answer["node_errors"].values() for each in node["errors"]]
            raise PromptError(f"ComfyUI refused the prompt: {'; '.join(problems) or answer['error']['message']}")
        async for message in events:
            if message.type != aiohttp.WSMsgType.TEXT:
                continue
            kind, data = message.json()["type"], message.json()["data"]
            if listener is not None:
                listener(kind, data)
            if kind == "executing" or kind in _ENDINGS:
                if running is not None:
                    outcome.node_seconds[running[0]] = time.perf_counter() - running[1]
                running = (data["node"], time.perf_counter()) if data.get("node") else None
            if kind == "execution_start":
                began = data["timestamp"]
            elif kind == "executed":
                outcome.outputs[data["node"]] = data["output"]
            elif kind == _STATUS_EVENT:
                outcome.statuses[data["node"]] = data
            elif kind == "execution_error":
                raise PromptError(f"{data['node_type']} failed: {data['exception_message'].strip()}")
            elif kind in _ENDINGS and data["prompt_id"] == answer["prompt_id"]:
                outcome.seconds = (data["timestamp"] - began) / 1000
                return outcome
    raise PromptError(f"ComfyUI closed the connection. Its log ends:\n{server.log_tail()}")
