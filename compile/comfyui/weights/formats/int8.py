"""int8 weights. Each row of the layer's input is rounded to int8 too, with ConvRot after a rotation."""

import functools

import torch
from torch import Tensor

from ....cache.store import Cache
from ....config.target import Target
from ....ops.operators import timings_in
from ....ops.tuning import Autotuner
from ....status.status import Status
from ....utils.outcome import StaleTwin
from ...int8 import TYPE_CODES, convrot, hadamard_matrix, int8_matmul, kitchen_name, quantised
from ...protocols import HostLayer
from .weight import Borrow, Weight, borrow_quantised, has_a_known_layout, quantised_matmul, shape_of

_TILE = 256
_SAMPLE = (2048, 3072)


def _group(layer: HostLayer) -> int:
    details = layer.weight._params
    return int(details.convrot_groupsize) if details.convrot else 0


class Int8(Weight):
    tolerance = 0.08

    def __init__(self, layer: HostLayer, target: Target) -> None:
        super().__init__(layer, target)
        self.group = _group(layer)
        self.rotation = hadamard_matrix(self.group, target.dtype, target.device) if self.group else None

    @classmethod
    def reads(cls, layer: HostLayer) -> bool:
        is_int8 = quantised_matmul(layer) == "int8_tensorwise" and has_a_known_layout(layer.weight)
        return is_int8 and all(size % _TILE == 0 for size in shape_of(layer))

    @classmethod
    def pays(cls, target: Target) -> bool:
        return target.device.type != "cuda" or _beats_the_host(target.dtype, target.device, target.cache)

    def lend(self, layer: HostLayer, borrow: Borrow) -> dict[str, Tensor | None]:
        weight, bias = borrow_quantised(layer, borrow)
        if _group(layer) != self.group:
            raise StaleTwin
        scale = weight._params.scale.float().flatten().expand(self.out_features).contiguous()
        return {"data": weight._qdata.contiguous(), "scale": scale, "bias": bias}

    def originals(self, layer: HostLayer) -> dict[str, Tensor | None]:
        return {"bias": layer.bias, "scale": layer.weight._params.scale.flatten().expand(self.out_features)}

    def multiply(self, tokens: Tensor) -> Tensor:
        rows = tokens.reshape(-1, tokens.shape[-1])
        rounded, scales = quantised(rows if self.rotation is None else convrot(rows, self.rotation))
        product = int8_matmul(rounded, scales, self.data, self.scale, self.bias, tokens.dtype)
        return product.view(*tokens.shape[:-1], self.out_features)


class KitchenInt8(Int8):
    """comfy-kitchen's one operation for all of it, where our matmul is slower or does not run."""

    @classmethod
    def pays(cls, target: Target) -> bool:
        return True

    def multiply(self, tokens: Tensor) -> Tensor:
        how = (TYPE_CODES.index(tokens.dtype), self.group > 0, self.group or _TILE)
        result: Tensor = torch.ops.comfy_kitchen.int8_linear(tokens, self.data, self.scale, self.bias, *how)
        return result


@functools.lru_cache(maxsize=8)
def _beats_the_host(dtype: torch.dtype, device: torch.device, cache: Cache) -> bool:
    """Rotating and rounding the input are left out of our time, since they are fused into the kernel before."""
    random = torch.Generator(device).manual_seed(0)
    rows = torch.randn(_SAMPLE, generator=random, device=device, dtype=dtype)
    weight = quantised(torch.randn(_SAMPLE[1], _SAMPLE[1], generator=random, device=device))
    rounded = quantised(convrot(rows, hadamard_matrix(_TILE, dtype, device)))

    def ours(_: Tensor) -> Tensor:
        return int8_matmul(*rounded, *weight, None, dtype)

    def theirs(rows: Tensor) -> Tensor:
        product: Tensor = torch.ops.comfy_kitchen.int8_linear(rows, *weight, None, TYPE_CODES.index(dtype), True, _TILE)
        return product

    with cache.building(Status()), timings_in(cache):
        tuner = Autotuner("int8 layer", {kitchen_name(): theirs, "ours": ours}, cache, Int8.tolerance)
        return tuner.winner(_SAMPLE, rows) is ours
