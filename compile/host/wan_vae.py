"""Turns a call of Wan's video VAE, which Qwen-Image uses too, into a `Call`.

The twin keeps its videos channels_last and fuses each norm with its SiLU. The convolutions stay the host's own, with
its frame cache and its way around cuDNN's faults.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import comfy.ops
import torch
from comfy.ldm.wan import vae, vae2_2
from torch import Tensor, nn

from ..backends import Backend, FusedBackend, ladder
from ..obstacle import Obstacle
from ..settings import Settings
from ..toolkit import Toolkit
from .call import Call
from .twin import Family

_PARTS = ("WanVAE", "Encoder3d", "Decoder3d", "Resample", "ResidualBlock")
_PARTS_OF_2_2 = ("AvgDown3D", "DupUp3D", "Down_ResidualBlock", "Up_ResidualBlock")
_REHEARSED = {"encode": (5, 64, 64), "decode": (3, 6, 6)}
"""Frames, height and width: enough to use the frame cache."""


def is_wan_vae(module: Any) -> bool:
    return type(module) in (vae.WanVAE, vae2_2.WanVAE)


def wan_call(module: Any, patcher: Any, method: str, video: Tensor) -> Call:
    """`method` is "encode" or "decode"."""
    call = Call(
        module=module,
        family=_WAN,
        patcher=patcher,
        dtype=video.dtype,
        device=video.device,
        working_bytes=0,
        inputs=(method, video),
        on_host=partial(_run, module),
        on_twin=lambda twin, inputs: _run(twin, inputs).contiguous(),
        fall_back=partial(getattr(module, method), video),
        graph_obstacle="",
        task=method,
    )
    frames, height, width = _REHEARSED[method]
    return replace(call, rehearsal=replace(call, inputs=(method, video[:1, :, :frames, :height, :width])))


def _run(module: Any, inputs: tuple[str, Tensor]) -> Any:
    method, video = inputs
    return getattr(module, method)(video)


class _NormAndSiLU(nn.Module):
    def __init__(self, backend: Backend, norm: Any) -> None:
        super().__init__()
        self._backend, self._norm = backend, norm
        backend.shapes.unit_norms.add(len(norm.gamma))

    def forward(self, video: Tensor) -> Tensor:
        weight = self._norm.gamma.to(video).flatten()
        return self._backend.unit_norm(video.movedim(1, -1).contiguous(), weight, self._norm.scale).movedim(-1, 1)


def _rewrite(twin: Any, kit: Toolkit) -> Any:
    if not kit.channels_last:
        raise Obstacle("this VAE gains only with channels_last on")
    for module in list(twin.modules()):
        if type(module) is nn.Sequential:
            _fuse_norms(module, kit.backend)
        elif type(module) in (vae.ResidualBlock, vae2_2.ResidualBlock):
            module.forward = partial(_in_layout, torch.channels_last_3d, module.forward)
        elif type(module) is vae.AttentionBlock:
            module.forward = partial(_in_layout, torch.contiguous_format, module.forward)
        elif type(module) in (vae.Resample, vae2_2.Resample):
            module.resample.forward = partial(_in_layout, torch.channels_last, module.resample.forward)
    return twin


def _fuse_norms(layers: nn.Sequential, backend: Backend) -> None:
    for place, (norm, after) in enumerate(zip(list(layers), list(layers)[1:], strict=False)):
        if type(norm) is vae.RMS_norm and norm.channel_first and norm.bias is None and type(after) is nn.SiLU:
            layers[place], layers[place + 1] = _NormAndSiLU(backend, norm), nn.Identity()


def _in_layout(layout: torch.memory_format, forward: Any, first: Tensor, *args: Any, **kwargs: Any) -> Any:
    return forward(first.contiguous(memory_format=layout), *args, **kwargs)


def _backends(settings: Settings, device: torch.device) -> list[type[Backend]]:
    return [backend for backend in ladder(settings, device) if backend in (FusedBackend, Backend)]


_WAN = Family(
    classes=(
        *(getattr(home, name) for home in (vae, vae2_2) for name in _PARTS),
        *(getattr(vae2_2, name) for name in _PARTS_OF_2_2),
        *(vae.AttentionBlock, nn.Upsample, nn.ZeroPad2d),
    ),
    functions=(),
    rewrite=_rewrite,
    backends=_backends,
    shared=(vae.CausalConv3d, vae.RMS_norm, comfy.ops.disable_weight_init.Conv2d),
)
