"""Tensors inside nested tuples, lists and dicts."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

_PLAIN: tuple[type, ...] = (bool, int, float, str, type(None), torch.dtype, torch.device)


def map_tensors(change: Callable[[Tensor], Tensor], nest: Any) -> Any:
    """A copy of `nest` in fresh containers, with each tensor passed through `change`."""
    if isinstance(nest, Tensor):
        return change(nest)
    if type(nest) in (list, tuple):
        return type(nest)(map_tensors(change, item) for item in nest)
    if type(nest) is dict:
        return {key: map_tensors(change, item) for key, item in nest.items()}
    return nest


def tensors_in(nest: Any) -> list[Tensor]:
    if isinstance(nest, Tensor):
        return [nest]
    if type(nest) not in (list, tuple, dict):
        return []
    items = nest.values() if type(nest) is dict else nest
    return [tensor for item in items for tensor in tensors_in(item)]


def layout_of(nest: Any) -> Hashable:
    """All of `nest` but its tensors' values. Raises TypeError if it holds an unknown object."""
    if type(nest) is Tensor:
        return (nest.shape, nest.dtype, nest.device)
    if type(nest) in (list, tuple):
        return (type(nest), *map(layout_of, nest))
    if type(nest) is dict:
        return (dict, *((key, layout_of(item)) for key, item in nest.items()))
    if isinstance(nest, _PLAIN):
        return (type(nest), nest)
    raise TypeError(f"an input is a {type(nest).__name__}")


def fresh_containers(nest: Any) -> Any:
    """The same tensors in new lists, for a function that empties the lists it is given."""
    return map_tensors(lambda tensor: tensor, nest)
