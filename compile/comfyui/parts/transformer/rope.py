"""Spells out comfy-kitchen's rotary embeddings in our own graphs, so that Inductor can fuse them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

_aten = torch.ops.aten


def inline_rope(module: fx.GraphModule) -> None:
    for node in list(module.graph.nodes):
        rule = _RULES.get(str(node.target).removesuffix(".default")) if node.op == "call_function" else None
        if rule is None or node.kwargs or not _covers_all_tokens(node):
            continue
        with module.graph.inserting_before(node):
            result = rule(_Writer(module.graph), *node.args)
        if isinstance(result, tuple):
            for item in list(node.users):
                item.replace_all_uses_with(result[item.args[1]])
                module.graph.erase_node(item)
        else:
            node.replace_all_uses_with(result)
        module.graph.erase_node(node)
    module.recompile()


def _example(node: fx.Node) -> Any:
    return node.meta["example_value"]


def _covers_all_tokens(node: fx.Node) -> bool:
    """The real operation trims a table that is longer than its input. Ours does not."""
    tensors = [_example(each) for each in node.all_input_nodes if isinstance(_example(each), torch.Tensor)]
    table = next((tensor for tensor in tensors if tensor.ndim == 6), None)
    if table is None or tensors[0].ndim != 4:
        return False
    sizes = [size if isinstance(size, int) else size.node.hint for size in (tensors[0].shape[2], table.shape[2])]
    return sizes[1] in (1, sizes[0])


class _Writer:
    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph

    def _add(self, operation: Any, *arguments: Any) -> fx.Node:
        return self._graph.call_function(operation, arguments)

    def rotate(self, tokens: fx.Node, table: fx.Node, dtype: torch.dtype | None = None) -> fx.Node:
        pairs = self._add(_aten.unflatten.int, self._add(_aten.to.dtype, tokens, _example(table).dtype), -1, [-1, 1, 2])
        halves = [
            self._add(_aten.mul.Tensor, *(self._add(_aten.select.int, each, -1, half) for each in (table, pairs)))
            for half in (0, 1)
        ]
        rotated = self._add(_aten.flatten.using_ints, self._add(_aten.add.Tensor, *halves), -2, -1)
        return self._add(_aten.to.dtype, rotated, dtype or _example(tokens).dtype)

    def normalise_and_rotate(self, tokens: fx.Node, table: fx.Node, scale: fx.Node, eps: float) -> fx.Node:
        normed = self._add(_aten.rms_norm.default, tokens, [_example(scale).shape[0]], scale, eps)
        return self.rotate(normed, table, _example(tokens).dtype)


_RULES: dict[str, Callable[..., Any]] = {
    "comfy_kitchen.apply_rope1": _Writer.rotate,
    "comfy_kitchen.apply_rope": lambda out, query, key, table: (out.rotate(query, table), out.rotate(key, table)),
    "comfy_kitchen.rms_rope1": _Writer.normalise_and_rotate,
    "comfy_kitchen.rms_rope": lambda out, query, key, table, query_scale, key_scale, eps: (
        out.normalise_and_rotate(query, table, query_scale, eps),
        out.normalise_and_rotate(key, table, key_scale or query_scale, eps),
    ),
}
