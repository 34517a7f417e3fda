"""Which linear layers become int8, and how one does."""

import json
import re
from typing import NamedTuple

import torch
from comfy.quant_ops import QUANT_ALGOS, QuantizedTensor
from torch import Tensor

_GROUP = 256
_FORMAT = {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": _GROUP}
_SENSITIVE = re.compile(r"adaln|refiner|embed|encoder|adapter|connector|txtfusion|nerf|gate_logits|router", re.I)
"""The parts of a model that the public converters leave in 16 bits, where those parts are repeated blocks."""
LARGEST_ERROR = 0.02
"""About twice the error of a layer whose weights are normally distributed."""


class LayerResult(NamedTuple):
    path: str
    values: int
    why_kept: str | None
    """Why the layer stays in 16 bits. None if it is int8."""
    error: float | None = None
    """The norm of the weight's change over the norm of the weight."""


def why_kept(path: str, shape: torch.Size, is_in_a_block: bool) -> str | None:
    if not is_in_a_block:
        return "it is outside the repeated blocks"
    if _SENSITIVE.search(path) or shape[0] < _GROUP:
        return "it prepares or steers the blocks' work"
    return f"its width is no multiple of {_GROUP}" if shape[1] % _GROUP else None


def int8_entries(layer: LayerResult, weight: Tensor) -> tuple[dict[str, Tensor] | None, LayerResult]:
    """The layer's entries in a state dict, on the CPU, and the result. There are none if the error is too large."""
    layout = QUANT_ALGOS[_FORMAT["format"]]["comfy_tensor_layout"]
    rounded = QuantizedTensor.from_float(weight, layout, per_channel=True, convrot=True, convrot_groupsize=_GROUP)
    error = float((rounded.dequantize() - weight).norm() / weight.norm().clamp_min(1e-30))
    if not error <= LARGEST_ERROR:
        return None, layer._replace(why_kept=f"its error would be over {LARGEST_ERROR:.0%}", error=error)
    entries = {name: each.cpu() for name, each in rounded.state_dict(f"{layer.path}.weight").items()}
    entries[f"{layer.path}.comfy_quant"] = torch.tensor(list(json.dumps(_FORMAT).encode()), dtype=torch.uint8)
    return entries, layer._replace(error=error)
