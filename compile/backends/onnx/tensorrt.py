"""What ONNX Runtime's TensorRT provider is told. An engine takes minutes to build, and serves a range of sizes."""

import hashlib
import importlib.metadata
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from .export import SHORTEST_FREE_SIDE, free_axes, named_inputs

Sizes = tuple[int, int, int]
"""Along one axis: the least, the one to tune for, and the most."""
_BOUNDS = ("min", "opt", "max")


@dataclass(frozen=True)
class Profile:
    """Nearby sizes give an equal one, so that its engine is found again after a restart."""

    ranges: Mapping[str, list[Sizes]]

    @classmethod
    def around(cls, inputs: object) -> "Profile":
        tensors = named_inputs(inputs)
        latent = max((each.shape for each in tensors.values() if each.ndim == 4), key=lambda it: it[2], default=())
        return cls(
            {
                name: [
                    _range(tensor, axis, latent) if axis in free else (size,) * 3
                    for axis, size in enumerate(tensor.shape)
                ]
                for (name, tensor), free in zip(tensors.items(), free_axes(inputs), strict=True)
                if free
            }
        )

    def holds(self, inputs: object) -> bool:
        tensors = named_inputs(inputs)
        return all(
            least <= size <= most
            for name, axes in self.ranges.items()
            for size, (least, _, most) in zip(tensors[name].shape, axes, strict=True)
        )

    def options(self) -> dict[str, str]:
        return {
            f"trt_profile_{bound}_shapes": ",".join(
                f"{name}:{'x'.join(str(sizes[place]) for sizes in axes)}" for name, axes in self.ranges.items()
            )
            for place, bound in enumerate(_BOUNDS)
        }


def _range(tensor: Tensor, axis: int, latent: tuple[int, ...]) -> Sizes:
    size = tensor.shape[axis]
    if axis == 0:
        return 1, _power_of_two(size), 2 * _power_of_two(size)
    if tensor.ndim == 3:  # The tokens of a prompt
        return 1, size, 4 * size
    # A ControlNet's residuals must fit the latent at each bound.
    side, scale = _power_of_two(latent[axis]), 1
    while math.ceil(latent[axis] / scale) > size:
        scale *= 2
    least, best, most = (max(side // 2, SHORTEST_FREE_SIDE), max(side, SHORTEST_FREE_SIDE), 2 * side)
    return math.ceil(least / scale), math.ceil(best / scale), math.ceil(most / scale)


def _power_of_two(number: float) -> int:
    return 1 << round(math.log2(number))


def tensorrt_options(export: Path, profile: Profile, device: torch.device, dtype: torch.dtype) -> dict[str, object]:
    """The provider tells engines apart by graph alone. So the folder's name holds all else that they depend on."""
    packages = importlib.metadata.packages_distributions()
    names = sorted(
        {name for module in ("onnxruntime", "tensorrt", "tensorrt_libs") for name in packages.get(module, ())}
    )
    key = [importlib.metadata.version(name) for name in names], torch.cuda.get_device_name(device), profile
    engines = str(export / f"engines-{hashlib.sha256(repr(key).encode()).hexdigest()[:12]}")
    precision = {torch.float16: {"trt_fp16_enable": True}, torch.bfloat16: {"trt_bf16_enable": True}}.get(dtype, {})
    return {
        **precision,
        **profile.options(),
        **{f"trt_{cache}_cache_enable": True for cache in ("engine", "timing")},
        **{f"trt_{cache}_cache_path": engines for cache in ("engine", "timing")},
    }
