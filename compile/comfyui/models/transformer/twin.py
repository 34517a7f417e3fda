"""A private copy of one transformer block."""

from operator import attrgetter
from typing import Any

import comfy.ops
from torch import Tensor, nn

from ....backends.inductor.sizes import open_number
from ....modeling.call_outs import CalledOut, Cue, StandIn
from ....modeling.repeated_blocks import WholeBlock
from ....modeling.toolkit import Toolkit
from ....runtime.call import Call, Twin
from ....runtime.guards import foreign_children
from ....utils.nested import map_tensors
from ....utils.outcome import Unsupported
from ...attention import attention_is_replaceable, is_chosen_attention
from ...host import BOOKKEEPING, RULES
from ...twin import HOST_LAYERS, bare_copy
from ...weights.block import BlockBinder
from ...weights.formats import Opaque, Weight, weight_for
from ...weights.formats.opaque import allow_as_keyword
from ...weights.gguf import is_gguf_layer, stock_class
from .graph_edits import edit_graph
from .keyword_layers import layers_given_keywords
from .words import words_in

_NOT_LINEAR = tuple(kind for kind in HOST_LAYERS if not issubclass(kind, nn.Linear))
_CALL = ".quickstep_call"
_NUMBERING = ("_id", "_idx", "index")


class BlockTwin:
    """But for the linear layers its modules keep the host's classes, without the state of their paging."""

    def __init__(self, block: nn.Module, kit: Toolkit) -> None:
        self.pairs: list[tuple[Any, nn.Module]] = []
        self.cue = Cue()
        self.stand_ins: dict[str, StandIn] = {}
        """For other code that the block's modules hold, by the attribute that they replace in a view of it."""
        self.chooses_its_attention = False
        """Whether its file names an attention, which an override would replace."""
        self.linear_layers: dict[str, nn.Module] = {}
        """The host's, by their paths."""
        self.layers_given_keywords = layers_given_keywords(block)
        self._target = kit.ops.target
        self._paths = {module: path for path, module in block.named_modules()}
        self._called_out = set(foreign_children(block, RULES).values())
        self._settings: list[Any] = []
        self.words = frozenset().union(*map(words_in, block.modules()))
        module = self._copy(block)
        del self._paths, self._called_out
        shapes = [each.shape for name, each in block.named_parameters() if name.endswith("weight")]
        self.block = WholeBlock(kit, (type(block), *shapes), module, edit_graph)
        self.replaces_attention = kit.fusions.attention and attention_is_replaceable(kit.ops.target)
        self.tolerance = max((each.tolerance for _, each in self.pairs if isinstance(each, Weight)), default=0.0)
        self.kind = (
            self.block.kind,
            repr([self._settings, [(type(each), _settings(each)) for each in module.modules()]]),
        )

    def foreign_code(self, block: nn.Module) -> dict[str, Any]:
        """What each of `stand_ins` stands for, in `block` as it is now."""
        return {path: attrgetter(path.removesuffix(_CALL))(block) for path in self.stand_ins}

    def __call__(self, args: Any, kwargs: Any, options: dict[str, Any]) -> Any:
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
        path = self._paths[module]
        if module in self._called_out:
            return CalledOut(self._stand_in(path + _CALL), self._target.dtype, self._target.device)
        self._settings.append((type(module), is_gguf_layer(module) or _settings(module)))
        is_layer, kind = hasattr(module, "comfy_cast_weights"), stock_class(module)
        if is_layer and _is_linear(module):
            self.linear_layers[path] = module
            weight = (Opaque if path in self.layers_given_keywords else weight_for)(module, self._target)
            self.pairs.append((module, weight))
            return weight
        if is_layer and kind not in HOST_LAYERS and not issubclass(kind, _NOT_LINEAR):
            raise Unsupported(f"the model has a layer that cannot be compiled ({kind.__qualname__})")
        copy = bare_copy(module, self._copy, kind)
        vars(copy)["quickstep_path"] = path
        for name, value in list(vars(copy).items()):
            if BOOKKEEPING.search(name):
                del vars(copy)[name]
            elif type(value) is int and name.endswith(_NUMBERING):  # Else each block would be compiled for its number.
                vars(copy)[name] = open_number(value)
            elif callable(value) and f".{name}" in words_in(module):
                self.chooses_its_attention |= is_chosen_attention(value)
                if is_chosen_attention(value) or not RULES.is_stock(value):
                    vars(copy)[name] = self._stand_in(f"{path}.{name}".lstrip("."))
        if is_layer:
            vars(copy).update(comfy_cast_weights=False, weight_function=[], bias_function=[])
            if self.layers_given_keywords:
                allow_as_keyword(copy, self._target)
        if module._parameters or module._buffers:
            copy._parameters.update(dict.fromkeys(module._parameters))
            self.pairs.append((module, copy))
        return copy

    def _stand_in(self, path: str) -> StandIn:
        return self.stand_ins.setdefault(path, StandIn(path, self.cue))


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
    loans = BlockBinder(call.module, twin.pairs, call.device)
    return Twin(twin, loans, kind=twin.kind, tolerance=twin.tolerance, block=twin.block)
