"""Stage 1: runs a traced graph on fake tensors of one call's sizes, and lists the ATen operators that it reaches.

Views leave no entry. Each operator names its tensors by buffer, offset and strides, so writes in place need no cases.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .buffers import ALIGNMENT, Buffer, Layout, View


class CannotRecord(Exception):
    """The graph does something that buffers and strides do not describe."""


@dataclass(frozen=True, eq=False)
class Op:
    """One call of an operator, with a `View` for each tensor."""

    target: Callable[..., object]
    args: tuple[object, ...]
    kwargs: Mapping[str, object]
    results: tuple[View | None, ...]
    """One for each leaf of what the operator returns. None stands for all but new tensors."""
    written: tuple[View, ...] = ()
    """The arguments that the operator changes."""

    @property
    def name(self) -> str:
        """Such as `aten.add`. An operator of ours has a suffix if Quickstep was imported twice."""
        return str(getattr(self.target, "overloadpacket", self.target)).replace("_again", "")

    @property
    def views(self) -> list[View]:
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, View)]


class Recording(NamedTuple):
    inputs: list[Buffer | None]
    """None stands for a number."""
    ops: list[Op]
    outputs: list[object]


def record(graph: Callable[..., Sequence[object]], inputs: Sequence[object]) -> Recording:
    """Outside inference mode, torch takes `linear`, `reshape` and their like apart before the recorder sees them."""
    recorder = _Recorder()
    with torch.inference_mode(False), torch.no_grad(), FakeTensorMode(allow_non_fake_inputs=True):
        fakes = [recorder.add_input(each) if isinstance(each, Tensor) else each for each in inputs]
        buffers = [recorder.view_of(each).buffer if isinstance(each, FakeTensor) else None for each in fakes]
        with recorder:
            outputs = graph(*fakes)
        views = tree_map_only(FakeTensor, recorder.view_of, list(outputs))
    return Recording(buffers, recorder.ops, views)


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.ops: list[Op] = []
        self._buffers: dict[torch.UntypedStorage, Buffer] = {}

    def add_input(self, real: Tensor) -> Tensor:
        fake = torch.empty_strided(real.shape, real.stride(), dtype=real.dtype, device=real.device)
        self._add(fake, math.gcd(real.data_ptr(), ALIGNMENT))
        return fake

    def view_of(self, tensor: Tensor) -> View:
        buffer, layout = self._buffers[tensor.untyped_storage()], Layout.of(tensor)
        if tensor.dtype != buffer.dtype or layout.end > buffer.layout.end or tensor.is_conj() or tensor.is_neg():
            raise CannotRecord("a tensor is resized, or is viewed as another type")
        return View(buffer, layout)

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: tuple[object, ...] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        if func is torch.ops.aten.lift_fresh.default:  # Each call needs its own copy of a constant.
            func = torch.ops.aten.lift_fresh_copy.default
        returned = func(*args, **(kwargs := kwargs or {}))
        if func.namespace == "prim" or torch.Tag.inplace_view in func.tags:
            return returned
        results = tuple(self._add(leaf) if self._is_new(leaf) else None for leaf in tree_leaves(returned))
        if func._schema.is_mutable or any(results) or returned is None:
            args, kwargs = tree_map_only(FakeTensor, self.view_of, (args, kwargs))
            self.ops.append(Op(func, args, kwargs, results, _written(func, args, kwargs)))
        return returned

    def _is_new(self, leaf: object) -> bool:
        return isinstance(leaf, Tensor) and leaf.untyped_storage() not in self._buffers

    def _add(self, tensor: Tensor, alignment: int = ALIGNMENT) -> View:
        if tensor.storage_offset():
            raise CannotRecord("an operator returns a part of a new tensor")
        buffer = Buffer(Layout.of(tensor), tensor.dtype, tensor.device, alignment)
        self._buffers[tensor.untyped_storage()] = buffer
        return buffer.whole


def _written(func: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> tuple[View, ...]:
    parameters = func._schema.arguments
    given = {**dict(zip((each.name for each in parameters), args, strict=False)), **kwargs}
    changed = [given.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write]
    return tuple(leaf for leaf in tree_leaves(changed) if isinstance(leaf, View))
