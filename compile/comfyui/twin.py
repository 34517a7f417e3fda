"""A private copy of a module tree, with plain layers in place of ComfyUI's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic

import comfy.ops
import torch
from torch import nn

from ..modeling.copying import copy_module
from ..modeling.layers import Conv, Layer
from ..modeling.toolkit import Toolkit
from ..runtime.call import Model, Twin
from ..utils.outcome import Unsupported
from .compat.dynamic_vram import is_paged
from .compat.unknown_modules import NEW, OtherLayer, holds_an_attention, is_inert
from .protocols import HostLayer
from .weights.formats.fp8 import ScaledFp8
from .weights.formats.weight import is_mixed_precision, is_ordinary
from .weights.gguf import is_gguf_layer, is_packed, stock_class, without_gguf_types
from .weights.quantised_linear import QuantisedLinear, is_quantised_to_bytes
from .weights.resident import ResidentBinder
from .weights.streaming import StreamingBinder

# ComfyUI moves small layers to a new address on every run, which a CUDA graph cannot follow.
_SMALL_LAYER_ELEMENTS = 32 * 1024
_LAYER_CLASSES = {
    getattr(operations, name)
    for operations in (comfy.ops.disable_weight_init, comfy.ops.manual_cast)
    for name in ("Linear", "Conv2d", "GroupNorm", "LayerNorm")
}
HOST_LAYERS = {
    kind
    for operations in (comfy.ops.disable_weight_init, comfy.ops.manual_cast)
    for kind in vars(operations).values()
    if isinstance(kind, type)
}
_TORCH_CLASSES = (nn.Module, nn.Sequential, nn.ModuleList, nn.Identity, nn.SiLU, nn.GELU, nn.Dropout)


@dataclass(frozen=True)
class Architecture(Generic[Model]):
    """Builds the twins of a kind of model that we know down to its last module."""

    classes: tuple[type, ...]
    """Its modules, other than layers. Their forwards depend on their inputs and weights alone."""
    rewrite: Callable[[Any, Toolkit], Model]
    """Puts our blocks into a twin, and returns what calls are made on."""
    left_to_host: tuple[str, ...] = ()
    """Children and weights that the root may have, and the caller uses beforehand. In the twin a child passes on."""
    shared: tuple[type, ...] = ()
    """Layers that the twin holds as they are, so that the host loads their weights. No graph can replay them."""
    stand_in_for_shared: Callable[[nn.Module, Toolkit], nn.Module] = lambda module, _: module
    """Gives what the twin holds for a shared layer, if not that layer itself."""
    shares_tables: bool = False
    """Whether its modules may have weights of their own, which their forwards move to the device."""

    takes_quantised: bool = False
    """Whether `rewrite` copes with linear layers in int8 or fp8."""
    pages: bool = False
    """Whether its kernels are worth running where its weights do not fit."""
    allows_unknown_modules: bool = False
    """Whether `rewrite` leaves a block to the host's code if it holds one of the host's modules that we do not know."""

    def build_twin(self, module: nn.Module, kit: Toolkit) -> Twin[Model]:
        copier, device = _Copier(module, self, kit), kit.buffers.device
        copy = copier.copy(module)
        kit.buffers.weights_are_neighbours = any(is_paged(host) for host, _ in copier.pairs)
        model = self.rewrite(copy, kit)
        binder = ResidentBinder(copier.pairs, device, copier.why_no_graph)
        streaming = StreamingBinder(copier.pairs, device) if self.pages else None
        layers = [layer for _, layer in copier.pairs]
        tolerance = 0.0 if all(layer.is_dense for layer in layers) else ScaledFp8.tolerance
        return Twin(model, binder, layers, streaming, tolerance=tolerance)


def layer_class(module: Any) -> type:
    """Under --fast, and in a quantised file, the linear layers that are not quantised have a class of their own too."""
    is_fp8 = type(module) is comfy.ops.fp8_ops.Linear
    if (is_fp8 or is_mixed_precision(module)) and is_ordinary(module) and not is_quantised_to_bytes(module):
        kind: type = comfy.ops.manual_cast.Linear
        return kind
    return stock_class(module)


def require_unet_layers(root: nn.Module) -> None:
    """Raises `Unsupported` if a UNet's twin could not take the weights of `root`."""
    for module in root.modules():
        if hasattr(module, "comfy_cast_weights") and not is_quantised_to_bytes(module):
            _require_plain_weight(module)


