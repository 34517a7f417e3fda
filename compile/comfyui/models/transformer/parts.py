"""A block whose own code is foreign runs as it is written. The host's modules in that block are then the regions."""

from collections.abc import Iterator

from torch import nn

from ....modeling.repeated_blocks import has_several_layers
from ....runtime.foreign_code import can_be_called, replaced_methods
from ...host import RULES


def has_foreign_code(module: nn.Module) -> bool:
    """In the module itself. Its children do not count."""
    return RULES.is_hooked_or_foreign(module) or bool(replaced_methods(module))


def stock_parts(module: nn.Module, place: str) -> Iterator[tuple[str, nn.Module]]:
    """The outermost modules below `module` that have the host's code, with their places. A lone layer gains nothing."""
    for name, child in module.named_children():
        if has_foreign_code(child) or not can_be_called(child):
            yield from stock_parts(child, f"{place}.{name}")
        elif has_several_layers(child):
            yield f"{place}.{name}", child
