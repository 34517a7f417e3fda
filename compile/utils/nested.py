"""Tensors inside containers: tuples, lists, dicts, their subclasses, dataclasses, records with slots, and cells."""

import copy
from collections.abc import Callable, Hashable, Iterable, Sequence
from types import CellType, FunctionType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

Nest = TypeVar("Nest")
PLAIN_TYPES: tuple[type, ...] = (bool, int, float, str, type(None), torch.dtype, torch.device)
_LEAVES = (Tensor, *PLAIN_TYPES)


def items_of(nest: object) -> Iterable[tuple[Hashable, object]] | None:
    """None unless `nest` is a container."""
    if isinstance(nest, _LEAVES):
        return None
    if isinstance(nest, (list, tuple)):  # The Dynamo that nexfort needs cannot trace `list | tuple`.
        return enumerate(nest)
    if isinstance(nest, dict):
        return nest.items()
    fields = _fields_of(nest)
    return None if fields is None else [(name, getattr(nest, name, None)) for name in fields]


def _fields_of(record: object) -> Iterable[str] | None:
    """Of a dataclass, of a closure's cell, or of an object that has only slots and a tensor in one of them."""
    kind: Any = type(record)
    if kind is CellType:
        return () if record == CellType() else ("cell_contents",)
    if hasattr(kind, "__dataclass_fields__"):
        return list(kind.__dataclass_fields__)
    slots = getattr(kind, "__slots__", ())
    has_tensor = slots and any(isinstance(getattr(record, name, None), Tensor) for name in slots)
    return slots if has_tensor and not kind.__dictoffset__ else None


def set_item(container: Any, key: Any, item: object) -> None:
    """`key` is one that `items_of` gives. A tuple cannot be written to."""
    (type(container).__setitem__ if isinstance(container, list | dict) else object.__setattr__)(container, key, item)


def leaves_of(nest: object) -> list[object]:
    items = items_of(nest)
    return [nest] if items is None else [leaf for _, item in items for leaf in leaves_of(item)]


def tensors_in(nest: object) -> list[Tensor]:
    if isinstance(nest, Tensor):
        return [nest]
    items = items_of(nest)  # Dynamo 2.11 cannot ask whether an iterator is true.
    return [] if items is None else [tensor for _, item in items if item is not None for tensor in tensors_in(item)]


def map_tensors(change: Callable[[Tensor], object], nest: Nest) -> Nest:
    """A copy of `nest` in fresh containers, with each tensor passed through `change`."""
    if (items := items_of(nest)) is None:
        return cast(Nest, change(nest)) if isinstance(nest, Tensor) else nest
    return refilled(nest, {key: map_tensors(change, item) for key, item in items})


def replace_leaves(is_chosen: Callable[[object], bool], change: Callable[[Any], object], nest: Nest) -> Nest:
    """Containers without a chosen leaf stay the same objects, so that a function can still write to them."""
    if (items := items_of(nest)) is None:
        return cast(Nest, change(nest)) if is_chosen(nest) else nest
    pairs = {key: (item, replace_leaves(is_chosen, change, item)) for key, item in items}
    is_same = all(old is new for old, new in pairs.values())
    return nest if is_same else refilled(nest, {key: new for key, (_, new) in pairs.items()})


def refilled(nest: Nest, items: dict[Hashable, object]) -> Nest:
    """A container like `nest` that holds `items`."""
    if isinstance(nest, (list, tuple)):
        return cast(Nest, getattr(type(nest), "_make", type(nest))(items.values()))
    if type(nest) is dict:  # The ONNX exporter traces this function, and cannot follow `copy`.
        return cast(Nest, items)
    fresh = cast(Nest, CellType()) if type(nest) is CellType else copy.copy(nest)
    for key, item in items.items():
        set_item(fresh, key, item)
    return fresh


def mutable_containers(nest: object) -> list[object]:
    """All containers in `nest` but the tuples, `nest` itself included."""
    if (items := items_of(nest)) is None:
        return []
    inner = [each for _, item in items for each in mutable_containers(item)]
    return inner if isinstance(nest, tuple) else [nest, *inner]


def layout_of(nest: object) -> Hashable:
    """All of `nest` but its tensors' values. Raises TypeError if `nest` holds an unknown object."""
    if type(nest) is Tensor:
        return (nest.shape, nest.dtype, nest.device)
    if isinstance(nest, PLAIN_TYPES):
        return (type(nest), nest)
    if (items := items_of(nest)) is None:
        raise TypeError(f"a {type(nest).__name__}")
    return (type(nest), *[(key, layout_of(item)) for key, item in items])


def cells_in(nest: object) -> tuple[CellType, ...]:
    """The variables that the closures in `nest` have captured, other than dicts, which a closure may share."""
    functions = (leaf for leaf in leaves_of(nest) if isinstance(leaf, FunctionType))
    cells = (cell for each in functions for cell in each.__closure__ or ())
    return tuple(cell for cell in cells if cell != CellType() and type(cell.cell_contents) is not dict)


def shapes_in(nest: object) -> tuple[torch.Size, ...]:
    return tuple(tensor.shape for tensor in tensors_in(nest))


def fresh_containers(nest: Nest) -> Nest:
    """The same tensors in new lists, for a function that empties the lists it is given."""
    return map_tensors(lambda tensor: tensor, nest)


def shares_memory(values: Sequence[object], places: Sequence[int]) -> bool:
    """Whether a tensor at one of those `places` is a view of the same memory as another of the `values`."""
    if not places:
        return False
    memories = [each.untyped_storage().data_ptr() if isinstance(each, Tensor) else None for each in values]
    return any(memories[place] and memories.count(memories[place]) > 1 for place in places)


def is_broadcast(tensor: Tensor) -> bool:
    return any(stride == 0 and size > 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True))
