"""The back end of torch.compile, one repeated block at a time."""

import functools
import types
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor

from ..attention import Attention, torch_attention
from ..nested import tensors_in
from ..settings import Settings
from ..status import Status, summary
from .base import Backend, BackendError, Block

# Graphs are ours to capture, and frozen weights would miss a LoRA change.
_FIXED_OPTIONS = {"triton.cudagraphs": False, "freezing": False}
_MOST_SHAPES = 64


class InductorBackend(Backend):
    name = "inductor"
    first_call_activity = "Compiling blocks with Inductor"

    def attention(self, usual: Attention, name: str, replaceable: bool) -> Attention:
        return torch_attention if replaceable else cast(Attention, torch.compiler.disable(usual))

    def compile(self, block: Block, kind: Hashable, repeats: int) -> Block:
        if repeats < 2:
            return block
        settings, poll_cancel = self.target.settings, self.target.poll_cancel
        compiled = _compiled_for((kind, self.target.dtype, self.target.device), settings)

        def run(*inputs: Any) -> Any:
            poll_cancel()
            if settings.dynamic == "on":
                for tensor in tensors_in(inputs):
                    _mark_sizes_dynamic(tensor)
            return compiled(block, *inputs)

        return cast(Block, run)

    @contextmanager
    def running(self, status: Status) -> Iterator[None]:
        from torch._dynamo import config, exc
        from torch._dynamo.utils import counters

        graphs, hits = counters["stats"]["unique_graphs"], counters["inductor"]["fxgraph_cache_hit"]
        try:
            with self.target.cache.in_use(), config.patch(recompile_limit=_MOST_SHAPES):
                yield
        except exc.TorchDynamoException as error:
            raise BackendError(_explain(error)) from error
        loads = counters["inductor"]["fxgraph_cache_hit"] - hits
        builds = max(0, counters["stats"]["unique_graphs"] - graphs - loads)
        status.builds += builds
        status.cache_loads += loads
        if builds:
            self.target.cache.trim()

    def notes(self) -> list[str]:
        ignored = [name for name, value in self.target.settings.options if name in _FIXED_OPTIONS and value]
        return [f"ignored: {', '.join(ignored)}"] if ignored else []

    def graph_obstacle(self) -> str | None:
        if torch.cuda.get_allocator_backend() == "cudaMallocAsync":
            return "Inductor's kernels cannot be captured under this allocator; use the fused back end"
        return None


@functools.lru_cache(maxsize=64)
def _compiled_for(kind: Hashable, settings: Settings) -> Callable[..., Any]:
    """One compiled function for all blocks of a kind. Their weights are among its inputs."""
    from torch._inductor import list_mode_options

    def call(block: Callable[..., Any], *inputs: Any) -> Any:
        return block(*inputs)

    # Dynamo keeps its graphs and its record of changing sizes by code object and name. With one for
    # each kind, a block of another width is neither a recompile nor a reason to go dynamic.
    code = call.__code__.replace(co_name=f"block_{abs(hash((kind, settings))):x}")
    options = {**list_mode_options(settings.mode), **dict(settings.options), **_FIXED_OPTIONS}
    return torch.compile(
        types.FunctionType(code, globals()),
        options=options,
        dynamic=False if settings.dynamic == "off" else None,
        fullgraph=settings.fullgraph,
    )


def _mark_sizes_dynamic(tensor: Tensor) -> None:
    """Every axis but the channels: axis 1 of an image, and the last of anything else."""
    channels = 1 if tensor.ndim == 4 else tensor.ndim - 1
    for axis in range(tensor.ndim):
        if axis != channels:
            torch._dynamo.maybe_mark_dynamic(tensor, axis)


def _explain(error: Exception) -> str:
    text = str(error)
    if "C++ compiler" in text or "Compiler: cl" in text:
        return "Inductor needs a C++ compiler; install one, or set backend to auto and mode to default"
    if "triton" in text.lower() and "install" in text.lower():
        return "Inductor needs Triton; install it (triton-windows on Windows) into ComfyUI's Python"
    return f"Inductor failed ({summary(error)}); try without mode, options and fullgraph"
