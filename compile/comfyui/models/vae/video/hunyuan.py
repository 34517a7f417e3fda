"""The VAEs of HunyuanVideo 1 and 1.5, and Hunyuan's image VAEs that are built of the same 3-D blocks."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import comfy.ops
from torch import Tensor, nn

from .....modeling.copying import with_globals
from .....modeling.layers import GroupNorm
from .....modeling.toolkit import Toolkit
from .....modeling.video import RMSNorm, arranged, arranging, enlarged, joined
from ....twin import Architecture
from .kind import HostCode, VideoKind, VideoTwin, require_channels_last, require_group_norm
from .layers import CONVOLUTIONS, video_twin

_HOST = HostCode("modules.diffusionmodules.model", "hunyuan_video.vae_refiner")
_BLOCKS = _HOST.classes("Encoder", "Decoder", "ResnetBlock", "Upsample", "Downsample", "UpSmpl", "DnSmpl")
_CARRIED = _HOST.classes("CarriedConv3d")
_CARRIED_FRAMES = 2


def _rewrite(twin: Any, kit: Toolkit) -> VideoTwin:
    require_channels_last(kit)
    for module in [module for module in twin.modules() if type(module) in _BLOCKS]:
        module.forward = with_globals(module.forward, conv_carry_causal_3d=_convolve_in_turn, interpolate_up=_enlarge)
        if type(module) in _HOST.classes("ResnetBlock"):
            module.forward = arranging(module.forward)
            module.norm1, module.norm2 = (_norm(kit, norm, silu=True) for norm in (module.norm1, module.norm2))
            module.swish = nn.Identity()
    twin.norm_out = _norm(kit, twin.norm_out, silu=False)
    return video_twin(twin, kit, _HOST.classes("AttnBlock"))


def _norm(kit: Toolkit, norm: Any, silu: bool) -> nn.Module:
    if not isinstance(norm, GroupNorm):
        return RMSNorm(kit.ops, norm, silu)
    require_group_norm(kit)
    vars(norm)["forward"] = partial(_group_norm, kit, norm, silu)
    return norm


def _group_norm(kit: Toolkit, norm: GroupNorm, silu: bool, video: Tensor) -> Tensor:
    """A group spans all frames, so they can lie one below another in one tall image."""
    tall: Tensor = kit.group_norm(norm, arranged(video).flatten(2, 3), silu=silu).unflatten(2, video.shape[2:4])
    return tall


def _convolve_in_turn(
    holder: list[Tensor],
    conv: Any,
    conv_carry_in: list[Tensor] | None = None,
    conv_carry_out: list[Tensor] | None = None,
) -> Any:
    """Convolves the chunk of frames in `holder`, behind the last frames of the chunk before, padded in one copy."""
    if type(conv) not in _CARRIED:
        return conv(holder.pop())
    if conv_carry_in is None:
        holder.insert(0, holder[0][:, :, :1].expand(-1, -1, _CARRIED_FRAMES, -1, -1))
    else:
        holder.insert(0, conv_carry_in.pop(0)[..., 1:-1, 1:-1])
    padded = joined(holder, "replicate")
    holder.clear()
    if conv_carry_out is not None:
        conv_carry_out.append(joined([padded[:, :, -_CARRIED_FRAMES:]]))
    return conv(padded)


def _enlarge(video: Tensor, scale_factor: Sequence[float]) -> Tensor:
    return enlarged(video, [int(factor) for factor in scale_factor])


HUNYUAN = VideoKind(
    Architecture(
        classes=(*_BLOCKS, *_CARRIED),
        rewrite=_rewrite,
        shared=(
            *_HOST.classes("AttnBlock", "RMS_norm"),
            *HostCode("models.autoencoder").classes("DiagonalGaussianRegularizer"),
            *(*CONVOLUTIONS, comfy.ops.disable_weight_init.Linear),
        ),
    ),
    decoders=_HOST.classes("Decoder"),
    check_sizes={"encode": (8, 32, 32), "decode": (3, 2, 3)},
)
