"""What Dynamo's part hands to a compiler."""

from collections.abc import Callable
from typing import NamedTuple

from torch import fx

from ...config.settings import Settings
from ..base import Forward


class TracedGraph(NamedTuple):
    module: fx.GraphModule
    """The compiler may change it."""
    example_inputs: list[object]
    forward: Forward
    """Runs the graph as it was traced."""
    written: tuple[int, ...]
    """The places of the inputs that the graph changes."""


GraphCompiler = Callable[[TracedGraph, Settings], Forward]
