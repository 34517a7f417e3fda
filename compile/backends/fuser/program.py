"""Stage 5: runs a schedule as a flat list of launches and calls, and frees each buffer after its last use."""

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from .buffers import ALIGNMENT, Buffer, View
from .codegen import Kernel, Launch
from .indexing import Grid
from .record import Op
from .schedule import Schedule, buffers_of, views_in

Tensors = dict[Buffer, Tensor]
_OPERAND = "QIIIi"
"""The fields of `Operand` in prelude.cuh."""


class BuiltKernel(Protocol):
    def __call__(self, grid: Grid, operands: bytes, /) -> None: ...


class Program:
    def __init__(self, schedule: Schedule, built: Mapping[Kernel, BuiltKernel]) -> None:
        self.schedule = schedule
        self._outputs = _getter(schedule.outputs)
        last_uses = {each: step for step in schedule.steps for buffers in buffers_of(step) for each in buffers}
        for view in views_in(schedule.outputs):
            last_uses.pop(view.buffer, None)
        self._steps = [
            (
                _call(step) if isinstance(step, Op) else _launch(step, built[step.kernel]),
                [each for each in set().union(*buffers_of(step)) if last_uses.get(each) is step],
            )
            for step in schedule.steps
        ]

    def __call__(self, inputs: Sequence[object]) -> Sequence[object]:
        given = zip(self.schedule.inputs, inputs, strict=True)
        tensors: Tensors = {buffer: each for buffer, each in given if buffer and isinstance(each, Tensor)}
        for run, finished in self._steps:
            run(tensors)
            for buffer in finished:
                del tensors[buffer]
        outputs = self._outputs(tensors)
        assert isinstance(outputs, list)
        return outputs


def _launch(launch: Launch, kernel: BuiltKernel) -> Callable[[Tensors], None]:
    pack = struct.Struct(_OPERAND * len(launch.operands)).pack
    numbers = [number for each in launch.operands for number in (0, *each.steps, each.outer_stride)]
    starts = [(each.buffer, each.offset * each.buffer.dtype.itemsize) for each in launch.operands]
    written = buffers_of(launch)[1]

    def run(tensors: Tensors) -> None:
        for buffer in written:
            if buffer not in tensors:
                tensors[buffer] = _allocated(buffer)
        fields = numbers.copy()
        fields[:: len(_OPERAND)] = [tensors[buffer].data_ptr() + start for buffer, start in starts]
        kernel(launch.grid, pack(*fields))

    return run


def _call(op: Op) -> Callable[[Tensors], None]:
    args, kwargs = [_getter(each) for each in op.args], {name: _getter(each) for name, each in op.kwargs.items()}
    has_two_devices = len({each.device for buffers in buffers_of(op) for each in buffers}) > 1

    def run(tensors: Tensors) -> None:
        # The warm-up looks for torch's warning of a wait, which a call through `torch.ops` does not pass on.
        if has_two_devices and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a block copies a tensor between the CPU and the GPU")
        returned = op.target(*[get(tensors) for get in args], **{name: get(tensors) for name, get in kwargs.items()})
        results = (returned,) if isinstance(returned, Tensor) else tree_leaves(returned)
        for view, result in zip(op.results, results, strict=False):
            if view is not None:
                tensors[view.buffer] = _as_recorded(result, view.buffer)

    return run


def _as_recorded(result: Tensor, buffer: Buffer) -> Tensor:
    """Kernels rely on the strides that the fake operator gave, which the real one need not keep to."""
    shape, strides, _ = buffer.layout
    if result.shape != shape or result.dtype != buffer.dtype or result.device != buffer.device:
        raise RuntimeError("an operator's result is not what its fake function says")
    actual = result.stride()
    if not result.data_ptr() % ALIGNMENT:
        if actual == strides:
            return result
        if all(size == 1 or ours == theirs for size, ours, theirs in zip(shape, strides, actual, strict=True)):
            return result.as_strided(shape, strides)
    return _allocated(buffer).copy_(result)


def _allocated(buffer: Buffer) -> Tensor:
    return torch.empty_strided(buffer.layout.shape, buffer.layout.strides, dtype=buffer.dtype, device=buffer.device)


def _getter(value: object) -> Callable[[Tensors], object]:
    """A whole input is passed on as the same object, with any attributes that it has."""
    if isinstance(value, View):
        buffer, (shape, strides, offset) = value.buffer, value.layout
        if value.layout == buffer.layout:
            return lambda tensors: tensors[buffer]
        return lambda tensors: tensors[buffer].as_strided(shape, strides, tensors[buffer].storage_offset() + offset)
    if isinstance(value, list | tuple) and views_in(value):
        getters = [_getter(each) for each in value]
        return lambda tensors: [get(tensors) for get in getters]
    return lambda _: value
