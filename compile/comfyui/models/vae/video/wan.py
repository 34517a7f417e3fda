"""The VAEs of Wan 2.1, Wan 2.2, Qwen-Image and Qwen-Image 2.1."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from .....modeling.copying import with_globals
from .....modeling.toolkit import Toolkit
from .....modeling.video import RMSNorm, arranging, cat, enlarged
from .....ops.operations import Operations
from ....twin import Architecture
from .kind import HostCode, VideoKind, VideoTwin, require_channels_last
from .layers import CONVOLUTIONS, video_twin

_HOST = HostCode("wan.vae", "wan.vae2_2")


def _rewrite(twin: Any, kit: Toolkit) -> VideoTwin:
    require_channels_last(kit)
    for module in list(twin.modules()):
        if type(module) is nn.Sequential:
            _fuse_norms(module, kit.ops)
        elif type(module) in _HOST.classes("ResidualBlock"):
            module.forward = arranging(module.forward)
        elif type(module) is nn.Upsample and (module.mode, module.scale_factor) == ("nearest-exact", (2, 2)):
            vars(module)["forward"] = arranging(partial(enlarged, factors=(2, 2)))
    entered = video_twin(twin, kit, _HOST.classes("AttentionBlock"))
    for conv in (each for each in twin.modules() if type(each) in _HOST.classes("CausalConv3d")):
        entered.replace(conv, "forward", with_globals(conv.forward, torch_cat_if_needed=_join))
    return entered


def _fuse_norms(layers: nn.Sequential, ops: Operations) -> None:
    norms = _HOST.classes("RMS_norm")
    for place, (norm, after) in enumerate(zip(list(layers), list(layers)[1:], strict=False)):
        if type(after) is nn.SiLU and type(norm) in norms and norm.channel_first and norm.bias is None:
            layers[place], layers[place + 1] = RMSNorm(ops, norm, silu=True), nn.Identity()


def _join(videos: Sequence[Tensor | None], dim: int) -> Tensor:
    """The host pads with zeros in its own layout, and `torch.cat` would follow them into it."""
    present = [video for video in videos if video is not None and video.shape[dim]]
    return present[0] if len(present) == 1 else cat(present, dim)


WAN = VideoKind(
    Architecture(
        classes=(
            *_HOST.classes("WanVAE", "Encoder3d", "Decoder3d", "Resample", "ResidualBlock"),
            *_HOST.classes("AvgDown3D", "DupUp3D", "Down_ResidualBlock", "Up_ResidualBlock"),
            *(nn.Upsample, nn.ZeroPad2d),
        ),
        rewrite=_rewrite,
        shared=(*_HOST.classes("CausalConv3d", "RMS_norm", "AttentionBlock"), *CONVOLUTIONS),
    ),
    decoders=_HOST.classes("Decoder3d"),
    check_sizes={"encode": (5, 64, 64), "decode": (3, 6, 6)},
    runs_whole=True,
    takes_images=True,
)
