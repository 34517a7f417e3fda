"""A transformer's repeated blocks, which are found by structure and compiled in their own code."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from types import CellType, CodeType, FunctionType
from typing import NamedTuple

from torch import fx, nn

from .pieces import Pieces
from .toolkit import Block, Toolkit

# A stack far shorter than the longest would take as long to compile, and save little, unless its kind of
# block is compiled anyway.
_SHORTEST_SHARE = 1 / 4

Keywords = Mapping[str, object]


class TracingRules:
    """Tells Dynamo which code to trace in one call of a block. By these default rules it traces all."""

    key: Hashable = None
    """Calls with equal keys share their builds. The rules must be the same for all of them."""
    foreign_code: Hashable = ()
    """Names the foreign code that the block may call, as far as that is known before a trace."""
    may_be_whole = True
    """Otherwise the block runs in pieces even if it is one graph, so that a self-check never calls its code."""

    def is_external(self, code: CodeType, home: str, arguments: Iterable[object]) -> bool:
        """Whether a function must be called as it is, between two pieces. `home` is the name of its module."""
        return False

    def is_the_hosts_attention(self, code: CodeType) -> bool:
        """Such a function is external, and yet may be called any number of times."""
        return False

    def substitute(self, code: CodeType) -> FunctionType | None:
        """A function to trace in place of that one. The substitute is given that function, and then its arguments."""
        return None

    def edit(self, graph: fx.GraphModule) -> None:
        """Changes a traced graph before a compiler fuses it."""


class WholeBlock(Block):
    """A block that runs its own code, which a compiler must trace."""

    def __init__(self, kit: Toolkit, kind: Hashable, module: nn.Module) -> None:
        super().__init__(kit, kind)
        self.module = module
        self.replacement: Callable[..., object] | None = None
        """A function to call with `module`, in place of its class's `forward`."""

    def __call__(self, call: "BlockArguments") -> object:  # type: ignore[override]
        return self.forward(call.args, call.kwargs, call.options)

    def forward(self, args: tuple[object, ...], kwargs: Keywords, options: Keywords) -> object:
        return (self.replacement or type(self.module).forward)(self.module, *args, **kwargs, **options)


class BlockArguments(NamedTuple):
    args: tuple[object, ...]
    kwargs: Keywords
    options: Keywords = {}  # noqa: RUF012
    """Further keywords, whose tensors and numbers have nothing to do with the picture's size."""
    cells: tuple[CellType, ...] = ()
    """What the closures among the arguments have captured."""
    rules: TracingRules = TracingRules()
    pieces: Pieces = Pieces()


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
    return module is not None and not isinstance(module, nn.ModuleList | nn.Sequential) and has_several_layers(module)


def has_several_layers(module: nn.Module) -> bool:
    return sum(1 for part in module.modules() if part._parameters) >= 2


def _kind(block: nn.Module) -> str:
    """Neither classes, which another pack may swap for a while, nor scales, which come with a format."""
    return repr([(name, each.shape) for name, each in block.named_parameters() if name.endswith("weight")])
