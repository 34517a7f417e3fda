"""A private copy of a diffusers model that reads the original's weights where they lie.

diffusers fuses a LoRA by writing into the weights, and leaves no trace of it. So a twin keeps no
copy of a weight, packed or otherwise, that could go stale.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..modeling.copying import copy_module
from ..modeling.layers import Conv, Layer, Linear
from ..modeling.toolkit import Toolkit
from ..runtime.binder import Binding, WeightBinder, WeightFingerprint, WeightRequest
from ..utils.outcome import StaleTwin, Unsupported

_LORA_REMEDY = "a LoRA is not fused; call fuse_lora() for full speed"
_PACKED = {"to_qkv": ("to_q", "to_k", "to_v"), "to_kv": ("to_k", "to_v")}


def _under_lora(module: Any) -> Any:
    if hasattr(module, "base_layer") and (not module.merged or module.disable_adapters):
        raise Unsupported(_LORA_REMEDY)
    return getattr(module, "base_layer", module)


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


class DiffusersBinder(WeightBinder):
    def __init__(self, root: nn.Module, kit: Toolkit, plain_layers: bool) -> None:
        self._kit, self._plain_layers = kit, plain_layers
        self._pairs: list[tuple[Any, Layer]] = []
        self.twin: Any = self._copy(root)
        self.layers = [layer for _, layer in self._pairs]
        self._root_modules = [module for module in root.modules() if module._parameters or module._buffers]
        self._fingerprint = WeightFingerprint(self._root_modules)
        self._address_epoch = 0

    def bind(self, call: WeightRequest) -> Binding:
        """Any of the weights may have changed."""
        if not self._fingerprint.matches():
            tables = (table for module in self._root_modules for table in (module._parameters, module._buffers))
            if any(each is not None and each.device != call.device for table in tables for each in table.values()):
                raise Unsupported("the model is not all on the device of its input")
            for source, layer in self._pairs:
                if source.weight.shape != layer.shape or (source.bias is not None) != layer.has_bias:
                    raise StaleTwin
                if isinstance(layer, Conv) and self._kit.channels_last:
                    with torch.inference_mode(source.weight.is_inference()):
                        source.weight.data = source.weight.data.contiguous(memory_format=torch.channels_last)
                layer.bind(source.weight, source.bias)
            self._fingerprint.record()
            self._address_epoch += 1
        return Binding(self.layers, address_epoch=self._address_epoch)

    def reset(self) -> None:
        self._fingerprint.reset()

    def _copy(self, module: Any) -> nn.Module:
        kind = type(module)
        if not kind.__module__.startswith(("diffusers.", "torch.nn.", "peft.")):
            raise Unsupported(f"the model has a layer that cannot be sped up ({kind.__qualname__})")
        if module.training and isinstance(module, nn.Dropout) and module.p > 0:
            raise Unsupported("the model is in training mode")
        if self._plain_layers and hasattr(module, "base_layer"):
            return self._copy(_under_lora(module))
        if self._plain_layers and (module._parameters or module._buffers):
            self._pairs.append((module, self._stand_in(module)))
            return self._pairs[-1][1]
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
            if source.weight.dtype != dtype:
                raise Unsupported(
                    f"the model has {source.weight.dtype} weights and a {dtype} input; give it all one type"
                )
            is_a_norm, is_a_conv = kind in (nn.GroupNorm, nn.LayerNorm), kind is nn.Conv2d
            if kind is nn.Linear or (is_a_norm and has_bias) or (is_a_conv and source.padding_mode == "zeros"):
                return self._kit.make_layer(source, source.weight, has_bias)
        raise Unsupported(f"the model has a quantised or unusual layer ({kind.__qualname__})")
