"""A closure among a block's arguments, taken apart so that the tensors in it are inputs like any other."""

import dis
import functools
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType
from typing import NamedTuple

from torch import Tensor

from ..utils.nested import PLAIN_TYPES, leaves_of

Arguments = tuple[tuple[object, ...], dict[str, object]]
"""A call's positional arguments and its keywords."""


class _Keyword(NamedTuple):
    """Stands for a captured value that the block is also given, under this name."""

    name: str


@dataclass(frozen=True)
class Closure:
    code: CodeType
    module: str
    defaults: tuple[object, ...] | None
    captured: tuple[object, ...]

    def function(self, keywords: Mapping[str, object]) -> FunctionType:
        values = (keywords[each.name] if isinstance(each, _Keyword) else each for each in self.captured)
        cells = tuple(map(CellType, values))
        return FunctionType(self.code, vars(sys.modules[self.module]), None, self.defaults, cells)


def taken_apart(function: FunctionType, keywords: Mapping[str, object]) -> Closure | None:
    """None if `function` can keep state: it has captured more than tensors, plain values and the block's `keywords`."""
    home = sys.modules.get(function.__module__)
    is_simple = not (vars(function) or function.__kwdefaults__ or _assigns_to_a_cell(function.__code__))
    if not is_simple or home is None or vars(home) is not function.__globals__:
        return None
    try:
        values = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # A variable that has no value yet.
        return None
    shared = {id(value): _Keyword(name) for name, value in keywords.items()}
    captured = tuple(shared.get(id(value), value) for value in values)
    if not all(isinstance(leaf, (Tensor, *PLAIN_TYPES)) for leaf in leaves_of((captured, function.__defaults__))):
        return None
    return Closure(function.__code__, function.__module__, function.__defaults__, captured)


def with_functions(arguments: Arguments, keywords: Mapping[str, object]) -> Arguments:
    """`arguments` with each `Closure` put together again."""

    def whole(value: object) -> object:
        return value.function(keywords) if isinstance(value, Closure) else value

    return tuple(map(whole, arguments[0])), {name: whole(value) for name, value in arguments[1].items()}


def closures_in(arguments: Arguments) -> list[Closure]:
    return [each for each in (*arguments[0], *arguments[1].values()) if isinstance(each, Closure)]


@functools.lru_cache(maxsize=256)
def _assigns_to_a_cell(code: CodeType) -> bool:
    """Whether it, or a function inside it, changes a `nonlocal` variable."""
    changes = (step.argval for step in dis.get_instructions(code) if step.opname in ("STORE_DEREF", "DELETE_DEREF"))
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return any(name in code.co_freevars for name in changes) or any(map(_assigns_to_a_cell, inner))
