"""The VAEs of LTX-Video and LTX-2."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from .....modeling.copying import with_globals
from .....modeling.toolkit import Toolkit
from .....modeling.video import arranging, cat
from .....ops.operations import Operations
from .....utils.outcome import Unsupported
from ....twin import Architecture
from .kind import HostCode, VideoKind, VideoTwin, require_channels_last
from .layers import CONVOLUTIONS, video_twin

_HOST = HostCode("lightricks.vae.causal_video_autoencoder")
_TORCH = SimpleNamespace(**{**vars(torch), "cat": cat})
"""The host repeats the first and last frames in its own layout, and `torch.cat` would follow them into it."""


class _PixelNorm(nn.Module):
    def __init__(self, ops: Operations, norm: Any, channels: int, silu: bool) -> None:
        super().__init__()
        self._ops, self._silu = ops, silu
        self._scale, self._eps = channels**0.5, channels * norm.eps
        ops.shapes.rms_norms.add(channels)

    def forward(self, video: Tensor) -> Tensor:
        pixels = video.movedim(1, -1).contiguous()
        return self._ops.rms_norm(pixels, None, self._scale, self._eps, self._silu).movedim(-1, 1)


def _rewrite(twin: Any, kit: Toolkit) -> VideoTwin:
    require_channels_last(kit)
    for module in list(twin.modules()):
        if type(module) in _HOST.classes("CausalConv3d"):
            module.forward = with_globals(module.forward, torch=_TORCH)
        elif type(module) in _HOST.classes("ResnetBlock3D"):
            if module.inject_noise:
                raise Unsupported("this version of LTX's VAE draws noise in its layers, so it cannot be checked")
            module.forward = arranging(module.forward)
            widths = {"norm1": module.in_channels, "norm2": module.out_channels}
            _fuse_norms(kit.ops, module, widths, "non_linearity")
    _fuse_norms(kit.ops, twin, {"conv_norm_out": twin.conv_out.in_channels}, "conv_act")
    return video_twin(twin, kit)


def _fuse_norms(ops: Operations, block: Any, widths: dict[str, int], activation: str) -> None:
    """Where the block reads a timestep, that scales and shifts the pixels between the norm and the SiLU."""
    norms = {name: getattr(block, name) for name in widths}
    if not all(type(norm) in _HOST.classes("PixelNorm") and norm.dim == 1 for norm in norms.values()):
        return
    silu = type(getattr(block, activation)) is nn.SiLU and not getattr(block, "timestep_conditioning", False)
    for name, norm in norms.items():
        setattr(block, name, _PixelNorm(ops, norm, widths[name], silu))
    if silu:
        setattr(block, activation, nn.Identity())


LTX = VideoKind(
    Architecture(
        classes=(
            *_HOST.classes("Encoder", "Decoder", "UNetMidBlock3D", "ResnetBlock3D", "CausalConv3d"),
            *_HOST.classes("SpaceToDepthDownsample", "DepthToSpaceUpsample"),
        ),
        rewrite=_rewrite,
        shared=(*_HOST.classes("PixelNorm", "LayerNorm", "PixArtAlphaCombinedTimestepSizeEmbeddings"), *CONVOLUTIONS),
        shares_tables=True,
    ),
    decoders=_HOST.classes("Decoder"),
    check_sizes={"encode": (9, 64, 64), "decode": (2, 2, 2)},
    gains_on_one_frame=False,  # The CPU bounds it, and our padding takes more launches.
)
