"""A private copy of a diffusers model that reads the original's weights where they lie.

diffusers fuses a LoRA by writing into the weights, and leaves no trace of it. So a twin keeps no
copy of a weight, packed or otherwise, that could go stale.
"""

from itertools import chain
from typing import Any, NamedTuple, Protocol, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..modeling.copying import copy_module
from ..modeling.layers import Conv, Layer, Linear
from ..modeling.toolkit import Toolkit
from ..runtime.binder import Binding, WeightBinder, WeightFingerprint, WeightRequest
from ..utils.outcome import StaleTwin, Unsupported
from .hooks import CASTING, GROUP_OFFLOAD, hooks_on
from .lora import Adapter, LoraLinear, WeightWithLoras, adapters_of, is_plain_lora

_LORA_REMEDY = "a LoRA of this kind is not fused; call fuse_lora() for full speed"
_PACKED = {"to_qkv": ("to_q", "to_k", "to_v"), "to_kv": ("to_k", "to_v")}


def _under_lora(module: Any) -> Any:
    if hasattr(module, "base_layer") and (not module.merged or module.disable_adapters):
        raise Unsupported(_LORA_REMEDY)
    return getattr(module, "base_layer", module)


def _compute_type(layer: Any) -> torch.dtype:
    dtype: torch.dtype = getattr(hooks_on(layer).get(CASTING), "compute_dtype", layer.weight.dtype)
    return dtype


class _ScaledRequest(Protocol):
    @property
    def lora_scale(self) -> float: ...


class _Rows(NamedTuple):
    """One of the equal layers that are packed into `packed`."""

    packed: nn.Linear
    place: int
    parts: int

    @property
    def weight(self) -> Tensor:
        return self.packed.weight.detach().chunk(self.parts)[self.place]

    @property
    def bias(self) -> Tensor | None:
        return None if self.packed.bias is None else self.packed.bias.detach().chunk(self.parts)[self.place]


