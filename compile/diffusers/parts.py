"""The kinds of model in a pipeline, and how each is called."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from ..backends import Backend, Inductor, Nexfort
from ..config.settings import Settings
from ..runtime.call import Part
from ..utils.outcome import Unsupported
from .rewrite import rewrite_transformer, rewrite_unet, rewrite_vae
from .twin import twin_of


class Component(NamedTuple):
    part: Part
    prepare: Callable[[dict[str, Any]], dict[str, Any]] = dict
    """The named inputs of a call, in the form that the twin takes. Raises `Unsupported`."""


def _unet_inputs(inputs: dict[str, Any]) -> dict[str, Any]:
    # A LoRA's scale means nothing to a twin, whose LoRAs are all fused.
    extras = [name for name in inputs.get("cross_attention_kwargs") or () if name != "scale"]
    for name in extras + [
        name for name in ("attention_mask", "encoder_attention_mask") if inputs.get(name) is not None
    ]:
        raise Unsupported(f"the UNet is called with {name}, which only diffusers' own code can run")
    image = inputs["sample"]
    # As a number, each timestep would be another graph.
    timesteps = torch.as_tensor(inputs["timestep"]).to(image.device, torch.float32).expand(len(image))
    without_scale = {"cross_attention_kwargs": None} if "cross_attention_kwargs" in inputs else {}
    return {**inputs, "timestep": timesteps.contiguous(), **without_scale}


def _transformer_compilers(settings: Settings, device: torch.device) -> list[type[Backend]]:
    """On a CPU, compiling rarely repays the wait, so it must be asked for."""
    rungs: list[type[Backend]] = [Nexfort] if settings.backend == "nexfort" else []
    if device.type == "cuda" or settings.wants_inductor:
        rungs.append(Inductor)
    return [*rungs, Backend]


UNET = Component(Part(partial(twin_of, rewrite_unet, True)), _unet_inputs)
VAE = Component(Part(partial(twin_of, rewrite_vae, True), replays=False))  # A graph would hold gigabytes.
TRANSFORMER = Component(Part(partial(twin_of, rewrite_transformer, False), _transformer_compilers))
