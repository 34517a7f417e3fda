"""The video VAE of MiniMax H3. Its decoder is a transformer, so only its encoder is described here."""

import inspect
from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from .....modeling.copying import with_globals
from .....modeling.toolkit import Toolkit
from .....modeling.video import arranged, joined
from .....utils.outcome import Unsupported
from ....twin import Architecture
from ....weights.formats.weight import borrowed
from .kind import HostCode, VideoKind, VideoTwin, require_channels_last, require_group_norm
from .layers import video_twin

_HOST = HostCode("minimax.vae")
_CONVOLUTIONS = _HOST.classes("CausalConv3d")
_NORMS = _HOST.classes("TemporalIsolatedGroupNorm")
_BLOCKS = _HOST.classes("EncoderFCN3D", "ResnetBlock3D", "Downsample3D")


def _pad(video: Tensor, widths: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """Stands in for `F.pad`, which would leave channels_last."""
    match mode, tuple(widths):
        case _, (0, 0, 0, 0, 0, 0):
            return video
        case "reflect", (1, 1, 1, 1, 0, 0):
            return joined([video], mode)
        case "reflect", (0, 1, 0, 1, 0, 0):
            return joined([video], mode)[..., 1:, 1:]
        case "constant", (0, 0, 0, 0, frames, 0) if frames > 0 and not value:
            batch, channels, _, height, width = video.shape
            zeros = video.new_zeros(channels).expand(batch, frames, height, width, -1)
            return joined([zeros.movedim(-1, 1), video])
    return F.pad(video, widths, mode, value)


# Each SiLU follows a norm, and is part of its kernel.
_FUNCTIONAL = SimpleNamespace(**{**vars(F), "pad": _pad, "silu": lambda video, inplace=False: video})


def _rewrite(twin: Any, kit: Toolkit) -> VideoTwin:
    require_channels_last(kit)
    require_group_norm(kit)
    for module in [module for module in twin.modules() if type(module) in _BLOCKS]:
        module.forward = with_globals(module.forward, F=_FUNCTIONAL)
    entered = video_twin(twin, kit)
    for module in twin.modules():
        if type(module) in _NORMS:
            entered.replace(module, "forward", partial(_norm_and_silu, kit, module))
        elif type(module) in _CONVOLUTIONS:
            if len(inspect.signature(module.forward).parameters) > 1:  # Later hosts hand it the norm and the residual.
                raise Unsupported("this ComfyUI fuses H3's encoder by itself")
            entered.replace(module, "forward", with_globals(module.forward, F=_FUNCTIONAL))
    return entered


def _norm_and_silu(kit: Toolkit, norm: Any, video: Tensor) -> Tensor:
    """Each frame is a picture of its own."""
    frames = arranged(video).transpose(1, 2)
    with borrowed(norm, video.device, video.dtype, as_stored=False) as (weight, bias):
        normed = kit.ops.group_norm(frames.flatten(0, 1), norm.num_groups, weight, bias, norm.eps, silu=True)
    result: Tensor = normed.unflatten(0, frames.shape[:2]).transpose(1, 2)
    return result


H3 = VideoKind(
    Architecture(classes=_BLOCKS, rewrite=_rewrite, shared=(*_CONVOLUTIONS, *_NORMS)),
    decoders=_HOST.classes("ViT3DDecoder"),
    check_sizes={"encode": (5, 64, 64)},
    decodes_by_blocks=True,
)
