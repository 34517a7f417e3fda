"""Finds a transformer's repeated blocks by its structure, and reads what their code depends on."""

import functools
from collections import Counter
from collections.abc import Iterator
from types import CodeType

from torch import nn

from ..runtime.watch import is_stock

# A stack far shorter than the longest would take as long to compile, and save little.
_SHORTEST_SHARE = 1 / 4


def repeated_blocks(root: nn.Module) -> dict[str, str]:
    """The path and the kind of each block that is worth compiling."""
    stacks = dict(_stacks(root, ""))
    longest = max(map(len, stacks.values()), default=0)
    kinds = {
        f"{path}{index}": _kind(block)
        for path, stack in stacks.items()
        if len(stack) >= longest * _SHORTEST_SHARE
        for index, block in enumerate(stack)
    }
    repeats = Counter(kinds.values())
    return {path: kind for path, kind in kinds.items() if repeats[kind] >= 2}


def _stacks(module: nn.Module, path: str) -> Iterator[tuple[str, nn.ModuleList]]:
    if isinstance(module, nn.ModuleList) and len(module) >= 2 and all(map(_is_block, module)):
        yield path, module
        return
    for name, child in module.named_children():
        yield from _stacks(child, f"{path}{name}.")


def _is_block(module: nn.Module | None) -> bool:
    if module is None or isinstance(module, nn.ModuleList | nn.Sequential):
        return False
    return is_stock(type(module).forward) and sum(1 for part in module.modules() if part._parameters) >= 2


def _kind(block: nn.Module) -> str:
    shapes = [(name, parameter.shape) for name, parameter in block.named_parameters()]
    return repr(([type(module) for module in block.modules()], shapes))


def words_in(module: nn.Module) -> frozenset[str]:
    """Every text in the methods of a module. The options and patches that it reads are among them."""
    kind: type = type(module)
    return _words_in_class(kind)


@functools.cache
def _words_in_class(kind: type) -> frozenset[str]:
    own = [base for base in kind.__mro__ if not base.__module__.startswith("torch.")]
    codes = [getattr(member, "__code__", None) for base in own for member in vars(base).values()]
    return frozenset(word for code in codes if code is not None for word in _texts(code))


def _texts(code: CodeType) -> Iterator[str]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _texts(constant)
        elif isinstance(constant, str):
            yield constant
