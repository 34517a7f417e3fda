"""Launches Triton kernels: prebuilt where there is such a build, and otherwise built here.

Two things differ from Triton's own launcher. Sizes never specialise a kernel, so a new
resolution builds nothing. Tensors are passed as bare addresses, because Triton refuses memory
that cudaMallocAsync hands out while a CUDA graph is being captured.
"""

import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..triton_support import interpreting, why_no_triton
from . import prebuilt
from .language import jit

Argument = Any
"""A tensor, a number, or Triton's descriptor of a tensor."""

_POINTER_TYPES = {
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.int8: "*i8",
    torch.uint8: "*u8",
}
_ALIGNMENT = 16
WIDE_VECTOR = 8
_WITH_OWN_MATMULS = (9, 10)
"""Generations of cards that multiply faster with instructions which no prebuilt kernel has."""

_starting_triton = threading.Lock()

Launcher = Callable[[int, Sequence[Any]], None]


class NotBuilt(Exception):
    """This variant of a kernel was not prebuilt, and Triton cannot build here."""


def vector_width(sizes: Iterable[int], tensors: Iterable[Tensor | None]) -> int:
    """How many neighbouring elements a kernel may load at once: its `VECTOR` constant."""
    whole = all(size % WIDE_VECTOR == 0 for size in sizes)
    aligned = all(t is None or t.data_ptr() % _ALIGNMENT == 0 for t in tensors)
    return WIDE_VECTOR if whole and aligned else 1


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def next_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


class Kernel:
    """A Triton function whose run-time arguments come first and whose constants come last."""

    builds = 0
    cache_loads = 0

    def __init__(self, function: Callable[..., None]) -> None:
        self._name, self._function, self._interpreted = function.__name__, jit(function), interpreting()
        self._built: dict[tuple[Any, ...], Launcher | None] = {}

    def launch(self, programs: int, *arguments: Argument, warps: int, stages: int = 1, **constants: int) -> None:
        if programs == 0:
            return
        if self._interpreted:
            self._function[(programs,)](*arguments, **constants)
            return
        device = torch.cuda.current_device()
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        if any(tensor.get_device() != device for tensor in tensors):
            raise ValueError("a tensor is not on the current GPU")
        key = (device, warps, stages, *constants.values(), *[tensor.dtype for tensor in tensors])
        built = self._built[key] if key in self._built else self._launcher(device, arguments, warps, stages, constants)
        if built is not None:
            built(programs, [a.data_ptr() if isinstance(a, Tensor) else a for a in arguments])
        self._built[key] = built
        if built is None:
            raise NotBuilt

    def variant(self, arguments: Iterable[Argument], warps: int, stages: int, constants: dict[str, int]) -> str:
        """The name of one build."""
        return f"{self._name}({', '.join(map(_type_name, arguments))}) {warps} {stages} {constants}"

    def _launcher(
        self, device: int, arguments: Sequence[Argument], warps: int, stages: int, constants: dict[str, int]
    ) -> Launcher | None:
        can_build = why_no_triton() is None
        multiplies_faster = stages > 1 and torch.cuda.get_device_capability(device)[0] in _WITH_OWN_MATMULS
        if not (can_build and multiplies_faster):
            variant, types = self.variant(arguments, warps, stages, constants), list(map(_type_name, arguments))
            if function := prebuilt.load(variant, types, device):
                Kernel.cache_loads += 1
                return function
        if not can_build:
            return None
        import triton

        with _starting_triton:  # It builds its own launcher the first time.
            triton.runtime.driver.active.get_current_target()
        built = self.build(arguments, warps, stages, constants)
        return lambda programs, addresses: built[(programs, 1, 1)](*addresses, *constants.values())

    def build(
        self, arguments: Iterable[Argument], warps: int, stages: int, constants: dict[str, int], target: Any = None
    ) -> Any:
        """Compile for `target`, or for the current device."""
        import triton
        from triton.compiler import ASTSource

        types = [_type_name(argument) for argument in arguments]
        names = self._function.arg_names
        assert names[len(types) :] == list(constants), "constants must be given in order"
        signature = dict(zip(names, types + ["constexpr"] * len(constants), strict=True))
        aligned = {
            (position,): [["tt.divisibility", _ALIGNMENT]]
            for position, name in enumerate(types)
            if name.startswith("*") and constants["VECTOR"] > 1
        }
        source = ASTSource(self._function, signature, constants, aligned)
        began = time.time()
        built = triton.compile(source, target=target, options={"num_warps": warps, "num_stages": stages})
        files = getattr(built, "metadata_group", {}).values()
        if max(map(os.path.getmtime, files), default=began) >= began:
            Kernel.builds += 1
        else:
            Kernel.cache_loads += 1
        return built


def _type_name(argument: Argument) -> str:
    if isinstance(argument, Tensor):
        return _POINTER_TYPES[argument.dtype]
    if isinstance(argument, int | float):
        return "fp32" if isinstance(argument, float) else "i32"
    from triton.runtime.jit import mangle_type

    return str(mangle_type(argument))
