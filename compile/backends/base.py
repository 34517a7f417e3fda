"""What compilers share. On its own it compiles nothing, and blocks run as they are written."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from types import FunctionType
from typing import Any

from ..config.overrides import overridden
from ..config.target import Target
from ..modeling.layers import Layer
from ..modeling.toolkit import Block
from ..ops.fused import FusedOperations
from ..ops.operations import Operations
from ..status.status import Status
from ..utils.outcome import TORCH, Route

MOST_SHAPES = 64
"""How many shapes Dynamo compiles a block for, before it leaves the block uncompiled."""

Forward = Callable[..., Any]


class Backend:
    route = TORCH
    operations: type[Operations] = Operations
    first_call_activity = "Preparing this size"
    traces = False
    """Whether it follows a block's Python, which then cannot load a weight."""
    whole_model = False
    """Whether it acts through `run_model` alone, so that a patched call runs torch's kernels."""
    has_replayed = False

    def __init__(self, target: Target) -> None:
        """Raises `BackendError` if it cannot run here."""
        self.target = target

    def compile(self, block: Block, repeats: int) -> Forward:
        """`block`, or a faster equal. The twin has `repeats` blocks of its kind."""
        return block

    def run_model(self, forward: Forward, layers: Sequence[Layer], inputs: object, use_graph: bool = False) -> object:
        """`forward(inputs)` for a whole unpatched model, or a faster equal. `layers` hold its weights.

        With `use_graph` a `whole_model` back end may record and replay by itself, and says so in `has_replayed`.
        """
        return forward(inputs)

    def weights_changed(self, version: Hashable) -> None:
        """Called after the layers are given weights. Equal versions mean equal values; None is unknown."""

    def explain(self, error: Exception) -> str | None:
        """The cause and the remedy, if `error` is a failure to compile."""
        return None

    @contextmanager
    def running(self, status: Status) -> Iterator[None]:
        """Surrounds each model call."""
        with overridden(self.target.settings.overrides):
            yield

    def notes(self) -> list[str]:
        """What the user asked for and does not get."""
        ignored = self.target.settings.inductor_only()
        return listed("ignored here (only the inductor back end reads them)", ignored) + self.foreign_notes()

    def foreign_notes(self) -> list[str]:
        """The part of `notes` that names the settings of the optional back ends, and those that none takes as given."""
        settings = self.target.settings
        clamped = [f"{name} is now {value}" for name, value in settings.clamped_options]
        return [
            *self._nexfort_notes(),
            *self._onnx_notes(),
            *listed("ignored (not among the Inductor options that a workflow may set)", settings.ignored_options),
            *listed("out of range", clamped),
        ]

    def _nexfort_notes(self) -> list[str]:
        return listed("no counterpart outside nexfort", self.target.settings.onediff.without_counterpart)

    def _onnx_notes(self) -> list[str]:
        ignored = self.target.settings.changed("provider", "optimize_unet")
        return listed("ignored here (only the onnxruntime back end reads them)", ignored)

    def why_no_graph(self) -> str | None:
        """Why this back end cannot run inside a CUDA graph, or None."""
        return None


class Fused(Backend):
    """Our own kernels need no compiler."""

    route = Route("fused", "Fused kernels")
    operations = FusedOperations


def with_own_code(function: Forward, name: str) -> Forward:
    """A copy of `function`.

    Dynamo keeps its graphs and its record of changing sizes by code object and name. With one for each kind, a block
    of another width is neither a recompile nor a reason to go dynamic.
    """
    return FunctionType(function.__code__.replace(co_name=name), function.__globals__)


def listed(heading: str, names: Sequence[str]) -> list[str]:
    """A note that lists `names`, if there are any."""
    return [f"{heading}: {', '.join(names)}"] if names else []
