"""Calls from a compiled block out to code that must run as it is written, such as another pack's patch.

A `StandIn` takes that code's place. Dynamo traces it as one node, whose result is shaped as the real one was in the
self-check. The compiler cuts the graph at these nodes, and the real code is called between the pieces.
"""

import inspect
import json
import sys
from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..utils.nested import PLAIN_TYPES, fields_of, map_leaves, map_tensors, tensors_in

KIND = "quickstep_kind_of_argument"
"""Marks a dict that stands for something which a graph cannot hold."""
OPTIONS_MARK = "quickstep_options"
"""A key of the options that a block is given, and so of each copy that it makes of them."""
_TENSOR = "<a tensor>"
_HANDED_OVER = "quickstep_is_handed_over"

Answer = Callable[[int, str, Any], Any]
"""Makes a block's n-th call out, given the name of the code and its packed arguments."""
answering: ContextVar[Answer] = ContextVar("answering")


class Shape(NamedTuple):
    """Of a call's result."""

    containers: Any
    tensors: str
    """JSON. A size that an argument has too is given as that argument's axis, so that it holds for every picture."""


def shape_of(result: Any, given: list[torch.Size]) -> Shape:
    """`given` are the shapes of the call's tensors."""
    described = [(str(each.dtype), str(each.device), _axes(each.shape, given)) for each in tensors_in(result)]
    return Shape(map_tensors(lambda _: _TENSOR, result), json.dumps(described))


def _axes(shape: torch.Size, given: list[torch.Size]) -> list[Any]:
    like = [(given.index(shape), shape)] if shape in given else list(enumerate(given))
    places = {size: (index, axis) for index, each in like[::-1] for axis, size in list(enumerate(each[:-1]))[::-1]}
    return [*(size if size == 1 else places.get(size, size) for size in shape[:-1]), *shape[-1:]]


def traced_call(position: int, name: str, arguments: Any, tensors: str) -> list[Tensor]:
    """The node in a traced graph. It runs only on fake tensors; `real_call` takes its place."""
    given = tensors_in(arguments)
    return [
        torch.empty(
            [each if isinstance(each, int) else given[each[0]].shape[each[1]] for each in axes],
            dtype=getattr(torch, dtype.removeprefix("torch.")),
            device=device,
        )
        for dtype, device, axes in json.loads(tensors)
    ]


def real_call(position: int, name: str, arguments: Any, tensors: str) -> list[Tensor]:
    return tensors_in(answering.get()(position, name, arguments))


class Cue:
    """What the stand-ins of one block share. It is set before each call of the block."""

    def __init__(self) -> None:
        self.start((), {})

    def start(self, shapes: Sequence[Shape], options: dict[str, Any]) -> None:
        self.position, self.shapes, self.given = 0, shapes, tuple(options)
        self.options = options
        self.named: dict[str, Any] = {}
        """The functions and classes that untraced calls have named."""


class StandIn:
    def __init__(self, name: str, cue: Cue) -> None:
        self.name, self.cue = name, cue

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        cue = self.cue
        position = cue.position
        cue.position = position + 1
        if not torch.compiler.is_compiling():
            return _untraced_call(self, position, (args, kwargs))
        containers, tensors = cue.shapes[position]
        return _filled(containers, list(traced_call(position, self.name, _packed((args, kwargs), cue.given), tensors)))


class CalledOut(nn.Module):
    """Takes the place of a module that has a hook, or a forward of another pack's."""

    comfy_force_forward = True
    """Has ComfyUI's fused helpers call this layer, and not load its weight by themselves."""

    def __init__(self, stand_in: StandIn, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.stand_in = stand_in
        self.weight = torch.empty(0, dtype=dtype, device=device)
        """For block code that asks its type."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.stand_in(*args, **kwargs)


@torch._disable_dynamo
def _untraced_call(stand_in: StandIn, position: int, arguments: Any) -> Any:
    return answering.get()(position, stand_in.name, _packed(arguments, (), stand_in.cue))


def _filled(containers: Any, tensors: list[Tensor]) -> Any:
    return map_leaves(lambda leaf: tensors.pop(0) if leaf == _TENSOR else leaf, containers)


def _is_lasting(function: FunctionType) -> bool:
    """A graph keeps only a function's name. One that is made anew for each call may hold that call's tensors."""
    is_a_global = getattr(sys.modules.get(function.__module__), function.__name__, None) is function
    return is_a_global or not function.__code__.co_flags & inspect.CO_NESTED


def _packed(nest: Any, given: Collection[str], untraced: Cue | None = None) -> Any:
    """`nest` as a graph can hold it. Of the options it keeps only what the block has added to them."""
    if isinstance(nest, (Tensor, *PLAIN_TYPES)):
        return nest
    if type(nest) in (list, tuple):
        return type(nest)([_packed(each, given, untraced) for each in nest])
    if type(nest) is dict and OPTIONS_MARK not in nest:
        return {key: _packed(each, given, untraced) for key, each in nest.items()}
    if type(nest) is dict:
        if untraced is not None:
            given = [key for key, each in untraced.options.items() if nest.get(key) is each]
        added = {key: _packed(nest[key], given, untraced) for key in nest if key not in given}
        return {
            KIND: "options",
            "added": added,
            "is_a_copy": None if untraced is None else nest is not untraced.options,
        }
    if isinstance(nest, StandIn):
        return {KIND: "stand-in", "name": nest.name}
    if isinstance(nest, nn.Module):
        return {KIND: "module", "name": nest.quickstep_path if hasattr(nest, "quickstep_path") else nest}
    is_function = isinstance(nest, FunctionType)
    fields = None if is_function else fields_of(nest)
    if (not is_function and fields is None) or (is_function and untraced is not None and not _is_lasting(nest)):
        return {KIND: "other", "name": nest}
    name = nest.__name__ if is_function else type(nest).__name__
    if untraced is not None:
        untraced.named[name] = nest if is_function else type(nest)
    if fields is None:
        return {KIND: "function", "name": name}
    return {
        KIND: "record",
        "name": name,
        "fields": {key: _packed(getattr(nest, key), given, untraced) for key in fields},
    }


def handed_over(tensor: Tensor) -> Tensor:
    """An alias for one call out alone, which may `take` it. The caller's frame would keep a plain argument alive."""
    alias = tensor.detach()
    vars(alias)[_HANDED_OVER] = True
    return alias


def keep(tensor: Tensor) -> None:
    """Undoes `handed_over`, for a tensor that is read after the call."""
    vars(tensor).pop(_HANDED_OVER, None)


def take(value: Any) -> Any:
    """If `value` was handed over, it is left empty, and its memory is freed with the tensor that is returned."""
    if not isinstance(value, Tensor) or not vars(value).pop(_HANDED_OVER, False):
        return value
    own = value.detach()
    value.set_()  # type: ignore[call-overload]
    return own
