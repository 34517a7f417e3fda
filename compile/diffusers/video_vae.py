"""The VAEs of Wan and Qwen-Image. The twin runs diffusers' own loop over frames, and keeps the video channels_last."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor, nn

from ..backends import Backend
from ..config.settings import Settings
from ..modeling.pieces import Pieces
from ..modeling.toolkit import Toolkit
from ..modeling.video import RMSNorm, arranged, arranging, convolved, enlarged, joined, noise_like
from ..ops.operations import Operations
from ..utils.outcome import Unsupported
from .parts import ComponentCall, Keywords

FRAME_CACHES = frozenset(f"{half}_{name}" for half in ("", "_enc") for name in ("conv_num", "conv_idx", "feat_map"))
"""The VAE's attributes that last for one video."""
_FAMILIES = ("Wan", "QwenImage")


def is_a_video_vae(vae: object) -> bool:
    return type(vae).__name__ in (f"AutoencoderKL{family}" for family in _FAMILIES)


def _is_a(module: nn.Module, kind: str) -> bool:
    return type(module).__name__ in (family + kind for family in _FAMILIES)


def _rewrite(twin: nn.Module, kit: Toolkit) -> None:
    if not kit.channels_last:
        raise Unsupported("this VAE is sped up only with channels_last on")
    for module in list(twin.modules()):
        if _is_a(module, "CausalConv3d"):
            vars(module)["forward"] = partial(_convolve, kit.ops, module)
        elif _is_a(module, "ResidualBlock"):
            _fuse_norms(module, ("norm1", "norm2"), kit.ops)
            vars(module)["forward"] = arranging(module.forward)
        elif _is_a(module, "Encoder3d") or _is_a(module, "Decoder3d"):
            _fuse_norms(module, ("norm_out",), kit.ops)
        elif _is_a(module, "AttentionBlock"):
            vars(module)["forward"] = partial(_in_diffusers_layout, module)
        elif _is_a(module, "Upsample") and (module.mode, module.scale_factor) == ("nearest-exact", (2, 2)):
            vars(module)["forward"] = arranging(partial(enlarged, factors=(2, 2)))


def _fuse_norms(owner: nn.Module, names: tuple[str, ...], ops: Operations) -> None:
    """The owner's one activation follows each of these norms, and nothing else."""
    norms: list[Any] = [getattr(owner, name) for name in names]
    is_usual = all(_is_a(each, "RMS_norm") and each.channel_first and each.bias == 0.0 for each in norms)
    if is_usual and type(owner.nonlinearity) is nn.SiLU:
        fused = {name: RMSNorm(ops, norm, silu=True) for name, norm in zip(names, norms, strict=True)}
        owner._modules.update(fused, nonlinearity=nn.Identity())


def _in_diffusers_layout(block: nn.Module, video: Tensor) -> object:
    return type(block).forward(block, video.contiguous())


def _convolve(ops: Operations, conv: Any, video: Tensor, cache_x: Tensor | None = None) -> Tensor:
    """`cache_x` has the frames before `video`. Zeros stand for any that are still missing."""
    width, _, height, _, frames_before, _ = conv._padding
    parts = [video] if cache_x is None or not frames_before else [cache_x.to(video.device), video]
    if missing := frames_before - sum(each.shape[2] for each in parts[:-1]):
        parts.insert(0, video.new_zeros(()).expand(*video.shape[:2], missing, *video.shape[3:]))
    padded = joined(parts) if parts[1:] else arranged(video)
    convolve = partial(F.conv3d, padded, conv.weight, stride=conv.stride, padding=(0, height, width))
    return convolved(ops, convolve, conv.bias)


@dataclass(frozen=True, kw_only=True)
class _VideoCall(ComponentCall):
    runs_at_each_step = False
    has_plain_layers = False
    rewrite = _rewrite
    check_size: ClassVar[tuple[int, int, int]]
    """Frames, height and width."""

    def backends(self, settings: Settings) -> list[type[Backend]]:
        return [each for each in super().backends(settings) if not (each.traces or each.whole_model)]

    def sample_for_check(self) -> "_VideoCall":
        """A whole video would take too long."""
        name, video = next(iter(self.inputs.items()))
        small = {name: noise_like(video, self.check_size)}
        return replace(self, inputs=self.inputs | small, as_given=self.as_given | small)

    def run_twin(self, model: Any, inputs: Keywords, pieces: Pieces) -> object:
        try:
            return super().run_twin(model, inputs, pieces)
        finally:
            model.clear_cache()


class VideoDecodeCall(_VideoCall):
    method = "_decode"
    check_size = (3, 6, 6)


class VideoEncodeCall(_VideoCall):
    method = "_encode"
    check_size = (5, 64, 64)
