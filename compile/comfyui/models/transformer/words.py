"""Reads what a module's code depends on."""

import dis
import functools
from collections.abc import Iterator
from itertools import zip_longest
from types import CodeType

from torch import nn


def words_in(module: nn.Module) -> frozenset[str]:
    """Every text in a module's methods, such as the options that it reads.

    One that is used other than by `in` is listed in brackets too. Attributes are listed after a dot.
    """
    kind: type = type(module)
    return _words_in_class(kind)


@functools.lru_cache(maxsize=1024)
def _words_in_class(kind: type) -> frozenset[str]:
    own = [base for base in kind.__mro__ if not base.__module__.startswith("torch.")]
    codes = [getattr(member, "__code__", None) for base in own for member in vars(base).values()]
    return frozenset(word for code in codes if code is not None for word in _texts(code))


@functools.lru_cache(maxsize=256)
def words_in_code(code: CodeType) -> frozenset[str]:
    return frozenset(_texts(code))


def _texts(code: CodeType) -> Iterator[str]:
    yield from (f".{name}" for name in code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _texts(constant)
        elif isinstance(constant, str):
            yield constant
    steps = list(dis.get_instructions(code))
    for step, later in zip_longest(steps, steps[2:]):
        if (
            step.opname == "LOAD_CONST"
            and isinstance(step.argval, str)
            and getattr(later, "opname", "") != "CONTAINS_OP"
        ):
            yield f"[{step.argval}]"
