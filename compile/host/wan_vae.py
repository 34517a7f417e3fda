"""Turns a call of Wan's video VAE, which Qwen-Image uses too, into a `Call`.

The twin keeps its videos channels_last and fuses each norm with its SiLU. The convolutions stay the host's own, with
its frame cache and its way around cuDNN's faults.
"""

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

_REHEARSED = {"encode": (5, 64, 64), "decode": (3, 6, 6)}
"""Frames, height and width: enough to use the frame cache."""


def _classes(*names: str) -> tuple[type, ...]:
    """Those of both versions. One that a newer host has renamed costs only this VAE its speed-up."""
    return tuple(getattr(home, name) for home in (vae, vae2_2) for name in names if hasattr(home, name))


def is_wan_vae(module: Any) -> bool:
    return type(module) in _classes("WanVAE")


def wan_call(module: Any, patcher: Any, method: str, video: Tensor) -> Call:
    """`method` is "encode" or "decode"."""
    return Call(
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
        rehearsal=lambda: (method, _noise(video, _REHEARSED[method])),
    )


def _noise(like: Tensor, size: tuple[int, ...]) -> Tensor:
    """A crop may be flat grey, which decodes to values so near zero that rounding looks like an error."""
    noise = torch.randn(1, like.shape[1], *size, generator=torch.Generator().manual_seed(0), device="cpu")
    return noise.clamp(-1, 1).to(like)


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
    if not kit.channels_last or (kit.buffers.device.type == "cuda" and not torch.backends.cudnn.enabled):
        raise Obstacle("this VAE is sped up only with channels_last and cuDNN on")
    for module in list(twin.modules()):
        if type(module) is nn.Sequential:
            _fuse_norms(module, kit.backend)
        elif type(module) in _classes("ResidualBlock"):
            module.forward = partial(_in_layout, torch.channels_last_3d, module.forward)
        elif type(module) in _classes("AttentionBlock"):
            module.forward = partial(_in_layout, torch.contiguous_format, module.forward)
        elif type(module) in _classes("Resample"):
            module.resample.forward = partial(_in_layout, torch.channels_last, module.resample.forward)
    return twin


def _fuse_norms(layers: nn.Sequential, backend: Backend) -> None:
    for place, (norm, after) in enumerate(zip(list(layers), list(layers)[1:], strict=False)):
        if type(after) is nn.SiLU and type(norm) in _classes("RMS_norm") and norm.channel_first and norm.bias is None:
            layers[place], layers[place + 1] = _NormAndSiLU(backend, norm), nn.Identity()


def _in_layout(layout: torch.memory_format, forward: Any, first: Tensor, *args: Any, **kwargs: Any) -> Any:
    return forward(first.contiguous(memory_format=layout), *args, **kwargs)


def _backends(settings: Settings, device: torch.device) -> list[type[Backend]]:
    return [backend for backend in ladder(settings, device) if backend in (FusedBackend, Backend)]


_WAN = Family(
    classes=(
        *_classes("WanVAE", "Encoder3d", "Decoder3d", "Resample", "ResidualBlock", "AttentionBlock"),
        *_classes("AvgDown3D", "DupUp3D", "Down_ResidualBlock", "Up_ResidualBlock"),
        *(nn.Upsample, nn.ZeroPad2d),
    ),
    functions=(),
    rewrite=_rewrite,
    backends=_backends,
    shared=(*_classes("CausalConv3d", "RMS_norm"), comfy.ops.disable_weight_init.Conv2d),
)
