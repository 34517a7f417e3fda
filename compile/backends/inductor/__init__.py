"""torch.compile, one repeated block at a time."""

import functools
import types
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch

from ...cache.store import users_own_variables
from ...config.settings import Settings
from ...config.target import Target
from ...modeling.closures import with_functions
from ...modeling.repeated_blocks import GraphEdit, WholeBlock
from ...modeling.toolkit import Block
from ...ops.attention import Attention
from ...ops.kernels import reference
from ...ops.operations import Operations
from ...ops.operators import timings_in, tuned_attention
from ...ops.preload import preload
from ...ops.triton_support import require_triton, why_no_triton
from ...status.status import Status, summary
from ...utils.nested import tensors_in
from ...utils.outcome import Route
from ..base import MOST_SHAPES, Backend, Forward, listed
from .cache_use import counting_builds, one_build
from .platform import platform_options, require_inductor, shape_limit
from .sizes import open_image_sizes, open_token_counts, with_open_numbers

# Graphs are ours to capture, and frozen weights would miss a LoRA change.
_FIXED_OPTIONS = {"triton.cudagraphs": False, "freezing": False}


class _Build(NamedTuple):
    """The compiled code that a block's call has run last."""

    replayable: Hashable = None
    """The code, if the call did nothing but run it."""
    is_whole: bool = False


_latest_build: ContextVar[_Build] = ContextVar("latest_build")


class _TracedOperations(Operations):
    def attention(self, usual: Attention, name: str, replaceable: bool) -> Attention:
        if not replaceable:
            return cast(Attention, torch.compiler.disable(usual))
        return tuned_attention if self.target.settings.fusions.attention else reference.attention


class Inductor(Backend):
    route = Route("inductor", "Inductor")
    operations = _TracedOperations
    first_call_activity = "Compiling blocks with Inductor"
    traces = True

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        preload(inductor=True).join()
        if target.fuses:
            require_inductor()
        if target.device.type == "cuda" and target.fuses:
            require_triton()

    def compile(self, block: Block, repeats: int) -> Forward:
        """One compiled function serves all blocks of a kind, in all models. Their weights are its inputs."""
        settings, kind = self.target.settings, (block.kind, self.target.dtype, self.target.device)
        if isinstance(block, WholeBlock):
            return functools.partial(_for_all_sizes(kind, settings, block.edit, self.target.fuses), block)
        if repeats < 2:
            return block
        compiled, poll_cancel = _compiled_call(kind, settings, settings.dynamic != "off", None), self.target.poll_cancel

        def run(*inputs: Any) -> Any:
            poll_cancel()
            if settings.dynamic == "on":
                for tensor in tensors_in(inputs):
                    open_image_sizes(tensor)
            return compiled(block, *inputs)

        return run

    @contextmanager
    def running(self, status: Status) -> Iterator[None]:
        cache, limit = self.target.cache, shape_limit(MOST_SHAPES)
        with super().running(status), counting_builds(self.target, status), timings_in(cache), limit:
            yield

    def explain(self, error: Exception) -> str | None:
        text = str(error)
        if not isinstance(error, torch._dynamo.exc.TorchDynamoException):
            return None
        if "C++ compiler" in text or "Compiler: cl" in text:
            return "Inductor needs a C++ compiler; install one, or set backend to auto and mode to default"
        if "triton" in text.lower() and "install" in text.lower():
            return why_no_triton() or "Inductor needs Triton; reinstall the one that matches your PyTorch"
        settings, cause = self.target.settings, summary(getattr(error, "inner_exception", error))
        is_tuned = settings.changed("mode", "options", "fullgraph")
        remedy = "try without mode, options and fullgraph" if is_tuned else "the console has details"
        if own := users_own_variables():
            remedy += f"; if a build in your own {' or '.join(own)} is damaged, empty that folder"
        return f"Inductor failed ({cause}); {remedy}"

    def notes(self) -> list[str]:
        ignored = [name for name, value in self.target.settings.options if name in _FIXED_OPTIONS and value]
        return listed("ignored", ignored) + self.foreign_notes()


