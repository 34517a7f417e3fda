"""What all formats share."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import comfy.ops
import torch
from torch import Tensor, nn

from ....config.target import Target
from ....utils.outcome import Unsupported
from ...compat.dynamic_vram import cast
from ...protocols import HostLayer

Borrow = Callable[..., tuple[Any, Tensor | None]]
"""Takes the keywords of the host's `cast_bias_weight`, and returns the layer's weight and bias on the device."""
BYTE_FORMATS = ("float8_e4m3fn", "float8_e5m2", "int8_tensorwise")
_KNOWN_LAYOUT_FIELDS = ("scale", "orig_dtype", "orig_shape", "is_weight", "convrot", "convrot_groupsize")


class KeywordCalls(Protocol):
    def on_the_host(self, weight: "Weight", tokens: Tensor, keywords: dict[str, object]) -> Tensor:
        """Only the host's own layer knows what a keyword means."""


class Weight(nn.Module):
    """A linear layer over borrowed tensors, which does the host's arithmetic in code that a compiler can follow.

    The host makes new layer classes for each quantised file. With ours in their place, two models share one build.
    """

    tolerance = 0.0
    """How far a right block may be from the host's. Rounding a layer's input magnifies small differences before it."""
    loads_itself = False
    """Whether `forward` reads the host's layer in Python, on each call."""
    comfy_force_forward = True
    """Has the host's fused helpers call this layer, and not load its weight by themselves."""
    data: Tensor
    scale: Tensor
    bias: Tensor | None

    def __init__(self, layer: HostLayer, target: Target) -> None:
        super().__init__()
        self.keyword_calls: KeywordCalls | None = None
        self.out_features, self.in_features = shape_of(layer)
        self.weight = nn.Parameter(torch.empty(0, dtype=target.dtype, device=target.device), requires_grad=False)
        """For block code that asks its type. Code that computes with it fails, and its block runs plain."""

    @classmethod
    def reads(cls, layer: HostLayer) -> bool:
        """Whether the host would now run `layer` as this class does."""
        raise NotImplementedError

    @classmethod
    def pays(cls, target: Target) -> bool:
        """Whether it is faster on this card than the host's own layer."""
        return True

    def is_replayable(self, layer: HostLayer) -> bool:
        """Whether a CUDA graph, which skips Python, would now be right."""
        return not self.loads_itself

    def lend(self, layer: HostLayer, borrow: Borrow) -> dict[str, Tensor | None]:
        """The attributes that `multiply` reads."""
        raise NotImplementedError

    def originals(self, layer: HostLayer) -> dict[str, Tensor | None]:
        """For the attributes that `lend` may have cast, the host's tensors that they were cast from."""
        return {"bias": layer.bias}

    def multiply(self, tokens: Tensor) -> Tensor:
        """The host's arithmetic."""
        raise NotImplementedError

    def forward(self, tokens: Tensor, **keywords: object) -> Tensor:
        if keywords:
            assert self.keyword_calls is not None
            return self.keyword_calls.on_the_host(self, tokens, keywords)
        return self.multiply(tokens)


def shape_of(layer: HostLayer) -> tuple[int, int]:
    """Its outputs and inputs. The host declares them from a guess at the model, and a quantised file may differ."""
    data = getattr(layer.weight, "_qdata", None)
    is_a_byte_for_each_value = getattr(layer, "quant_format", None) in BYTE_FORMATS
    outputs, inputs = data.shape if data is not None and is_a_byte_for_each_value else layer.weight.shape
    return outputs, inputs


def has_a_known_layout(weight: Any) -> bool:
    """comfy-kitchen has fields that rearrange a quantised weight's bytes, and adds more."""
    details = weight._params
    others = (field for field in dataclasses.fields(details) if field.name not in _KNOWN_LAYOUT_FIELDS)
    return not any(isinstance(value := getattr(details, field.name), Tensor) or value for field in others)


def is_ordinary(layer: HostLayer) -> bool:
    """Whether it is one of the host's linear layers that only multiply by their weight."""
    kinds = (comfy.ops.disable_weight_init.Linear, comfy.ops.manual_cast.Linear, comfy.ops.fp8_ops.Linear)
    return (type(layer) in kinds or is_mixed_precision(layer)) and getattr(layer, "pre_quant_scale", None) is None


def is_mixed_precision(layer: object) -> bool:
    """Whether it is a linear layer of a quantised file, for each of which the host makes new classes."""
    return type(layer).__qualname__.endswith("MixedPrecisionOps.Linear")


def borrow_quantised(layer: HostLayer, borrow: Borrow) -> tuple[Any, Tensor | None]:
    """The host may rearrange a weight as it brings it to the card."""
    weight, bias = borrow(dtype=layer.weight.dtype, want_requant=True)
    if not has_a_known_layout(weight):
        raise Unsupported("ComfyUI has rearranged the quantised weights for this card")
    return weight, bias


def is_patched_on_each_call(layer: HostLayer) -> bool:
    """The static loader does that with the LoRAs of a layer that it has left off the card."""
    return bool(getattr(layer, "weight_function", None) or getattr(layer, "bias_function", None))


def quantised_matmul(layer: HostLayer) -> str | None:
    """The format in which the host multiplies, unless it first unpacks the weight."""
    unpacks = getattr(layer, "_full_precision_mm", True) or getattr(layer, "comfy_force_cast_weights", False)
    is_packed = is_ordinary(layer) and not is_patched_on_each_call(layer) and hasattr(layer.weight, "_qdata")
    return getattr(layer, "quant_format", None) if is_packed and not unpacks else None


def storage_type(weight: Tensor) -> torch.dtype:
    """Dynamic VRAM leaves a weight in the file's type, and casts it on its way to the card."""
    return getattr(weight, "_model_dtype", weight.dtype)


@contextmanager
def borrowed(layer: HostLayer, device: torch.device, dtype: torch.dtype, as_stored: bool = True) -> Iterator[Any]:
    """The host's weight and bias on `device`, for a layer that computes in `dtype`."""
    types = {"dtype": storage_type(layer.weight) if as_stored else dtype, "bias_dtype": dtype, "compute_dtype": dtype}
    lent = cast(layer, device, **types)
    try:
        yield lent.weight, lent.bias
    finally:
        lent.release()


def load_once(layer: HostLayer, device: torch.device, dtype: torch.dtype) -> None:
    """Has the host load the layer's weight, as a use of that layer would."""
    with borrowed(layer, device, dtype):
        pass
