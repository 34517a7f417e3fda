"""A private copy of a diffusers model that reads the original's weights where they lie.

diffusers fuses a LoRA by writing into the weights, and leaves no trace of it. So a twin keeps no
copy of a weight, packed or otherwise, that could go stale.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..modeling.layers import Conv, GroupNorm, Layer, LayerNorm, Linear
from ..modeling.toolkit import Toolkit
from ..runtime.call import Call, Twin, WeightBinder
from ..utils.outcome import StaleTwin, Unsupported

_LORA_REMEDY = "a LoRA is not fused; call fuse_lora() for full speed"
_PACKED = {"to_qkv": ("to_q", "to_k", "to_v"), "to_kv": ("to_k", "to_v")}


def twin_of(rewrite: Callable[[Any, Toolkit], None], plain_layers: bool, call: Call, kit: Toolkit) -> Twin:
    """With `plain_layers`, ours stand in for torch's. Otherwise all modules keep their classes."""
    binder = DiffusersBinder(call.module, kit, plain_layers)
    rewrite(binder.twin, kit)
    return Twin(binder.twin, binder, binder.layers)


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
        self._tables = [table for module in root.modules() for table in (module._parameters, module._buffers) if table]
        self._addresses: list[int] = []

    def bind(self, call: Call) -> Sequence[Layer]:
        """Any of the weights may have changed."""
        if self._addresses != [tensor.data_ptr() for tensor in self._tensors()]:
            if any(tensor.device != call.device for tensor in self._tensors()):
                raise Unsupported("the model is not all on the device of its input")
            for source, layer in self._pairs:
                if source.weight.shape != layer.shape or (source.bias is not None) != layer.has_bias:
                    raise StaleTwin
                if isinstance(layer, Conv) and self._kit.channels_last:
                    with torch.inference_mode(source.weight.is_inference()):
                        source.weight.data = source.weight.data.contiguous(memory_format=torch.channels_last)
                layer.bind(source.weight, source.bias)
            self._addresses, self.moved = [tensor.data_ptr() for tensor in self._tensors()], True
        return self.layers

    def reset(self) -> None:
        self._addresses = []

    def _tensors(self) -> list[Any]:
        return [tensor for table in self._tables for tensor in table.values() if tensor is not None]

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
        twin: nn.Module = object.__new__(kind)
        children = {name: child if child is None else self._copy(child) for name, child in module._modules.items()}
        vars(twin).update(vars(module), _modules=children)
        vars(twin).pop("forward", None)
        if self._plain_layers and type(getattr(module, "processor", None)).__name__ == "FusedAttnProcessor2_0":
            self._unpack(module, children)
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
            shape = source.weight.shape
            if source.weight.dtype != dtype:
                raise Unsupported(
                    f"the model has {source.weight.dtype} weights and a {dtype} input; give it all one type"
                )
            if kind is nn.Linear:
                return Linear(shape, has_bias, dtype)
            if kind is nn.GroupNorm and has_bias:
                return GroupNorm(shape, dtype, source.eps, source.num_groups)
            if kind is nn.LayerNorm and has_bias:
                return LayerNorm(shape, dtype, source.eps)
            if kind is nn.Conv2d and source.padding_mode == "zeros":
                conv = Conv(shape, has_bias, dtype, source)
                vars(conv)["forward"] = partial(self._kit.convolve, conv)
                return conv
        raise Unsupported(f"the model has a quantised or unusual layer ({kind.__qualname__})")