class _CastLinear(nn.Linear):
    """A transformer's layer under layerwise casting."""

    compute_dtype: torch.dtype

    def forward(self, tokens: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(self.compute_dtype)
        return F.linear(tokens, self.weight.to(self.compute_dtype), bias)


class DiffusersBinder(WeightBinder):
    def __init__(self, root: nn.Module, kit: Toolkit, plain_layers: bool) -> None:
        self._kit, self._plain_layers = kit, plain_layers
        self._pairs: list[tuple[Any, Layer]] = []
        self._adapters: dict[nn.Module, list[Adapter]] = {}
        """By the twin's layer."""
        self.offloaded: dict[nn.Module, nn.Module] = {}
        """The host's blocks that a hook brings to the card for each call, each with its twin."""
        self._stacked = {each for stack in root.children() if isinstance(stack, nn.ModuleList) for each in stack}
        self._root = root
        self.twin: Any = self._copy(root)
        self.layers = [layer for _, layer in self._pairs]
        moved = {each for block in self.offloaded for each in block.modules()}
        self._resident = [each for each in root.modules() if (each._parameters or each._buffers) and each not in moved]
        self._fingerprint = WeightFingerprint(root.modules())
        self._address_epoch = 0

    def bind(self, call: WeightRequest) -> Binding:
        """Any of the weights may have changed."""
        if has_moved := not self._fingerprint.matches():
            tables = (table for module in self._resident for table in (module._parameters, module._buffers))
            if any(each is not None and each.device != call.device for table in tables for each in table.values()):
                raise Unsupported("the model is not all on the device of its input")
            for source, layer in self._pairs:
                self._point(layer, source)
            self._fingerprint.record()
            self._address_epoch += 1
        for adapter in chain(*self._adapters.values()):
            adapter.update(cast(_ScaledRequest, call).lora_scale)
        why_no_graph = "the blocks are offloaded" if self.offloaded else None
        return Binding(self.layers, address_epoch=self._address_epoch, why_no_graph=why_no_graph, has_loaded=has_moved)

    def reset(self) -> None:
        self._fingerprint.reset()

    def _point(self, layer: Layer, source: Any) -> None:
        if source.weight.shape != layer.shape or (source.bias is not None) != layer.has_bias:
            raise StaleTwin
        if isinstance(layer, Conv) and self._kit.channels_last and not self.offloaded:
            with torch.inference_mode(source.weight.is_inference()):
                source.weight.data = source.weight.data.contiguous(memory_format=torch.channels_last)
        adapters = self._adapters.get(layer)
        layer.bind(WeightWithLoras(source.weight, adapters) if adapters else source.weight, source.bias)

    def _copy(self, module: Any) -> nn.Module:
        kind = type(module)
        if not kind.__module__.startswith(("diffusers.", "torch.nn.", "peft.")):
            raise Unsupported(f"the model has a layer that cannot be sped up ({kind.__qualname__})")
        if module.training and isinstance(module, nn.Dropout) and module.p > 0:
            raise Unsupported("the model is in training mode")
        twin = self._copy_by_kind(module)
        if GROUP_OFFLOAD in (hooks := hooks_on(module)) and module is not self._root:
            if module not in self._stacked or not module._modules or hooks[GROUP_OFFLOAD].group.stream is not None:
                raise Unsupported('of group offloading, only "block_level" without a stream can be sped up')
            self.offloaded[module] = twin
        return twin

    def _copy_by_kind(self, module: Any) -> nn.Module:
        if is_plain_lora(module) and (self._plain_layers or isinstance(module.base_layer, nn.Linear)):
            base, adapters = self._copy(module.base_layer), adapters_of(module, self._kit.buffers.device)
            twin = LoraLinear(base, adapters) if adapters and not self._plain_layers else base
            self._adapters[twin] = adapters
            return twin
        if self._plain_layers and hasattr(module, "base_layer"):
            return self._copy(_under_lora(module))
        if self._plain_layers and (module._parameters or module._buffers):
            self._pairs.append((module, self._stand_in(module)))
            return self._pairs[-1][1]
        if CASTING in hooks_on(module):
            if type(module) is not nn.Linear:
                raise Unsupported(f"layerwise casting is on for a {type(module).__name__}, which cannot be sped up")
            twin = copy_module(module, self._copy, _CastLinear, shares_weights=True)
            vars(twin)["compute_dtype"] = _compute_type(module)
            return twin
        twin = copy_module(module, self._copy, shares_weights=True)
        if self._plain_layers and type(getattr(module, "processor", None)).__name__ == "FusedAttnProcessor2_0":
            self._unpack(module, twin._modules)
        return twin

    def _unpack(self, attention: Any, children: dict[str, Any]) -> None:
        """This processor runs a packed copy of the projections, which a later LoRA does not reach."""
        for packed in _PACKED.keys() & children.keys():
            for place, name in enumerate(_PACKED[packed]):
                rows = _Rows(_under_lora(getattr(attention, packed)), place, len(_PACKED[packed]))
                children[name] = Linear(rows.weight.shape, rows.bias is not None, self._kit.buffers.dtype)
                self._pairs.append((rows, children[name]))

    def _stand_in(self, source: Any) -> Layer:
        kind, dtype, has_bias = type(source), self._kit.buffers.dtype, getattr(source, "bias", None) is not None
        if type(getattr(source, "weight", None)) is nn.Parameter:
            if _compute_type(source) != dtype:
                raise Unsupported(
                    f"the model has {_compute_type(source)} weights and a {dtype} input; give it all one type"
                )
            is_a_norm, is_a_conv = kind in (nn.GroupNorm, nn.LayerNorm), kind is nn.Conv2d
            if kind is nn.Linear or (is_a_norm and has_bias) or (is_a_conv and source.padding_mode == "zeros"):
                return self._kit.make_layer(source, source.weight, has_bias)
        raise Unsupported(f"the model has a quantised or unusual layer ({kind.__qualname__})")
