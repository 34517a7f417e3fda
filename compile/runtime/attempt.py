"""Runs the pieces of one call of a twin: checks them, replays them, and finishes the call if one fails.

Once foreign code has run, the call cannot be made again. From then on a piece that fails is run again, uncompiled.
"""

import traceback
from array import array
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Generic, cast

import torch
from torch import Tensor

from ..modeling.pieces import Inputs as PieceInputs
from ..modeling.pieces import Pieces, Result, TracedPiece
from ..modeling.toolkit import Toolkit
from ..utils.nested import shapes_in, shares_memory
from ..utils.outcome import BackendError, NotWhole, is_out_of_memory
from .call import Call, Inputs, Model, Twin
from .guards import ModuleGuards
from .host import Host
from .kind import SharedKindState
from .recovery import Progress
from .self_check import CPU, InputBackup, compare
from .step import Step
from .weights import TwinWeights


@dataclass(frozen=True)
class Built(Generic[Model]):
    """The lasting parts of one region's fast path."""

    twin: Twin[Model]
    kit: Toolkit
    weights: TwinWeights
    kind: SharedKindState
    host: Host
    guards: ModuleGuards


class Attempt(Pieces, Generic[Model, Inputs]):
    """Use it in a `with` block."""

    def __init__(self, built: Built[Model], call: Call[Model, Inputs], step: Step, graph_name: Hashable = None) -> None:
        """With a `graph_name`, which stands for the twin and its weights' addresses, pieces may be replayed."""
        self._built, self._call, self._step, self._graph_name = built, call, step, graph_name
        self.may_be_replayed = graph_name is not None
        self._scope = ExitStack()
        self._backup: InputBackup | None = None
        self._is_uncompiled = False
        self.progress = Progress.NOTHING
        self.has_called_foreign_code = self.has_added_work = False
        self.error: Exception | None = None
        """The failure that the call has got over."""

    def __enter__(self) -> "Attempt[Model, Inputs]":
        return self

    def __exit__(self, *_: object) -> None:
        self._scope.close()

    def before_foreign_code(self) -> None:
        self._built.weights.binder.before_foreign_code()
        self._step.note_foreign_code()
        self.progress = Progress.FOREIGN_CODE_RAN

    def note_foreign_call(self) -> None:
        self.has_called_foreign_code = True

    def note_added_work(self) -> None:
        self.has_added_work = True

    def is_twin_current(self) -> bool:
        if self._is_uncompiled:
            return False
        if self._built.guards.holds(self._call.module) and self._built.weights.binder.is_current():
            return True
        self.has_failed = True
        self._step.status.note("another node changes a block while it runs, so the rest of that block is plain")
        self._finish_without_compiling()
        return False

    def note_graph_break(self) -> None:
        self._step.status.note("a block could not be traced whole, so it gains less and has no CUDA graph")

    def tracing_failed(self, error: Exception) -> None:
        if self.progress is not Progress.FOREIGN_CODE_RAN:
            raise error
        self._keep(error)
        self._make_room()
        self._finish_without_compiling()

    def run(self, piece: Callable[[PieceInputs], Result], inputs: PieceInputs, graph_name: Hashable = None) -> Result:
        if self.progress is not Progress.FOREIGN_CODE_RAN or self.has_failed:
            return piece(inputs)
        try:
            with self._step.timer.trial.timing_a_piece():
                if graph_name is None or self._graph_name is None:
                    return piece(inputs)
                return self._built.kind.graphs.run((self._graph_name, graph_name), piece, inputs, self._step)[0]
        except Exception as error:
            self._keep(error)
        self._make_room()
        self._finish_without_compiling()
        return piece(inputs)

    def run_traced(self, piece: TracedPiece, inputs: Sequence[object]) -> Sequence[object]:
        if self.has_failed:
            return piece.traced(*inputs)
        written, self._backup = tuple(inputs[place] for place in piece.written), None
        try:
            own = self._built.weights.binder.own_tensor_ids()
            varying = {place: each for place, each in enumerate(inputs) if id(each) not in own}
            self._check_once(piece, inputs, tuple(varying.values()), written)
            if written and self._step.is_repeatable:
                self.progress = Progress.CHANGED_INPUTS
            else:
                self._backup = InputBackup(written)
            return self._step.timer.trial.run_traced(piece, inputs, partial(self._run_built, varying))
        except Exception as error:
            if self.progress is not Progress.FOREIGN_CODE_RAN:
                raise
            self._keep(error)
            self.undo()
        finally:
            if self.progress is Progress.FOREIGN_CODE_RAN:
                self._backup = None
        self._make_room()
        return piece.traced(*inputs)

    def undo(self) -> None:
        """Puts back what the latest piece has written to, if a copy was kept."""
        if self._backup is not None:
            self._backup.restore()

    def _check_once(
        self, piece: TracedPiece, inputs: Sequence[object], activations: tuple[object, ...], written: tuple[object, ...]
    ) -> None:
        """The piece's own traced graph is its reference, so no foreign code runs for the check."""
        twin, kind, binder = self._built.twin, self._built.kind, self._built.weights.binder
        if (key := (piece, shapes_in(activations))) in kind.checked_pieces:  # A piece fixes its weights' shapes.
            return
        self._built.host.end_recording()
        self._step.status.spoil_timing()
        binder.preload(self._call)
        with self._call.without_coarse_rounding(twin.model):
            verdict = compare(
                lambda: (piece.built(*inputs), written),
                lambda: (piece.traced(*inputs), written),
                InputBackup((activations, written), CPU),
                self._call.dtype,
                max(twin.tolerance, self._call.tolerance()),
            )
        if verdict.fault:
            raise BackendError(f"a compiled piece gave {verdict.fault} in its self-check, and its back end is off")
        if not verdict.is_blind:
            kind.checked_pieces[key] = None

    def _run_built(self, varying: dict[int, object], piece: TracedPiece, inputs: Sequence[object]) -> Sequence[object]:
        """`varying` has the inputs that are not the twin's own, by their places."""
        if self._graph_name is None or self.progress is Progress.FOREIGN_CODE_RAN:
            return piece.built(*inputs)
        if any(isinstance(each, Tensor) and each.device != self._call.device for each in varying.values()):
            return piece.built(*inputs)  # A graph would freeze a value that is read on the CPU.
        if shares_memory(inputs, piece.written):
            return piece.built(*inputs)  # A graph works on copies, which would not see each other's writes.

        def launch(given: dict[int, object]) -> tuple[Sequence[object], list[object]]:
            whole = [given.get(place, each) for place, each in enumerate(inputs)]
            return piece.built(*whole), [whole[place] for place in piece.written]

        addresses = [each.data_ptr() for place, each in enumerate(cast(list[Tensor], inputs)) if place not in varying]
        name = (self._graph_name, piece, array("Q", addresses).tobytes())  # Bytes are hashed only once.
        (outputs, _), _ = self._built.kind.graphs.run(name, launch, varying, self._step, in_place=True)
        return outputs

    def _keep(self, error: Exception) -> None:
        self._built.host.end_recording()  # While the failed piece's tensors live.
        traceback.clear_frames(error.__traceback__)
        self.error, self.has_failed = error, True

    def _make_room(self) -> None:
        """Comes outside the error's handler, so that the failed piece's tensors are freed first."""
        if self.error is not None and is_out_of_memory(self.error):
            weights = self._built.weights
            self._built.kind.graphs.clear()
            if weights.can_stream:
                weights.start_streaming()
                weights.bind(self._call, derived=False)
            torch.cuda.empty_cache()

    def _finish_without_compiling(self) -> None:
        self._is_uncompiled = True
        self._scope.enter_context(self._built.kit.on_torch_kernels())
        self._scope.enter_context(self._call.without_compiling(self._built.twin.model))


class WholeAttempt(Attempt[Model, Inputs]):
    """For the self-check, which must run no foreign code."""

    def before_foreign_code(self) -> None:
        raise NotWhole
