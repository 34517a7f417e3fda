"""What describes one kind of video VAE."""

import importlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import ModuleType

import torch
from torch import nn

from .....modeling.toolkit import Toolkit
from .....ops.fused import FusedOperations
from .....utils.outcome import Unsupported
from .....utils.scoped import Interceptor
from ....twin import Architecture


class VideoTwin:
    """It holds the host's own convolutions and norms, which load their weights as they always do."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._replacements: list[tuple[nn.Module, str, Callable[..., object]]] = []

    def replace(self, layer: nn.Module, name: str, method: Callable[..., object]) -> None:
        """For the length of each call of the twin, `method` takes the place of that method of the host's `layer`."""
        self._replacements.append((layer, name, method))

    @contextmanager
    def entered(self) -> Iterator[None]:
        with ExitStack() as scope:
            for replacement in self._replacements:
                scope.enter_context(Interceptor(*replacement))
            yield


@dataclass(frozen=True)
class VideoKind:
    architecture: Architecture[VideoTwin]
    decoders: tuple[type, ...]
    """The classes by which it is recognised."""
    check_sizes: Mapping[str, tuple[int, int, int]]
    """The frames, height and width of the self-check for "encode" and for "decode"."""
    runs_whole: bool = False
    """Whether the loop over frames lies outside the encoder and the decoder."""
    gains_on_one_frame: bool = True
    decodes_by_blocks: bool = False
    """Whether its decoder is a transformer. All else here then describes its encoder."""
    takes_images: bool = False
    """Whether a VAE of this kind may be one for images, which the host hands it without an axis of frames."""


class HostCode:
    """Some modules under `comfy.ldm`. What a newer host has moved or renamed costs only this VAE its speed-up."""

    def __init__(self, *names: str) -> None:
        self._homes: list[ModuleType] = []
        for name in names:
            try:
                self._homes.append(importlib.import_module(f"comfy.ldm.{name}"))
            except ImportError:
                continue

    def classes(self, *names: str) -> tuple[type, ...]:
        return tuple(getattr(home, name) for home in self._homes for name in names if hasattr(home, name))


def require_channels_last(kit: Toolkit) -> None:
    if not kit.channels_last or (kit.buffers.device.type == "cuda" and not torch.backends.cudnn.enabled):
        raise Unsupported("this VAE is sped up only with channels_last and cuDNN on")


def require_group_norm(kit: Toolkit) -> None:
    has_kernel = isinstance(kit.ops, FusedOperations) and kit.fusions.group_norm
    if not has_kernel and kit.buffers.device.type == "cuda":
        raise Unsupported("this VAE gains only from the group_norm kernel, which is off or cannot run here")
