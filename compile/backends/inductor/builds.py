"""Has Inductor build one of Dynamo's graphs."""

from collections.abc import Sequence
from contextlib import nullcontext

from torch import fx
from torch._inductor import list_mode_options
from torch._inductor.compile_fx import compile_fx

from ...config.settings import Settings
from ..base import Forward
from ..dynamo.cache_use import one_build
from ..dynamo.graph import TracedGraph
from ..dynamo.hooks import current_trace
from .capturable import capturable
from .cse import CSEPass
from .platform import platform_options

FIXED_OPTIONS = {"triton.cudagraphs": False, "freezing": False}
"""Graphs are ours to capture, and frozen weights would miss a LoRA change."""


def compile_graph(graph: TracedGraph, settings: Settings) -> Forward:
    current_trace().rules.edit(graph.module)
    options = {**list_mode_options(settings.mode), **dict(settings.options), **FIXED_OPTIONS, **platform_options()}
    return _Build(graph.module, graph.example_inputs, options)


class _Build:
    def __init__(self, graph: fx.GraphModule, inputs: list[object], options: dict[str, object]) -> None:
        self._compiled, self._has_run = build(graph, inputs, options), False

    def __call__(self, *inputs: object) -> Sequence[object]:
        with nullcontext() if self._has_run else one_build():
            result: Sequence[object] = self._compiled(*inputs)
        self._has_run = True
        return result


def build(graph: fx.GraphModule, inputs: list[object], options: dict[str, object]) -> Forward:
    with one_build(), capturable():
        patches = {**options, "fallback_random": True, "post_grad_custom_pre_pass": CSEPass()}
        compiled: Forward = compile_fx(graph, inputs, config_patches=patches)  # type: ignore[arg-type, assignment]
    return compiled
