"""What stands in a video VAE's twin for the host's convolutions and norms."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import comfy.ops
import torch
from torch import Tensor, nn

from .....modeling.copying import copy_module
from .....modeling.toolkit import Toolkit
from .....modeling.video import BORDER_SOURCES, arranged, convolved, joined
from .....ops.operations import Operations
from .kind import VideoTwin

CONVOLUTIONS = (comfy.ops.disable_weight_init.Conv2d, comfy.ops.disable_weight_init.Conv3d)


def video_twin(module: nn.Module, kit: Toolkit, attentions: tuple[type, ...] = ()) -> VideoTwin:
    """`module` is a twin. `attentions` are the classes of the host's own attention blocks in it."""
    twin = VideoTwin(module)
    for layer in _outside(module, attentions):
        if isinstance(layer, CONVOLUTIONS):
            unpadded = copy_module(layer, lambda child: child)
            vars(unpadded).update(padding_mode="zeros", padding=(0, 0, 0))
            twin.replace(layer, "_conv_forward", partial(_convolve, kit.ops, layer, unpadded))
        elif isinstance(layer, attentions):  # It slices its work when memory runs out, in the host's layout.
            twin.replace(layer, "forward", partial(_in_the_hosts_layout, layer))
    return twin


def _outside(module: nn.Module, attentions: tuple[type, ...]) -> Iterator[nn.Module]:
    yield module
    for child in () if isinstance(module, attentions) else module.children():
        yield from _outside(child, attentions)


def _in_the_hosts_layout(layer: nn.Module, video: Tensor, *args: object, **kwargs: object) -> object:
    return layer.forward(video.contiguous(), *args, **kwargs)


def _convolve(
    ops: Operations, conv: Any, unpadded: Any, video: Tensor, weight: Tensor, bias: Tensor | None, **options: Any
) -> Tensor:
    """The host's convolution, with its ways around cuDNN's faults."""
    layer, video = (unpadded, joined([video], conv.padding_mode)) if _we_pad(conv, video) else (conv, arranged(video))
    return convolved(ops, partial(type(conv)._conv_forward, layer, video, weight, **options), bias)


def _we_pad(conv: Any, video: Tensor) -> bool:
    """Under one of the host's workarounds it pads with zeros whatever the mode, and so must we."""
    if getattr(comfy.ops, "NVIDIA_MEMORY_CONV_BUG_WORKAROUND", False) and video.dtype != torch.float32:
        return False
    return conv.padding_mode in BORDER_SOURCES and conv.padding == (0, 1, 1)