class Traced(Inductor):
    """Dynamo alone, which needs nothing installed. Its guards make it safe to replay a block as a CUDA graph."""

    route = Route("traced", "Traced blocks")
    first_call_activity = "Tracing blocks"

    def __init__(self, target: Target) -> None:
        super().__init__(replace(target, fuses=False))


def own_call(name: str) -> Forward:
    """A new `call(block, *inputs)`.

    Dynamo keeps its graphs and its record of changing sizes by code object and name. With one for each kind, a block
    of another width is neither a recompile nor a reason to go dynamic.
    """

    def call(block: Any, /, *inputs: Any) -> Any:
        return block.__call__(*inputs)  # Where an object is called, Dynamo in torch 2.7 compiles for that one alone.

    return types.FunctionType(call.__code__.replace(co_name=name), globals())


@functools.lru_cache(maxsize=64)
def _compiled_call(
    kind: Hashable, settings: Settings, dynamic: bool, edit: GraphEdit | None, fuses: bool = True
) -> Forward:
    from torch._inductor import list_mode_options

    from .cuts import calls_out, in_pieces

    options = {**list_mode_options(settings.mode), **dict(settings.options), **_FIXED_OPTIONS, **platform_options()}

    def build(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        return _build(graph, inputs, options) if fuses else graph.forward

    def backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        if edit is None:
            return build(graph, inputs)
        traced = getattr(torch._guards.TracingContext.get(), "traced_code", None)
        is_whole = (not traced or traced[0].co_name == name) and not graph.compile_subgraph_reason.graph_break  # type: ignore[union-attr]
        is_cut = calls_out(graph)
        stands_for_the_block = edit(graph, traced or (), fuses) and traced and is_whole and not is_cut
        built = in_pieces(graph, inputs, build) if is_cut else build(graph, inputs)

        def run(*inputs: Any) -> Any:
            _latest_build.set(_Build(built if stands_for_the_block else None, is_whole))
            return built(*inputs)

        return run

    name = f"block_{abs(hash((kind, settings, dynamic, fuses))):x}"
    return torch.compile(
        own_call(name), backend=backend, dynamic=None if dynamic else False, fullgraph=settings.fullgraph
    )


def _build(graph: torch.fx.GraphModule, inputs: list[Any], options: dict[str, Any]) -> Any:
    from torch._inductor.compile_fx import compile_fx

    from .capturable import capturable
    from .cse import CSEPass

    with one_build(), capturable():
        return compile_fx(graph, inputs, config_patches={**options, "post_grad_custom_pre_pass": CSEPass()})


@functools.lru_cache(maxsize=64)
def _for_all_sizes(kind: Hashable, settings: Settings, edit: GraphEdit | None, fuses: bool) -> Forward:
    """One build serves all sizes, unless `dynamic` is off."""
    fixed, flexible = (_compiled_call(kind, settings, dynamic, edit, fuses) for dynamic in (False, True))
    whole = _compiled_call(kind, replace(settings, fullgraph=True), True, edit, fuses)
    is_fixed, takes_open_numbers = settings.dynamic == "off", True

    def at_any_size(block: WholeBlock, inputs: Any, options: Any) -> Any:
        """Some code cannot be traced over a number that may change, as when it sorts. Then each value has a build."""
        nonlocal takes_open_numbers
        open_token_counts(inputs)
        if (opened := with_open_numbers(inputs)) is inputs:
            return flexible(block, *with_functions(inputs, options), options)
        if takes_open_numbers:
            try:
                return whole(block, *with_functions(opened, options), options)
            except torch._dynamo.exc.Unsupported:  # Raised before anything has run.
                takes_open_numbers = False
        with torch._dynamo.config.patch(specialize_int=True):
            return flexible(block, *with_functions(inputs, options), options)

    def run(block: WholeBlock, args: Any, kwargs: Any, options: Any) -> Any:
        before = _latest_build.set(_Build())
        try:
            if is_fixed:
                return fixed(block, *with_functions((args, kwargs), options), options)
            return at_any_size(block, (args, kwargs), options)
        finally:
            build = _latest_build.get()
            block.build, block.has_graph_breaks = build.replayable, not build.is_whole
            _latest_build.reset(before)

    return run
