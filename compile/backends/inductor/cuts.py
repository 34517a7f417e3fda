"""Cuts a traced block where it calls out, and builds the pieces.

A piece's results belong to Python, so the code between two pieces may keep or change them. Inside one build, as an
operator's arguments, their memory would be used again.
"""

import operator
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.passes.split_module import split_module

from ...modeling.call_outs import handed_over, real_call, traced_call

Build = Callable[[fx.GraphModule, list[Any]], Any]

torch.compiler.allow_in_graph(traced_call)


def calls_out(module: fx.GraphModule) -> bool:
    return any(node.target is traced_call for node in module.graph.nodes)


def in_pieces(module: fx.GraphModule, inputs: list[Any], build: Build) -> Any:
    pieces: dict[fx.Node, int] = {}
    latest = 0
    for node in module.graph.nodes:
        if node.target is traced_call:
            pieces[node], latest = latest + 1, latest + 2
        elif node.target is operator.getitem and getattr(node.args[0], "target", None) is traced_call:
            pieces[node] = pieces[node.args[0]]
        else:
            pieces[node] = latest
    whole = split_module(module, module, pieces.__getitem__, keep_original_order=True)
    graphs = {name: cast(fx.GraphModule, piece).graph for name, piece in whole.named_children()}
    fake_mode: Any = torch._guards.detect_fake_mode(inputs)
    _Builder(whole, fake_mode, build).run(
        *(fake_mode.from_tensor(each) if isinstance(each, Tensor) else each for each in inputs)
    )
    _hand_over_arguments(whole, graphs)
    return whole.forward


def _hand_over_arguments(whole: fx.GraphModule, graphs: dict[str, fx.Graph]) -> None:
    """The host's int8 attention frees Q, K and V once it has rounded them, if it holds the only reference."""
    for node in whole.graph.find_nodes(op="call_module"):
        inner = graphs[node.target]
        for call in inner.find_nodes(op="call_function", target=real_call):
            given: list[fx.Node] = []
            fx.node.map_arg(call.args, given.append)
            for place, placeholder in enumerate(inner.find_nodes(op="placeholder")):
                is_a_tensor = isinstance(placeholder.meta.get("example_value"), Tensor)
                if is_a_tensor and given.count(placeholder) == 1 and node.args[place].op != "placeholder":
                    with whole.graph.inserting_before(node):
                        node.update_arg(place, whole.graph.call_function(handed_over, (node.args[place],)))
    whole.recompile()


class _Builder(fx.Interpreter):
    """Runs the cut graph on fake tensors, and replaces each piece as it gets to it."""

    def __init__(self, whole: fx.GraphModule, fake_mode: Any, build: Build) -> None:
        super().__init__(whole)
        self._fake_mode, self._build = fake_mode, build
        self.extra_traceback = False

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        piece = self.fetch_attr(target)
        with self._fake_mode, enable_python_dispatcher():
            result = piece(*args)
        if not calls_out(piece):
            vars(self.module)[target] = self._build(piece, list(args))
            return result
        for node in piece.graph.nodes:
            node.target = real_call if node.target is traced_call else node.target
        piece.recompile()
        vars(self.module)[target] = piece.forward
        return result
