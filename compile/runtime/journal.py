"""Keeps what other code has answered during one call of a block, so that it is never asked twice.

The block may be run several times: by the host for the self-check, by the twin, and by the host again after a failure.
Only the first run that reaches a call out makes it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..modeling.call_outs import Shape, answering, keep, shape_of
from ..utils.comparing import comparable, disagreement
from ..utils.nested import is_broadcast, layout_of, map_tensors, tensors_in
from ..utils.outcome import Cause, Diverged, Unsupported


class Line(NamedTuple):
    """What a self-check has learned of one call out."""

    name: str
    shape: Shape
    written: tuple[int, ...]
    """Which of its tensors it changed."""
    details: Any
    """What only an untraced call can tell of its arguments."""


Script = Sequence[Line]


class Callee:
    """The code that a block calls out to."""

    def settled(self, arguments: Any, details: Any) -> tuple[Any, Any]:
        """Packed arguments in a form that is equal for a traced and an untraced call, and their `Line.details`."""
        raise NotImplementedError

    def __call__(self, name: str, arguments: Any, details: Any) -> Any:
        raise NotImplementedError

    def resume(self, position: int) -> None:
        """Comes after each answer, whether it is new or kept."""

    has_changed_the_options = False
    """Whether it has changed something that the rest of the block reads."""


class _Entry(NamedTuple):
    line: Line
    result: Any
    writes: dict[int, Tensor]
    arguments: Any
    """A copy on the CPU, if the call was made in a self-check."""


class Journal:
    def __init__(self, callee: Callee, dtype: torch.dtype, tolerance: float) -> None:
        self._callee, self._dtype, self._tolerance = callee, dtype, tolerance
        self._entries: list[_Entry] = []
        self._faults: list[str | None] = []
        self.script: Script | None = None
        """What the twin expects. None until the self-check's plain run is over."""

    def __len__(self) -> int:
        return len(self._entries)

    @contextmanager
    def run(self, on_twin: bool) -> Iterator[None]:
        """Surrounds one run of the block."""
        self._faults.clear()
        before = answering.set(self._answer_the_twin if on_twin else self._answer)
        try:
            yield
        finally:
            answering.reset(before)

    def learn(self) -> Script:
        """From the plain run of a self-check."""
        try:
            layout_of([(entry.arguments, entry.line.shape) for entry in self._entries])
        except TypeError as error:
            raise Unsupported(
                f"a patch takes or returns {error}, which cannot be compiled", Cause.FOREIGN_CODE
            ) from None
        self.script = [entry.line for entry in self._entries]
        return self.script

    def fault(self) -> str | None:
        """In a self-check the twin gets the plain run's answers, so its own work before each shows only here."""
        if len(self._faults) != len(self._entries):
            return "a patch another number of calls"
        return next(filter(None, self._faults), None)

    def _answer_the_twin(self, position: int, name: str, arguments: Any) -> Any:
        script = self.script or ()
        if position >= len(script) or (expected := script[position]).name != name:
            raise Diverged
        result = self._answer(position, name, arguments, expected)
        if not _is_alike(self._entries[position].line.shape, expected.shape) or self._callee.has_changed_the_options:
            raise Diverged
        return result

    def _answer(self, position: int, name: str, arguments: Any, expected: Line | None = None) -> Any:
        arguments, details = self._callee.settled(arguments, expected and expected.details)
        if position == len(self._entries):
            self._entries.append(self._ask(name, arguments, details, expected))
        else:
            entry, tensors = self._entries[position], tensors_in(arguments)
            if expected is not None and entry.arguments is not None:
                self._faults.append(_difference(arguments, entry.arguments, self._dtype, self._tolerance))
            for index, written in entry.writes.items():
                tensors[index].copy_(written)
        self._callee.resume(position)
        # The block may change its copy, and compiled code counts on that copy's strides and alignment.
        return map_tensors(
            lambda each: each.clone(memory_format=torch.contiguous_format), self._entries[position].result
        )

    def _ask(self, name: str, arguments: Any, details: Any, expected: Line | None) -> _Entry:
        tensors, before = tensors_in(arguments), _on_the_cpu(arguments) if self.script is None else None
        given = [each.shape for each in tensors]
        for index in expected.written if expected else ():
            keep(tensors[index])
        result = self._callee(name, arguments, details)
        shape = shape_of(result, given)
        if expected is None:
            written = _changed(tensors, tensors_in(before))
        elif _is_alike(shape, expected.shape) and not self._callee.has_changed_the_options:
            written = expected.written
        else:  # It does something new, and the host will run the block again.
            written = tuple(index for index, each in enumerate(tensors) if each.numel() and not is_broadcast(each))
        line = Line(name, shape, written, details)
        return _Entry(line, result, {index: tensors[index].clone() for index in written}, before)


def _is_alike(shape: Shape, expected: Shape) -> bool:
    try:
        return layout_of(shape) == layout_of(expected)
    except TypeError:
        return False


def _on_the_cpu(arguments: Any) -> Any:
    return map_tensors(lambda each: each.to("cpu", copy=True), arguments)


def _changed(tensors: list[Tensor], copies: list[Tensor]) -> tuple[int, ...]:
    pairs = enumerate(zip(tensors, copies, strict=False))
    return tuple(index for index, (now, old) in pairs if not is_broadcast(now) and not now.equal(old.to(now.device)))


def _difference(ours: Any, theirs: Any, dtype: torch.dtype, tolerance: float) -> str | None:
    if map_tensors(Tensor.size, ours) != map_tensors(Tensor.size, theirs):
        return "a patch other arguments"
    pairs = [pair for pair in zip(tensors_in(ours), tensors_in(theirs), strict=True) if comparable(pair[1])]
    return next(filter(None, (disagreement(*pair, dtype, least_tolerance=tolerance) for pair in pairs)), None)
