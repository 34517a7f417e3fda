"""Speeds up a diffusers pipeline, without ComfyUI. All knowledge of diffusers' internals is here."""

import json
import os
from collections.abc import Mapping
from typing import Any, TypeVar

from torch import nn

from ..cache.store import Cache, chosen_folder
from ..config.settings import parse_settings
from ..utils.user_folder import user_folder, without_tilde
from .fast_forward import FastForward, Turns
from .parts import ComponentCall, TransformerCall, UNetCall, VaeCall
from .video_vae import VideoDecodeCall, VideoEncodeCall, is_a_video_vae

Pipeline = TypeVar("Pipeline")

_PARTS: dict[str, type[ComponentCall]] = {
    "unet": UNetCall,
    "transformer": TransformerCall,
    "transformer_2": TransformerCall,
    "vae.decoder": VaeCall,
    "vae.encoder": VaeCall,
}
_VIDEO_HALVES: dict[str, type[ComponentCall]] = {"decoder": VideoDecodeCall, "encoder": VideoEncodeCall}


def compile_pipeline(
    pipeline: Pipeline,
    backend: str = "auto",
    *,
    mode: str = "default",
    channels_last: bool = True,
    cuda_graphs: bool = True,
    dynamic: str | bool | None = "auto",
    config: str | Mapping[str, Any] = "",
    cache_dir: str | os.PathLike[str] | None = None,
) -> Pipeline:
    """Speed up the UNet or transformer and the VAE of a diffusers pipeline, in place, and return it.

    The settings are those of the Compile nodes; a bad one raises `ValueError`. Whatever cannot be
    sped up runs as before. `pipeline.quickstep` then holds the status of each part, by name.
    """
    text = config if isinstance(config, str | None) else json.dumps(dict(config), default=str)
    settings = parse_settings(backend, mode, channels_last, cuda_graphs, dynamic, text)
    cache = Cache((chosen_folder() or user_folder() / "cache") if cache_dir is None else without_tilde(cache_dir))
    statuses, turns = {}, Turns()
    for name, usual_kind in _PARTS.items():
        component, _, child = name.partition(".")
        owner = getattr(pipeline, component, None)
        module, kind = getattr(owner, child, None) if child else owner, usual_kind
        if child and is_a_video_vae(owner):
            module, kind = owner, _VIDEO_HALVES[child]
        if isinstance(owner, nn.Module) and isinstance(module, nn.Module):
            statuses[name] = FastForward.install(module, owner, kind, settings, cache, turns).status
    if not statuses:
        raise TypeError(f"A {type(pipeline).__name__} has no unet, transformer or vae; pass the whole pipeline.")
    vars(pipeline)["quickstep"] = statuses
    return pipeline
