"""Runs any model's own code, and puts off its convolutions until it is known what follows them.

A bias, an activation, a factor and residuals then cost no pass of their own, and channels that are joined only to be
convolved need never be copied. The model's code holds an empty tensor meanwhile. All such tensors are filled before any
other operation runs, so none can read one too early, or change what one is made from.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..ops.kernels.reference import MOST_RESIDUALS, Epilogue
from ..ops.operations import Operations
from .toolkit import NARROWEST_FOR_KERNELS

_KEEPS_THE_SIZE = ((1, 1), (1, 1), (1, 1), 1)


@dataclass(eq=False)
class _Convolution:
    weight: Tensor
    parts: tuple[Tensor, ...]
    sums: Tensor | None = None
    """Kept where the convolution has several epilogues."""

    def is_like(self, tensor: Tensor) -> bool:
        pictures, _, height, width = self.parts[0].shape
        return tensor.shape == (pictures, len(self.weight), height, width) and _are_alike(tensor, self.weight)


class _Convolved(NamedTuple):
    convolution: _Convolution
    epilogue: Epilogue


class _Joined(NamedTuple):
    parts: tuple[Tensor, ...]


def is_deferred(weight: Tensor) -> bool:
    """Whether a convolution with this weight is of the kind that is put off."""
    return isinstance(weight, nn.Parameter) and weight.shape[2:] == (3, 3) and len(weight) >= NARROWEST_FOR_KERNELS


def run_deferred(ops: Operations, forward: Callable[[Tensor], Tensor], image: Tensor) -> Tensor:
    pending = _PendingOps(ops)
    try:
        with _Deferring(pending):
            result = forward(image)
        pending.materialize_all()
        return result
    finally:
        pending.by_id.clear()


class _PendingOps:
    """The tensors that are still empty. One that the model's code drops is never computed."""

    def __init__(self, ops: Operations) -> None:
        self._ops = ops
        self.by_id: dict[int, tuple[weakref.ref[Tensor], _Convolved | _Joined]] = {}

    def defer(self, tensor: Tensor, work: _Convolved | _Joined) -> Tensor:
        key = id(tensor)
        self.by_id[key] = (weakref.ref(tensor, lambda _: self.by_id.pop(key, None)), work)
        return tensor

    def work_for(self, value: Any) -> _Convolved | _Joined | None:
        entry = self.by_id.get(id(value))
        return None if entry is None else entry[1]

    def materialize(self, tensor: Tensor) -> Tensor:
        if (entry := self.by_id.pop(id(tensor), None)) is not None:
            work = entry[1]
            filled: Any = torch.cat(work.parts, 1) if isinstance(work, _Joined) else self._convolve(*work)
            tensor.set_(filled)
        return tensor

    def materialize_all(self) -> None:
        for tensor in [reference() for reference, _ in list(self.by_id.values())]:
            if tensor is not None:
                self.materialize(tensor)

    def _convolve(self, convolution: _Convolution, epilogue: Epilogue) -> Tensor:
        if convolution.sums is None:
            if not any(work[0] is convolution for _, work in list(self.by_id.values())):
                return self._ops.convolve_joined(convolution.weight, convolution.parts, epilogue)
            convolution.sums = self._ops.convolve_joined(convolution.weight, convolution.parts, Epilogue())
        return self._ops.conv_epilogue(convolution.sums.clone(), epilogue)


