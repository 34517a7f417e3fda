"""Turns a call of a video VAE into a `Call`.

A twin runs the host's own code, with its chunks and its frame caches. It keeps videos channels_last, which spares
cuDNN two transpositions for each convolution, and fuses the norms.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .....runtime.call import Call
from .h3 import H3
from .hunyuan import HUNYUAN
from .kind import VideoKind
from .ltx import LTX
from .wan import WAN

Inputs = tuple[str, Tensor, dict[str, Any]]
"""A method's name, its video and its keywords."""

_OUTPUT_BUFFER = "output_buffer"
_KNOWN_OPTIONS = {"device", "timestep", _OUTPUT_BUFFER}


def video_kind(autoencoder: Any, axes: int | None) -> VideoKind | None:
    """`axes` are those of a latent, after its channels."""
    decoder = type(getattr(autoencoder, "decoder", None))
    kinds = [kind for kind in (WAN, HUNYUAN, LTX, H3) if axes == 3 or (axes == 2 and kind.takes_images)]
    return next((kind for kind in kinds if decoder in kind.decoders), None)


def is_usual_call(kind: VideoKind, args: tuple[Any, ...], options: dict[str, Any]) -> bool:
    known = options.keys() <= _KNOWN_OPTIONS and not isinstance(options.get("timestep"), Tensor)
    return known and len(args) == 1 and getattr(args[0], "ndim", 0) in ((4, 5) if kind.takes_images else (5,))


def video_call(kind: VideoKind, module: Any, patcher: Any, task: str, video: Tensor, options: dict[str, Any]) -> Call:
    """`task` is "encode" or "decode". `module` is that half of the VAE, or all of it if `kind` runs whole."""
    method = kind.method(task)
    # Were both sides of the self-check to write into one buffer, they could never differ.
    unbuffered = {name: value for name, value in options.items() if name != _OUTPUT_BUFFER}
    return Call(
        module=module,
        part=kind.part,
        patcher=patcher,
        dtype=video.dtype,
        device=options.get("device") or video.device,
        inputs=(method, video, options),
        on_plain=partial(_run, module),
        on_twin=lambda twin, inputs: _run(twin, inputs).contiguous(),
        fall_back=partial(_run, module, (method, video, options)),
        admit=lambda _: (task, video.ndim),
        rehearsal=lambda: (method, _noise(video, kind.rehearsed[task][2 - video.ndim :]), unbuffered),
    )


def _noise(like: Tensor, size: tuple[int, ...]) -> Tensor:
    """A crop may be flat grey, which decodes to values so near zero that rounding looks like an error."""
    noise = torch.randn(1, like.shape[1], *size, generator=torch.Generator().manual_seed(0), device="cpu")
    return noise.clamp(-1, 1).to(like)


def _run(module: Any, inputs: Inputs) -> Any:
    method, video, options = inputs
    return getattr(module, method)(video, **options)
