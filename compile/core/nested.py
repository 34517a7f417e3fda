"""Tensors inside containers: tuples, lists, dicts, their subclasses, and dataclasses."""

import copy
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

_PLAIN: tuple[type, ...] = (bool, int, float, str, type(None), torch.dtype, torch.device)


def _items(nest: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(nest, list | tuple):
        return enumerate(nest)
    if isinstance(nest, dict):
        return nest.items()
    fields = getattr(type(nest), "__dataclass_fields__", None)
    return None if fields is None else [(name, getattr(nest, name)) for name in fields]


def map_tensors(change: Callable[[Tensor], Any], nest: Any) -> Any:
    """A copy of `nest` in fresh containers, with each tensor passed through `change`."""
    if isinstance(nest, Tensor):
        return change(nest)
    if (items := _items(nest)) is None:
        return nest
    changed = {key: map_tensors(change, item) for key, item in items}
    if isinstance(nest, list | tuple):
        return getattr(type(nest), "_make", type(nest))(changed.values())
    if type(nest) is dict:  # The ONNX exporter traces this function, and cannot follow `copy`.
        return changed
    fresh = copy.copy(nest)
    for key, item in changed.items():
        (type(nest).__setitem__ if isinstance(nest, dict) else object.__setattr__)(fresh, key, item)
    return fresh


def tensors_in(nest: Any) -> list[Tensor]:
    if isinstance(nest, Tensor):
        return [nest]
    return [tensor for _, item in _items(nest) or () if item is not None for tensor in tensors_in(item)]


def mutable_containers(nest: Any) -> list[Any]:
    """The lists and dicts in `nest`, itself included."""
    inner = [each for _, item in _items(nest) or () for each in mutable_containers(item)]
    return [nest, *inner] if isinstance(nest, list | dict) else inner


def layout_of(nest: Any) -> Hashable:
    """All of `nest` but its tensors' values. Raises TypeError if it holds an unknown object."""
    if type(nest) is Tensor:
        return (nest.shape, nest.dtype, nest.device)
    if isinstance(nest, _PLAIN):
        return (type(nest), nest)
    if (items := _items(nest)) is None:
        raise TypeError(f"a {type(nest).__name__}")
    return (type(nest), *[(key, layout_of(item)) for key, item in items])


def fresh_containers(nest: Any) -> Any:
    """The same tensors in new lists, for a function that empties the lists it is given."""
    return map_tensors(lambda tensor: tensor, nest)
