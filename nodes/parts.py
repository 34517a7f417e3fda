"""Attaches Quickstep to each kind of model.

A part is imported only when its node runs. A change in ComfyUI that breaks this import then costs no other node.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from ..compile.runtime.run import NodeState

Source = TypeVar("Source")
Attach = Callable[[Source, "NodeState"], Source]


def attach_to_model(model: Source, node: NodeState) -> Source:
    from ..compile.comfyui.models.denoiser import compile_model

    return compile_model(model, node)


def attach_to_vae(vae: Source, node: NodeState) -> Source:
    from ..compile.comfyui.models.vae import compile_vae

    return compile_vae(vae, node)


def attach_to_controlnet(control: Source, node: NodeState) -> Source:
    from ..compile.comfyui.models.controlnet import compile_controlnet

    return compile_controlnet(control, node)


def attach_to_clip(clip: Source, node: NodeState) -> Source:
    from ..compile.comfyui.models.text import compile_clip

    return compile_clip(clip, node)


def attach_to_upscale_model(upscale_model: Source, node: NodeState) -> Source:
    from ..compile.comfyui.models.upscale import compile_upscale_model

    return compile_upscale_model(upscale_model, node)
