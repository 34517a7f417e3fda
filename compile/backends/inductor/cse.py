"""Has Inductor compute once what a block computes several times, such as the rounded input of Q, K and V."""

from typing import Any

import torch
from torch import fx
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

_NEW_MEMORY = ("clone", "empty", "full", "zeros", "ones")


class CSEPass(CustomGraphPass):
    """Runs on the functional graph, where nothing is changed in place before the end."""

    def __call__(self, graph: fx.Graph) -> None:
        first: dict[str, fx.Node] = {}
        for node in list(graph.nodes):
            if _is_pure(node) and not any(map(_is_result, node.users)):
                earlier = first.setdefault(repr((node.target, node.args, node.kwargs)), node)
                if earlier is not node:
                    node.replace_all_uses_with(earlier)
                    graph.erase_node(node)

    def uuid(self) -> Any:
        return get_hash_for_files((__file__,))


def _is_pure(node: fx.Node) -> bool:
    operator = node.target
    if node.op != "call_function" or not isinstance(operator, torch._ops.OpOverload):
        return False
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    return not (operator._schema.is_mutable or is_random or any(word in operator.name() for word in _NEW_MEMORY))


def _is_result(node: fx.Node) -> bool:
    """Whether it leaves the block, itself or as a view. Two results must not become one tensor."""
    return node.op == "output" or (getattr(node.target, "is_view", False) and any(map(_is_result, node.users)))
