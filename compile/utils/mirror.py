"""A small tensor whose values Python can read many times, while it waits for the GPU only once."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .nested import tensors_in

_READERS = frozenset((Tensor.item, Tensor.tolist, Tensor.__float__, Tensor.__int__, Tensor.__bool__, Tensor.cpu))
_VIEWS = frozenset((Tensor.detach, Tensor.__getitem__, Tensor.flatten))


class Mirrored(Tensor):
    """Any use other than reading might change it, and ends the mirroring for it and for its views."""

    _on_the_cpu: Callable[[], Tensor]
    _is_spoiled: list[bool]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            first: Any = args[0] if args else None
            is_simple = type(first) is cls and not kwargs and all(type(each) is int for each in args[1:])
            if is_simple and not first._is_spoiled:
                if func in _READERS:
                    return func(first._on_the_cpu().clone())
                if func in _VIEWS:
                    return _with_mirror(func(*args), lambda: func(first._on_the_cpu(), *args[1:]), first._is_spoiled)
            result = func(*args, **(kwargs or {}))
            if func.__name__ != "__get__" or isinstance(result, Tensor):
                for each in tensors_in((args, kwargs)):
                    getattr(each, "_is_spoiled", []).append(True)
            return result

    def __format__(self, spec: str) -> str:
        return format(self.clone(), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()


def mirrored(tensor: Tensor) -> Tensor:
    """`tensor` must not be changed while this is in use."""
    return _with_mirror(tensor, functools.cache(tensor.cpu), [])


def _with_mirror(tensor: Tensor, on_the_cpu: Callable[[], Tensor], is_spoiled: list[bool]) -> Tensor:
    shown = tensor.as_subclass(Mirrored)
    shown._on_the_cpu, shown._is_spoiled = on_the_cpu, is_spoiled
    return shown