def _require_plain_weight(layer: Any) -> None:
    is_dense = type(without_gguf_types(layer.weight)) in (nn.Parameter, torch.Tensor)
    is_readable = is_dense or (is_gguf_layer(layer) and is_packed(layer.weight))
    if layer_class(layer) not in HOST_LAYERS or not is_readable:
        raise Unsupported("the model's weights are missing, or in a format that has no fast path in such a model")


class _PassOn(nn.Module):
    def forward(self, first: Any, *_: Any) -> Any:
        return first


class _Copier:
    def __init__(self, root: nn.Module, architecture: Architecture[Model], kit: Toolkit) -> None:
        self._classes = {*architecture.classes, *_TORCH_CLASSES}
        self._kit, self._architecture = kit, architecture
        self._left_to_host = {id(getattr(root, name, None)) for name in architecture.left_to_host}
        self.pairs: list[tuple[HostLayer, Layer]] = []
        """Each of the host's layers, with the one that stands in for it."""
        self.why_no_graph: str | None = None

    def copy(self, module: nn.Module) -> nn.Module:
        kind = layer_class(module)
        if id(module) in self._left_to_host:
            return _PassOn()
        if kind in self._architecture.shared:
            return self._architecture.stand_in_for_shared(module, self._kit)
        if kind in _LAYER_CLASSES:
            return self._stand_in(module)
        tables = (*module._parameters.values(), *module._buffers.values())
        has_tables = any(table is None or id(table) not in self._left_to_host for table in tables)
        is_known = kind in self._classes and (self._architecture.shares_tables or not has_tables)
        is_new = not (is_known or is_inert(module))
        if is_new and not self._architecture.allows_unknown_modules:
            raise Unsupported(f"the model has a layer that cannot be sped up ({kind.__qualname__})")
        if hasattr(module, "comfy_cast_weights"):
            return self._stand_in(module)
        if isinstance(module, nn.Dropout) and module.training and module.p > 0:
            raise Unsupported("the model is in training mode")
        copy = copy_module(module, self.copy, shares_weights=has_tables)
        if is_new and has_tables:
            self.why_no_graph = f"{kind.__name__} has weights that ComfyUI moves"
        if is_new or holds_an_attention(module):
            vars(copy)[NEW] = True
        return copy

    def _stand_in(self, host: Any) -> Layer:
        if self._architecture.takes_quantised and is_quantised_to_bytes(host):
            self.pairs.append((host, QuantisedLinear(host, self._kit.buffers.dtype)))
            return self.pairs[-1][1]
        _require_plain_weight(host)
        layer = self._plain_layer(host)
        if layer.has_bias != (getattr(host, "bias", None) is not None):
            raise Unsupported("the model has a normalisation without a bias")
        if layer.elements <= _SMALL_LAYER_ELEMENTS:
            self._kit.buffers.require(layer)
        self.pairs.append((host, layer))
        return layer

    def _plain_layer(self, host: Any) -> Layer:
        kit, has_bias = self._kit, getattr(host, "bias", None) is not None
        if layer_class(host) not in _LAYER_CLASSES:
            torchs = next(kind for kind in type(host).__mro__ if kind.__module__.startswith("torch."))
            other = OtherLayer(copy_module(host, self.copy, torchs), host.weight.shape, has_bias, kit.buffers.dtype)
            vars(other)[NEW] = True
            return other
        if getattr(host, "padding_mode", "zeros") != "zeros":
            raise Unsupported(f"a convolution has {host.padding_mode} padding, as for seamless tiling")
        return make_layer(host, kit)


def make_layer(host: Any, kit: Toolkit) -> Layer:
    layer = kit.make_layer(host, host.weight, getattr(host, "bias", None) is not None)
    if isinstance(layer, Conv) and kit.channels_last:
        kit.buffers.channels_last(layer)
    return layer
