"""Tensors without their values: a buffer, and where in that buffer a tensor's elements lie."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

ALIGNMENT = 16
"""Bytes. It is that of torch's own allocations, and the most that one instruction loads."""


class Layout(NamedTuple):
    """Strides and offset count elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    @property
    def end(self) -> int:
        """One past the last element."""
        reach = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return 0 if self.is_empty else self.offset + reach + 1

    @property
    def axes(self) -> list[int]:
        """Those along which the address changes, from the smallest stride to the largest."""
        moving = (axis for axis, size in enumerate(self.shape) if size > 1 and self.strides[axis])
        return sorted(moving, key=self.strides.__getitem__)

    @property
    def overlaps_itself(self) -> bool:
        """Whether two elements may have one address."""
        axes, reach = self.axes, 0
        for axis in axes:
            if self.strides[axis] <= reach:
                return True
            reach += (self.shape[axis] - 1) * self.strides[axis]
        return math.prod(self.shape) > math.prod(self.shape[axis] for axis in axes)

    def packed(self) -> "Layout":
        """The same order of axes, with no gaps and no offset."""
        strides, count = list(self.strides), 1
        for axis in self.axes:
            strides[axis], count = count, count * self.shape[axis]
        return Layout(self.shape, tuple(strides))

    def is_apart_from(self, other: "Layout") -> bool:
        """True for other rows of a matrix, and for other columns. In doubt it is False."""
        if self.end <= other.offset or other.end <= self.offset:
            return True
        if not (self.axes and other.axes) or (row := self.strides[self.axes[-1]]) != other.strides[other.axes[-1]]:
            return False
        widths = [each.end - each.offset - (each.shape[each.axes[-1]] - 1) * row for each in (self, other)]
        return widths[0] <= (other.offset - self.offset) % row <= row - widths[1]


@dataclass(frozen=True, eq=False)
class Buffer:
    """One allocation, or one input of the graph."""

    layout: Layout
    """That of the tensor that stands for the buffer. Its offset is 0."""
    dtype: torch.dtype
    device: torch.device
    alignment: int = ALIGNMENT

    @property
    def whole(self) -> "View":
        return View(self, self.layout)

    def like(self, layout: Layout) -> "Buffer":
        """A new buffer of this type, on this device."""
        return Buffer(layout, self.dtype, self.device)


@dataclass(frozen=True)
class View:
    buffer: Buffer
    layout: Layout
