"""A transformer's repeated blocks, which are found by structure and compiled in their own code."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import CodeType
from typing import Any

from torch import fx, nn

from .toolkit import Block, Toolkit

# A stack far shorter than the longest would take as long to compile, and save little, unless its kind of
# block is compiled anyway.
_SHORTEST_SHARE = 1 / 4

GraphEdit = Callable[[fx.GraphModule, Sequence[CodeType], bool], bool]
"""Is given a traced graph, the code in it, and whether it will be fused. Returns whether that code is all known."""


class WholeBlock(Block):
    def __init__(self, kit: Toolkit, kind: Hashable, module: nn.Module, edit: GraphEdit | None = None) -> None:
        super().__init__(kit, kind)
        self.module, self.edit = module, edit
        self.build: Hashable = None
        """Names the compiled code of its latest call, if that call did nothing but run it."""
        self.has_graph_breaks = False
        """Whether its latest call was traced, but not as one graph."""

    def __call__(self, args: Any, kwargs: Any, options: Any) -> Any:  # type: ignore[override]
        """`options` are further keywords, whose tensors have nothing to do with the picture's size."""
        return type(self.module).forward(self.module, *args, **kwargs, **options)


def repeated_blocks(root: nn.Module) -> dict[str, Hashable]:
    """The path and the kind of each block that is worth compiling."""
    stacks = dict(_stacks(root, ""))
    longest = max(map(len, stacks.values()), default=0)
    kinds = {path: list(map(_kind, stack)) for path, stack in stacks.items()}
    repeats = Counter(kind for stack in kinds.values() if len(stack) >= longest * _SHORTEST_SHARE for kind in stack)
    return {
        f"{path}{index}": kind
        for path, stack in kinds.items()
        for index, kind in enumerate(stack)
        if repeats[kind] >= 2
    }


def _stacks(module: nn.Module, path: str) -> Iterator[tuple[str, nn.ModuleList]]:
    if isinstance(module, nn.ModuleList) and len(module) >= 2 and all(map(_is_block, module)):
        yield path, module
        return
    for name, child in module.named_children():
        yield from _stacks(child, f"{path}{name}.")


def _is_block(module: nn.Module | None) -> bool:
    if module is None or isinstance(module, nn.ModuleList | nn.Sequential):
        return False
    return sum(1 for part in module.modules() if part._parameters) >= 2


def _kind(block: nn.Module) -> str:
    """Neither classes, which another pack may swap for a while, nor scales, which come with a format."""
    return repr([(name, each.shape) for name, each in block.named_parameters() if name.endswith("weight")])
