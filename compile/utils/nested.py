"""Tensors inside containers: tuples, lists, dicts, their subclasses, dataclasses, and records with slots."""

import copy
from collections.abc import Callable, Hashable, Iterable
from types import CodeType
from typing import Any

import torch
from torch import Tensor

PLAIN_TYPES: tuple[type, ...] = (bool, int, float, str, type(None), torch.dtype, torch.device, CodeType)


def _items(nest: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(nest, (list, tuple)):  # Dynamo in torch 2.7 cannot trace `list | tuple`.
        return enumerate(nest)
    if isinstance(nest, dict):
        return nest.items()
    fields = fields_of(nest)
    return None if fields is None else [(name, getattr(nest, name)) for name in fields]


def fields_of(record: Any) -> Iterable[str] | None:
    """Of a dataclass, or of an object that has only slots and a tensor in one of them."""
    kind = type(record)
    if hasattr(kind, "__dataclass_fields__"):
        return list(kind.__dataclass_fields__)
    slots = getattr(kind, "__slots__", ())
    has_tensor = slots and any(isinstance(getattr(record, name, None), Tensor) for name in slots)
    return slots if has_tensor and not kind.__dictoffset__ else None


def leaves_of(nest: Any) -> list[Any]:
    items = None if isinstance(nest, Tensor) else _items(nest)
    return [nest] if items is None else [leaf for _, item in items for leaf in leaves_of(item)]


def map_tensors(change: Callable[[Tensor], Any], nest: Any) -> Any:
    """A copy of `nest` in fresh containers, with each tensor passed through `change`."""
    return map_leaves(lambda leaf: change(leaf) if isinstance(leaf, Tensor) else leaf, nest)


def replace_leaves(is_chosen: Callable[[Any], bool], change: Callable[[Any], Any], nest: Any) -> Any:
    """Containers without a chosen leaf stay the same objects, so that a function can still write to them."""
    if isinstance(nest, Tensor) or (items := _items(nest)) is None:
        return change(nest) if is_chosen(nest) else nest
    pairs = {key: (item, replace_leaves(is_chosen, change, item)) for key, item in items}
    is_same = all(old is new for old, new in pairs.values())
    return nest if is_same else _refilled(nest, {key: new for key, (_, new) in pairs.items()})


def map_leaves(change: Callable[[Any], Any], nest: Any) -> Any:
    if isinstance(nest, Tensor) or (items := _items(nest)) is None:
        return change(nest)
    return _refilled(nest, {key: map_leaves(change, item) for key, item in items})


def _refilled(nest: Any, changed: dict[Any, Any]) -> Any:
    if isinstance(nest, (list, tuple)):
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
    items = _items(nest)  # Dynamo 2.11 cannot ask whether an iterator is true.
    return [] if items is None else [tensor for _, item in items if item is not None for tensor in tensors_in(item)]


def mutable_containers(nest: Any) -> list[Any]:
    """The lists and dicts in `nest`, itself included."""
    inner = [each for _, item in _items(nest) or () for each in mutable_containers(item)]
    return [nest, *inner] if isinstance(nest, list | dict) else inner


def layout_of(nest: Any) -> Hashable:
    """All of `nest` but its tensors' values. Raises TypeError if it holds an unknown object."""
    if type(nest) is Tensor:
        return (nest.shape, nest.dtype, nest.device)
    if isinstance(nest, PLAIN_TYPES):
        return (type(nest), nest)
    if (items := _items(nest)) is None:
        raise TypeError(f"a {type(nest).__name__}")
    return (type(nest), *[(key, layout_of(item)) for key, item in items])


def fresh_containers(nest: Any) -> Any:
    """The same tensors in new lists, for a function that empties the lists it is given."""
    return map_tensors(lambda tensor: tensor, nest)


def holds_state(inputs: tuple[Any, dict[str, Any]]) -> bool:
    """Whether a call's arguments and keywords hold a dict or a list of numbers, which may be a cache."""
    containers = mutable_containers((inputs[0], *inputs[1].values()))
    return any(isinstance(each, dict) or int in map(type, each) for each in containers)


def is_broadcast(tensor: torch.Tensor) -> bool:
    return any(stride == 0 and size > 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True))
