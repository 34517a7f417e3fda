"""A piece is a stretch of a twin's work in which no foreign code runs."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TypeVar

Inputs = TypeVar("Inputs")
Result = TypeVar("Result")


@dataclass(frozen=True, eq=False)
class TracedPiece:
    """One of Dynamo's graphs. Both functions take the graph's inputs, among which are the weights."""

    traced: Callable[..., Sequence[object]]
    """Runs the graph node by node, on torch's kernels. It is the reference for `built`, and its fallback."""
    built: Callable[..., Sequence[object]]
    written: tuple[int, ...]
    """The places of the inputs that the graph changes."""
    is_repeatable: bool
    """Whether it is certain that no operator in the graph runs foreign code."""


class Pieces:
    """Runs the pieces of one call. This class only calls them; the runtime's also checks, replays and recovers."""

    has_failed = False
    """Whether the rest of the call must do without compiling."""
    may_be_replayed = False
    """Whether a CUDA graph may be made of the call, or of its pieces."""

    def run(self, piece: Callable[[Inputs], Result], inputs: Inputs, graph_name: Hashable = None) -> Result:
        """`piece` must not change `inputs`. With a `graph_name` it may be replayed, so it may read only weights too."""
        return piece(inputs)

    def run_traced(self, piece: TracedPiece, inputs: Sequence[object]) -> Sequence[object]:
        return piece.built(*inputs)

    def before_foreign_code(self) -> None:
        """Comes before a call that may run foreign code. From then on the call cannot be made again."""

    def note_foreign_call(self) -> None:
        """A function is about to be called between two pieces, and is none of the host's attentions."""

    def note_added_work(self) -> None:
        """A patch has given our pieces larger tensors than the model has without that patch."""

    def is_twin_current(self) -> bool:
        """Is asked between pieces. If foreign code has changed the block meanwhile, the host's layers go on."""
        return True

    def note_graph_break(self) -> None:
        """The call is in several pieces, although no foreign code was found in it."""

    def tracing_failed(self, error: Exception) -> None:
        """If this method returns, the code that could not be traced or built runs as it is written."""
        raise error
