"""The layers and tensors of ComfyUI-GGUF, which are known by their attributes: the pack cannot be imported by name."""

import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import comfy.lora
import comfy.ops
import torch
from torch import Tensor

from ...ops.fused import card_of, kernels, why_no_kernels
from ...ops.operators import operator
from ...ops.triton_support import interpreting
from ...utils.nested import map_tensors, replace_leaves

_DENSE_TYPES = (None, "F32", "F16")


def is_gguf_layer(module: Any) -> bool:
    kind = type(module)
    return hasattr(kind, "is_ggml_quantized") and hasattr(kind, "get_weight") and hasattr(kind, "patch_dtype")


def stock_class(module: Any) -> type:
    """The host's class that one of the pack's layers extends, or else the module's own."""
    kinds: tuple[type, ...] = type(module).__mro__
    stock = (kind for kind in kinds if kind.__module__ == comfy.ops.__name__ and is_gguf_layer(module))
    return next(stock, kinds[0])


def is_gguf_tensor(value: Any) -> bool:
    return type(value).__name__ == "GGMLTensor"


def is_packed(tensor: Any) -> bool:
    return _type_of(tensor) not in _DENSE_TYPES


def without_gguf_types(nest: Any) -> Any:
    """The pack's tensor class also holds unpacked weights, and spreads to what is computed from them."""
    return replace_leaves(_is_dense_but_the_packs, as_plain, nest)


def _is_dense_but_the_packs(leaf: Any) -> bool:
    return is_gguf_tensor(leaf) and not is_packed(leaf)


def as_plain(tensor: Tensor) -> Tensor:
    """What a tensor of the pack's class stores."""
    with torch._C.DisableTorchFunctionSubclass():
        return Tensor.detach(tensor)


def _type_of(tensor: Any) -> str | None:
    return getattr(getattr(tensor, "tensor_type", None), "name", None)


class PackedWeight:
    """A layer's weight, which is unpacked on each use, with the LoRAs that hang on it at that moment."""

    dtype = torch.uint8

    def __init__(self, layer: Any, device: torch.device) -> None:
        self.shape = tuple(layer.weight.shape)
        # An operator takes no object. As a tensor's attribute the layer is an input, so blocks share their build.
        self.handle = torch.empty(1, device=device)
        vars(self.handle).update(layer=layer, uploaded=lambda: None)

    def lies_in(self, data: Tensor) -> None:
        """For as long as `data` lives, it has the weight's bytes on the device."""
        vars(self.handle)["uploaded"] = weakref.ref(data)

    def to(self, dtype: torch.dtype) -> Tensor:
        weight: Tensor = _unpack(self.handle, self.shape, dtype)
        return weight


def why_not_replayable(layer: Any, device: torch.device) -> str | None:
    """Why a CUDA graph could not unpack the layer's weight."""
    weight = layer.weight
    if getattr(weight, "patches", None):
        return "a LoRA is added to GGUF weights on every step"
    if is_packed(weight) and not _has_kernel(_type_of(weight), device):
        return f"{_type_of(weight)} weights are unpacked by ComfyUI-GGUF"
    return None if as_plain(weight).device == device else "GGUF weights are uploaded on every step"


@functools.cache
def _has_kernel(packing: str | None, device: torch.device) -> bool:
    can_launch = (device.type == "cuda" or interpreting()) and why_no_kernels(device) is None
    return can_launch and packing in ("BF16", *kernels("gguf").BLOCKS)


def _unpacked(handle: Any, shape: list[int], dtype: torch.dtype) -> Tensor:
    layer, device = handle.layer, handle.device
    stored = layer.weight
    if not _has_kernel(packing := _type_of(stored), device):
        weight = as_plain(layer.get_weight(stored.to(device), dtype))
        return weight.to(dtype, copy=not is_packed(stored)).contiguous()
    if (data := handle.uploaded()) is None:
        data = as_plain(stored).to(device, non_blocking=True)
    patches = [(patch, key) for listed, key in getattr(stored, "patches", ()) for patch in listed]
    if packing == "BF16":
        weight = data.view(torch.bfloat16).to(dtype, copy=True).view(shape)
    elif (
        patches
        and _adds_a_lora_too(shape, dtype, device)
        and (lora := _plain_lora(patches[0][0], shape, dtype, device))
    ):
        weight, patches = kernels("gguf").unpack_with_lora(data, packing, *lora).view(shape), patches[1:]
    else:
        weight = kernels("gguf").unpack(data, packing, dtype).view(shape)
    for patch, key in patches:
        weight = _patched(weight, patch, key, dtype if layer.patch_dtype == "target" else layer.patch_dtype)
    return weight.to(dtype).contiguous()


def _adds_a_lora_too(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> bool:
    """Whether the unpacking kernel can add a LoRA to such a weight."""
    kernel = kernels("gguf")
    if shape[0] % kernel.TILE_ROWS or math.prod(shape[1:]) % kernel.TILE_COLUMNS:
        return False
    return dtype == torch.float32 if interpreting() else dtype.itemsize == 2 and card_of(device).has_fast_matmuls()


def _plain_lora(
    patch: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor, float] | None:
    """Its two matrices on `device`, and the factor on their product. None for any other kind of patch."""
    strength, adapter, *rest = patch
    is_plain = type(adapter).__name__ == "LoRAAdapter" and all(each is None for each in adapter.weights[3:])
    if not is_plain or rest != [1.0, None, None]:
        return None
    up, down, alpha = adapter.weights[0].flatten(1), adapter.weights[1].flatten(1), adapter.weights[2]
    if (len(up), up.shape[1], down.shape[1]) != (shape[0], len(down), math.prod(shape[1:])):
        return None
    up, down = (each.to(device, non_blocking=True).to(dtype) for each in (up, down))
    return up, down, strength * (1.0 if alpha is None else alpha / len(down))


def _patched(weight: Tensor, patch: Any, key: str, patch_dtype: torch.dtype | None) -> Tensor:
    """The host would make the whole change in fp32, and pass over it four times. A plain LoRA is one matmul."""
    if (lora := _plain_lora(patch, weight.shape, weight.dtype, weight.device)) is None:
        moved = map_tensors(lambda each: each.to(weight.device, non_blocking=True), patch)
        patched: Tensor = comfy.lora.calculate_weight([moved], weight, key, patch_dtype or torch.float32)
        return patched
    weight.flatten(1).addmm_(lora[0], lora[1], alpha=lora[2])
    return weight


_unpack = operator(
    "gguf_weight",
    "(Tensor handle, int[] shape, ScalarType dtype) -> Tensor",
    _unpacked,
    lambda handle, shape, dtype: handle.new_empty(shape, dtype=dtype),
)