class _Deferring(TorchFunctionMode):
    """Each of its handlers returns None for a call that it does not know, which torch then makes."""

    def __init__(self, pending: _PendingOps) -> None:
        super().__init__()
        self._pending = pending

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        handler = _HANDLERS.get(function)
        if handler is not None and (result := handler(self, function, args, kwargs)) is not None:
            return result
        if self._pending.by_id:
            self._pending.materialize_all()
        return function(*args, **kwargs)

    def join(self, _: Any, args: Any, kwargs: Any) -> Tensor | None:
        axis = (*args[1:], *kwargs.values())
        if not args or kwargs.keys() - {"dim"} or axis != (1,):
            return None
        parts = tuple(map(self._pending.materialize, args[0]))
        if not parts or not all(part.ndim == 4 and _are_alike(part, parts[0]) for part in parts):
            return None
        if len({(len(part), part.shape[2:]) for part in parts}) > 1:
            return None
        return self._pending.defer(parts[0].new_empty(0), _Joined(parts))

    def convolve(self, _: Any, args: Any, kwargs: Any) -> Tensor | None:
        if kwargs or args[3:] != _KEEPS_THE_SIZE or not is_deferred(args[1]):
            return None
        image, weight, bias = args[:3]
        work = self._pending.work_for(image)
        parts = work.parts if isinstance(work, _Joined) else (self._pending.materialize(image),)
        if parts[0].ndim != 4 or sum(part.shape[1] for part in parts) != weight.shape[1]:
            return None
        if not _are_alike(parts[0], weight) or not (bias is None or self._is_for_each_channel(bias, weight)):
            return None
        parts = tuple(part.contiguous(memory_format=torch.channels_last) for part in parts)
        return self._pending.defer(parts[0].new_empty(0), _Convolved(_Convolution(weight, parts), Epilogue(bias)))

    def activate(self, function: Any, args: Any, kwargs: Any) -> Tensor | None:
        work = self._pending.work_for(args[0]) if args else None
        if not isinstance(work, _Convolved) or not work.epilogue.is_only_a_bias():
            return None
        if function is torch.prelu:
            if kwargs or not self._is_for_each_channel(args[1], work.convolution.weight):
                return None
            epilogue = work.epilogue._replace(slope=args[1])
        elif function is F.silu:
            epilogue = work.epilogue._replace(silu=True)
        else:
            epilogue = work.epilogue._replace(slope=0.0 if function is F.relu else float(kwargs["negative_slope"]))
        return self._continue(args[0], work, epilogue, kwargs.get("inplace", False))

    def scale(self, function: Any, args: Any, kwargs: Any) -> Tensor | None:
        work = None if kwargs else self._pending.work_for(args[0])
        if not isinstance(work, _Convolved) or type(factor := args[1]) not in (int, float):
            return None
        residuals = tuple((residual, share * factor) for residual, share in work.epilogue.residuals)
        epilogue = work.epilogue._replace(scale=work.epilogue.scale * factor, residuals=residuals)
        return self._continue(args[0], work, epilogue, function is Tensor.mul_)

    def add(self, function: Any, args: Any, kwargs: Any) -> Tensor | None:
        if kwargs or len(args) != 2 or args[0] is args[1] or not all(isinstance(each, Tensor) for each in args):
            return None
        in_place = function is Tensor.add_
        for tensor, residual in (args,) if in_place else (args, args[::-1]):
            work = self._pending.work_for(tensor)
            if isinstance(work, _Convolved) and len(work.epilogue.residuals) < MOST_RESIDUALS:
                if not work.convolution.is_like(self._pending.materialize(residual)):
                    return None
                residuals = (*work.epilogue.residuals, (residual.contiguous(memory_format=torch.channels_last), 1.0))
                return self._continue(tensor, work, work.epilogue._replace(residuals=residuals), in_place)
        return None

    def _continue(self, tensor: Tensor, work: _Convolved, epilogue: Epilogue, in_place: bool) -> Tensor:
        return self._pending.defer(tensor if in_place else tensor.new_empty(0), work._replace(epilogue=epilogue))

    def _is_for_each_channel(self, values: Tensor, weight: Tensor) -> bool:
        return values.shape == weight.shape[:1] and values.is_contiguous() and _are_alike(values, weight)


def _are_alike(first: Tensor, second: Tensor) -> bool:
    return first.dtype == second.dtype and first.device == second.device


_HANDLERS: dict[Any, Callable[[_Deferring, Any, Any, Any], Tensor | None]] = {
    torch.cat: _Deferring.join,
    torch.conv2d: _Deferring.convolve,
    **dict.fromkeys((F.leaky_relu, F.relu, F.silu, torch.prelu), _Deferring.activate),
    **dict.fromkeys((Tensor.mul, Tensor.mul_), _Deferring.scale),
    **dict.fromkeys((Tensor.add, Tensor.add_, torch.add), _Deferring.add),
}
