"""What we change in a block's graph before Inductor compiles it."""

from collections.abc import Callable
from typing import Any

from torch import fx

from .decompositions import torch_decomposition
from .kitchen_decompositions import kitchen_decomposition


def decompose_for_inductor(module: fx.GraphModule) -> None:
    for node in list(module.graph.nodes):
        if node.op == "call_function" and (rule := kitchen_decomposition(node) or torch_decomposition(node)):
            _decompose(node, rule)
    module.recompile()


def _decompose(node: fx.Node, decomposition: Callable[..., Any]) -> None:
    graph = node.graph
    as_proxy: Any = _Tracer(graph).proxy
    with graph.inserting_before(node):
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), as_proxy)
        result = decomposition(*args, **kwargs)
    items: Any = node.users
    pairs = [(item, result[item.args[1]]) for item in items] if isinstance(result, tuple) else [(node, result)]
    for old, new in pairs:
        new.node.meta.update(old.meta)
        old.replace_all_uses_with(new.node)
        graph.erase_node(old)
    if isinstance(result, tuple):
        graph.erase_node(node)


class _Tracer(fx.proxy.GraphAppendingTracer):
    """torch caches a graph only if the nodes whose methods are called have this key."""

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        node = super().create_node(*args, **kwargs)
        node.meta["example_value"] = None
        return node
