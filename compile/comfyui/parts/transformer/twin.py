"""A private copy of one transformer block."""

from typing import Any

import comfy.ops
from torch import Tensor, nn

from ....core.nested import map_tensors
from ....core.outcome import Cause, Obstacle
from ....model.repeated_blocks import WholeBlock
from ....model.toolkit import Toolkit
from ....runtime.call import Call, Twin
from ...attention import attention_is_replaceable
from ...formats import Opaque, Weight, weight_for
from ...host import BOOKKEEPING, RULES
from ...twin import bare_copy
from ..unet.patches import OVERRIDE
from .graph_edits import edit_graph
from .inputs import OPTIONS, attend
from .loans import BlockLoans
from .words import words_in

_OPERATIONS = (comfy.ops.disable_weight_init, comfy.ops.manual_cast)
_LAYER_CLASSES = {kind for operations in _OPERATIONS for kind in vars(operations).values() if isinstance(kind, type)}
_NUMBERING = ("_id", "_idx", "index")


class BlockTwin:
    """But for the linear layers its modules keep the host's classes, without the state of their paging."""

    def __init__(self, block: nn.Module, kit: Toolkit) -> None:
        self.pairs: list[tuple[Any, nn.Module]] = []
        self._target = kit.ops.target
        self.words = frozenset().union(*map(words_in, block.modules()))
        module = self._copy(block)
        shapes = [each.shape for name, each in block.named_parameters() if name.endswith("weight")]
        self.block = WholeBlock(kit, (type(block), *shapes), module, edit_graph)
        self._replaces_attention = kit.fusions.attention and attention_is_replaceable(kit.ops.target)
        modules = [*block.modules(), *module.modules()]
        self.kind = (self.block.kind, repr([(type(each), _settings(each)) for each in modules]))

    def __call__(self, args: Any, kwargs: Any, options: dict[str, Any]) -> Any:
        if options and self._replaces_attention:
            options = {OPTIONS: {**options[OPTIONS], OVERRIDE: attend}}
        stream = args[0] if args else next(iter(kwargs.values()), None)
        if not isinstance(stream, Tensor) or stream.is_contiguous() or 0 in stream.stride():
            return self.block.compiled(args, kwargs, options)
        # Only the first block is given such a stream, and its strides would cost a build of their own.
        packed = stream.contiguous()
        args = tuple(packed if each is stream else each for each in args)
        kwargs = {name: packed if each is stream else each for name, each in kwargs.items()}
        result = self.block.compiled(args, kwargs, options)
        stream.copy_(packed)
        return map_tensors(lambda each: stream if each is packed else each, result)

    def _copy(self, module: Any) -> nn.Module:
        is_layer = hasattr(module, "comfy_cast_weights")
        if is_layer and _is_linear(module):
            self.pairs.append((module, weight_for(module, self._target)))
            return self.pairs[-1][1]
        if is_layer and type(module) not in _LAYER_CLASSES:
            raise Obstacle(f"the model has a layer that cannot be compiled ({type(module).__qualname__})")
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


def _is_linear(layer: Any) -> bool:
    """Not a subclass with a forward of its own, which may take further arguments."""
    is_the_hosts = type(layer).forward.__module__ == comfy.ops.__name__
    return is_the_hosts and hasattr(layer, "in_features") and getattr(layer.weight, "ndim", 0) == 2


def _settings(module: nn.Module) -> dict[str, Any]:
    """Those that may make a block of one shape run other code. Its number in the stack is not among them."""
    simple = {name: value for name, value in vars(module).items() if isinstance(value, bool | int | float | str)}
    kept = {
        name: value for name, value in simple.items() if not (name.endswith(_NUMBERING) or BOOKKEEPING.search(name))
    }
    return kept | {"parameters": [name for name, each in module._parameters.items() if each is not None]}


def block_twin(call: Call, kit: Toolkit) -> Twin:
    twin = BlockTwin(call.module, kit)
    tolerance = max((each.tolerance for _, each in twin.pairs if isinstance(each, Weight)), default=0.0)
    # A replay would skip what an opaque layer does in Python.
    replayable = None if any(isinstance(each, Opaque) for _, each in twin.pairs) else twin.block
    return Twin(twin, BlockLoans(call.module, twin.pairs), kind=twin.kind, tolerance=tolerance, block=replayable)
