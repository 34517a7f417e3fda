"""A trial goes along with one of our calls, and sets that call's time against a reference."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from ..modeling.pieces import TracedPiece
from ..utils.timing import Stopwatch
from .call import AnyCall
from .guards import ModuleGuards
from .speedup import Sample

RunPiece = Callable[[TracedPiece, Sequence[object]], Sequence[object]]

SAMPLES_IN_A_STEP = 3
"""Each sample takes a third of the blocks, or fewer, so that all samples together cost at most one step."""


class RegionKind(NamedTuple):
    """Regions of one kind take the same inputs, and about the same time."""

    kind: Hashable
    size: Hashable
    is_whole: bool


class Trial:
    """This class times nothing. Its subclasses each have their own reference."""

    def start_region(self) -> None: ...

    def end_region(self, call: AnyCall, kind: RegionKind, guards: ModuleGuards) -> None: ...

    def timing_a_piece(self) -> AbstractContextManager[None]:
        """For a piece of a whole model that runs patches."""
        return nullcontext()

    def run_traced(self, piece: TracedPiece, inputs: Sequence[object], run_built: RunPiece) -> Sequence[object]:
        """Returns the result of `run_built`."""
        return run_built(piece, inputs)

    def sample(self, our_call: Stopwatch) -> Sample | None:
        """Returns None if the reference cannot or should not run."""
        return None


NO_TRIAL = Trial()
