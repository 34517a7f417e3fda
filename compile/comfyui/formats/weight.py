"""What all formats share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import comfy.ops
import torch
from torch import Tensor, nn

from ...config.target import Target

Borrow = Callable[..., tuple[Any, Tensor | None]]
"""Takes the keywords of the host's `cast_bias_weight`, and returns the layer's weight and bias on the device."""


class Weight(nn.Module):
    """A linear layer over borrowed tensors, which does the host's arithmetic in code that a compiler can follow.

    The host makes new layer classes for each quantised file. With ours in their place, two models share one build.
    """

    tolerance = 0.0
    """How far a right block may be from the host's. Rounding a layer's input magnifies small differences before it."""
    loads_itself = False
    """Whether `forward` reads the host's layer in Python, on each call."""
    data: Tensor
    scale: Tensor
    bias: Tensor | None

    def __init__(self, layer: Any, target: Target) -> None:
        super().__init__()
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.weight = nn.Parameter(torch.empty(0, dtype=target.dtype, device=target.device), requires_grad=False)
        """For block code that asks its type. Code that computes with it fails, and its block runs plain."""

    @classmethod
    def reads(cls, layer: Any) -> bool:
        """Whether the host would now run `layer` as this class does."""
        raise NotImplementedError

    @classmethod
    def pays(cls, target: Target) -> bool:
        """Whether it is faster on this card than the host's own layer."""
        return True

    def is_replayable(self, layer: Any) -> bool:
        """Whether a CUDA graph, which skips Python, would now be right."""
        return not self.loads_itself

    def lend(self, layer: Any, borrow: Borrow) -> dict[str, Tensor | None]:
        """The attributes that `forward` reads."""
        raise NotImplementedError


def is_ordinary(layer: Any) -> bool:
    """Whether it is one of the host's linear layers that only multiply by their weight."""
    kinds = (comfy.ops.disable_weight_init.Linear, comfy.ops.manual_cast.Linear, comfy.ops.fp8_ops.Linear)
    is_mixed = type(layer).__qualname__.endswith("MixedPrecisionOps.Linear")
    return (type(layer) in kinds or is_mixed) and getattr(layer, "pre_quant_scale", None) is None


def is_patched_on_each_call(layer: Any) -> bool:
    """The static loader does that with the LoRAs of a layer that it has left off the card."""
    return bool(getattr(layer, "weight_function", None) or getattr(layer, "bias_function", None))


def quantised_matmul(layer: Any) -> str | None:
    """The format in which the host multiplies, unless it first unpacks the weight."""
    unpacks = getattr(layer, "_full_precision_mm", True) or getattr(layer, "comfy_force_cast_weights", False)
    is_packed = is_ordinary(layer) and not is_patched_on_each_call(layer) and hasattr(layer.weight, "_qdata")
    return getattr(layer, "quant_format", None) if is_packed and not unpacks else None


def storage_type(weight: Tensor) -> torch.dtype:
    """Dynamic VRAM leaves a weight in the file's type, and casts it on its way to the card."""
    return getattr(weight, "_model_dtype", weight.dtype)


@contextmanager
def borrowed(layer: Any, device: torch.device, dtype: torch.dtype, as_stored: bool = True) -> Iterator[Any]:
    """The host's weight and bias on `device`, for a layer that computes in `dtype`."""
    types = {"dtype": storage_type(layer.weight) if as_stored else dtype, "bias_dtype": dtype, "compute_dtype": dtype}
    lent = comfy.ops.cast_bias_weight(layer, device=device, offloadable=True, **types)
    try:
        yield lent[:2]
    finally:
        comfy.ops.uncast_bias_weight(layer, *lent)


def load_once(layer: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Has the host load the layer's weight, as a use of that layer would."""
    with borrowed(layer, device, dtype):
        pass
