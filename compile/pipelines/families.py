"""The kinds of model in a pipeline, and how each is called."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..compilers import Backend, ladder
from ..compilers.inductor import InductorBackend
from ..compilers.nexfort import NexfortBackend
from ..config.settings import Settings
from ..core.outcome import Obstacle
from ..model.toolkit import Toolkit
from .rewrite import rewrite_transformer, rewrite_unet, rewrite_vae


@dataclass(frozen=True)
class Family:
    rewrite: Callable[[Any, Toolkit], None]
    backends: Callable[[Settings, torch.device], list[type[Backend]]] = ladder
    prepare: Callable[[dict[str, Any]], dict[str, Any]] = dict
    """The named inputs of a call, in the form that the twin takes. Raises `Obstacle`."""
    plain_layers: bool = True
    graphs: bool = True


def _unet_inputs(inputs: dict[str, Any]) -> dict[str, Any]:
    # A LoRA's scale means nothing to a twin, whose LoRAs are all fused.
    extras = [name for name in inputs.get("cross_attention_kwargs") or () if name != "scale"]
    for name in extras + [
        name for name in ("attention_mask", "encoder_attention_mask") if inputs.get(name) is not None
    ]:
        raise Obstacle(f"the UNet is called with {name}, which only diffusers' own code can run")
    image = inputs["sample"]
    # As a number, each timestep would be another graph.
    timesteps = torch.as_tensor(inputs["timestep"]).to(image.device, torch.float32).expand(len(image))
    return {**inputs, "timestep": timesteps.contiguous(), "cross_attention_kwargs": None}


def _transformer_backends(settings: Settings, device: torch.device) -> list[type[Backend]]:
    """On a CPU, compiling rarely repays the wait, so it must be asked for."""
    rungs: list[type[Backend]] = [NexfortBackend] if settings.backend == "nexfort" else []
    if device.type == "cuda" or settings.wants_inductor:
        rungs.append(InductorBackend)
    return [*rungs, Backend]


UNET = Family(rewrite_unet, prepare=_unet_inputs)
VAE = Family(rewrite_vae, graphs=False)  # A graph would hold gigabytes, for a single call.
TRANSFORMER = Family(rewrite_transformer, _transformer_backends, plain_layers=False)
