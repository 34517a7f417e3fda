"""A `forward` that another pack has put on a block is traced on the twin, if that function only computes.

The function must have no way to tell the twin from the block. So it may call the block's modules and read their plain
settings, but it may never hold a module as a value, which it could compare, keep or pass on.
"""

import dis
import functools
from collections.abc import Iterable
from itertools import takewhile
from types import CodeType, FunctionType, MethodType
from typing import NamedTuple

from torch import nn

from ....runtime.foreign_code import can_be_called, replaced_methods, replacement
from ....utils.nested import PLAIN_TYPES, cells_in, leaves_of
from ...host import RULES
from .tracing import BlockRules, CodeInCall, CodeInTwin

_KEEPS_STATE = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF", "DELETE_ATTR", "DELETE_GLOBAL", "DELETE_DEREF")
_HANDLES_ERRORS = ("PUSH_EXC_INFO", "SETUP_FINALLY", "SETUP_WITH")
"""A graph would not catch them."""
_HAS_A_LOOP_OR_AN_INNER_FUNCTION = ("FOR_ITER", "JUMP_BACKWARD", "MAKE_FUNCTION")
_READS_ITS_FRAME = ("locals", "vars", "super", "_getframe", "currentframe")
_ABSENT = object()


class _Use(NamedTuple):
    """One use of `self`, such as `self.attn.heads` or `self.mlp(...)`."""

    names: tuple[str, ...]
    is_called: bool


def traceable_forward(block: nn.Module) -> FunctionType | None:
    """The function that has replaced the block's `forward`, if it only computes and nothing else is foreign."""
    method = replacement(block, "forward")
    if not isinstance(method, MethodType) or method.__self__ is not block or RULES.is_hooked_or_foreign(block):
        return None
    function = method.__func__
    if not isinstance(function, FunctionType) or replaced_methods(block) != ["forward"]:
        return None
    named = (*map(function.__globals__.get, function.__code__.co_names), *leaves_of(cells_in(function)))
    if any(isinstance(getattr(each, "__self__", each), nn.Module) for each in named):
        return None  # It calls the real modules, of which only `parts.py` compiles any.
    uses = _uses_of_self(function.__code__)
    return function if uses is not None and all(_is_the_same_on_a_twin(block, each) for each in uses) else None


@functools.lru_cache(maxsize=64)
def _uses_of_self(code: CodeType) -> list[_Use] | None:
    """None if the function does more than compute."""
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    refused = (*_KEEPS_STATE, *_HANDLES_ERRORS, *_HAS_A_LOOP_OR_AN_INNER_FUNCTION)
    if any(each.opname in refused for each in instructions) or any(name in code.co_names for name in _READS_ITS_FRAME):
        return None
    if not code.co_argcount:
        return None
    uses = []
    for place, each in enumerate(instructions):
        *earlier, last = each.argval if isinstance(each.argval, tuple) and each.argval else (each.argval,)
        if "_FAST" in each.opname and code.co_varnames[0] in (*earlier, last):
            is_loaded = "LOAD_FAST" in each.opname and code.co_varnames[0] not in earlier
            uses.append(_attributes_read(instructions[place + 1 :] if is_loaded else ()))
    return uses


def _attributes_read(instructions: Iterable[dis.Instruction]) -> _Use:
    """The chain of attributes with which `instructions` begin."""
    names: list[str] = []
    for each in takewhile(lambda each: each.opname in ("LOAD_ATTR", "LOAD_METHOD"), instructions):
        names.append(each.argval)
        if each.opname == "LOAD_METHOD" or "NULL|self" in each.argrepr:
            return _Use(tuple(names), is_called=True)
    return _Use(tuple(names), is_called=False)


def _is_the_same_on_a_twin(block: nn.Module, use: _Use) -> bool:
    value: object = block
    for name in use.names:
        # A twin has layers of its own, and none of torch's or the loader's state.
        is_ours = hasattr(value, "comfy_cast_weights") or name in vars(nn.Module) or name.startswith("__")
        if not isinstance(value, nn.Module) or is_ours or RULES.is_bookkeeping(value, name):
            return False
        value = getattr(value, name, _ABSENT)
    if use.is_called:
        return isinstance(value, nn.Module) or (isinstance(value, MethodType) and RULES.is_stock(value))
    return isinstance(value, PLAIN_TYPES)


class ReplacedForwardRules(BlockRules):
    may_be_whole = False

    def __init__(self, twin: CodeInTwin, call: CodeInCall, code: CodeType) -> None:
        super().__init__(twin, call)
        self._code = code
        self.key, self.foreign_code = (self.key, code), (self.foreign_code, code)

    def is_external(self, code: CodeType, home: str, arguments: Iterable[object]) -> bool:
        """The function may have found one of the host's real modules elsewhere than on `self`."""
        values = list(arguments)
        modules = (each for each in values if isinstance(each, nn.Module) and can_be_called(each))
        is_real = any(id(each) not in self._twin.own_modules for each in modules)
        return code is not self._code and (is_real or super().is_external(code, home, values))
