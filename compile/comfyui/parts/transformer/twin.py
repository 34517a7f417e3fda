"""A private copy of one transformer block."""

from typing import Any

import comfy.ops
from torch import nn

from ....core.outcome import Cause, Obstacle
from ....model.repeated_blocks import WholeBlock
from ....model.toolkit import Toolkit
from ....runtime.call import Call, Twin
from ...attention import attention_is_replaceable
from ...host import BOOKKEEPING, RULES
from ...twin import bare_copy, layer_class
from ..unet.patches import OVERRIDE
from .graph_edits import edit_graph
from .inputs import OPTIONS, attend
from .loans import BlockLoans
from .words import words_in

_OPERATIONS = (comfy.ops.disable_weight_init, comfy.ops.manual_cast)
_LAYER_CLASSES = {kind for operations in _OPERATIONS for kind in vars(operations).values() if isinstance(kind, type)}
_NUMBERING = ("_id", "_idx", "index")


class BlockTwin:
    """Its modules keep the host's classes, without the paging state that a compiler cannot follow."""

    def __init__(self, block: nn.Module, kit: Toolkit) -> None:
        self.pairs: list[tuple[Any, nn.Module]] = []
        self.words = frozenset().union(*map(words_in, block.modules()))
        module = self._copy(block)
        shapes = [each.shape for name, each in block.named_parameters() if name.endswith("weight")]
        self._block = WholeBlock(kit, (type(block), *shapes), module, edit_graph)
        self._replaces_attention = kit.fusions.attention and attention_is_replaceable(kit.ops.target)
        self.kind = (self._block.kind, repr([(type(each), _settings(each)) for each in module.modules()]))

    def __call__(self, args: Any, kwargs: Any, options: dict[str, Any]) -> Any:
        if options and self._replaces_attention:
            options = {OPTIONS: {**options[OPTIONS], OVERRIDE: attend}}
        return self._block.compiled(args, kwargs, options)

    def _copy(self, module: Any) -> nn.Module:
        is_layer = hasattr(module, "comfy_cast_weights")
        if is_layer and (kind := layer_class(module)) not in _LAYER_CLASSES:
            raise Obstacle(f"the model has a layer that cannot be compiled ({kind.__qualname__})")
        for name, value in vars(module).items():
            if callable(value) and f".{name}" in words_in(module) and not RULES.is_stock(value):
                raise Obstacle(f"a block's {name} is another pack's code", Cause.FOREIGN_CODE)
        copy = bare_copy(module, self._copy)
        for name in list(filter(BOOKKEEPING.search, vars(copy))):
            del vars(copy)[name]
        if is_layer:
            vars(copy).update(comfy_cast_weights=False, weight_function=[], bias_function=[])
        if module._parameters or module._buffers:
            copy._parameters.update(dict.fromkeys(module._parameters))
            self.pairs.append((module, copy))
        return copy


def _settings(module: nn.Module) -> dict[str, Any]:
    """Those that may make a block of one shape run other code. Its number in the stack is not among them."""
    simple = {name: value for name, value in vars(module).items() if isinstance(value, bool | int | float | str | None)}
    return {name: value for name, value in simple.items() if not name.endswith(_NUMBERING)}


def block_twin(call: Call, kit: Toolkit) -> Twin:
    twin = BlockTwin(call.module, kit)
    return Twin(twin, BlockLoans(call.module, twin.pairs), kind=twin.kind)
