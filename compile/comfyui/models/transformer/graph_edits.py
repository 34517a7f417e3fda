"""What we change in a block's graph before Inductor compiles it."""

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import CodeType
from typing import Any

from torch import fx

from .decompositions import torch_decomposition
from .kitchen_decompositions import kitchen_decomposition

_STOCK = [sys.modules.get(name) for name in ("comfy.ops", "comfy_kitchen", "einops", "torch")]
_HOMES = [Path(__file__).parents[3], *(Path(each.__file__).parent for each in _STOCK if each and each.__file__)]
_KNOWN_CODE = ("<", *(f"{home}{os.sep}" for home in _HOMES))


def edit_graph(module: fx.GraphModule, traced: Sequence[CodeType], fuses: bool) -> bool:
    """Another pack's function may do more than compute, which a replay would leave out."""
    if fuses:
        for node in list(module.graph.nodes):
            if node.op == "call_function" and (
                decomposition := kitchen_decomposition(node) or torch_decomposition(node)
            ):
                _decompose(node, decomposition)
        module.recompile()
    return all(map(_is_known, (code.co_filename for code in traced)))


def _is_known(file: str) -> bool:
    return file.startswith(_KNOWN_CODE) or (file.startswith(str(Path(os.__file__).parent)) and "-packages" not in file)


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
