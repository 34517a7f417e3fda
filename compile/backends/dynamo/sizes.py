"""Tells Dynamo of all the sizes that may change, so that no change compiles anew. Each mark lasts for one call."""

import math
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain, combinations
from typing import cast

import torch
from torch import Tensor

from ...utils.nested import Nest, items_of, refilled, set_item, tensors_in

_MARK = "_dynamo_weak_dynamic_indices"
"""What `torch._dynamo.maybe_mark_dynamic` sets."""


@contextmanager
def _opened(axes: Iterable[tuple[Tensor, set[int]]]) -> Iterator[None]:
    marked = []
    for tensor, chosen in axes:
        marked.append((vars(tensor), vars(tensor).get(_MARK)))
        vars(tensor)[_MARK] = chosen | (marked[-1][1] or set())
    try:
        yield
    finally:
        for state, before in reversed(marked):
            if before is None:
                state.pop(_MARK, None)
            else:
                state[_MARK] = before


@contextmanager
def open_token_counts(inputs: object) -> Iterator[set[int]]:
    """In a transformer block's inputs, all axes but the widths. Dynamo fixes again any that a weight decides.

    Yields the sizes that are open, with those of joined streams and of flattened grids.
    """
    tensors = tensors_in(inputs)
    grids = [tensor.shape[tensor.ndim > 2 : -1] for tensor in tensors if tensor.ndim in (2, 3, 5)]
    streams = list(map(math.prod, grids))
    counts = {*streams, *map(sum, combinations(streams, 2))}

    def token_axes(shape: tuple[int, ...]) -> set[int]:
        is_a_rope_table, last = len(shape) > 5, len(shape) - 1
        sizes = enumerate(shape[: 3 if is_a_rope_table else None])
        # The last axis is a width, but a mask's last axis counts tokens.
        return {axis for axis, size in sizes if size > 1 and (axis != last or size in counts)}

    axes = [(tensor, token_axes(tensor.shape)) for tensor in tensors]
    with _opened(axes):
        yield {*counts, *chain(*grids)} - {0, 1}


@contextmanager
def open_in_frame(variables: Mapping[str, object], sizes: Collection[int]) -> Iterator[None]:
    """A piece after a graph break has new tensors and numbers. Those that have one of the block's `sizes` open too.

    So do longer axes, such as that of the keys to which a patch has joined its cache. The numbers in lists open too,
    unless the block is one that can only be traced for fixed numbers.
    """
    shallow = ([*each.values()] if type(each) is dict else [each] for each in variables.values())
    tensors = tensors_in([each for each in chain(*shallow) if type(each) is not dict])
    longest = max(sizes, default=math.inf)
    numbers = [f"L[{name!r}]" for name, each in variables.items() if type(each) is int and each in sizes]
    axes = (
        (each, {axis for axis, size in enumerate(each.shape[:-1]) if size in sizes or size > longest})
        for each in tensors
    )
    arguments = () if torch._dynamo.config.specialize_int else _with_arguments(variables)
    listed = (_numbers_in(each, source) for source, each in arguments if type(each) is list)
    sources = ",".join([*numbers, *chain(*listed), *_changing_options(variables, "L")])
    with _opened(axes), torch.compiler.config.patch(dynamic_sources=sources):  # type: ignore[attr-defined]
        yield


def _with_arguments(variables: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    """A frame's variables, and the items of its `args` and `kwargs`, with Dynamo's names for them."""
    for name, value in variables.items():
        yield f"L[{name!r}]", value
        if name in ("args", "kwargs"):
            yield from ((f"L[{name!r}][{key!r}]", item) for key, item in items_of(value) or ())


def _numbers_in(value: object, source: str, depth: int = 2) -> Iterator[str]:
    """Dynamo's names for the whole numbers in a list, such as the bounds of MiniMax H3's segments."""
    if type(value) is int:
        yield source
    elif depth and isinstance(value, list | tuple):
        for place, item in enumerate(value):
            yield from _numbers_in(item, f"{source}[{place}]", depth - 1)


def _changing_options(table: Mapping[str, object], source: str, depth: int = 2) -> Iterator[str]:
    """Dynamo's names for the block's number and the sampler's sigmas. Some versions guard even unread options."""
    for name, value in table.items():
        is_a_schedule = isinstance(value, Tensor) and str(name).endswith("sigmas")
        if is_a_schedule or (type(value) is int and str(name).endswith("_index")):
            yield f"{source}[{name!r}]"
        elif type(value) is dict and depth:
            yield from _changing_options(value, f"{source}[{name!r}]", depth - 1)


@contextmanager
def open_image_sizes(inputs: object) -> Iterator[None]:
    """Every axis but the channels: axis 1 of an image, and the last of anything else."""
    with _opened((each, {*range(each.ndim)} - {1 if each.ndim == 4 else each.ndim - 1}) for each in tensors_in(inputs)):
        yield


def open_number(number: int) -> int:
    """Before torch 2.9 a number opens when it first changes."""
    from torch.fx.experimental import sym_node

    opened: int = getattr(sym_node, "DynamicInt", int)(number)
    return opened


def with_open_numbers(nest: Nest, scope: ExitStack) -> Nest:
    """A whole number among a block's inputs is a size too, such as where its prompt's tokens end.

    The block may write to a container, so only tuples are copied. Others hold open numbers until `scope` ends.
    """
    if type(nest) is int:
        return cast(Nest, open_number(cast(int, nest)))
    if (found := items_of(nest)) is None:
        return nest
    items = {key: (item, item if type(item) is dict else with_open_numbers(item, scope)) for key, item in found}
    if isinstance(nest, tuple):
        is_same = all(old is new for old, new in items.values())
        return nest if is_same else cast(Nest, refilled(nest, {key: new for key, (_, new) in items.items()}))
    for key, (old, new) in items.items():
        if new is not old:
            set_item(nest, key, new)
            scope.callback(_put_back, nest, key, old, new)
    return nest


def _put_back(container: object, key: Hashable, old: object, new: object) -> None:
    if dict(items_of(container) or ()).get(key) is new:
        set_item(container, key, old)
