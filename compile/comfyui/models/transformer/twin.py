"""A private copy of one transformer block."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import comfy.ops
from torch import nn

from ....backends.dynamo.sizes import open_number
from ....modeling.copying import copy_attribute, copy_module
from ....modeling.repeated_blocks import WholeBlock
from ....modeling.toolkit import Toolkit
from ....runtime.foreign_code import can_be_called
from ....runtime.guards import Setting
from ....utils.outcome import Unsupported
from ....utils.scoped import attributes
from ...host import RULES
from ...protocols import HostLayer
from ...twin import HOST_LAYERS
from ...weights.block import BlockBinder
from ...weights.formats import Opaque, Weight, weight_for
from ...weights.formats.opaque import allow_as_keyword
from ...weights.gguf import is_gguf_layer, stock_class
from .keyword_layers import KeywordLayers, layers_given_keywords
from .tracing import CodeInTwin

_NOT_LINEAR = tuple(kind for kind in HOST_LAYERS if not issubclass(kind, nn.Linear))
_NUMBERING = ("_id", "_idx", "index")


class BlockTwin:
    """Its linear layers are ours, and its other modules are copies without weights.

    A module that runs foreign code is not copied. The twin holds the host's own, which is called between pieces.
    """

    def __init__(self, block: nn.Module, kit: Toolkit) -> None:
        self._host_block, self._target = block, kit.ops.target
        self._keyword_paths = layers_given_keywords(block)
        self._paths = {module: path for path, module in block.named_modules()}
        self._foreign = RULES.foreign_children(block)
        self._originals: dict[nn.Module, nn.Module] = {}
        """The host's module for each of ours."""
        self._pairs: list[tuple[HostLayer, nn.Module]] = []
        module = self._copy(block)
        shapes = [each.shape for name, each in block.named_parameters() if name.endswith("weight")]
        self.block = WholeBlock(kit, (type(block), *shapes), module)
        self.binder = BlockBinder(block, self._pairs, self._target.device)
        self.tracing = CodeInTwin(self._originals, self._foreign, self._keyword_paths, self._target)
        self._weights = [each for each in self._originals if isinstance(each, Weight)]
        keyword_layers = KeywordLayers(block, self._originals, self.binder)
        for weight in self._weights:
            weight.keyword_calls = keyword_layers
        self.tolerance = max((each.tolerance for each in self._weights), default=0.0)
        settings = [
            (type(ours), _settings(ours), type(host), _settings(host)) for ours, host in self._originals.items()
        ]
        self.kind = (self.block.kind, self.tracing.key, repr(settings))

    @property
    def has_unknown_keywords(self) -> bool:
        return self._keyword_paths != layers_given_keywords(self._host_block)

    def own_layers(self) -> list[tuple[nn.Module, Weight]]:
        """The host's linear layers whose arithmetic the twin does by itself, each with ours."""
        return [(self._originals[each], each) for each in self._weights if not isinstance(each, Opaque)]

    def follow(self, settings: Sequence[Setting]) -> bool:
        """Dynamo guards whatever a block reads of its modules. We read the attributes of a layer only once."""
        copies = {host: ours for ours, host in self._originals.items()}
        if any(hasattr(module, "comfy_cast_weights") for module, _ in settings):
            return False
        for module, name in settings:
            copy_attribute(module, copies.get(module, module), name)
        return True

    @contextmanager
    def on_the_hosts_layers(self) -> Iterator[None]:
        """Within it each of the twin's modules has the host's own children."""
        self.binder.leave_scratch_memory()
        with ExitStack() as scope:
            for ours, host in self._originals.items():
                scope.enter_context(attributes(ours, _modules=host._modules))
            yield

    @contextmanager
    def without_coarse_rounding(self) -> Iterator[None]:
        with ExitStack() as scope:
            for weight in self._weights:
                if isinstance(weight, Opaque):
                    scope.enter_context(weight.without_coarse_rounding())
            yield

    def _copy(self, module: Any) -> nn.Module:
        path, holds_nothing = self._paths[module], not (module._modules or module._parameters or module._buffers)
        if path in self._foreign or (holds_nothing and not can_be_called(module)):
            return module
        if hasattr(module, "comfy_cast_weights") and _is_linear(module):
            copy: nn.Module = (Opaque if path in self._keyword_paths else weight_for)(module, self._target)
        else:
            copy = self._copy_without_weights(module)
        if isinstance(copy, Weight) or module._parameters or module._buffers:
            self._pairs.append((module, copy))
        self._originals[copy] = module
        return copy

    def _copy_without_weights(self, module: nn.Module) -> nn.Module:
        is_layer, kind = hasattr(module, "comfy_cast_weights"), stock_class(module)
        if is_layer and kind not in HOST_LAYERS and not issubclass(kind, _NOT_LINEAR):
            raise Unsupported(f"the model has a layer that cannot be compiled ({kind.__qualname__})")
        copy = copy_module(module, self._copy, kind)
        for name, value in list(vars(copy).items()):
            if RULES.is_bookkeeping(module, name):
                del vars(copy)[name]
            elif type(value) is int and name.endswith(_NUMBERING):  # Else each block would be compiled for its number.
                vars(copy)[name] = open_number(value)
        if is_layer:
            vars(copy).update(comfy_cast_weights=False, weight_function=[], bias_function=[])
            if self._keyword_paths:
                allow_as_keyword(copy, self._target)
        copy._parameters.update(dict.fromkeys(module._parameters))
        return copy


def _is_linear(layer: HostLayer) -> bool:
    """Not a subclass with a forward of its own, which may take further arguments."""
    is_the_hosts = getattr(type(layer), "forward").__module__ == comfy.ops.__name__  # noqa: B009
    return is_the_hosts and hasattr(layer, "in_features") and getattr(layer.weight, "ndim", 0) == 2


def _settings(module: nn.Module) -> dict[str, object]:
    """Those that may make a block of one shape run other code. Its number in the stack is not among them."""
    if is_gguf_layer(module):
        return {}
    simple = {name: value for name, value in vars(module).items() if isinstance(value, bool | int | float | str)}
    names = (name for name in simple if not (name.endswith(_NUMBERING) or RULES.is_bookkeeping(module, name)))
    parameters = [name for name, each in module._parameters.items() if each is not None]
    return {name: simple[name] for name in names} | {"parameters": parameters}
