"""Finds what a traced graph does besides returning its results."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch._dynamo.output_graph import SubgraphTracer
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket

from ...ops.operators import HOST_CALLERS
from ...utils.nested import tensors_in

_FIRST_VERSION = "quickstep_first_version"
_KNOWN_LIBRARIES = ("aten", "prims", "comfy_kitchen", "quickstep")
_KNOWN_PACKAGES = ("torch", "einops")


@contextmanager
def noting_versions() -> Iterator[None]:
    """Trace within it, for `written_inputs`. The version counter of a fake view does not start at 0."""
    usual = SubgraphTracer.create_graph_input

    def create_graph_input(*args: Any, **kwargs: Any) -> fx.Proxy:
        proxy: fx.Proxy = usual(*args, **kwargs)
        proxy.node.meta[_FIRST_VERSION] = getattr(proxy.node.meta.get("example_value"), "_version", None)
        return proxy

    with mock.patch.object(SubgraphTracer, "create_graph_input", create_graph_input):
        yield


def written_inputs(module: fx.GraphModule) -> tuple[int, ...]:
    """Tracing has run the graph on fake tensors, whose version counters show most writes."""
    uncounted = {each.untyped_storage() for node in module.graph.nodes for each in _written_without_a_count(node)}
    return tuple(
        place
        for place, node in enumerate(module.graph.find_nodes(op="placeholder"))
        for tensor in _tensors_of(node)
        if tensor._version != node.meta.get(_FIRST_VERSION) or (uncounted and tensor.untyped_storage() in uncounted)
    )


def may_run_foreign_code(module: fx.GraphModule) -> bool:
    """Whether the graph holds another pack's operator, function or Triton kernel, or calls one of the host's layers."""
    if any(
        isinstance(node.target, HigherOrderOperator) or _calls_a_packs_function(node) for node in module.graph.nodes
    ):
        return True
    operators = (each for node in module.graph.nodes for each in _overloads_of(node))
    return any(each.namespace not in _KNOWN_LIBRARIES or each in HOST_CALLERS for each in operators)


def has_tensor_results(module: fx.GraphModule) -> bool:
    """Between two foreign calls, Dynamo may make a graph that only returns a size."""
    return any(_tensors_of(node.args) for node in module.graph.find_nodes(op="output"))


def _calls_a_packs_function(node: fx.Node) -> bool:
    """Dynamo leaves a function whole in the graph if its author has marked it with `allow_in_graph`."""
    return (
        isinstance(node.target, FunctionType) and str(node.target.__module__).partition(".")[0] not in _KNOWN_PACKAGES
    )


def _written_without_a_count(node: fx.Node) -> list[Tensor]:
    """`Tensor.data` has a counter of its own, and a library's operator need not count its writes."""
    if node.target is torch._C._autograd._get_data_attr:  # type: ignore[attr-defined]
        return [each for each in _tensors_of(node) if each._version]
    written = []
    for schema in (each._schema for each in _overloads_of(node) if each.namespace != "aten"):
        given = {**dict(zip((each.name for each in schema.arguments), node.args, strict=False)), **node.kwargs}
        written += [given.get(each.name) for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    return _tensors_of(written)


def _overloads_of(node: fx.Node) -> list[OpOverload]:
    if isinstance(node.target, OpOverloadPacket):
        return [getattr(node.target, name) for name in node.target.overloads()]
    return [node.target] if isinstance(node.target, OpOverload) else []


def _tensors_of(nodes: fx.node.Argument) -> list[Tensor]:
    return list(tensors_in(fx.map_arg(nodes, lambda node: node.meta.get("example_value"))))
