"""Turns a transformer's traced blocks into row kernels in CUDA C. It needs nothing that torch does not bring."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch

from ...config.settings import Settings
from ...config.target import Target
from ...ops.preload import preload
from ...utils.nested import tensors_in
from ...utils.outcome import BackendError
from ..base import Forward, Fused, listed
from ..dynamo import TracingBackend
from ..dynamo.cache_use import current_use, one_build
from ..dynamo.graph import TracedGraph
from . import nvrtc
from .codegen import Kernel
from .graph import FusedGraph
from .program import BuiltKernel

_OLDEST_CARD = (7, 5)


def require_fuser(device: torch.device | None = None) -> None:
    """Raises `BackendError` if this machine cannot build the fuser's kernels."""
    if torch.__version__ < "2.8":  # As the one that nexfort needs.
        raise BackendError(f"PyTorch {torch.__version__} is too old for a transformer's fused kernels; update PyTorch")
    if torch.cuda.is_available() and torch.cuda.get_device_capability(device) < _OLDEST_CARD:
        raise BackendError("fused kernels need an RTX 20 series card or later; nothing to do")
    nvrtc.library()


class Fuser(TracingBackend):
    route = Fused.route
    first_call_activity = "Fusing blocks"

    def __init__(self, target: Target) -> None:
        require_fuser(target.device)
        preload(inductor=False).join()  # Dynamo imports Triton too, if it is there.
        super().__init__(target, _fuse)

    def notes(self) -> list[str]:
        ignored = [name for name in self.target.settings.inductor_only() if name not in ("dynamic", "fullgraph")]
        return listed("ignored here (only the inductor back end reads them)", ignored) + self.foreign_notes()


def _fuse(graph: TracedGraph, settings: Settings) -> Forward:
    from torch.fx.experimental.symbolic_shapes import is_concrete_int  # Imported on use, like Dynamo.

    examples = tensors_in([node.meta.get("example_value") for node in graph.module.graph.nodes])
    fixed_sizes = {int(size) for each in examples for size in each.shape if is_concrete_int(size)}
    return FusedGraph(graph.forward, graph.written, fixed_sizes, _StepBuilder())


class _StepBuilder:
    """A graph serves every model that has its kind of block, so it builds for whichever step is running."""

    def building(self) -> AbstractContextManager[None]:
        current_use().target.poll_cancel()
        return one_build()

    def device(self) -> torch.device:
        return torch.empty(0, device=current_use().target.device).device

    def load(self, kernels: Sequence[Kernel], is_new_graph: bool) -> dict[Kernel, BuiltKernel]:
        use = current_use()
        loaded, built = nvrtc.load(kernels, self.device(), use.target.cache)
        use.cached_graphs += is_new_graph and not built
        use.status.builds += bool(built) and not is_new_graph
        return loaded

    def note_unfused(self) -> None:
        current_use().status.note("a part of a block could not be fused, and runs on torch's kernels")
