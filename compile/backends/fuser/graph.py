"""One traced graph, with a program for each set of sizes. Programs share their kernels, so a new size builds none."""

import logging
from collections.abc import Callable, Container, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import torch
from torch import Tensor

from ...utils.nested import shares_memory
from .buffers import ALIGNMENT
from .chunking import in_chunks
from .codegen import Kernel, Launch
from .program import BuiltKernel, Program
from .record import record
from .schedule import schedule

_MOST_PROGRAMS = 128

logger = logging.getLogger(__name__)


class Builder(Protocol):
    def building(self) -> AbstractContextManager[None]:
        """Surrounds the making of a program and its first run, in which matmuls and attention are tuned."""

    def device(self) -> torch.device:
        """Where kernels run."""

    def load(self, kernels: Sequence[Kernel], is_new_graph: bool) -> dict[Kernel, BuiltKernel]: ...

    def note_unfused(self) -> None: ...


class FusedGraph:
    def __init__(
        self,
        traced: Callable[..., Sequence[object]],
        written: Sequence[int],
        fixed_sizes: Container[int],
        builder: Builder,
    ) -> None:
        """`written` has the places of the inputs that the graph changes.

        Only `fixed_sizes`, which are the same in every call, are written into a kernel's source as a number of heads.
        """
        self._traced, self._written, self._fixed_sizes, self._builder = traced, written, fixed_sizes, builder
        self.programs: dict[Hashable, Program | None] = {}
        """None stands for sizes at which the graph could not be fused."""

    def __call__(self, *inputs: object) -> Sequence[object]:
        if shares_memory(inputs, self._written):  # A program takes each input for a buffer of its own.
            return self._run(None, inputs)
        if (key := tuple(map(_signature, inputs))) in self.programs:
            return self._run(self.programs[key], inputs)
        if len(self.programs) >= _MOST_PROGRAMS:
            del self.programs[next(iter(self.programs))]
        with self._builder.building():
            program = self.programs[key] = self._program(inputs)
            return self._run(program, inputs)

    def _run(self, program: Program | None, inputs: Sequence[object]) -> Sequence[object]:
        if program is not None:
            return program(inputs)
        self._builder.note_unfused()
        return self._traced(*inputs)

    def _program(self, inputs: Sequence[object]) -> Program | None:
        try:
            plan = in_chunks(schedule(record(self._traced, inputs), self._builder.device(), self._fixed_sizes))
        except Exception:  # Fake tensors have an error of their own for each thing that depends on the values.
            logger.debug("Quickstep: a graph could not be fused", exc_info=True)
            return None
        kernels = dict.fromkeys(step.kernel for step in plan.steps if isinstance(step, Launch))
        return Program(plan, self._builder.load(list(kernels), is_new_graph=not self.programs))


def _signature(value: object) -> Hashable:
    """All that a program depends on."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device, value.data_ptr() % ALIGNMENT
    return type(value), value
