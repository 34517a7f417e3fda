"""Describes a call of a video VAE.

A twin runs the host's own code, with its chunks and its frame caches. It keeps videos channels_last, which spares
cuDNN two transpositions for each convolution, and fuses the norms.
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from .....backends import Backend, Fused, backend_chain
from .....config.settings import Settings
from .....modeling.pieces import Pieces
from .....modeling.toolkit import Toolkit
from .....modeling.video import noise_like
from .....runtime.call import Call, Twin
from ....protocols import Patcher
from .h3 import H3
from .hunyuan import HUNYUAN
from .kind import VideoKind, VideoTwin
from .ltx import LTX
from .wan import WAN

Inputs = tuple[Tensor, dict[str, Any]]
"""A video or its latent, and keywords."""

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


@dataclass(frozen=True, kw_only=True)
class VideoCall(Call[VideoTwin, Inputs]):
    runs_at_each_step = False

    kind: VideoKind
    task: str
    """Either "encode" or "decode". The module is that half of the VAE, or all of the VAE if the kind runs whole."""

    @classmethod
    def describe(
        cls, kind: VideoKind, module: nn.Module, patcher: Patcher, task: str, video: Tensor, options: dict[str, Any]
    ) -> "VideoCall":
        device, inputs = options.get("device") or video.device, (video, options)
        return cls(
            module=module, patcher=patcher, dtype=video.dtype, device=device, inputs=inputs, kind=kind, task=task
        )

    def backends(self, settings: Settings) -> list[type[Backend]]:
        return [each for each in backend_chain(settings, self.device) if each in (Fused, Backend)]

    def build_twin(self, kit: Toolkit) -> Twin[VideoTwin]:
        return self.kind.architecture.build_twin(self.module, kit)

    def check_key(self, model: VideoTwin) -> Hashable:
        return self.task, self.inputs[0].ndim

    def sample_for_check(self) -> "VideoCall":
        video, options = self.inputs
        # Were both sides of the self-check to write into one buffer, they could never differ.
        unbuffered = {name: value for name, value in options.items() if name != _OUTPUT_BUFFER}
        return replace(self, inputs=(noise_like(video, self.kind.check_sizes[self.task][2 - video.ndim :]), unbuffered))

    def run_twin(self, model: VideoTwin, inputs: Inputs, pieces: Pieces) -> object:
        with model.entered():
            return self._run(model.module, inputs).contiguous()

    def run_reference(self, inputs: Inputs) -> object:
        return self._run(self.module, inputs)

    def run_host(self) -> object:
        return self._run(self.module, self.inputs)

    def _run(self, module: nn.Module, inputs: Inputs) -> Tensor:
        result: Tensor = (getattr(module, self.task) if self.kind.runs_whole else module)(inputs[0], **inputs[1])
        return result
