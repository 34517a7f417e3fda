"""The back end of torch.compile, one repeated block at a time."""

import functools
import types
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor

from ..config.settings import Settings
from ..core.nested import tensors_in
from ..core.status import Status, summary
from ..ops.attention import Attention
from ..ops.kernels import reference
from ..ops.operators import keep_timings_in, tuned_attention
from ..ops.preload import preload
from .base import MOST_SHAPES, Backend, BackendError, Block, Target, listed

# Graphs are ours to capture, and frozen weights would miss a LoRA change.
_FIXED_OPTIONS = {"triton.cudagraphs": False, "freezing": False}

GraphEdit = Callable[[torch.fx.GraphModule], None]


class InductorBackend(Backend):
    name = "inductor"
    first_call_activity = "Compiling blocks with Inductor"

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        preload(inductor=True).join()
        keep_timings_in(target.cache)

    def attention(self, usual: Attention, name: str, replaceable: bool) -> Attention:
        if not replaceable:
            return cast(Attention, torch.compiler.disable(usual))
        return tuned_attention if self.target.settings.fusions.attention else reference.attention

    def compiled_call(self, kind: Hashable, dynamic: bool | None, edit: GraphEdit | None = None) -> Callable[..., Any]:
        """A compiled `call(block, *inputs)`, shared by all blocks of a kind. Their weights are inputs."""
        return _compiled_call((kind, self.target.dtype, self.target.device), self.target.settings, dynamic, edit)

    def compile(self, block: Block, kind: Hashable, repeats: int) -> Block:
        if repeats < 2:
            return block
        settings, poll_cancel = self.target.settings, self.target.poll_cancel
        compiled = self.compiled_call(kind, False if settings.dynamic == "off" else None)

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
            with super().running(status), self.target.cache.in_use(), config.patch(recompile_limit=MOST_SHAPES):
                yield
        except exc.TorchDynamoException as error:
            raise BackendError(explain_failure(error)) from error
        loads = counters["inductor"]["fxgraph_cache_hit"] - hits
        builds = max(0, counters["stats"]["unique_graphs"] - graphs - loads)
        status.builds += builds
        status.cache_loads += loads
        if builds:
            self.target.cache.trim()

    def notes(self) -> list[str]:
        ignored = [name for name, value in self.target.settings.options if name in _FIXED_OPTIONS and value]
        return listed("ignored", ignored) + self.foreign_notes()

    def graph_obstacle(self) -> str | None:
        if torch.cuda.get_allocator_backend() == "cudaMallocAsync":
            return "Inductor's kernels cannot be captured under this allocator; use the fused back end"
        return None


@functools.lru_cache(maxsize=64)
def _compiled_call(
    kind: Hashable, settings: Settings, dynamic: bool | None, edit: GraphEdit | None
) -> Callable[..., Any]:
    from torch._inductor import list_mode_options
    from torch._inductor.compile_fx import compile_fx

    options = {**list_mode_options(settings.mode), **dict(settings.options), **_FIXED_OPTIONS}

    def inductor(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        if edit is not None:
            edit(graph)
        return compile_fx(graph, inputs, config_patches=options)

    def call(block: Callable[..., Any], /, *inputs: Any, **named: Any) -> Any:
        return block(*inputs, **named)

    # Dynamo keeps its graphs and its record of changing sizes by code object and name. With one for
    # each kind, a block of another width is neither a recompile nor a reason to go dynamic.
    code = call.__code__.replace(co_name=f"block_{abs(hash((kind, settings))):x}")
    function = types.FunctionType(code, globals())
    return torch.compile(function, backend=inductor, dynamic=dynamic, fullgraph=settings.fullgraph)


def _mark_sizes_dynamic(tensor: Tensor) -> None:
    """Every axis but the channels: axis 1 of an image, and the last of anything else."""
    channels = 1 if tensor.ndim == 4 else tensor.ndim - 1
    for axis in range(tensor.ndim):
        if axis != channels:
            torch._dynamo.maybe_mark_dynamic(tensor, axis)


def explain_failure(error: Exception) -> str:
    text = str(error)
    if "C++ compiler" in text or "Compiler: cl" in text:
        return "Inductor needs a C++ compiler; install one, or set backend to auto and mode to default"
    if "triton" in text.lower() and "install" in text.lower():
        return "Inductor needs Triton; install it (triton-windows on Windows) into ComfyUI's Python"
    return f"Inductor failed ({summary(error)}); try without mode, options and fullgraph"
